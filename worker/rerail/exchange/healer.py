"""Getting a trainer new links after the loss of a rank: first to the other survivors, and then to the newcomers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rerail.exchange import collectives, membership, parcels
from rerail.exchange.channel import Channel
from rerail.exchange.links import Links, OutOfStepError
from rerail.exchange.membership import Membership
from rerail.exchange.notes import Notes
from rerail.exchange.peer_loss import PeerLost
from rerail.messages import Ended, Healed, Stranded
from rerail.protocol import OUTSIDE_A_FIT, Assignment, Exit
from rerail.session.identity import Session

_OF_SURVIVORS, _OF_ALL = 0, 1
"""Which of a session's two ports their links use."""


class Healer:
    """Carries out the controller's orders to heal, and tells the controller what would prevent one.

    It exists only where healing is switched on and there are several ranks. `Group` follows its `state.members`.
    """

    def __init__(self, session: Session, channel: Channel, notes: Notes, members: Sequence[int]) -> None:
        """A newcomer has no `members` yet."""
        self._session, self._channel, self._notes = session, channel, notes
        self.state = Membership("steady" if members else "ahead", tuple(members))
        self._changed = threading.Condition()
        self._lasting_obstacle: str | None = None
        self._obstacle: str | None = OUTSIDE_A_FIT
        self._obstacle_to_waiting: str | None = None
        self._waits_because = ""
        self._healed_at: int | None = None
        """The step at which the state was handed over, until the new group has made it."""
        self._arrival = (Links(), 0, 0)
        """A newcomer's links, and the others' counts of collectives and of calls."""

    def report(self, **facts: object) -> None:
        line = self._session.line
        facts |= {"no_healing": self._lasting_obstacle or self._obstacle or "", "no_standing_in": self._waits_because}
        if any(getattr(line.progress, name) != value for name, value in facts.items()):
            line.report(**facts)

    def set_obstacle(self, reason: str | None) -> None:
        """Why a loss would mean a restart just now."""
        self._obstacle = reason
        self.report()

    def set_obstacle_to_waiting(self, reason: str | None) -> None:
        """Why a loss that the survivors cannot stand in for would mean a restart just now."""
        self._obstacle_to_waiting = reason
        self._give_up_if_unable_to_wait()

    def _give_up_if_unable_to_wait(self) -> None:
        if self._obstacle_to_waiting and self.state.must_wait:
            self._session.give_up(self._obstacle_to_waiting)

    def rule_out(self, reason: str) -> None:
        """Any loss means a restart, for the rest of this process's life."""
        if len(self.state.members) < self._session.workers:
            self._session.give_up(reason)
        self._lasting_obstacle = self._lasting_obstacle or reason
        self.report()

    def require_all(self, reason: str) -> None:
        """From now on no rank can stand in for another."""
        assignment = self.state.session or self._session.assignment
        is_waited_for = self.state.phase == "ahead" and assignment and not (assignment.ranked or assignment.joins)
        if len(self.state.members) < self._session.workers and not (is_waited_for or self.state.must_wait):
            self._session.give_up(f"{reason}, and a rank was absent")
        if not self._waits_because:
            self._waits_because = reason
            self.report()

    def hear(self, assignment: Assignment) -> None:
        """On the thread that hears of a new session. It frees a rank that waits for one that does not answer."""
        with self._changed:
            self.state = self.state.order(assignment)
            if self.state.must_break_off:
                self._channel.links.close()
                if reason := self._lasting_obstacle or self._obstacle:
                    self._session.line.send(Ended(exit=Exit(kind="unhealed", message=reason)))
            self._changed.notify()

    def mend(self, lost: PeerLost) -> None:
        """Returns once the survivors have new links, or raises `lost` if there is an obstacle."""
        while not (self._lasting_obstacle or self._obstacle):
            if not self.state.ordered:
                self._session.line.send(Stranded(session=self._session.id, message=str(lost)))
            try:
                self._regroup()
            except PeerLost as again:
                lost = again
            else:
                return
        raise lost

    def regroup_as_voted(self) -> None:
        """At the start of a step. A loss in the last one may have made the members regroup already."""
        if self.state.votes_to_regroup:
            self.mend(PeerLost(ConnectionError("the members are about to change")))

    def _regroup(self) -> None:
        with self._changed:
            self.state = self.state.strand()
            self._channel.links.close()
            self._changed.wait_for(lambda: self.state.ordered)
            self.state = self.state.take_order()
            self._session.move_to(assignment := self._assignment())
            self._relink(assignment.survivors, _OF_SURVIVORS)
        with self._session.line.busy_with("restoring"):  # by which the controller knows that this rank has come
            try:
                self._channel.catch_up()
                self._notes.follow_links()
            except (membership.ApartError, OutOfStepError):
                self._session.give_up("the survivors stand too far apart")
        self._move(Membership.regroup)
        if not assignment.newcomers:
            self._tell_healed(self._session.cursor.step)

    def settle(self) -> bool:
        """Makes the survivors the members, if they have new links and are not yet. Returns whether it did."""
        if self.state.phase != "regrouped":
            return False
        self._move(Membership.settle)
        self._give_up_if_unable_to_wait()
        return True

    def hand_over(self, parcel: Mapping[str, object] | None) -> bool:
        """Waits for the newcomers, and sends them `parcel` if this rank has one. Returns False after another loss."""
        line, channel, assignment = self._session.line, self._channel, self._assignment()
        try:
            with line.waiting_for_peers():
                self._relink(assignment.present, _OF_ALL)
                collectives.barrier(channel.links)
                for rank in assignment.newcomers if parcel else ():
                    sent = [parcel, channel.count, line.progress.calls]
                    parcels.send(channel.links, assignment.present.index(rank), sent)
        except PeerLost as lost:
            self.mend(lost)
            return False
        self._complete()
        return True

    def arrive(self) -> dict[str, Any]:
        """A newcomer waits for its session, and for a survivor's parcel. It stays alone until `take_place`."""
        self._session.wait_until_begun()
        self.state = Membership("ahead", (), self._session.assignment)
        assignment = self._assignment()
        links = self._links(assignment.present, _OF_ALL)
        collectives.barrier(links)
        parcel, count, calls = parcels.receive(links, assignment.present.index(assignment.survivors[0]))
        self._arrival = links, count, calls
        return dict(parcel)

    def take_place(self) -> None:
        """A newcomer has restored all, and makes the step that the others are in."""
        links, count, calls = self._arrival
        self._channel.relink(links, count)
        self._session.line.report(calls=calls)
        self._complete()

    def note_step(self) -> None:
        if self._healed_at is not None:
            self._tell_healed(self._healed_at)

    def _complete(self) -> None:
        self._move(Membership.hand_over)
        self._notes.follow_links(tell_again=False)
        self._healed_at = self._session.cursor.step

    def _tell_healed(self, step: int) -> None:
        self._healed_at = None
        self._session.note_healed()
        self._session.line.report(resumed_step=step, step=step)
        self._session.line.send(Healed(session=self._session.id))

    def _move(self, transition: Callable[[Membership], Membership]) -> None:
        with self._changed:
            self.state = transition(self.state)

    def _assignment(self) -> Assignment:
        """That of the session which this rank is carrying out."""
        assert self.state.session
        return self.state.session

    def _links(self, ranks: Sequence[int], port: int) -> Links:
        return Links.between(self._assignment().peers, ranks, self._session.rank, self._session.secret, port=port)

    def _relink(self, ranks: Sequence[int], port: int) -> None:
        with self._changed:
            self._channel.links.close()  # its port may be needed again
            self._channel.relink(self._links(ranks, port))
            if self.state.ordered:  # a newer session has overtaken this one
                self._channel.links.close()

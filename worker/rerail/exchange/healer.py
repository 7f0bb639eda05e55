"""One trainer's part in healings: linking up with the other survivors, handing the state over, or taking it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from rerail.exchange import collectives, parcels
from rerail.exchange.group import Group
from rerail.exchange.links import Links, OutOfStepError
from rerail.exchange.notes import Notes
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange import membership
from rerail.exchange.membership import Membership
from rerail.messages import Ended, Healed, Stranded
from rerail.protocol import OUTSIDE_A_FIT, Assignment, Exit
from rerail.session.identity import Session

_OF_SURVIVORS, _OF_ALL = 0, 1
"""Which of a session's two ports their links use."""


class Healer:
    """It exists only where healing is switched on and there are several ranks."""

    def __init__(self, session: Session, group: Group, notes: Notes, step: Callable[[], int]) -> None:
        """`step` gives the run's."""
        self._session, self._group, self._channel, self._notes, self._step = session, group, group.channel, notes, step
        self.state = Membership("ahead" if group.alone else "steady", tuple(group.members))
        self._changed = threading.Condition()
        self._lasting_obstacle: str | None = None
        self._obstacle: str | None = OUTSIDE_A_FIT
        self._waits_because = ""
        self.on_settled: Callable[[], None] = lambda: None
        self._healed_at: int | None = None
        """The step at which the state was handed over, until the new group has made it."""
        self._arrival = (Links(), 0, 0)
        """A newcomer's links, and the others' counts of collectives and of calls."""
        self._channel.mender, group.on_work_by_rank = self, self.rule_out
        session.line.orders.on_healing = self._hear
        if session.settings.exchange == "nccl":
            self.rule_out("NCCL cannot take in a new rank")

    def report(self, **facts: object) -> None:
        line = self._session.line
        facts |= {"no_healing": self._lasting_obstacle or self._obstacle or "", "no_standing_in": self._waits_because}
        if any(getattr(line.progress, name) != value for name, value in facts.items()):
            line.report(**facts)

    def set_obstacle(self, reason: str | None) -> None:
        """Why a loss would mean a restart just now."""
        self._obstacle = reason
        self.report()

    def rule_out(self, reason: str) -> None:
        """Any loss means a restart, for the rest of this process's life."""
        if len(self.state.members) < self._group.size:
            self.give_up(reason)
        self._lasting_obstacle = self._lasting_obstacle or reason
        self.report()

    def require_all(self, reason: str) -> None:
        """From now on no rank can stand in for another."""
        session = self.state.session or self._session.assignment
        is_waited_for = self.state.phase == "ahead" and session and not (session.ranked or session.joins)
        if len(self.state.members) < self._group.size and not (is_waited_for or self.state.must_wait):
            self.give_up(f"{reason}, and a rank was absent")
        if not self._waits_because:
            self._waits_because = reason
            self.report()

    def give_up(self, reason: str) -> NoReturn:
        """Ends the healing, in favour of a restart from a checkpoint."""
        self._session.line.end(Exit(kind="unhealed", message=reason))

    def _hear(self, assignment: Assignment) -> None:
        """On the thread that hears of a new session. It frees a rank that waits for one that does not answer."""
        with self._changed:
            self.state = self.state.order(assignment)
            if self.state.must_break_off:
                self._channel.links.close()
                if reason := self._lasting_obstacle or self._obstacle:
                    self._session.line.send(Ended(exit=Exit(kind="unhealed", message=reason)))
            self._changed.notify()

    def _move(self, transition: Callable[[Membership], Membership]) -> None:
        with self._changed:
            self.state = transition(self.state)

    def mend(self, lost: PeerLost) -> None:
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
        channel, line = self._channel, self._session.line
        activity = line.progress.activity
        with self._changed:
            self.state = self.state.strand()
            channel.links.close()
            self._changed.wait_for(lambda: self.state.ordered)
            self.state = self.state.take_order()
            session = self._carried_out()
            self._session.move_to(session)
            links = self._relink(session, session.survivors, _OF_SURVIVORS)
        line.report(activity="restoring")  # by which the controller knows that it has come
        try:
            counts = [parcels.unpack(each) for each in collectives.gather(links, parcels.pack(channel.count))]
            furthest, behind = membership.catching_up(counts)
            for seat in behind if links.seat == furthest else ():
                parcels.send(links, seat, channel.last)
            if links.seat in behind:
                channel.given = parcels.receive(links, furthest)
            self._notes.follow_links()
        except (membership.ApartError, OutOfStepError):
            self.give_up("the survivors stand too far apart")
        finally:
            line.report(activity=activity)
        self._move(Membership.regroup)
        if not session.newcomers:
            self._tell_healed(self._step())

    def _carried_out(self) -> Assignment:
        assert self.state.session
        return self.state.session

    def _relink(self, session: Assignment, ranks: Sequence[int], port: int) -> Links:
        self._channel.links.discard()
        links = self._channel.links = self._group.links_to(session.peers, ranks, port=port)
        if self.state.ordered:  # it has been overtaken meanwhile
            links.close()
        return links

    def settle(self) -> bool:
        if self.state.phase != "regrouped":
            return False
        self._move(Membership.settle)
        self._group.change_members(self.state.members)
        self.on_settled()
        return True

    def hand_over(self, parcel: Callable[[], dict[str, object]]) -> None:
        """At the start of a step: waits for the newcomers, if there are any, and gives them the state."""
        line, channel = self._session.line, self._channel
        while self.settle() or self.state.phase == "awaiting":
            if self.state.phase != "awaiting":
                continue
            activity = line.progress.activity
            line.report(activity="restoring")
            try:
                with self._group.waiting():
                    links, session = self._meet()
                    sent = self._group.seat == 0 and parcel() | {"count": channel.count, "calls": line.progress.calls}
                    for rank in session.newcomers if sent else ():
                        parcels.send(links, session.present.index(rank), sent)
            except PeerLost as lost:
                self.mend(lost)
            else:
                self._take_place()
            line.report(activity=activity)

    def _meet(self) -> tuple[Links, Assignment]:
        with self._changed:
            session = self._carried_out()
            links = self._relink(session, session.present, _OF_ALL)
        collectives.gather(links, parcels.pack(None))
        return links, session

    def _take_place(self) -> None:
        self._move(Membership.hand_over)
        self._group.change_members(self.state.members)
        self._notes.follow_links(tell_again=False)
        self._healed_at = self._step()

    def arrive(self) -> dict[str, Any]:
        """A newcomer waits for its session, and for a survivor's state. It stays alone until `take_place`."""
        self._session.wait_until_begun()
        self.state = Membership("ahead", (), self._session.assignment)
        alone = self._channel.links
        self._channel.links = Links()
        links, session = self._meet()
        sent: dict[str, Any] = parcels.receive(links, session.present.index(session.survivors[0]))
        self._arrival, self._channel.links = (links, sent["count"], sent["calls"]), alone
        return sent

    def take_place(self) -> None:
        """A newcomer has restored all, and makes the step that the others are in."""
        self._channel.links, self._channel.count, calls = self._arrival
        self._session.line.report(calls=calls)
        self._take_place()

    def note_step(self) -> None:
        if self._healed_at is not None:
            self._tell_healed(self._healed_at)

    def _tell_healed(self, step: int) -> None:
        self._healed_at = None
        self._session.note_healed()
        self._session.line.report(resumed_step=step, step=step)
        self._session.line.send(Healed(session=self._session.id))

"""One trainer's part in healings: keeping what a newcomer would need, waiting for one, or being one."""

import threading
from collections.abc import Callable
from typing import NoReturn

from rerail.exchange.group import Group
from rerail.exchange.links import OutOfStepError
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange.transcript import Transcript
from rerail.healing import meeting
from rerail.healing.backup import Backup
from rerail.healing.meeting import Memory, Opening
from rerail.messages import Ended, Healed, Stranded
from rerail.protocol import Activity, Exit
from rerail.session.identity import Session

_OPENINGS_LIMIT = 64 << 20
_LEAST_LIMIT = 256 << 20
"""For the transcript since a backup, which may also take twice what the variables do."""
_NO_BACKUP = "the loss was not within the epochs of a fit"


class Healer:
    """It exists only where healing is switched on and there are several workers."""

    def __init__(self, session: Session, group: Group, step: Callable[[], int], on_meeting: Callable[[], None]) -> None:
        """`step` gives the run's. A survivor calls `on_meeting` once it is a member of the new session."""
        self._session, self._group, self._channel, self._step = session, group, group.channel, step
        self._on_meeting = on_meeting
        self.memory = Memory()
        self._calls = self._openings_size = 0
        self._lasting_obstacle: str | None = None
        self._why_no_backup = _NO_BACKUP
        self._relinking = threading.Lock()
        self._activity: Activity | None = None
        """What a survivor was doing."""
        self._replayed_from: int | None = None
        self._channel.mender = self
        session.line.orders.on_healing = self._interrupt
        if session.is_newcomer:
            self._channel.alone, self._channel.steady = True, False
        if session.settings.exchange == "nccl":
            self.rule_out("NCCL cannot take in a new rank")

    def _obstacle(self) -> str | None:
        if self._lasting_obstacle or not self.memory.since:
            return self._lasting_obstacle or self._why_no_backup
        if self._channel.alone:
            return "the rank had not come to the stage under way"
        return None if self.memory.since.whole else "the sums since the last backup took too much memory"

    def report(self) -> None:
        line, obstacle = self._session.line, self._obstacle() or ""
        if obstacle != line.progress.no_healing:
            line.report(no_healing=obstacle)

    def rule_out(self, reason: str) -> None:
        """For the rest of this process's life."""
        if self._session.is_newcomer:
            self.give_up(reason)
        self._lasting_obstacle = self._lasting_obstacle or reason
        self.forget()

    def open_call(self, site: int) -> None:
        """The script calls `fit`, `evaluate` or `batches`. A newcomer goes through what the survivors did in it."""
        openings = self.memory.openings
        if not self._channel.alone:
            openings.append(Opening(site, Transcript(0 if self._lasting_obstacle else _OPENINGS_LIMIT)))
        elif self._calls >= len(openings) or openings[self._calls].site != site:
            self.give_up("the script makes other calls of fit and evaluate than it did on the other ranks")
        self._channel.transcript = openings[self._calls].transcript
        self._calls += 1

    def close_opening(self) -> None:
        """At the call's end, or where its stage begins."""
        transcript = self._channel.transcript
        if not transcript or transcript is self.memory.since:
            return
        if transcript.has_next:
            self.give_up("the script has gone another way than on the other ranks")
        self._channel.transcript, self._openings_size = None, self._openings_size + transcript.size
        if self._openings_size > _OPENINGS_LIMIT and not self._lasting_obstacle:
            self.rule_out("the script has evaluated more than a newcomer could be told of")

    def agreed_obstacle(self, own: str | None) -> str | None:
        """Why some rank can have no backup now."""
        reason = next(filter(None, self._group.gather(self._lasting_obstacle or own)), None)
        self._why_no_backup = reason or _NO_BACKUP
        return reason

    def keep(self, backup: Backup, size: int) -> None:
        """It replaces the last one, and the transcript begins anew. `size` is that of its shared variables."""
        limit = max(_LEAST_LIMIT, 2 * size)
        self.memory.backup = backup
        self.memory.since = self._channel.transcript = Transcript(limit, self._channel.count)
        self.report()

    def forget(self, reason: str = _NO_BACKUP) -> None:
        """A loss from here on means a restart."""
        if self._channel.alone:
            return
        if self._channel.transcript is self.memory.since:
            self._channel.transcript = None
        self.memory.backup = self.memory.since = None
        self._why_no_backup = reason
        self.report()

    def _interrupt(self) -> None:
        """On the thread that hears of the new session. It frees a rank that waits for one that does not answer."""
        with self._relinking:
            if self._session.line.orders.healing_is_due:
                self._channel.links.close()
                if reason := self._obstacle():
                    self._session.line.send(Ended(exit=Exit(kind="unhealed", message=reason)))

    def mend(self, lost: PeerLost) -> None:
        session = self._session
        while not self._obstacle():
            session.line.send(Stranded(session=session.id, message=str(lost)))
            session.line.orders.wait_for_healing()
            with self._relinking:
                session.move_to(assignment := session.line.orders.take_healing())
                self._group.relink(assignment.peers)
            self._activity = self._activity or session.line.progress.activity
            session.line.report(activity="restoring")  # by which the controller knows that it has come
            try:
                self.meet()
            except PeerLost as again:
                lost = again
            else:
                self._on_meeting()
                return
        self.report()
        raise lost

    def meet(self) -> None:
        try:
            meeting.meet(self._channel.links, self.memory)
        except (meeting.ApartError, OutOfStepError):
            self.give_up("the survivors stand too far apart")

    def begin_replay(self) -> None:
        """The backup is restored. From here the survivors' transcript leads to the collective in which they wait."""
        if self._channel.alone and self.memory.since:
            if self._calls != len(self.memory.openings):
                self.give_up("the other ranks have made this call more than once")
            self._channel.transcript, self._channel.alone = self.memory.since, False
            self._channel.count = self.memory.since.start
            self._replayed_from = self._step()
            self.report()

    def note_healed(self) -> None:
        step = self._step()
        replayed, self._replayed_from = 0 if self._replayed_from is None else step - self._replayed_from, None
        self._session.note_healed()
        activity, self._activity = self._activity or self._session.line.progress.activity, None
        self._session.line.report(activity=activity, resumed_step=step, step=step, replayed_steps=replayed)
        self._session.line.send(Healed(session=self._session.id))

    def give_up(self, reason: str) -> NoReturn:
        self._session.line.end(Exit(kind="unhealed", message=reason))

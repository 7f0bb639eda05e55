"""The group as an understudy sees it, which becomes a healing's newcomer once it has a rank."""

import json
from collections.abc import Callable

from rerail.aliases import Json
from rerail.exchange.group import Group
from rerail.exchange.links import Links
from rerail.exchange.transcript import Results
from rerail.protocol import Exit
from rerail.session.identity import Session


class RanklessGroup(Group):
    """A script that has not learnt its rank does the same on all ranks. So until then a `gather` is answered with
    this process's own value, which is checked when the session begins. Any other collective waits for that."""

    def __init__(self, session: Session) -> None:
        assert session.assignment
        super().__init__(0, session.assignment.peers, session.line.waiting_for_peers, secret=session.secret)
        self._session = session
        session.when_begun(lambda: self.relink(session.real_assignment().peers))

    @property
    def rank(self) -> int:
        return self._session.rank

    def gather(self, value: Json) -> list[Json]:
        session = self._session
        if session.line.orders.is_assigned:
            session.wait_until_begun()
            return super().gather(value)
        text = json.dumps([value] * self.workers)

        def check() -> None:
            if json.dumps(self.gather(json.loads(text)[0])) != text:
                message = "the understudy has prepared the call in another way than the other ranks"
                session.line.end(Exit(kind="unhealed", message=message))

        session.when_begun(check)
        return list(json.loads(text))

    def make(self, kind: str, collective: Callable[[Links], Results]) -> Results:
        if not self.channel.is_aside:
            self._session.wait_until_begun()
        return super().make(kind, collective)

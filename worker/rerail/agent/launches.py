"""What an agent gives each new trainer."""

import hmac
import os
from pathlib import Path

from rerail.messages import Launch
from rerail.protocol import Assignment, Settings
from rerail.refusals import BACKEND_VARIABLE
from rerail.rundir import scratch


class Launches:
    """Makes each trainer's `Launch`. It names folders but creates none, so that no disk can fail an assignment."""

    def __init__(self, settings: Settings, token: str, home: Path) -> None:
        self.temporary: list[str] = []
        """Each trainer's temporary folder. All stay until the agent ends, since a restored callback may use one."""
        self._settings, self._home = settings, home
        self._secret = hmac.new(token.encode(), b"links", "sha256").hexdigest()
        """What the job's trainers prove to each other. It derives from the job's token, and does not give that away."""

    def new(self, assignment: Assignment, *, after: Launch | None = None) -> Launch:
        """A trainer that comes `after` another takes over its scratch folder."""
        self.temporary.append(str(scratch.name_in(prefix="rerail-tmp-")))
        return Launch(
            settings=self._settings,
            assignment=assignment,
            secret=self._secret,
            backend_is_set=BACKEND_VARIABLE in os.environ,
            scratch=after.scratch if after else str(scratch.name_in(self._home)),
            temporary=self.temporary[-1],
        )

"""Putting the files that `tempfile` names at random where the agent can remove them after a kill."""

import sys
import tempfile
from pathlib import Path

from rerail.rundir import scratch
from rerail.session import call_site


def redirect(*, self_deleting: Path, other: Path) -> None:
    """`self_deleting` gets those that would be gone when the process exits, and `other` the rest, as of `mkdtemp`.

    `tempfile.gettempdir()` stays as it is: ranks and sessions may find each other's files there by name.
    """
    choose = tempfile._sanitize_params  # type: ignore[attr-defined]

    def choose_folder(prefix: object, suffix: object, parent: object) -> tuple[object, ...]:
        *names, chosen, kind = choose(prefix, suffix, parent)
        if parent is not None or chosen != str(other.parent):
            return *names, chosen, kind
        maker = sys._getframe(1)
        caller = call_site.caller(maker.f_back or maker, past=call_site.RERAIL)
        in_temporary_directory = caller.f_globals is vars(tempfile)
        deleted = in_temporary_directory or maker.f_locals.get("delete") or prefix == "__autograph_generated_file"
        return *names, str(scratch.made(self_deleting if deleted else other)), kind

    tempfile._sanitize_params = choose_folder  # type: ignore[attr-defined]

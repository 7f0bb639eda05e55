"""Collecting the files that `tempfile` names at random in one folder."""

import tempfile
from pathlib import Path
from typing import Any


def redirect(folder: Path) -> None:
    """`tempfile.gettempdir()` stays as it is: ranks and sessions may find each other's files there by name."""
    choose = tempfile._sanitize_params  # type: ignore[attr-defined]

    def choose_folder(prefix: Any, suffix: Any, parent: Any) -> Any:
        *names, chosen, kind = choose(prefix, suffix, parent)
        return *names, str(folder) if parent is None and chosen == str(folder.parent) else chosen, kind

    tempfile._sanitize_params = choose_folder  # type: ignore[attr-defined]

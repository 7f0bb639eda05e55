"""Which line of which .gitignore ignores a file."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from rerail_cli import documents


@dataclass(frozen=True)
class Rule:
    """One line of a .gitignore."""

    file: Path
    line: int
    pattern: GitIgnoreSpecPattern
    folders_only: bool

    def matches(self, name: str, *, is_folder: bool) -> bool:
        """`name` is the path from the folder of the .gitignore on."""
        found = self.pattern.match_file(name) if is_folder or not self.folders_only else None
        # The pattern's one group is set where it has matched a folder above the path, which is judged by itself.
        return found is not None and not any(found.match.groups())


class Gitignore:
    """The rules for what lies in `home`: its own, its subfolders', and those above it up to the repository's root."""

    def __init__(self, home: Path) -> None:
        self._top = next((folder for folder in (home, *home.parents) if (folder / ".git").exists()), home)
        self._rules_in = functools.cache(lambda folder: list(_rules(folder / ".gitignore")))

    def rule_against(self, path: Path) -> Rule | None:
        """As in git, the nearest file's last matching line decides. The folders above `path` are not judged."""
        is_folder, name = os.path.isdir(path), path.name
        for folder in path.parents[: len(path.parts) - len(self._top.parts)]:
            for rule in reversed(self._rules_in(folder)):
                if rule.matches(name, is_folder=is_folder):
                    return rule if rule.pattern.include else None
            name = f"{folder.name}/{name}"
        return None


def _rules(file: Path) -> Iterator[Rule]:
    lines = documents.text_of(file.read_bytes()).splitlines() if file.is_file() else []
    for number, line in enumerate(lines, 1):
        folders_only = line.rstrip().endswith("/")
        with contextlib.suppress(ValueError):  # for git too, a malformed pattern matches nothing
            yield Rule(file, number, GitIgnoreSpecPattern(line.rstrip()[:-1] if folders_only else line), folders_only)

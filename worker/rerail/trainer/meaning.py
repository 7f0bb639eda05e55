"""Whether `model.fit` is taken over in a run."""

import ast
import contextlib
import sys
from pathlib import Path

from rerail.rundir.records import SessionRecord
from rerail.session import call_site
from rerail.session.identity import Session

_OWN_CALLS = {"fit", "evaluate", "batches"}


def takes_over(session: Session, head: SessionRecord | None) -> bool:
    """Whether `model.fit` is taken over. A run keeps the choice of `head`, its session before, since that decides how
    stages are counted. A new run follows the option, or else the script."""
    asked = session.settings.take_over
    if head is None or head.code is None:  # the record of a fresh start has no code
        return not _script_trains_by_rerail() if asked is None else asked
    if asked not in (None, head.take_over):
        was = "taken over" if head.take_over else "local to each worker"
        message = f"model.fit stays {was}, as when this run began: start again with `rerail run --fresh` to change that"
        session.announce("Edited", message)
    return head.take_over


def _script_trains_by_rerail() -> bool:
    """Whether the script uses rerail's `fit`, `evaluate` or `batches`: by the names that it has asked for so far, and
    by the source of its main file and of its modules that have imported rerail."""
    rerail, files = sys.modules["rerail"], []
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        is_own = isinstance(file := names.get("__file__"), str) and call_site.is_in_scripts_folder(file)
        if is_own and (name == "__main__" or any(value is rerail for value in list(names.values()))):
            files.append(str(file))
    return bool(_OWN_CALLS & rerail.names_used.union(*map(_names_in, files)))


def _names_in(path: str) -> set[str]:
    """The names of rerail's that a file uses."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        nodes += ast.walk(ast.parse(Path(path).read_bytes()))
    imported = [name for node in nodes if isinstance(node, ast.Import) for name in node.names if name.name == "rerail"]
    aliases = {alias.asname or alias.name for alias in imported}
    names = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases
    }
    return names | {
        name.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module == "rerail"
        for name in node.names
    }

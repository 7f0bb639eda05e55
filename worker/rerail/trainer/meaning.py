"""Whether `model.fit` is taken over in a run."""

import ast
import contextlib
import sys
from pathlib import Path

from rerail.rundir.records import SessionRecord
from rerail.session.identity import Session


def takes_over(session: Session, head: SessionRecord | None) -> bool:
    """As in the session before, `head`, whose stages were counted so. Or as asked, or as the script suggests."""
    asked = session.settings.take_over
    if head is None or head.code is None:  # the record of a fresh start has no code
        return not _script_imports_rerail() if asked is None else asked
    if asked not in (None, head.take_over):
        was = "taken over" if head.take_over else "local to each worker"
        message = f"model.fit stays {was}, as when this run began: start again with `rerail run --fresh` to change that"
        session.announce("Edited", message)
    return head.take_over


def _script_imports_rerail() -> bool:
    """The trainer has imported it already, so it is the script's text and its modules' names that tell."""
    rerail = sys.modules["rerail"]
    modules = [it for name, it in list(sys.modules.items()) if name.partition(".")[0] != "rerail"]
    held = (value for module in modules if _is_the_scripts(module) for value in list(vars(module).values()))
    return bool(rerail.names_used) or "rerail" in _imported_by_main() or any(it is rerail for it in held)


def _is_the_scripts(module: object) -> bool:
    name = getattr(module, "__dict__", {}).get("__package__", "tensorflow") or ""
    return name.partition(".")[0] not in ("rerail", "tensorflow", "keras", "tf_keras")


def _imported_by_main() -> set[str]:
    """Also on lines that have not run yet."""
    names: list[str] = []
    with contextlib.suppress(AttributeError, OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(sys.modules["__main__"].__file__ or "").read_bytes())):
            if isinstance(node, ast.Import):
                names += [it.name for it in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.append(node.module or "")
    return {it.partition(".")[0] for it in names}

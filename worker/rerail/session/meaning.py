"""Whether a script was written for rerail, so that its `model.fit` is meant to stay Keras's."""

import ast
import contextlib
import sys
from pathlib import Path

from rerail.session import call_site

_OWN_CALLS = {"fit", "evaluate", "batches"}


def script_trains_by_rerail() -> bool:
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

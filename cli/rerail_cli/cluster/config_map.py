"""A script and what it needs, as a ConfigMap's content."""

import ast
import base64
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rerail.errors import RerailError
from rerail_cli.output import size
from rerail_controller.kubernetes.manifests import FOLDER_SEPARATOR, Object

LIMIT = 1_000_000
"""Kubernetes allows 1 MiB."""
_ENTRIES = ("__main__.py", "main.py", "train.py")


def entry_of(folder: Path) -> Path:
    scripts = sorted(folder.glob("*.py"))
    named = [folder / name for name in _ENTRIES if (folder / name).is_file()]
    if not named and len(scripts) != 1:
        raise RerailError(f"{folder} has none of {', '.join(_ENTRIES)}: name the script, and add --folder {folder}")
    return (named or scripts)[0]


def whole(folder: Path) -> Iterator[Path]:
    """Without what is hidden, compiled, an environment or a run directory."""
    for parent, folders, files in os.walk(folder):
        marks = ("pyvenv.cfg", ".lock")
        folders[:] = [
            name
            for name in folders
            if not (
                name.startswith(".") or name == "__pycache__" or any(Path(parent, name, it).exists() for it in marks)
            )
        ]
        yield from (Path(parent, name) for name in files if not name.startswith(".") and Path(parent, name).is_file())


def needed_by(script: Path, args: Sequence[str]) -> set[Path]:
    """The script, the modules beside it that it imports, and the files that it or an argument names."""
    named = (_mentioned(ast.Constant(word.rpartition("=")[2]), script.parent) for word in args)
    found, waiting = {script, *(it for each in named for it in each)}, [script]
    while waiting:
        source = waiting.pop()
        try:
            tree = ast.parse(source.read_bytes(), source)
        except (SyntaxError, ValueError) as error:
            raise RerailError(f"{source} is not valid Python: {error}") from None
        for path in {it for node in ast.walk(tree) for it in _mentioned(node, script.parent)} - found:
            found.add(path)
            if path.suffix == ".py":
                waiting.append(path)
    return found


def _mentioned(node: ast.AST, home: Path) -> Iterator[Path]:
    modules = [it.name for it in node.names] if isinstance(node, ast.Import) else []
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        modules = [node.module]
    for name in (module.partition(".")[0] for module in modules):
        if (home / f"{name}.py").is_file():
            yield home / f"{name}.py"
        elif any((home / name).glob("*.py")):
            yield from whole(home / name)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        # Never a hidden file, such as .env: a ConfigMap is no place for secrets.
        plain = re.fullmatch(r"(\w[\w.-]*/)*\w[\w.-]*", node.value)
        with contextlib.suppress(OSError):
            if plain and (home / node.value).is_file():
                yield home / node.value


def allowed_name(name: str) -> str:
    return ".".join(re.sub(r"[^\w-]", "_", part, flags=re.ASCII) for part in name.split(".") if part)


def pack(files: dict[str, Path]) -> Object:
    """`files` maps each path in the pod's code folder to its source."""
    for name in files:
        if not re.fullmatch(r"([\w-]+\.)*[\w-]+(/([\w-]+\.)*[\w-]+)*", name, re.ASCII) or len(name) > 200:
            raise RerailError(f"a ConfigMap cannot hold a file named {name!r}: use letters, digits, '_', '-' and '.'")
    sizes = {name: path.stat().st_size + len(name) for name, path in files.items()}
    if sum(sizes.values()) > LIMIT:
        largest = ", ".join(f"{name} {size(sizes[name])}" for name in sorted(sizes, key=lambda it: -sizes[it])[:3])
        raise RerailError(
            f"the code takes {size(sum(sizes.values()))} ({largest}) and a ConfigMap holds {size(LIMIT)}: put data on "
            "a volume with --template, or build an image FROM the worker's with the code in it and apply a TrainingJob"
        )
    content: Object = {"data": {}, "binaryData": {}}
    for name, path in sorted(files.items()):
        key, data = name.replace("/", FOLDER_SEPARATOR), path.read_bytes()
        try:
            content["data"][key] = data.decode()
        except UnicodeDecodeError:
            content["binaryData"][key] = base64.b64encode(data).decode()
    return {key: value for key, value in content.items() if value}

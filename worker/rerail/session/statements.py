"""What a file's source says of a frame: the statement that it is at, and the loops around that."""

import ast
import collections
import contextlib
import functools
import inspect
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.cache
def _tree(file: str) -> ast.Module:
    """A file is read once, since it may be edited during the run."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(Path(file).read_bytes())
    return ast.Module([], [])


@functools.cache
def checksums(file: str) -> dict[ast.AST, int]:
    """One for each statement, which an edit of other statements does not change. Manifests store them."""
    found: dict[ast.AST, int] = {}
    seen = collections.Counter[str]()

    def visit(node: ast.AST, scope: str) -> None:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.stmt):
            parts = [part for part in children if isinstance(part, (ast.expr, ast.withitem))]
            seen[text := scope + "".join(map(ast.unparse, parts))] += 1
            found[node] = zlib.crc32(f"{text} {seen[text]}".encode(errors="replace"))
        for child in children:
            if not isinstance(child, ast.expr):
                visit(child, f"{scope}{getattr(node, 'name', '')}." if isinstance(node, _SCOPES) else scope)

    visit(_tree(file), "")
    return found


def checksum_at(frame: FrameType) -> int | None:
    """That of the innermost statement around the frame's instruction, if the source has one."""
    around = [node for node in _path_to(frame) if isinstance(node, ast.stmt)]
    return checksums(frame.f_code.co_filename)[around[-1]] if around else None


def _path_to(frame: FrameType) -> list[ast.AST]:
    """The nodes around the frame's instruction, from the outside in."""
    at = inspect.getframeinfo(frame, context=0).positions
    point = (at and at.lineno) or 0, (at and at.col_offset) or 0

    def below(node: ast.AST) -> list[ast.AST]:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, (ast.stmt, ast.expr)):
                if found := below(child):
                    return found
            elif (child.lineno, child.col_offset) <= point < (child.end_lineno, child.end_col_offset):
                return [child, *below(child)]
        return []

    return below(_tree(frame.f_code.co_filename))


def rounds(frame: FrameType) -> Iterator[list[object]]:
    """For each loop around the frame's instruction, the values that tell its rounds apart."""
    path, names = _path_to(frame), frame.f_locals

    def values(*nodes: ast.AST) -> list[object]:
        used = [part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)]
        return [names[name] for name in used if name in names]

    own = path[max((index for index, enclosing in enumerate(path) if isinstance(enclosing, _SCOPES)), default=0) :]
    for node, inner in zip(own, [*own[1:], None], strict=False):
        if isinstance(node, ast.For) and inner in node.body:
            yield values(node.target)
        elif isinstance(node, _COMPREHENSIONS) and (found := values(*(clause.target for clause in node.generators))):
            yield found
        elif isinstance(node, ast.While) and inner in node.body:
            # Not its limit, which an edit may raise, nor a float, which may be a time.
            test = node.test.left if isinstance(node.test, ast.Compare) else node.test
            yield [value for value in values(test) if type(value) in (int, str, list)]
        elif isinstance(node, ast.stmt) and not hasattr(node, "body") and _maps(node):
            yield []


def _maps(statement: ast.stmt) -> bool:
    """Whether it calls the built-in `map`, which is a loop with no variable."""
    return any(isinstance(node, ast.Call) and getattr(node.func, "id", None) == "map" for node in ast.walk(statement))

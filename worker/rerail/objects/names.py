"""The variables outside an object that its code names: globals, those of enclosing functions, and the attributes
that the script has given to a model, a layer, an optimizer or a function."""

import collections
import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from rerail.frameworks import adapters, variables
from rerail.objects import reach

_GLOBAL_OPS = "LOAD_GLOBAL", "STORE_GLOBAL"
_ATTRIBUTE_OPS = "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"
_BY_COMPUTED_NAME = {"getattr", "setattr", "vars", "__dict__", "__setattr__"}
_COLLECTIONS, _MOST_ITEMS = (list, tuple, dict), 100
_SET_BY_THE_LOOP = "history", "stop_training", "stop_evaluating", "stop_predicting"


class Names:
    """They are found without running any code, also in the functions and classes that these name in turn.

    Each is known as `module:name`, as `function:name`, or as `holder/number:name`.
    """

    def __init__(self, holders: Iterable[object], parts: Iterable[object] = ()) -> None:
        """`parts` are the model's, which the code may reach in any way, as through `self.model`."""
        self._globals: dict[str, tuple[dict[str, Any], str]] = {}
        self._cells: dict[str, types.CellType] = {}
        self._fixed: dict[str, object] = {}
        """Objects that a function is tied to: its default arguments, or a bound method's instance."""
        self.used: list[object] = []
        """The values that these had, and those of the attributes that the code names on the script's classes."""
        self._attributes: set[str] = set()
        self._computes_names = False
        """Whether the code may reach an attribute without naming it, as by `setattr`."""
        parts = [part for part in parts if not variables.is_variable(part)]
        seen, left = dict[int, object](), list(holders)
        while left:
            for thing in left:
                if id(thing) not in seen:
                    seen[id(thing)] = thing
                    left += self._enter(thing) if type(thing) is types.FunctionType else self._code_in(thing)
            left = [method for method in self._methods_of(parts) if id(method) not in seen]
        self._spaces = _spaces([*parts, *filter(_takes_attributes, seen.values())])

    def values(self) -> dict[str, object]:
        found = {path: space[name] for path, (space, name) in self._globals.items() if name in space}
        for start, holder in self._spaces.items():
            for name, value in sorted(vars(holder).copy().items()):
                is_named = name in self._attributes or (self._computes_names and _may_be_computed(name, value))
                if is_named and not _is_the_librarys(cast(type, type(holder)), name):
                    found[f"{start}:{name}"] = value
        for path, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                found[path] = cell.cell_contents
        return {path: value for path, value in (found | self._fixed).items() if not isinstance(value, types.ModuleType)}

    def put(self, path: str, value: object) -> None:
        if path in self._globals:
            space, name = self._globals[path]
            space[name] = value
        elif path in self._cells:
            self._cells[path].cell_contents = value
        elif (start := path.rpartition(":")[0]) in self._spaces:
            vars(self._spaces[start])[path.rpartition(":")[2]] = value

    def _methods_of(self, parts: Iterable[object]) -> Iterator[object]:
        """Those that the script has added to the parts' classes, and that the code names."""
        for kind in filter(reach.is_the_scripts, dict.fromkeys(map(type, parts))):
            for name in sorted(self._attributes):
                bases = [base for base in kind.__mro__ if name in vars(base)]
                if bases and all(map(reach.is_the_scripts, bases)):
                    yield vars(bases[0])[name]

    def _enter(self, function: types.FunctionType) -> Iterator[object]:
        """Notes what a function names, and gives the present values."""
        yield getattr(function, "__wrapped__", None)
        if not reach.is_the_scripts(function):
            return
        code, used = function.__code__, []
        self._attributes.update(name for name in _names_in(code, *_ATTRIBUTE_OPS) if not name.startswith("__"))
        self._computes_names |= not _BY_COMPUTED_NAME.isdisjoint(_names_in(code, *_GLOBAL_OPS, *_ATTRIBUTE_OPS))
        for name in _names_in(code, *_GLOBAL_OPS):
            used.append(self._note_global(function.__globals__, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not any(cell is known for known in self._cells.values()):
                self._cells[self._free_path(code.co_qualname, name)] = cell
            with contextlib.suppress(ValueError):
                used.append(cell.cell_contents)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            used.append(self._note_fixed(code.co_qualname, default))
        for holder in [value for value in used if _is_the_scripts_namespace(value)]:
            names = _names_in(code, *_ATTRIBUTE_OPS)
            if isinstance(holder, type):
                used += [inspect.getattr_static(holder, name, None) for name in names]
            else:
                used += [self._note_global(vars(holder), name) for name in names if name in vars(holder)]
        self.used += used
        yield from used

    def _code_in(self, thing: Any) -> Iterator[object]:
        kind = type(thing)
        if kind is types.MethodType:
            yield from (thing.__func__, self._note_fixed(thing.__func__.__name__, thing.__self__))
        elif kind is functools.partial:
            yield thing.func
            yield from (self._note_fixed("partial", value) for value in (*thing.args, *thing.keywords.values()))
        elif kind in (staticmethod, classmethod, property):
            yield thing.fget if kind is property else thing.__func__
        elif issubclass(kind, type):
            for base in filter(reach.is_the_scripts, thing.__mro__):
                yield from (value for name, value in list(vars(base).items()) if name != "__init__")
        elif reach.has_hooks_or_state(thing):
            yield kind
            for value in list(vars(thing).values()):
                if type(value) in _COLLECTIONS or callable(value) or reach.has_hooks_or_state(value):
                    yield value
        elif kind in _COLLECTIONS and len(thing) <= _MOST_ITEMS:
            items, callbacks = list(thing.values() if kind is dict else thing), adapters.classes("callbacks.Callback")
            yield from (item for item in items if callable(item) or issubclass(type(item), callbacks))
        elif callable(thing):  # such as a `tf.function`
            yield inspect.getattr_static(thing, "__wrapped__", None)

    def _note_global(self, space: dict[str, Any], name: str) -> object:
        self._globals[_path(space.get("__name__", ""), name)] = space, name
        return space.get(name)

    def _note_fixed(self, scope: str, value: object) -> object:
        if not isinstance(value, (type(None), bool, int, float, str)):
            self._fixed[self._free_path(scope, "argument")] = value
        return value

    def _free_path(self, scope: str, name: str) -> str:
        """Closures that one function has made share their names."""
        path = _path(scope, name)
        while path in self._cells or path in self._fixed:
            path += "'"
        return path


def _may_be_computed(name: str, value: object) -> bool:
    """Keras keeps a layer's structure in private attributes, some of which it sets by computed names itself."""
    return not name.startswith("_") or isinstance(value, (int, float, str, np.generic, np.ndarray))


def _takes_attributes(thing: Any) -> bool:
    if type(thing) is types.FunctionType:
        return reach.is_the_scripts(thing)
    return issubclass(type(thing), adapters.classes("layers.Layer"))


def _spaces(holders: Iterable[Any]) -> dict[str, Any]:
    """Each once, by what the paths of its attributes begin with."""
    counts, found = collections.Counter[str](), {}
    for holder in {id(holder): holder for holder in holders if hasattr(holder, "__dict__")}.values():
        title = (holder if type(holder) is types.FunctionType else type(holder)).__name__
        found[f"{title}/{counts[title]}"] = holder
        counts[title] += 1
    return found


@functools.cache
def _is_the_librarys(kind: type, name: str) -> bool:
    """Whether Keras itself sets an attribute of this name, as it does a model's `optimizer`."""
    bases = [base for base in kind.__mro__ if not reach.is_the_scripts(base)]
    members = (member for base in bases for member in list(vars(base).values()))
    methods = (member.fset if type(member) is property else member for member in members)
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if type(each) is types.FunctionType)
    return name in _SET_BY_THE_LOOP or any(
        code and name in code.co_names and name in _names_in(code, "STORE_ATTR") for code in codes
    )


def _is_the_scripts_namespace(value: Any) -> bool:
    return issubclass(type(value), (type, types.ModuleType)) and reach.is_the_scripts(value)


@functools.cache
def _names_in(code: types.CodeType, *ops: str) -> tuple[str, ...]:
    used = (line.argval for line in dis.get_instructions(code) if line.opname in ops)
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return *used, *(name for inner in nested for name in _names_in(inner, *ops))


def _path(scope: str, name: str) -> str:
    return f"{scope.replace('.<locals>', '').replace('.', '/')}:{name}"

"""The objects in which a walk finds state, and reading and setting their attributes."""

import argparse
import collections
import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from rerail.frameworks import adapters, keras_callbacks
from rerail.objects import digests, own_checkpoints, randomness, reach
from rerail.objects.lost import Lost
from rerail.objects.names import Names
from rerail.objects.values import OpenFile, is_buffer

WHOLE = "get_state()"
"""Stands for all the attributes of an object that says for itself what its state is."""
_DEPTH, _MOST_ITEMS = 4, 100
_ABSTRACT = "abc", "collections.abc", "typing"

IsEntered = Callable[[object], bool]


def within(root: object, is_entered: IsEntered) -> dict[str, object]:
    """An object, its classes and the objects that it holds, by what their attributes' paths begin with."""
    seen: set[int] = set()

    def visit(start: str, thing: object, left: int) -> Iterator[tuple[str, object]]:
        for path, owner in _with_classes(start, thing).items():
            if id(owner) not in seen:
                seen.add(id(owner))
                yield path, owner
                for name, value in held_by(owner).items() if left and not has_own_way(owner) else ():
                    for key, item in _items(name, value):
                        if is_entered(item):
                            yield from visit(f"{path}{key}.", item, left - 1)

    return dict(visit("", root, _DEPTH))


def functions_in(found: dict[str, object]) -> dict[str, object]:
    """The methods that these owners have from the script's classes, and the functions that they hold, by name."""
    functions: dict[str, object] = {}
    for start, owner in found.items():
        for kind in filter(reach.is_the_scripts, type(owner).__mro__[::-1]):
            own = {name: member for name, member in vars(kind).items() if type(member) is types.FunctionType}
            functions |= {f"{start}{name}()": types.MethodType(member, owner) for name, member in own.items()}
        items = (item for pair in ({} if has_own_way(owner) else held_by(owner)).items() for item in _items(*pair))
        functions |= {f"{start}{key}()": item for key, item in items if is_function(item)}
    return functions


def is_function(value: object) -> bool:
    return type(value) in (types.FunctionType, types.MethodType)


def _items(name: str, value: object) -> list[tuple[str, object]]:
    """The attribute itself, or what it holds if it is a short collection."""
    if not isinstance(value, (list, tuple, dict)) or len(value) > _MOST_ITEMS:
        return [(name, value)]
    items = list(value.items()) if isinstance(value, dict) else enumerate(value)
    named = {f"{name}.{key if isinstance(key, (str, int)) else place}": item for place, (key, item) in enumerate(items)}
    return list(_without_proxies(named).items())


def _without_proxies(held: dict[str, object]) -> dict[str, object]:
    """A dead one raises at any look."""
    return {name: value for name, value in held.items() if type(value) not in weakref.ProxyTypes}


def _with_classes(start: str, thing: object) -> dict[str, object]:
    paths = {start: thing}
    for kind in (
        () if has_own_way(thing) or isinstance(thing, Names) else filter(reach.is_the_scripts, type(thing).__mro__)
    ):
        name = kind.__name__
        while f"{start}{name}." in paths:  # a base class may have its subclass's name
            name += "'"
        paths[f"{start}{name}."] = kind
    return paths


def has_own_way(owner: object) -> bool:
    kind = type(owner)
    has_methods = not isinstance(owner, type) and hasattr(kind, "get_state") and hasattr(kind, "set_state")
    return has_methods or kind in own_checkpoints.KINDS


def _is_plain_object(value: object) -> bool:
    kind = type(value)
    known = kind in (types.SimpleNamespace, argparse.Namespace) or reach.is_the_scripts(kind)
    return known and hasattr(value, "__dict__") and not hasattr(kind, "__members__")  # an enum's are constants


def _slots(kind: type) -> dict[str, Any]:
    """The descriptors of the attributes that the script's classes keep outside an instance's `__dict__`."""
    bases = [base for base in kind.__mro__[::-1] if "__slots__" in vars(base) and reach.is_the_scripts(base)]
    pairs = (pair for base in bases for pair in list(vars(base).items()))
    return {name: slot for name, slot in pairs if type(slot) is types.MemberDescriptorType}


def is_part_of_an_input(value: object) -> bool:
    if isinstance(value, (*digests.CONTAINERS, type)) or digests.is_part_of_training(value):
        return False
    makes_batches = str(type(value).__module__).startswith(("torch.utils.data", "keras.", "tf_keras."))
    return _is_plain_object(value) or (makes_batches and hasattr(value, "__dict__"))


def is_part_of_a_callback(value: object) -> bool:
    """Another callback, or a plain object or class of the script's. A PyDataset or the like is saved as an input."""
    if isinstance(value, type):
        return reach.is_the_scripts(value) and not hasattr(value, "__members__")
    if isinstance(value, adapters.classes("callbacks.Callback")) or type(value) in own_checkpoints.KINDS:
        return True
    kind = type(value)
    if not (_is_plain_object(value) or _slots(kind)) or digests.is_part_of_training(value):
        return False
    has_items = any(hasattr(kind, name) for name in ("__getitem__", "__iter__"))
    is_all_own = all(reach.is_the_scripts(base) or base.__module__ in _ABSTRACT for base in kind.__mro__[:-1])
    return is_all_own or not has_items


def held_by(owner: Any) -> dict[str, object]:
    if isinstance(owner, Names):
        return _without_proxies(owner.values())
    if has_own_way(owner):
        return {WHOLE: own_checkpoints.state_of(owner) if type(owner) in own_checkpoints.KINDS else owner.get_state()}
    held = getattr(owner, "__dict__", {}).copy()
    if isinstance(owner, type):
        data = {name: value for name, value in held.items() if _is_data(value)}
        return {name: value for name, value in data.items() if not (name.startswith("_") and name.endswith("_"))}
    found = {name: value for name, value in held.items() if isinstance(name, str) and "." not in name}
    for name, slot in _slots(type(owner)).items():
        with contextlib.suppress(AttributeError):  # it has no value yet
            found[name] = slot.__get__(owner)
    return keras_callbacks.kept(owner, _without_proxies(found))


def _is_data(attribute: object) -> bool:
    return not hasattr(type(attribute), "__get__")


def put(owner: Any, name: str, value: object) -> None:
    """Past any `__setattr__` or property of an instance's."""
    if isinstance(owner, Names):
        owner.put(name, value)
    elif type(owner) in own_checkpoints.KINDS:
        own_checkpoints.set_state(owner, cast(Any, value))
    elif name == WHOLE:
        owner.set_state(value)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif slot := _slots(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def refilled(held: Any, value: Any) -> Any:
    """`held` with the contents of `value`, since the script may hold it too. `value` itself where that cannot be."""
    if isinstance(value, OpenFile):
        return held if (now := OpenFile.of(held)) and now[:2] == value[:2] else _reopened(value)
    if not isinstance(held, type(value)) or held is value:
        return value
    if isinstance(held, list):
        held[:] = [*map(_refilled_item, held, value), *value[len(held) :]]
        own_checkpoints.keep_savable(held)
    elif isinstance(held, dict):
        items = {key: _refilled_item(held.get(key), item) for key, item in value.items()}
        for key in list(held):  # TensorFlow takes `clear` for a change behind the back of a layer's dict
            del held[key]
        for key, item in items.items():
            held[key] = item
    elif isinstance(held, (set, collections.deque)):
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(value)
    elif isinstance(held, np.ndarray) and (held.shape, held.dtype) == (value.shape, value.dtype):
        if held.flags.writeable:
            held[...] = value
    elif is_buffer(held):
        held.seek(0)
        held.truncate()
        held.write(value.getvalue())
        held.seek(value.tell())
    elif randomness.is_generator(held):
        randomness.set_state(held, randomness.state_of(value))
    elif digests.is_table(held) and held.ndim == 2:
        held.__init__(value)
    elif _is_plain_object(held) and not isinstance(held, tuple):
        vars(held).update(vars(value))
    else:
        return value
    return held


def _refilled_item(held: object, value: object) -> object:
    is_refilled = _is_plain_object(held) and not digests.is_part_of_training(held)
    return refilled(held, value) if is_refilled else with_default(held, value)


def with_default(held: object, value: object) -> object:
    """A `defaultdict` is saved without a function of the script's, so it takes that of the one that it replaces."""
    if isinstance(held, collections.defaultdict) and type(value) is dict:
        return collections.defaultdict(held.default_factory, value)
    return value


def _reopened(file: OpenFile) -> object:
    if file.is_compressed:
        return Lost(
            f"the run cannot go on, because the compressed file {file.path} was opened in mid-training and cannot be "
            "continued: open it before `fit`, in `on_train_begin`, or for each write"
        )
    return open(file.path, "a", 1, file.encoding, newline="") if file.encoding else open(file.path, "ab")

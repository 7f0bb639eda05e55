"""What a callback or an input holds at any depth, and of what kind each thing is. None of its code is run."""

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator

from rerail.frameworks import adapters, variables
from rerail.objects import digests
from rerail.session import call_site

_DEPTH, _WIDTH, _MOST = 6, 100, 10_000


def within(roots: Iterable[object]) -> Iterator[object]:
    """These and all that they hold, the nearest first. Of a long collection, only the first items are looked into."""
    queue, seen = collections.deque((root, _DEPTH) for root in roots), set[int]()
    while queue and len(seen) < _MOST:
        thing, depth = queue.popleft()
        if id(thing) not in seen and type(thing) not in weakref.ProxyTypes:  # a dead one raises at any look
            seen.add(id(thing))
            yield thing
            queue.extend((inner, depth - 1) for inner in (_held(thing) if depth else ()))


def _held(thing: object) -> Iterable[object]:
    if isinstance(thing, (list, tuple, dict)):
        return list(itertools.islice(thing.values() if isinstance(thing, dict) else thing, _WIDTH))
    if isinstance(thing, types.MethodType):
        return [thing.__self__]
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, (types.ModuleType, type)) or digests.is_part_of_training(thing):
        return ()
    return list(getattr(thing, "__dict__", {}).values())


def is_changed_by_training(thing: object) -> bool:
    """A step or a hook may change it at any time, and no look at its attributes would show that."""
    if variables.is_variable(thing):
        return True
    if isinstance(thing, type) or not digests.is_part_of_training(thing):
        return False
    return (
        isinstance(thing, adapters.classes("callbacks.Callback"))
        or any(hasattr(type(thing), name) for name in ("train_step", "apply_gradients", "update_state"))
        or bool(getattr(thing, "trainable_weights", None))
    )


def has_hooks_or_state(thing: object) -> bool:
    """Whether it is a callback, or an object of the script's other than a layer or the like."""
    if type(thing) in weakref.ProxyTypes or not hasattr(thing, "__dict__") or isinstance(thing, types.ModuleType):
        return False
    is_callback = isinstance(thing, adapters.classes("callbacks.Callback"))
    return is_callback or (is_the_scripts(type(thing)) and not digests.is_part_of_training(thing))


def is_the_scripts(thing: type | types.FunctionType | types.ModuleType) -> bool:
    """A library's objects hold locks, handles and caches, which must not be set from outside."""
    return call_site.author_of(thing) == "script"

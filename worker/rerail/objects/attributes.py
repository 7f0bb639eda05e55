"""The state of a callback or an input: what has changed in its attributes since `fit` was called.

What has not changed is not saved, so the data itself stays out of checkpoints and arguments can be edited.
"""

import copy
import itertools
import types
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from rerail.objects import bulk, digests, iterators, owners, randomness, reach, values
from rerail.objects.names import Names
from rerail.objects.owners import WHOLE, refilled
from rerail.objects.values import OpenFile

_GENERATOR = "random generator "
_EDITABLE = np.ndarray, list, dict, set
_REFERENCE = "the object that was first at"


class Changes(NamedTuple):
    """Both are by an attribute's path, such as `sampler.epoch`."""

    saved: dict[str, tuple[Any, bool]]
    """Each value, and whether it is still the object that it was at first."""
    unsaved: dict[str, int]
    """The checksums of values that are too large, or of a class that cannot be saved."""


class _First(NamedTuple):
    value: Any
    digest: digests.Digest
    duplicate: Any
    can_return: bool


class Attributes:
    """Those of an object, of the script's own objects inside it, and of their classes.

    An object that has `get_state` and `set_state` says for itself what its state is.
    """

    def __init__(self, root: Any, *, known: Sequence[object] | None = None) -> None:
        """A callback is given the objects that `values.encode` is to know. An input is not, and of its changes only
        plain values of a limited size are saved, since its hooks can be called again."""
        self.root, self._known = root, known
        self._is_entered = owners.is_part_of_an_input if known is None else owners.is_part_of_a_callback
        self._generators: dict[str, object] = {}
        """Those that are deeper, as in a list of transforms or a library's object. They are restored in place."""
        self._referents = {} if known is None else self._find_referents()
        """An attribute that moves from one of these to another, as to a next phase, is saved as a reference."""
        self._first: dict[str, _First] = {}
        for path, (value, digest) in self._look().items():
            copied = path == WHOLE or (digest.plain and (known is None or digests.is_small(value)))
            self._first[path] = _First(value, digest, copy.deepcopy(value) if copied else None, copied)

    def _find_referents(self) -> dict[str, object]:
        """The owners, by what their paths begin with, and the functions that they have or name."""
        found = self.owners()
        named: list[Any] = [] if isinstance(self.root, Names) else self._named()
        functions = {f":{each.__qualname__}()": each for each in named if type(each) is types.FunctionType}
        return functions | owners.functions_in(found) | found

    def first(self, path: str) -> object:
        """The object that an attribute was at first, if any."""
        return self._first[path].value if path in self._first else None

    def owners(self) -> dict[str, object]:
        return owners.within(self.root, self._is_entered)

    def values(self) -> dict[str, object]:
        """An object that is looked into is there as its class's name."""
        return self._values(self.owners())[0]

    def _values(self, found: dict[str, object]) -> tuple[dict[str, object], dict[str, object]]:
        inner = set(map(id, found.values()))
        held = {start + name: value for start, owner in found.items() for name, value in owners.held_by(owner).items()}
        named = {path: type(value).__qualname__.encode() for path, value in held.items() if id(value) in inner}
        return self._generators | held | named, held

    def _look(self) -> dict[str, tuple[object, digests.Digest]]:
        """It finds the deeper generators again and again, since a hook may have made new ones."""
        self._generators = {}
        shown, held = self._values(self.owners())
        known = set(map(id, held.values()))
        roots = [] if owners.has_own_way(self.root) else held.values() if isinstance(self.root, Names) else [self.root]
        found = [own for own in filter(randomness.is_own_generator, reach.within(roots)) if id(own) not in known]
        self._generators = {f"{_GENERATOR}{number}": generator for number, generator in enumerate(found, 1)}
        shown = self._generators | shown
        return {path: (held.get(path, value), self._digest(value)) for path, value in shown.items()}

    def _digest(self, value: Any) -> digests.Digest:
        """An input's own iterators are brought to their places by reading it again."""
        if self._known is not None and iterators.is_followed(value):
            return digests.Digest(iterators.checksum(value), False)
        if self._known is not None and values.is_buffer(value):
            contents = value.getvalue()
            data = contents.encode(errors="replace") if isinstance(contents, str) else contents
            return digests.Digest(zlib.crc32(data), False)
        digest = digests.of(value)
        if large := bulk.within(value):
            return digest._replace(checksum=digests.of([digest.checksum, *map(bulk.checksum, large)]).checksum)
        return digest

    def changes(self) -> Changes:
        """The values are not copies."""
        moved = self._moved(looked := self._look())
        found = Changes({path: ((_REFERENCE, start), False) for path, start in moved.items()}, {})
        in_moved = tuple(f"{path}." for path in moved)
        for path, (value, digest) in looked.items():
            first = self._first.get(path)
            is_kept = path.endswith(WHOLE) or (digest.plain and path.startswith(in_moved))
            if path in moved or (first and first.digest == digest and not is_kept):
                continue
            if digest.plain or path == WHOLE or self.can_save(value := OpenFile.of(value) or value):
                found.saved[path] = value, bool(first and first.value is value)
            else:
                found.unsaved[path] = digest.checksum
        return found

    def changed_paths(self) -> list[str]:
        looked, first = self._look(), self._first
        changed = [path for path, (_, digest) in looked.items() if path not in first or first[path].digest != digest]
        return [*changed, *self._moved(looked)]

    def _moved(self, looked: dict[str, tuple[object, digests.Digest]]) -> dict[str, str]:
        """The attributes that have come to hold one of the referents, each with that one's name."""
        names = {_identity(referent): name for name, referent in self._referents.items()}
        held = {path: _identity(value) for path, (value, _) in looked.items()}
        return {path: names[now] for path, now in held.items() if now in names and now != _identity(self.first(path))}

    def can_save(self, value: object) -> bool:
        return self._known is not None and values.can_encode(value, self._known)

    def checksum(self) -> int:
        """Of what has changed and can be saved. It is the same in each process that holds the same."""
        saved = {path: value for path, (value, _) in self.changes().saved.items() if not isinstance(value, OpenFile)}
        return digests.of([[path, digests.of(_portable(value)).checksum] for path, value in saved.items()]).checksum

    def stamp(self) -> object:
        """Differs from an earlier one of this process if anything has changed.

        It is quicker than `changes`, and looks at the deeper generators that the last call of that has found.
        """
        return {path: digests.quick(value) for path, value in self.values().items()}

    def _named(self) -> list[object]:
        """What its methods, and the functions that it holds, use from outside the object."""
        held = (pair for owner in self.owners().values() for pair in list(getattr(owner, "__dict__", {}).items()))
        used = Names([type(self.root), *(value for name, value in held if name != "__init__")]).used
        return list({id(value): value for value in used}.values())

    def stamp_of_named_generators(self) -> list[int]:
        """Like `stamp`, for the random generators that it uses and does not hold."""
        held = set(map(id, reach.within([self.root])))
        named = filter(randomness.is_own_generator, reach.within(self._named()))
        return [digests.quick(generator) for generator in named if id(generator) not in held]

    def stamp_of_named(self) -> list[int]:
        """Like `stamp`, for the settings outside the object that it uses, such as a global that a callback sets."""
        return [digests.quick(value) for value in self._named() if digests.is_small(value)]

    def unstamped(self) -> list[object]:
        """The data that it holds or uses, and in which the stamps may miss a change."""
        held = [found for value in self.values().values() for found in bulk.within(value)]
        named = (each for each in reach.within(self._named()) if isinstance(each, _EDITABLE) or digests.is_table(each))
        return held + [value for value in named if not digests.is_small(value)]

    def follow_the_training(self) -> bool:
        """Whether it holds or uses something that a step or a callback changes unseen, such as a model."""
        return any(map(reach.is_changed_by_training, reach.within([self.root, *self._named()])))

    def undoer(self) -> Callable[[], None]:
        """A function that makes them as they are now, but for changes deep in a value that cannot be saved."""
        now = self.changes()
        saved = Changes(copy.deepcopy(now.saved), now.unsaved)
        instances = [owner for owner in self.owners().values() if not isinstance(owner, type)]
        held = [(owner, dict(vars(owner))) for owner in instances if not owners.has_own_way(owner)]
        plain = [value for path, value in self.values().items() if not path.endswith(WHOLE)]
        containers: list[tuple[Any, Any]] = [
            (value, copy.copy(value)) for value in plain if type(value) in (list, dict, set)
        ]

        def undo() -> None:
            for container, contents in containers:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            for owner, attributes in held:
                vars(owner).clear()
                vars(owner).update(attributes)
            self.restore(copy.deepcopy(saved))

        return undo

    def restore(
        self, wanted: Changes, left_alone: Collection[str] = (), *, is_last: bool = False, is_complete: bool = True
    ) -> list[str]:
        """Returns the paths of the attributes that are not as they were.

        An iterator cannot go back, so it is advanced only if no hook and no other restore follows.
        Unless `wanted` `is_complete`, what it lacks may have changed too, and so stays as the hooks have made it.
        """
        saved, lost = self._with_first_values(wanted) if is_complete else (wanted.saved, [])
        saved = {path: change for path, change in saved.items() if path not in left_alone}
        generators = {path: saved.pop(path)[0] for path in list(saved) if path.startswith(_GENERATOR)}
        # What is set at one depth may bring the objects whose attributes are set at the next.
        for _, paths in itertools.groupby(sorted(saved, key=_depth), _depth):
            found = self.owners()
            for path in paths:
                start, name = split(path)
                if start in found and (target := _target(saved[path][0])) is not None:
                    if target in self._referents:
                        owners.put(found[start], name, self._referents[target])
                elif start in found:
                    self._put(found[start], name, self._first.get(path), *saved[path])
        if any(bulk.within(value) for value, _ in saved.values()):
            bulk.forget()
        now: dict[str, Any] = self._look()
        for path, value in generators.items():
            if isinstance(held := self._generators.get(path), type(value)):
                refilled(held, value)
            elif path in wanted.saved:
                lost.append(path)
        for path, checksum in wanted.unsaved.items():
            value, digest = now.get(path, (None, None))
            can_advance = is_last and iterators.is_followed(value) and path not in left_alone
            # A stored checksum may have been taken of a sample alone.
            is_same = digest and checksum in (digest.checksum, digests.of(value).checksum)
            if not (digest and (is_same or (can_advance and iterators.advance(value, checksum)))):
                lost.append(path)
        return sorted(path for path in lost if path not in left_alone)

    def _with_first_values(self, wanted: Changes) -> tuple[dict[str, tuple[Any, bool]], list[str]]:
        """What hooks have changed in this session, and had not in the checkpoint's, goes back to what it was."""
        now, found = self.changes(), self.owners()
        saved, lost = dict(wanted.saved), []
        for path in {*now.saved, *now.unsaved} - {*wanted.saved, *wanted.unsaved}:
            first, (start, name) = self._first.get(path), split(path)
            if first and first.can_return:
                saved[path] = copy.deepcopy(first.duplicate), True
            elif first and path in now.saved and _target(now.saved[path][0]) is not None:
                saved[path] = first.value, True
            elif self._known is None and first:
                lost.append(path)
            elif self._known is None and path in now.saved and path not in self._generators:
                owner = found[start]
                delattr(owner, name) if isinstance(owner, type) else vars(owner).pop(name, None)
        return saved, lost

    @staticmethod
    def _put(owner: object, name: str, first: _First | None, value: object, in_place: bool) -> None:
        """What a hook has made again in this session is filled too, since it may have passed it on."""
        if name != WHOLE:
            held = owners.held_by(owner).get(name)
            if in_place and first:
                value = refilled(first.value, value)
            elif isinstance(value, OpenFile) or not (isinstance(held, np.ndarray) or (first and first.value is held)):
                value = refilled(held, value)
            else:
                value = owners.with_default(held, value)
        owners.put(owner, name, value)


def split(path: str) -> tuple[str, str]:
    """What begins the paths of an attribute's owner, and the attribute's name."""
    start, dot, name = path.rpartition(".")
    return start + dot, name


def _identity(value: object) -> object:
    """Each look at a method makes a new object."""
    return (id(value.__self__), id(value.__func__)) if type(value) is types.MethodType else id(value)


def _target(saved: object) -> str | None:
    """For a reference, its referent's name."""
    is_reference = type(saved) is tuple and len(saved) == 2 and type(saved[0]) is str and saved[0] == _REFERENCE
    return cast(tuple[str, str], saved)[1] if is_reference else None


def _portable(value: object) -> object:
    """A dict may have the ids of layers for keys."""
    return list(value.values()) if isinstance(value, dict) else value


def _depth(path: str) -> int:
    return path.count(".")

"""The states of a call's callbacks, and of the globals and enclosing variables that they and the inputs name."""

import collections
import io
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rerail.aliases import Json
from rerail.errors import RerailError
from rerail.frameworks import adapters, keras_callbacks
from rerail.frameworks.interfaces import Callback
from rerail.objects import attributes, digests, iterators, lost, owners, values
from rerail.objects.attributes import Attributes, Changes
from rerail.objects.names import Names
from rerail.objects.values import Arrays
from rerail.state import upgrades
from rerail.state.held_variables import HeldVariables

_NAMED = "named variables"
_MEND = "keep numbers, text and arrays there, make it in on_train_begin, or give its holder get_state and set_state"


class _Watched:
    """One callback, or the named variables."""

    def __init__(self, name: str, root: object, known: Sequence[object]) -> None:
        self._title = "the script's" if name == _NAMED else f"the callback {name.partition('/')[0]}'s"
        self.attributes, self._known, self._variables = Attributes(root, known=known), known, HeldVariables()
        self.of_the_input: set[str] = set()
        self.opened: dict[str, int] | None = None
        """What could not be saved when the opening hooks had run, which a resume runs again."""
        self.unsaved: list[str] = []
        self._opened_variables: set[str] = set()
        self._opened_gaps = collections.defaultdict[str, collections.Counter[int]](collections.Counter)

    def _of_the_script(self) -> dict[str, object]:
        """The attributes but for those that Keras's own callbacks keep for themselves."""
        found, history = self.attributes.owners(), adapters.classes("callbacks.History")
        return {
            start + name: value
            for start, owner in found.items()
            if isinstance(owner, history) or not adapters.is_built_in(type(owner))
            for name, value in owners.held_by(owner).items()
        }

    def begin(self, saved_elsewhere: set[int]) -> None:
        self._variables.begin(self._of_the_script(), saved_elsewhere)

    def note_drawn_by_input(self) -> None:
        self._variables.note_input_resumed(self._of_the_script())

    def note_opened(self) -> None:
        if self.opened is None:
            self.opened = self.attributes.changes().unsaved
            self._opened_variables = self._variables.paths(held := self._of_the_script())
            for path, value in held.items():
                if type(value) in (list, tuple, dict) and digests.is_small(value):
                    self._opened_gaps[path] = lost.gaps_in(lost.with_gaps(value, self.attributes.can_save))

    def capture(self, arrays: Arrays) -> Json:
        if owners.has_own_way(root := self.attributes.root):
            return values.encode(root.get_state(), arrays, self._known)
        (saved, unsaved), held = self.attributes.changes(), self._of_the_script()
        can_save = self.attributes.can_save
        with_variables = {path: unsaved[path] for path in unsaved if HeldVariables.are_in(held.get(path))}
        mixed = {path: checksum for path, checksum in with_variables.items() if lost.has_data(held[path], can_save)}
        unsaved = {path: unsaved[path] for path in unsaved if path in held and path not in with_variables}
        opened = self.opened or {}
        late = [
            path
            for path, checksum in unsaved.items()
            if (opened.get(path) != checksum if _shows_changes(held[path]) else self._is_made_late(path))
        ]
        parts = {path: lost.with_gaps(held[path], can_save) for path in (*late, *mixed)}
        parts = {path: part for path, part in parts.items() if not lost.is_gap(part) and can_save(part)}
        mixed = {path: mixed[path] for path in mixed if path in parts}
        variables = self._variables.changes(held)
        late = [path for path in late if path not in parts or lost.gaps_in(parts[path]) - self._opened_gaps[path]]
        late = [path for path in late if not isinstance(held[path], io.IOBase)]  # which has been closed
        late += [path.rpartition(".")[0] for path in variables if path not in self._opened_variables]
        self.unsaved = list(map(self._described, dict.fromkeys(late)))
        state: dict[str, object] = {"saved": saved, "unsaved": unsaved | mixed, "variables": variables, "parts": parts}
        state["functions"] = [path for path in late if owners.is_function(held.get(path))]
        return values.encode(state, arrays, self._known)

    def _is_made_late(self, path: str) -> bool:
        return path not in (self.opened or {}) and self.attributes.first(path) is None

    def restore(self, state: Any, *, is_last: bool) -> None:
        """`is_last` says that no more opening hooks will run, which might make what is missing."""
        if owners.has_own_way(root := self.attributes.root):
            root.set_state(state)
            return
        state = upgrades.callback_state(state)
        wanted, is_complete = Changes(state["saved"], state["unsaved"]), state.get("is_complete", True)
        missing = self.attributes.restore(wanted, self.of_the_input, is_last=is_last, is_complete=is_complete)
        found, held = self.attributes.owners(), self._of_the_script()
        absent = {path for path in held if held[path] is None}
        variables = self._variables.restore(held, state["variables"])
        for owner in found.values():
            keras_callbacks.note_restored(owner)
        for path in (*missing, *variables) if is_last else ():
            while path not in held and attributes.split(path)[0] not in found:
                path = path.rpartition(".")[0]
            start, name = attributes.split(path)
            message = f"{self._described(path)}, so the run cannot go on: {_MEND}"
            if path in state["parts"]:
                whole = lost.filled(state["parts"][path], held.get(path), message)
                owners.put(found[start], name, owners.refilled(held.get(path), whole))
            elif (
                path in absent
                or path not in held
                or path in state.get("functions", ())
                or iterators.is_followed(held[path])
                or (_is_data(held[path]) and held[path] is not self.attributes.first(path))
            ):
                owners.put(found[start], name, lost.Lost(message))
            elif _is_data(held[path]):
                raise RerailError(message)

    def _described(self, path: str) -> str:
        return f"{self._title} `{path.rpartition(':')[2]}` has changed and cannot be saved"


def history_in(states: Json, arrays: Mapping[str, np.ndarray]) -> dict[str, list[object]]:
    """The logs that a checkpoint's `History` holds."""
    state = values.decode(values.entries(states).get("History/0"), arrays) or {"saved": {}}
    history, _ = upgrades.callback_state(state)["saved"].get("history", ({}, None))
    return dict(history)


def _title(name: str) -> str:
    return "the variables that callbacks or inputs name" if name == _NAMED else f"the callback {name}"


def _is_data(value: object) -> bool:
    return isinstance(value, (*digests.CONTAINERS, np.ndarray, tf.Tensor)) or digests.is_table(value)


def _shows_changes(value: object) -> bool:
    return _is_data(value) or type(value) is types.GeneratorType or owners.is_function(value)


class CallbackStates:
    """The states of the callbacks that this rank runs, by name."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}
        self._known: list[object] = []
        self._saved_elsewhere: set[int] | None = None
        self.on_first_rank_only: set[str] = set()
        self._copies: set[str] = set()
        self.first_acts_in_steps = False
        """Whether one that only rank 0 runs does anything between two steps of an epoch."""

    def watch(self, name: str, callback: Callback) -> None:
        key = f"{name}/attributes" if isinstance(callback, adapters.classes("callbacks.CSVLogger")) else name
        self._watched[key] = watched = _Watched(name, callback, self._known)
        if self._saved_elsewhere is not None:
            watched.begin(self._saved_elsewhere)

    def watch_on_first_rank(self, name: str, callback: Callback) -> None:
        before = set(self._watched)
        self.watch(name, callback)
        self.on_first_rank_only |= self._watched.keys() - before
        self._watch_names_of_first()

    def watch_copy(self, name: str, callback: Callback) -> None:
        """For one that rank 0 alone runs, and of whose state this rank keeps a part up to date."""
        self.watch(name, callback)
        self._copies.add(name)

    @property
    def _apart(self) -> set[str]:
        """Those of rank 0 alone, and other ranks' copies of them."""
        return self.on_first_rank_only | self._copies

    def _watch_names_of_first(self) -> None:
        """An understudy learns that it is rank 0 only after `begin`."""
        key = f"{_NAMED} of rank 0"
        first = [self._watched[name].attributes.root for name in sorted(self.on_first_rank_only - {key})]
        if first and self._saved_elsewhere is not None:
            self._watched[key] = _Watched(_NAMED, Names(first, self._known), self._known)
            self._watched[key].begin(self._saved_elsewhere)
            self.on_first_rank_only.add(key)

    def begin(self, known: Iterable[object], of_the_stage: Iterable[tf.Variable], inputs: Iterable[object]) -> None:
        """Before the first hook. `known` are the model's parts, which the script's containers may refer to."""
        self._known[:], self._saved_elsewhere = known, set(map(id, of_the_stage))
        on_all = [each.attributes.root for name, each in self._watched.items() if name not in self._apart]
        self._watched[_NAMED] = _Watched(_NAMED, Names([*on_all, *inputs], self._known), self._known)
        for watched in self._watched.values():
            watched.begin(self._saved_elsewhere)
        self._watch_names_of_first()

    def note_input_resumed(self, *, in_background: bool) -> None:
        """What that has changed outside a callback is left to the input, whose threads may be reading ahead."""
        for name, watched in self._watched.items():
            watched.note_drawn_by_input()
            if in_background or not name.startswith(_NAMED):
                changed = watched.attributes.changed_paths()
                watched.of_the_input = {path for path in changed if name.startswith(_NAMED) or not path.isidentifier()}
                watched.of_the_input -= {owners.WHOLE}

    def note_opened(self) -> None:
        """After a stage's `on_train_begin` and first `on_epoch_begin`."""
        for watched in self._watched.values():
            watched.note_opened()

    def watched(self) -> list[Callback]:
        """Those of rank 0 alone come last, so that the others' lookup tables have the same places on all ranks."""
        names = sorted(self._watched, key=self._apart.__contains__)
        return [self._watched[name].attributes.root for name in names if not name.startswith(_NAMED)]

    def unsaved(self) -> list[str]:
        """A sentence for each thing that the last capture has left out, and that a resume would not make again."""
        return [
            f"{sentence}, so a resume that needs it will stop: {_MEND}"
            for each in self._watched.values()
            for sentence in each.unsaved
        ]

    def capture(self, arrays: Arrays, names: Iterable[str] | None = None) -> Json:
        return values.dict_of(
            {name: self._watched[name].capture(arrays) for name in (self._watched if names is None else names)}
        )

    def checksums(self) -> dict[str, int]:
        """Of those that every rank has."""
        on_all = (pair for pair in self._watched.items() if pair[0] not in self._apart)
        return {_title(name): watched.attributes.checksum() for name, watched in on_all}

    def restore(self, states: Json, arrays: Mapping[str, np.ndarray], *, is_last: bool) -> None:
        """The named variables come first, since a callback's attribute may be one of their values."""
        found = values.entries(states)
        for name in sorted(self._watched.keys() & found.keys(), key=lambda key: (not key.startswith(_NAMED), key)):
            self._watched[name].restore(values.decode(found[name], arrays, self._known), is_last=is_last)

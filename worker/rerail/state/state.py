"""Taking a snapshot of a rank's state, and restoring one."""

from collections.abc import Collection, Iterator, Mapping

from rerail.errors import RerailError
from rerail.objects import digests, randomness, values
from rerail.state import tensors
from rerail.state.data_state import DataState
from rerail.state.finite import Soundness
from rerail.state.fit_state import FitState
from rerail.state.script_random import ScriptRandom
from rerail.state.snapshot import InputState, Noted, RankRecord, Snapshot
from rerail.state.variable_set import VariableSet


class State:
    """A stage's variables, the tracked objects, Python's random generators and, in a `fit`, the callbacks and logs."""

    def __init__(
        self,
        variables: VariableSet,
        tracked: Mapping[str, object],
        fit: FitState | None,
        data: DataState,
        script_random: ScriptRandom,
    ) -> None:
        self.variables, self._tracked, self._fit = variables, tracked, fit
        self.data, self.script_random = data, script_random
        self.soundness = Soundness(variables.entries)
        self.callbacks = fit.callbacks if fit else None
        self.unrestorable = data.tables.unrestorable()
        """What the stage depends on and no checkpoint can hold, and the mend."""

    def follow(self, variables: VariableSet) -> None:
        """After the step has been traced again."""
        self.variables = variables
        self.soundness.follow(variables.entries)

    def note(self) -> Noted:
        """Before the next batch is read."""
        arrays: values.Arrays = {}
        return Noted(self.data.attributes(arrays), self._fit.callbacks.capture(arrays) if self._fit else None, arrays)

    def checksums(self) -> dict[str, int]:
        """Of all that no step keeps alike on the ranks, by the names that a message gives it."""
        found = self.callbacks.checksums() if self.callbacks else {}
        for entry in self.variables.entries:
            if entry.role not in ("shared", "total"):
                found[entry.name] = tensors.checksum(entry.variable)
        found |= {f"tracked {name!r}": digests.of(state).checksum for name, state in self._states()}
        if not self.data.draws_in_background:
            found["Python's and NumPy's random generators"] = randomness.checksum()
        return found | self.data.checksums()

    def snapshot(
        self,
        inputs: InputState,
        *,
        finished: bool = False,
        diverged: Collection[str] = (),
        whole: bool = False,
    ) -> Snapshot:
        """The input's state is passed in, because the loop has read a batch ahead by now.

        `diverged` names shared variables that a hand-written loop has let differ. Each rank then keeps its own.
        Unless `whole`, the snapshot has only this rank's part of the shared ones.
        """
        unshared = [entry for entry in self.variables.entries if entry.role != "shared" or entry.name in diverged]
        arrays = dict(inputs.noted.arrays)
        tracked = {name: values.encode_state(state, arrays, f"tracked {name!r}") for name, state in self._states()}
        record = RankRecord(
            position=inputs.position,
            variables=self.variables.specs(),
            own=[entry.name for entry in unshared],
            tracked=values.dict_of(tracked),
            random=values.encode(randomness.capture(), arrays),
            script_random=self.script_random.at_call,
            data_attributes=inputs.noted.data_attributes,
            callbacks=inputs.noted.callbacks,
            next_batch=None if finished else self.data.next_batch(),
            tables=values.encode(self.data.tables.capture(), arrays),
            summaries=self.data.summaries(),
            unrestorable=self.unrestorable,
        )
        record = self._fit.added_to(record, arrays) if self._fit else record
        part = self.variables.shared if whole else self.variables.part_of_shared()
        saved = {entry.name: entry.variable for entry in (*part, *unshared)}
        variables = dict(zip(saved, tensors.read(saved.values()), strict=True))
        return Snapshot(record, variables, arrays, inputs.iterator, finished, self.soundness.are_sound)

    def restore(self, snapshot: Snapshot, *, is_last: bool) -> None:
        """All but the input's place, which its feed resumes. Unless `is_last`, hooks and another restore follow."""
        if snapshot.record.unrestorable and not snapshot.finished:
            raise RerailError(f"the run cannot go on from its checkpoint, because {snapshot.record.unrestorable}")
        stored, entries = snapshot.variables, self.variables.entries
        tensors.assign((entry.variable for entry in entries), (stored[entry.name] for entry in entries))
        for name, state in values.decode(snapshot.record.tracked, snapshot.arrays).items():
            if set_state := getattr(self._tracked.get(name), "set_state", None):
                set_state(state)
        if not self.data.draws_in_background:  # or else resuming the input has set them
            randomness.restore(values.decode(snapshot.record.random, snapshot.arrays))
        if self._fit:
            self._fit.restore(snapshot, is_last=is_last)
        self.data.restore(snapshot)

    def _states(self) -> Iterator[tuple[str, object]]:
        """Of the tracked objects that say for themselves what their state is, by name."""
        return ((name, thing.get_state()) for name, thing in self._tracked.items() if hasattr(thing, "get_state"))

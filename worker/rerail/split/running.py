"""Running a plan on one worker."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.frameworks import functions
from rerail.split import graph_protos, sizes, spare_rows, writing
from rerail.split.exchanging import Request
from rerail.split.graph import Combine, Tensor
from rerail.split.planning import Plan
from rerail.split.schedule import Exchanges, Phase

Values = dict[int, dict[Tensor, tf.Tensor]]
"""The tensors that have been computed, for each of this worker's slices. Whole ones are there for every slice."""

_WORTH_SHARING_BYTES, _ALIGNMENT = 1 << 16, 64


class SplitStep:
    """A plan's phases as TensorFlow functions. They serve any slices and any numbers of rows."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.functions = {
            place: _Function(stage, compiled=plan.compiles(stage))
            for place, stage in enumerate(plan.stages)
            if isinstance(stage, Phase)
        }
        self.last_uses: list[list[Tensor]] = [[] for _ in plan.stages]
        last = {tensor: place for place, stage in enumerate(plan.stages) for tensor in stage.arguments}
        for tensor in last.keys() - set(plan.results):
            self.last_uses[last[tensor]].append(tensor)

    @functools.cached_property
    def captured(self) -> list[tf.Tensor]:
        return list(self.plan.function.captured_inputs)

    def optimize_ahead(self) -> None:
        """Has TensorFlow optimize each phase, as it does in a first step."""
        captured = dict(zip(self.plan.arguments[::-1], self.captured[::-1], strict=False))
        for function in self.functions.values():
            function.optimize(captured)


class Computation:
    """One step on a worker's slices. It stops at each round, which its caller makes:

        for stage in computation.rounds():
            computation.receive(stage, exchange(computation.requests(stage)))

    So phases and rounds run one after another, and cannot deadlock however few threads TensorFlow has.
    """

    def __init__(
        self, step: SplitStep, shares: Mapping[int, Nest], counts: Sequence[int], extra: np.ndarray | None = None
    ) -> None:
        """`shares` has the rows of each of this worker's slices, by the slices' numbers, and `counts` has every slice's
        number of rows. The batch must have a row, and the worker a slice."""
        self._step, self._values = step, _arguments(step, shares, counts)
        self._empty = [number for number in shares if not counts[number]]
        self.extra = extra
        """What travels in the last round beside the step's tensors. After that, it is the sum of all workers'."""
        self._rounds_left = len(step.plan.rounds)

    def rounds(self) -> Iterator[Exchanges]:
        """Runs the phases, and yields the rounds between them."""
        step, plan = self._step, self._step.plan
        for place, stage in enumerate(plan.stages):
            if isinstance(stage, Exchanges):
                self._rounds_left -= 1
                yield stage
            else:
                try:
                    step.functions[place].run(self._values, self._empty)
                except tf.errors.OpError as error:
                    graph_protos.add_origin(error, writing.traced_names(error.message), plan.function)
                    raise
            for tensor in step.last_uses[place]:
                for own in self._values.values():
                    del own[tensor]  # A variable whose value is still held would be copied when it is written.
        if self.extra is not None and not plan.rounds:
            yield Exchanges([])

    def requests(self, stage: Exchanges) -> list[Request]:
        values = self._values
        requests = [
            Request(layout, {number: own[node.inputs[0]] for number, own in values.items()})
            for node, layout in zip(stage.nodes, stage.layouts, strict=True)
        ]
        if self.extra is not None and not self._rounds_left:  # It counts as a term of the worker's first slice.
            terms = dict.fromkeys(values, np.zeros_like(self.extra)) | {min(values): self.extra}
            requests.append(Request(Combine.SUM, terms))
        return requests

    def receive(self, stage: Exchanges, wholes: Sequence[np.ndarray | tf.Tensor]) -> None:
        """Takes the whole tensor for each of the round's requests."""
        for node, whole in zip(stage.nodes, wholes, strict=False):
            tensor = _without_copy(whole, node.output.dtype)
            for own in self._values.values():
                own[node.output] = tensor
        if len(wholes) > len(stage.nodes):
            self.extra = np.asarray(wholes[-1])

    def results(self) -> Nest:
        """What the traced function returns."""
        plan, own = self._step.plan, self._values[min(self._values)]
        structure, found = plan.function.structured_outputs, (own[tensor] for tensor in plan.results)
        leaves = [None if leaf is None else next(found) for leaf in tf.nest.flatten(structure, expand_composites=True)]
        packed: Nest = tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)
        return packed


class _Function:
    """A phase, for TensorFlow's usual executor. The single-threaded one slows real models, even on one core."""

    def __init__(self, phase: Phase, *, compiled: bool) -> None:
        self._graph, self._per_slice, self._compiled = phase.graph, phase.per_slice, compiled
        self._registered = writing.register(phase.graph, compiled=compiled)

    @functools.cached_property
    def _for_no_rows(self) -> graph_protos.Registered:
        differs = self._per_slice and not self._compiled and spare_rows.are_needed(self._graph)
        return writing.register(spare_rows.added(self._graph)) if differs else self._registered

    def optimize(self, captured: dict[Tensor, tf.Tensor]) -> None:
        """XLA would need a batch for this."""
        made = [tensor for tensor in self._graph.arguments if tensor not in captured]
        if not (self._compiled or any(tensor.dtype in (tf.variant, tf.resource) for tensor in made)):
            given = captured | {tensor: _zero(tensor.dtype) for tensor in made}
            with functions.cancelled():
                self.run({0: given})

    def run(self, values: Values, empty: Container[int] = ()) -> None:
        """A whole phase takes its arguments from the first slice, since all that it uses is the same in each."""
        slices, graph = list(values.items()), self._graph
        for number, own in slices if self._per_slice else slices[:1]:
            function = self._for_no_rows if number in empty else self._registered
            arguments = [own[tensor] for tensor in graph.arguments]
            results = graph_protos.call(function, arguments, len(graph.results))
            for receiver in [own] if self._per_slice else values.values():
                receiver.update(zip(graph.results, results, strict=True))


def _arguments(step: SplitStep, shares: Mapping[int, Nest], counts: Sequence[int]) -> Values:
    plan, rows = step.plan, sum(counts)
    if not shares or not set(shares) <= set(range(plan.slices)):
        raise ValueError(f"a worker needs some of the {plan.slices} slices, and was given {sorted(shares)}")
    if len(counts) != plan.slices or plan.rows not in (None, rows):
        raise ValueError(f"a step for {plan.rows} rows in {plan.slices} slices was given {counts}")
    values: Values = {}
    for number, share in sorted(shares.items()):
        first, count = sum(counts[:number]), counts[number]
        leaves = [leaf for leaf in tf.nest.flatten(share) if leaf is not None]
        pieces = [
            piece
            for part, leaf in zip(plan.parts, leaves, strict=True)
            for piece in part.pieces(leaf, first, count, rows)
        ]
        values[number] = dict(zip(plan.arguments, [*pieces, *step.captured], strict=True))
        given = {sizes.ROWS: rows, sizes.SLICE: number, sizes.FIRST_ROW: first, sizes.OWN_ROWS: count}
        values[number].update((plan.counts[size], _count(value)) for size, value in given.items())
    return values


@functools.lru_cache(1024)
def _count(value: int) -> tf.Tensor:
    return tf.constant(value, tf.int64)


@functools.cache
def _zero(dtype: tf.DType) -> tf.Tensor:
    return tf.zeros([], dtype)


def _without_copy(whole: np.ndarray | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The array as a tensor, which shares its memory where TensorFlow allows that and it saves time."""
    if not isinstance(whole, np.ndarray):
        return whole
    fits = whole.nbytes >= _WORTH_SHARING_BYTES and dtype == tf.float32 and whole.flags.carray
    if fits and whole.flags.writeable and not whole.ctypes.data % _ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(whole.__dlpack__())
    return tf.constant(whole, dtype)

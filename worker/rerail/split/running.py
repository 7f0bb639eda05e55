"""Running a plan on one worker."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.frameworks import functions
from rerail.split import graph_protos, sizes, writing
from rerail.split.exchanging import Exchange, Request
from rerail.split.graph import READS, Combine, Tensor
from rerail.split.planning import Plan, Program
from rerail.split.schedule import Exchanges, Phase

Values = dict[int, dict[Tensor, tf.Tensor]]
"""The tensors that have been computed, for each of this worker's slices. Whole ones are there for every slice."""

_WORTH_SHARING_BYTES, _ALIGNMENT = 1 << 16, 64


class SplitStep:
    """A plan's phases as TensorFlow functions. They serve any slices and any numbers of rows.

    It is called eagerly. Its phases and rounds run one after another, and the rounds in the calling thread, so it
    cannot deadlock however few threads TensorFlow has.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[int, graph_protos.Registered] = {}
        self._last_uses: dict[int, list[Tensor]] = {}
        self._in_this_thread: set[int] = set()
        """The places of the phases that gain nothing from TensorFlow's pool of threads."""
        if program := plan.program:
            one_core = tf.config.threading.get_intra_op_parallelism_threads() == 1
            alone = one_core and not program.compiled and not tf.config.get_visible_devices("GPU")
            last = {}
            for place, stage in enumerate(program.stages):
                if isinstance(stage, Phase):
                    self._functions[place] = writing.register(stage.graph, compiled=program.compiles(stage))
                    if alone and not any(node.callees or "PyFunc" in node.op for node in stage.graph.nodes):
                        self._in_this_thread.add(place)
                last.update(dict.fromkeys(stage.arguments, place))
            for tensor in last.keys() - set(program.results):
                self._last_uses.setdefault(last[tensor], []).append(tensor)

    def __call__(
        self, shares: Mapping[int, Nest], counts: Sequence[int], exchange: Exchange, extra: np.ndarray | None = None
    ) -> tuple[Nest, np.ndarray | None]:
        """Makes one step, and returns the function's results and the sum of all workers' `extra`.

        `shares` has the rows of each of this worker's slices, by the slices' numbers, and `counts` has every slice's
        number of rows. The batch must have a row, and the worker a slice. `extra` travels in the last round.
        """
        if not shares or not set(shares) <= set(range(self.plan.slices)):
            raise ValueError(f"a worker needs some of the {self.plan.slices} slices, and was given {sorted(shares)}")
        if (program := self.plan.program) is None:
            return self.plan.function(tf.nest.map_structure(_as_tensor, shares[0])), extra
        values, left = self._arguments(program, shares, counts), len(self.plan.rounds)
        for place, stage in enumerate(program.stages):
            if isinstance(stage, Phase):
                try:
                    self._run(place, stage, values)
                except tf.errors.OpError as error:
                    graph_protos.add_origin(error, writing.traced_names(error.message), self.plan.function)
                    raise
            else:
                left -= 1
                summed = _run_round(stage, values, exchange, None if left else extra)
                extra = extra if left else summed
            for tensor in self._last_uses.get(place, ()):
                for own in values.values():
                    del own[tensor]  # A variable whose value is still held would be copied when it is written.
        if extra is not None and not self.plan.rounds:
            extra = _run_round(Exchanges([]), values, exchange, extra)
        return self._packed([values[min(shares)][tensor] for tensor in program.results]), extra

    def _run(self, place: int, phase: Phase, values: Values) -> None:
        try:
            with self._executor(place):
                return _run_phase(phase, self._functions[place], values)
        except tf.errors.OpError:
            if place not in self._in_this_thread or any(
                node.stateful and node.op not in READS for node in phase.graph.nodes
            ):
                raise
        return _run_phase(phase, self._functions[place], values)  # only the usual executor names the op that fails

    def optimize_ahead(self) -> None:
        """Has TensorFlow optimize each phase, as it does in a first step. XLA would need a batch for that."""
        if not (program := self.plan.program):
            return
        captured = dict(zip(program.arguments[::-1], self.plan.function.captured_inputs[::-1], strict=False))
        for place, function in self._functions.items():
            phase = program.stages[place]
            assert isinstance(phase, Phase)
            made = [tensor for tensor in phase.graph.arguments if tensor not in captured]
            if not (program.compiles(phase) or any(tensor.dtype in (tf.variant, tf.resource) for tensor in made)):
                given = captured | {tensor: _zero(tensor.dtype) for tensor in made}
                with functions.cancelled(), self._executor(place):
                    graph_protos.call(
                        function, [given[tensor] for tensor in phase.graph.arguments], len(phase.graph.results)
                    )

    def _executor(self, place: int) -> contextlib.AbstractContextManager[None]:
        return functions.in_this_thread() if place in self._in_this_thread else contextlib.nullcontext()

    def _arguments(self, program: Program, shares: Mapping[int, Nest], counts: Sequence[int]) -> Values:
        rows = sum(counts)
        if len(counts) != self.plan.slices or self.plan.rows not in (None, rows):
            raise ValueError(f"a step for {self.plan.rows} rows in {self.plan.slices} slices was given {counts}")
        values: Values = {}
        for number, share in sorted(shares.items()):
            first, count = sum(counts[:number]), counts[number]
            leaves = [leaf for leaf in tf.nest.flatten(share) if leaf is not None]
            pieces = [
                piece
                for part, leaf in zip(program.parts, leaves, strict=True)
                for piece in part.pieces(leaf, first, count, rows)
            ]
            values[number] = dict(zip(program.arguments, [*pieces, *self._captured], strict=True))
            given = {sizes.ROWS: rows, sizes.SLICE: number, sizes.FIRST_ROW: first, sizes.OWN_ROWS: count}
            values[number].update((program.counts[size], _count(value)) for size, value in given.items())
        return values

    @functools.cached_property
    def _captured(self) -> list[tf.Tensor]:
        return list(self.plan.function.captured_inputs)

    def _packed(self, results: list[tf.Tensor]) -> Nest:
        structure, found = self.plan.function.structured_outputs, iter(results)
        leaves = [None if leaf is None else next(found) for leaf in tf.nest.flatten(structure, expand_composites=True)]
        packed: Nest = tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)
        return packed


@functools.lru_cache(1024)
def _count(value: int) -> tf.Tensor:
    return tf.constant(value, tf.int64)


@functools.cache
def _zero(dtype: tf.DType) -> tf.Tensor:
    return tf.zeros([], dtype)


def _as_tensor(leaf: Nest) -> Nest:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _run_phase(phase: Phase, function: graph_protos.Registered, values: Values) -> None:
    """A whole phase takes its arguments from the first slice, since all that it uses is the same in each."""
    slices, graph = list(values.values()), phase.graph
    for own in slices if phase.per_slice else slices[:1]:
        results = graph_protos.call(function, [own[tensor] for tensor in graph.arguments], len(graph.results))
        for receiver in [own] if phase.per_slice else slices:
            receiver.update(zip(graph.results, results, strict=True))


def _run_round(stage: Exchanges, values: Values, exchange: Exchange, extra: np.ndarray | None) -> np.ndarray | None:
    """Returns the sum of `extra`, which counts as a term of the worker's first slice."""
    requests = [
        Request(layout, {number: own[node.inputs[0]] for number, own in values.items()})
        for node, layout in zip(stage.nodes, stage.layouts, strict=True)
    ]
    if extra is not None:
        requests.append(Request(Combine.SUM, dict.fromkeys(values, np.zeros_like(extra)) | {min(values): extra}))
    wholes = exchange(requests)
    for node, whole in zip(stage.nodes, wholes, strict=False):
        tensor = _without_copy(whole, node.output.dtype)
        for own in values.values():
            own[node.output] = tensor
    return None if extra is None else np.asarray(wholes[-1])


def _without_copy(whole: np.ndarray | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The array as a tensor, which shares its memory where TensorFlow allows that and it saves time."""
    if not isinstance(whole, np.ndarray):
        return whole
    fits = whole.nbytes >= _WORTH_SHARING_BYTES and dtype == tf.float32 and whole.flags.carray
    if fits and whole.flags.writeable and not whole.ctypes.data % _ALIGNMENT:
        return tf.experimental.dlpack.from_dlpack(whole.__dlpack__())
    return tf.constant(whole, dtype)

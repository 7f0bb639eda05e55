"""Running a plan on one worker."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from rerail.aliases import Nest
from rerail.private import graph_protos
from rerail.split import sizes, writing
from rerail.split.exchanging import Exchange, Request
from rerail.split.graph import Combine, Tensor
from rerail.split.planning import Plan, Program
from rerail.split.schedule import Exchanges, Phase

Values = dict[int, dict[Tensor, tf.Tensor]]
"""The tensors that have been computed, for each of this worker's slices. Whole ones are there for every slice."""


class SplitStep:
    """A plan's phases as TensorFlow functions. They serve any slices and any numbers of rows.

    It can be called eagerly, or inside a `tf.function` that is not compiled. Its phases and rounds run one after
    another, so it cannot deadlock however few threads TensorFlow has.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[int, graph_protos.Registered] = {}
        self._last_uses: dict[int, list[Tensor]] = {}
        if program := plan.program:
            last = {}
            for place, stage in enumerate(program.stages):
                if isinstance(stage, Phase):
                    self._functions[place] = writing.register(stage.graph, compiled=program.compiles(stage))
                used = stage.graph.arguments if isinstance(stage, Phase) else [node.inputs[0] for node in stage.nodes]
                last.update(dict.fromkeys(used, place))
            for tensor in last.keys() - set(program.results):
                self._last_uses.setdefault(last[tensor], []).append(tensor)

    def __call__(
        self,
        shares: Mapping[int, Nest],
        counts: npt.ArrayLike | tf.Tensor,
        exchange: Exchange,
        extra: tf.Tensor | None = None,
    ) -> tuple[Nest, tf.Tensor | None]:
        """Makes one step, and returns the function's results and the sum of all workers' `extra`.

        `shares` has the rows of each of this worker's slices, by the slices' numbers, and `counts` has every slice's
        number of rows. The batch must have a row, and the worker a slice. `extra` travels in the last round.
        """
        if not shares or not set(shares) <= set(range(self.plan.slices)):
            raise ValueError(f"a worker needs some of the {self.plan.slices} slices, and was given {sorted(shares)}")
        if (program := self.plan.program) is None:
            return self.plan.function(tf.nest.map_structure(_as_tensor, shares[0])), extra
        values = self._arguments(program, shares, counts)
        rounds = iter(self.plan.rounds)
        left = len(self.plan.rounds)
        earlier: list[tf.Operation] = []
        for place, stage in enumerate(program.stages):
            with tf.control_dependencies(earlier) if earlier else contextlib.nullcontext():
                if isinstance(stage, Phase):
                    earlier = _run_phase(stage, self._functions[place], values, compiled=program.compiles(stage))
                else:
                    left -= 1
                    layouts = [transfer.layout for transfer in next(rounds)]
                    summed, earlier = _run_round(stage, layouts, values, exchange, None if left else extra)
                    extra = extra if left else summed
            for tensor in self._last_uses.get(place, ()):
                for own in values.values():
                    del own[tensor]  # A variable whose value is still held would be copied when it is written.
        if extra is not None and not self.plan.rounds:
            extra, _ = _run_round(Exchanges([]), [], values, exchange, extra)
        return self._packed([values[min(shares)][tensor] for tensor in program.results]), extra

    def _arguments(self, program: Program, shares: Mapping[int, Nest], counts: npt.ArrayLike | tf.Tensor) -> Values:
        counts = tf.ensure_shape(tf.cast(counts, tf.int64), [self.plan.slices])
        rows, firsts = tf.reduce_sum(counts), tf.cumsum(counts, exclusive=True)
        if self.plan.rows is not None:
            tf.debugging.assert_equal(rows, tf.constant(self.plan.rows, tf.int64), "the step was traced for other rows")
        values: Values = {}
        for number, share in sorted(shares.items()):
            first, count = firsts[number], counts[number]
            leaves = [leaf for leaf in tf.nest.flatten(share) if leaf is not None]
            pieces = [
                piece
                for part, leaf in zip(program.parts, leaves, strict=True)
                for piece in part.pieces(leaf, first, count, rows)
            ]
            values[number] = dict(zip(program.arguments, [*pieces, *self.plan.function.captured_inputs], strict=True))
            given = {
                sizes.ROWS: rows,
                sizes.SLICE: tf.constant(number, tf.int64),
                sizes.FIRST_ROW: first,
                sizes.OWN_ROWS: count,
            }
            values[number].update((program.counts[size], value) for size, value in given.items())
        return values

    def _packed(self, results: list[tf.Tensor]) -> Nest:
        structure, found = self.plan.function.structured_outputs, iter(results)
        leaves = [
            None if traced is None else tf.ensure_shape(next(found), traced.shape)
            for traced in tf.nest.flatten(structure, expand_composites=True)
        ]
        return tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)


def _as_tensor(leaf: Nest) -> Nest:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _run_phase(
    phase: Phase, function: graph_protos.Registered, values: Values, *, compiled: bool
) -> list[tf.Operation]:
    """A whole phase takes its arguments from the first slice, since all that it uses is the same in each."""
    slices, dtypes, calls = list(values.values()), [tensor.dtype for tensor in phase.graph.results], []
    for own in slices if phase.per_slice else slices[:1]:
        arguments = [own[tensor] for tensor in phase.graph.arguments]
        results, op = graph_protos.call(function, arguments, dtypes, compiled=compiled)
        calls += [] if op is None else [op]
        for receiver in [own] if phase.per_slice else slices:
            receiver.update(zip(phase.graph.results, results, strict=True))
    return calls


def _run_round(
    stage: Exchanges, layouts: list[int | Combine], values: Values, exchange: Exchange, extra: tf.Tensor | None
) -> tuple[tf.Tensor | None, list[tf.Operation]]:
    """Returns the sum of `extra`, which is a term of the worker's first slice, and the op that makes the round."""
    terms = [[own[node.inputs[0]] for own in values.values()] for node in stage.nodes]
    if extra is not None:
        extra = tf.convert_to_tensor(extra)
        terms.append([extra, *[tf.zeros_like(extra)] * (len(values) - 1)])
        layouts = [*layouts, Combine.SUM]
    with tf.device("CPU:0"):
        results = tf.numpy_function(
            functools.partial(_ask, exchange, layouts, list(values)),
            [term for own_terms in terms for term in own_terms],
            [own_terms[0].dtype for own_terms in terms],
            name="rerail_exchange",
        )
    results = tf.nest.flatten(results)
    for own in values.values():
        own.update(zip((node.output for node in stage.nodes), results, strict=False))
    summed = None if extra is None else tf.ensure_shape(results[-1], extra.shape)
    return summed, [] if tf.executing_eagerly() else [results[0].op]


def _ask(
    exchange: Exchange, layouts: Sequence[int | Combine], numbers: list[int], *terms: np.ndarray
) -> list[np.ndarray]:
    given = iter(terms)
    return list(
        exchange([Request(layout, {number: np.asarray(next(given)) for number in numbers}) for layout in layouts])
    )

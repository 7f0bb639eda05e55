"""Planning how a traced step is computed in slices. A plan follows from the graph, and not from a rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from rerail.frameworks.functions import Traced
from rerail.split import batches, control_flow, graph_protos, inference, merging, packing, reading, sizes, undivided
from rerail.split.graph import Graph, Layout, Tensor, argument
from rerail.split.layouts import RESULTS, choose
from rerail.split.lowering import Lowering, UncuttableError
from rerail.split.schedule import Exchanges, Phase, schedule, written_early
from rerail.split.sizes import Size
from rerail.split.undivided import Sized, Transfer


@dataclass(frozen=True, repr=False)
class Plan:
    """What a worker runs for a traced step, and what that costs."""

    function: Traced
    slices: int
    rows: int | None
    """The rows that a batch must have, if the trace fixes them."""
    parts: Sequence[batches.BatchPart]
    arguments: Sequence[Tensor]
    """The arguments: one for each piece of the batch, and then one for each tensor that the function has captured."""
    counts: Mapping[Size, Tensor]
    """The arguments for the batch's rows, and for a slice's number, first row and rows."""
    stages: Sequence[Phase | Exchanges]
    results: Sequence[Tensor]
    compiled: bool
    rounds: Sequence[Sequence[Transfer]]
    whole_work: Sequence[Sized]
    """The heavy ops and the random draws that every worker makes for the whole batch."""
    written_early: Sequence[tf.Tensor]
    """The handles of the variables and tables that may be written before the last exchange."""

    def compiles(self, phase: Phase) -> bool:
        return self.compiled and phase.can_be_compiled

    @property
    def gathers(self) -> list[Transfer]:
        return [transfer for transfers in self.rounds for transfer in transfers if isinstance(transfer.layout, int)]


def plan(function: Traced, slices: int, multiples: Sequence[int] | None = None) -> Plan:
    """Plans a function whose arguments are one whole batch. If it has `jit_compile`, its phases are compiled.

    `multiples` has a number for each tensor of the batch: its rows for each row that the slices count, or 0 if every
    worker is given all of it. By default that is 1, and 0 for a scalar.
    """
    parts = batches.parts_of(function, multiples)
    setting = inference.Setting(batches.rows_of(parts), graph_protos.must_compile(function.function_def))
    traced = reading.read(function.graph)
    layouts = batches.attach(traced, parts, setting)
    counts: dict[Size, Tensor] = {
        size: argument(repr(size), tf.int64, per_slice=size != sizes.ROWS)
        for size in (sizes.ROWS, sizes.SLICE, sizes.FIRST_ROW, sizes.OWN_ROWS)
    }
    lowering, graph = _lowered(inference.infer(traced, setting), layouts, counts)
    stages = schedule(graph)

    rounds: list[list[Transfer]] = []
    packed: list[Phase | Exchanges] = []
    for stage in stages:
        if isinstance(stage, Exchanges):
            rounds.append(list(undivided.transfers(stage, lowering)))
        packed += packing.packed(stage, rounds[-1]) if isinstance(stage, Exchanges) else [stage]

    early, captured = written_early(stages), function.captured_inputs
    handles = zip(graph.arguments[len(graph.arguments) - len(captured) :], captured, strict=True)
    return Plan(
        function,
        slices,
        rows=setting.rows if isinstance(setting.rows, int) else None,
        parts=parts,
        arguments=graph.arguments,
        counts=counts,
        stages=merging.merged(packed, graph.results),
        results=graph.results,
        compiled=setting.compiled,
        rounds=rounds,
        whole_work=list(undivided.whole_work(graph, lowering)),
        written_early=[handle for tensor, handle in handles if tensor in early],
    )


def _lowered(
    inferred: inference.Inferred, arguments: Sequence[Layout], counts: Mapping[Size, Tensor]
) -> tuple[Lowering, Graph]:
    """Writes the planned graph. Whenever a cut turns out to be impossible, it tries again with that node whole."""
    banned: set[str] = set()
    while True:
        layouts = choose(inferred, arguments, banned)
        lowering = Lowering(layouts, lambda symbol: counts[sizes.of(symbol)], control_flow.write)
        try:
            lowering.run()
            return lowering, lowering.finish(
                [lowering.form(tensor, None, RESULTS) for tensor in inferred.graph.results]
            )
        except UncuttableError as error:
            if error.names <= banned:
                raise
            banned |= error.names

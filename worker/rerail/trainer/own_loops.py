"""Telling a script that trains outside `fit` and `rerail.batches` that nothing of that is shared or saved."""

from rerail.frameworks import variables
from rerail.frameworks.interfaces import AnyVariable
from rerail.loop.run import Run
from rerail.state import tensors
from rerail.trainer.patches import own_updates

_UPDATES, _COMPARED = 3, 4
_LINES = """
    strategy = rerail.strategy()
    with strategy.scope():
        model = rerail.track("model", ...)  # build it here, and compile it if it uses train_on_batch
        optimizer = rerail.track("optimizer", ...)  # or model.optimizer
        optimizer.build(model.trainable_variables)
    step = tf.function(lambda batch: strategy.run(model.train_step, (batch,)))  # or your own step, with its tape
    for batch in rerail.batches((x, y), epochs=..., batch_size=...):
        step(batch)"""


class OwnLoopWatch:
    """Warns once variables change after their gradients are taken.
    Gradients alone prove nothing: a saliency map has them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._updates = 0
        self._seen: dict[int, int] = {}
        """The checksums of a few small variables, by id."""

    def start(self) -> None:
        own_updates.watch(self._is_wanted, self._note_gradients)

    def _is_wanted(self) -> bool:
        return self._updates < _UPDATES and not (self._run.open_calls or self._run.local_fits)

    def _note_gradients(self, sources: list[AnyVariable]) -> None:
        smallest = sorted(map(variables.local, sources), key=lambda variable: variable.shape.num_elements() or 0)[
            :_COMPARED
        ]
        now = dict(zip(map(id, smallest), map(tensors.checksum, smallest), strict=True))
        self._updates += any(self._seen.get(key, value) != value for key, value in now.items())
        self._seen |= now
        if self._updates == _UPDATES:
            mirrored = variables.is_mirrored(sources[0])
            workers = self._run.group.size
            alone = f"each of the {workers} workers trains alone, and " if workers > 1 and not mirrored else ""
            message = (
                f"the script updates weights outside fit, so {alone}nothing of that is checkpointed. Write:{_LINES}"
            )
            self._run.session.announce("OwnLoop", message)

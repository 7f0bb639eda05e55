"""Epochs, cut from a source's passes as Keras cuts them."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Json, NestSpec
from rerail.errors import RerailError
from rerail.feeds import rows, summaries, turns
from rerail.feeds.guard import Announce, Guard, empty
from rerail.feeds.passes import Passes
from rerail.feeds.position import Position
from rerail.feeds.sequences import Sequence
from rerail.feeds.source import Source
from rerail.feeds.streamed import Streamed
from rerail.feeds.tfdata.datasets import WorkerDataset
from rerail.split.slices import Portion


class Feed:
    """One input of a stage, as this rank's batches, epoch by epoch."""

    def __init__(
        self,
        source: Source,
        *,
        name: str,
        steps: int | None,
        class_weight: dict[int, float] | None = None,
        announce: Announce = lambda reason, message, *, warning=True: None,
    ) -> None:
        """`name` is what messages call the data. `steps` limits the batches in an epoch."""
        self.source, self.name, self.announce = source, name, announce
        self._limit, self._class_weight = steps, class_weight
        self._passes, self._guard = Passes(source), Guard(source, name, announce)
        # Some kinds of source have a further part in an epoch: hooks to call, or shards to count.
        self._hooks = source if isinstance(source, Sequence) else None
        self._shards = source if isinstance(source, WorkerDataset) else None
        self.steps = steps or source.length
        """Batches in an epoch, once that is known."""
        self.batch = 0
        """Batches read in this epoch."""
        self.summary: Json = None
        """What tells its data from other data, once that is known."""
        self._summary_due = self._followed_journal = False
        self._example: rows.Batch | None = None
        self._spec = self._unweighted_spec = source.spec()
        if self._spec is None:
            raise empty(self.name)
        if class_weight is not None:
            self._spec = self._weighted_spec()
        if self._shards and self._shards.remark:
            announce("Sharded", f"the {name} {self._shards.remark}", warning=False)

    @property
    def own_shapes(self) -> bool:
        """Whether the rows of one batch can differ in shape between the ranks."""
        return not (self.source.regular or self.source.same_on_all_ranks)

    @property
    def resizable(self) -> bool:
        """Whether another number of workers could go on from here with the same rows."""
        return self.source.same_on_all_ranks or not self.batch

    @property
    def replay_seconds(self) -> float:
        return self._passes.replay_seconds

    def _weighted_spec(self) -> NestSpec:
        zeros = rows.each(lambda leaf: tf.zeros([size or 1 for size in leaf.shape]), self._spec)
        x, y, _ = keras.utils.unpack_x_y_sample_weight(self._spec)
        return x, y, rows.spec_of(rows.with_class_weights(zeros, {})[2])

    def spec(self, batch: rows.Batch | None = None) -> NestSpec:
        """The type to trace a step for. It depends on the batch alone, or a resumed run could use another trace."""
        if batch is None or self.source.regular:
            return self._spec
        widened: NestSpec = tf.nest.map_structure(
            lambda usual, own: usual and (usual.most_specific_common_supertype([own]) or own),
            self._spec,
            rows.spec_of(batch.data),
            check_types=False,
        )
        return widened

    def share_spec(self, batch: rows.Batch | None = None) -> NestSpec:
        """Like `spec`, for a step that sees this rank's rows alone."""
        return rows.with_rows(self.spec(batch), self.source.share_rows)

    def example(self) -> rows.Batch:
        """A first batch, for a trial before any is read. Every rank must ask."""
        if self._example is None and self._passes.is_open:
            raise RerailError("a callback has made the step eager, which cannot be restored: make two calls of fit")
        self._example = self._example or self.source.example()
        if self._example is None:
            raise empty(self.name)
        return self._weighted(self._example)

    def summarize(self) -> None:
        """Sets `summary`, before any batch is read. Every rank must ask."""
        self._summarize(None if self.source.known_by == "arrays" else self.source.example())

    def summarize_when_cheap(self) -> None:
        """Like `summarize`, but a pipeline is not started for it: its first batch is read for training anyway."""
        if self.source.known_by == "first read":
            self._summary_due = True
        else:
            self.summarize()

    def _summarize(self, first: rows.Batch | None) -> None:
        class_weights = np.array(sorted((self._class_weight or {}).items()), "float32")
        mark = [summaries.REVISED] if self.source.has_revised_order else []
        rest = first.whole if first else None, class_weights
        self.summary = [*summaries.of(self.source.held), *mark, *summaries.of(rest)]
        self._summary_due = False

    def _weighted(self, batch: rows.Batch) -> rows.Batch:
        if self._class_weight is None:
            return batch
        return dataclasses.replace(batch, data=rows.with_class_weights(batch.data, self._class_weight))

    def rewind(self) -> None:
        """Makes the next batch the first of an epoch, and of a pass."""
        self.batch = 0
        if self._passes.index:
            self._passes.end_pass()

    def begin_call(self) -> None:
        """A `fit`, an `evaluate` or a validation begins."""
        if self._hooks:
            self._hooks.begin_call()

    def next(self) -> rows.Batch | None:
        """The next batch, or None at the end of the epoch. The call after that begins the next epoch."""
        if self._hooks and not self.batch:
            self._hooks.begin_epoch()
        return self._next()

    def next_alone(self, shards: rows.Shards) -> rows.Batch:
        """This rank's own part of the batch that the others have read already."""
        self.expect(shards)
        batch = self._next()
        assert batch
        return batch

    def take_whole(self, message: bytes) -> rows.Batch:
        """The batch that another rank has read, and has sent as `turns.encode_whole` makes it."""
        return self._weighted(turns.decode_whole(message, self._unweighted_spec))

    def rows_ahead(self) -> tuple[int, bool]:
        """This worker's part of the next batch's `Shards`, where the others cannot know it. All go to `expect`."""
        return self._shards.rows_ahead() if self._shards else (0, False)

    def expect(self, shards: rows.Shards) -> None:
        if self._shards:
            self._shards.expect(shards)

    def cut_for(self, batch: rows.Batch, portion: Portion) -> rows.Batch:
        """The batch that was read last, for the slices that this worker has now."""
        if batch.portion == portion or not batch.all_rows:
            return batch
        return self._weighted(rows.in_units(batch.all_rows(), portion, batch.units))

    def end_epoch(self, *, stopped: bool = False, callbacks_follow: bool = False) -> None:
        """After an epoch's last batch. Keras calls no hook for an epoch that a callback has stopped."""
        if self._hooks and not any(self.source.reader.gather(stopped)):
            self._hooks.end_epoch(callbacks_follow=callbacks_follow)

    def after_callbacks(self) -> None:
        """After the callbacks' `on_epoch_end`, unless they have stopped the training."""
        if self._hooks:
            self._hooks.after_callbacks()

    def _next(self) -> rows.Batch | None:
        passes = self._passes
        if self.batch == self._limit:
            if passes.index == self.source.length or (self._hooks and self._hooks.of_keras_2):
                passes.end_pass()
            self.batch = 0
            return None
        batch = passes.read(is_first=not self.batch, most=self._limit and self._limit - self.batch)
        while self._hooks and self._hooks.remarks:
            self.announce("SlowInput", f"the {self.name} {self._hooks.remarks.pop(0)}", warning=False)
        if batch is None:
            if passes.index == 0:
                raise empty(self.name)
            passes.end_pass()
            if self.batch == 0 and self.source.rewinds:
                return self._next()  # the last epoch took exactly what there was
            self.steps, self.batch = self._limit or self.batch, 0
            return None
        if self._summary_due and not (passes.number or passes.index):
            self._summarize(batch)
        self._guard.check(batch, is_first=not self.batch)
        passes.count(batch)
        self.batch += 1
        return self._weighted(batch)

    def position(self) -> Position:
        return self._passes.position(self.batch)

    def journaled_batch(self) -> str | None:
        """The fingerprint of the batch that was read last, where an object of the script's has made it."""
        return self._passes.fingerprint() if self.source.journal else None

    def script_objects(self) -> list[object]:
        """The objects whose code makes the batches."""
        return [self.source.attributes.root] if self.source.attributes else []

    def capture(self) -> list[tf.Tensor] | None:
        """The iterator's state, if it has one that can be saved."""
        return self._passes.capture()

    def limit_state(self, size: int) -> bool:
        """Is told the bytes of the last captured state. Returns True if that has now made resumes replay."""
        return isinstance(self.source, Streamed) and self.source.limit_state(size)

    def resume(self, position: Position, state: bytes | None, *, rewound: bool = False) -> bool:
        """Returns False if a replay came to another batch than the one that was trained on.

        `rewound` says that each epoch has begun a pass, as in validation.
        """
        self.batch, self._followed_journal = position.batch, position.has_journal
        if position.number and not self._passes.number:
            limit, length = self._limit, self.source.length
            ends_with_epoch = limit and length and not length % limit  # so its end was never asked for
            self.source.make_up_first_pass(limit if rewound else length if ends_with_epoch else None)
        return self._passes.resume(position, state)

    def read_on(self, position: Position, state: bytes | None) -> bool:
        """`resume`, for a feed that may have been brought to an earlier position already."""
        if state is not None or not self._passes.can_read_on(position):
            return self.resume(position, state)
        self.batch = position.batch
        return self._passes.read_on(position)

    def pass_by(self, position: Position) -> None:
        """For a stage that is skipped: leaves the script's object as reading up to there would."""
        if self._hooks:
            self._hooks.pass_by(position)
        elif (self.source.journal and position.has_journal) or not self.source.rewinds:
            self.source.resume(position, None)

    def note_restored(self, lost: list[str], next_batch: str | None) -> None:
        """`lost` names attributes that are not as they were. A later restore replaces this, so nothing is said yet."""
        self._guard.expect(lost, next_batch if self._followed_journal else None)

    def require_restored(self) -> None:
        self._guard.require_restored()

"""The state of a stage's data beside its position: its objects' attributes, and lookup tables."""

from collections.abc import Callable, Iterable, Sequence

from rerail.aliases import Json
from rerail.errors import RerailError
from rerail.feeds.feed import Feed
from rerail.frameworks.functions import Traced
from rerail.objects import values
from rerail.objects.attributes import Changes
from rerail.objects.values import Arrays
from rerail.state.lookup_tables import LookupTables
from rerail.state.snapshot import RankRecord, Snapshot


class DataState:
    """Of the training data, and of the validation data if there is any."""

    def __init__(
        self,
        training: Feed,
        validation: Feed | None = None,
        step: Sequence[Traced] = (),
        holders: Iterable[object] = (),
    ) -> None:
        """`holders` are objects, such as callbacks, that may have tables as attributes."""
        self._training, self.feeds = training, [training, validation] if validation else [training]
        pipelines = [function for feed in self.feeds for function in feed.source.functions]
        self.tables = LookupTables(step, pipelines, holders)

    @property
    def draws_in_background(self) -> bool:
        """Whether the input's threads use Python's generators."""
        return self._training.source.draws_in_background

    def attributes(self, arrays: Arrays) -> Json:
        changes = {feed.name: feed.source.attributes.changes() for feed in self.feeds if feed.source.attributes}
        states = {name: values.encode_state(tuple(each), arrays, f"the {name}") for name, each in changes.items()}
        return values.dict_of(states)

    def checksums(self) -> dict[str, int]:
        """Of what must be the same on all ranks for one to take another's state."""
        found = {f"the {feed.name}": feed.source.attributes.checksum() for feed in self.feeds if feed.source.attributes}
        return found | {"a lookup table": self.tables.checksum()}

    def summaries(self) -> dict[str, Json]:
        return {feed.name: feed.summary for feed in self.feeds if feed.summary is not None}

    def next_batch(self) -> str | None:
        """The fingerprint of the batch that has been read ahead, where an object of the script's has made it."""
        return self._training.journaled_batch()

    def before_input(self, record: RankRecord, arrays: Callable[[], Arrays]) -> None:
        """Restores what a pipeline reads while it is brought to its position."""
        if self.tables:
            self._restore_tables(record, arrays())

    def restore(self, snapshot: Snapshot) -> None:
        record = snapshot.record
        self._restore_tables(record, snapshot.arrays)
        states = values.decode(record.data_attributes, snapshot.arrays) or {}
        for feed in self.feeds:
            attributes = feed.source.attributes
            lost = attributes.restore(Changes(*states[feed.name])) if attributes and feed.name in states else []
            feed.note_restored(lost, record.next_batch if feed is self._training else None)

    def require_restored(self) -> None:
        """Otherwise each feed does so at its next read."""
        for feed in self.feeds:
            feed.require_restored()

    def _restore_tables(self, record: RankRecord, arrays: Arrays) -> None:
        if lost := self.tables.restore(values.decode(record.tables, arrays) or []):
            raise RerailError(
                f"the checkpoint does not hold the lookup table {lost[0]}, so the run cannot go on: "
                "undo the edit, or start again with `rerail run --fresh` or another directory"
            )

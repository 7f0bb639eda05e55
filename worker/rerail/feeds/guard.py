"""Checking the batches that a feed reads, so that a run does not go on with wrong ones."""

from typing import Protocol

from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.source import Source


class Announce(Protocol):
    """Tells the user, once."""

    def __call__(self, reason: str, message: str, *, warning: bool = True) -> None: ...


class Guard:
    """The ranks must read the same batches, and a resume must come to the batch that was due."""

    def __init__(self, source: Source, name: str, announce: Announce) -> None:
        self._source, self._name, self._announce = source, name, announce
        self._was_lopsided = False
        self._lost: list[str] = []
        self._expected: str | None = None

    def expect(self, lost: list[str], fingerprint: str | None) -> None:
        """After a restore: the attributes that it could not bring back, and the next batch, where that is known."""
        self._lost, self._expected = lost, fingerprint

    def check(self, batch: rows.Batch, *, is_first: bool) -> None:
        """Every rank must call this, since they compare an epoch's first batch."""
        if is_first and self._source.same_on_all_ranks and batch.whole is not None:
            self._compare(batch)
        self.require_restored()
        if self._expected and not _is_of(self._expected, batch):
            raise RerailError(
                f"the {self._name} did not give the same batch again, so the run cannot go on: seed all that it "
                "draws, and keep what changes in its attributes"
            )
        if batch.lopsided and (self._was_lopsided or is_first):  # a short last batch alone is not worth a word
            message = (
                f"the parts of a batch of the {self._name} differ in length, so some workers get no rows, which is "
                "right but slow: if all parts are rows, zip Datasets whose batch sizes are multiples of the workers"
            )
            self._announce("UnevenParts", message, warning=False)
        self._expected, self._was_lopsided = None, batch.lopsided

    def require_restored(self) -> None:
        if self._lost:
            raise RerailError(
                f"`{'`, `'.join(self._lost[:5])}` of the {self._name} had changed and cannot be saved, so the run "
                "cannot go on: keep such state in numbers, text, lists and arrays, or give the object get_state and "
                "set_state"
            )

    def _compare(self, batch: rows.Batch) -> None:
        seen = self._source.reader.gather([rows.fingerprint(batch.whole), self._source.size])
        if odd := [rank for rank, other in enumerate(seen) if other != seen[0]]:
            raise RerailError(
                f"ranks 0 and {odd[0]} see different batches of the {self._name}, so rows would be missed or doubled: "
                "give every random generator in it the same seed on all ranks, "
                "or pass a function from an InputContext to each worker's own Dataset, "
                "or set auto_shard_policy to OFF in the options of one that is sharded by hand"
            )


def empty(name: str) -> RerailError:
    return RerailError(f"the {name} is empty: check its files, its filters, and any `drop_remainder=True`")


def _is_of(fingerprint: str, batch: rows.Batch) -> bool:
    """A stored fingerprint was taken of all of the batch, or of the sample that came with this rank's share."""
    return fingerprint in (rows.fingerprint(batch.whole), rows.fingerprint(rows.sample(batch.whole)))

"""What the split step and the eager step have in common: they treat the workers' rows as one batch."""

import functools

from rerail.feeds.rows import Batch
from rerail.step.replicas import ReplicaStep
from rerail.step.step import Step


class JoinedStep(Step):
    def for_batch(self, batch: Batch) -> Step:
        """Workers' own batches whose parts differ in rows, as a graph's nodes and edges do, cannot be joined, and get a
        step for each replica."""
        return self._by_replicas if batch.shards and batch.shards.uneven and self.group.size > 1 else self

    @functools.cached_property
    def _by_replicas(self) -> Step:
        return ReplicaStep(self.own, self.group, self.feed, adds_up=False, used=self.used)

"""Several ranks' feeds in one process. Only one rank runs at a time, as they share the global random generators."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.feeds.reader import FixedSeating, Reader


def on_ranks(workers, make, use, steps=None, shuffle=False, said=None):
    """What `use(feed, rank)` returns or raises on each rank, for a feed of `make(rank)`."""
    turn, barrier, sent = threading.Lock(), threading.Barrier(workers, timeout=60), [None] * workers

    def run(rank):
        def deal(parts):
            sent[rank] = parts
            turn.release()
            try:
                barrier.wait()
                received = [dealt[rank] for dealt in sent]
                barrier.wait()
                return received
            finally:
                turn.acquire()

        def gather(value):
            return deal([value] * workers)

        def announce(reason, message, warning=True):
            if rank == 0 and said is not None:
                said.append(message)

        reader = Reader(FixedSeating(rank, workers), 7, gather=gather, deal=deal)
        with turn:
            source = inputs.source_for(make(rank), reader, batch_size=None, steps=steps, shuffle=shuffle)
            try:
                return use(Feed(source, name="data", steps=steps, announce=announce), rank)
            except Exception as error:
                return error
            finally:
                source.close()

    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(run, range(workers)))


def as_rows(data):
    def listed(leaf):
        leaf = tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf
        return leaf.to_list() if isinstance(leaf, tf.RaggedTensor) else np.asarray(leaf).tolist()

    return list(zip(*map(listed, tf.nest.flatten(data)), strict=True))


def own_rows(feed):
    """Of the next batch, with the count of all ranks'. None at an epoch's end."""
    batch = feed.next()
    assert not batch or len(as_rows(batch.data)) == max(1, batch.rows)
    return batch and (as_rows(batch.data)[: batch.rows], batch.total)


def reading(count):
    return lambda feed, _: [own_rows(feed) for _ in range(count)]


def joined(results):
    """The global batches, from each rank's list of `own_rows`."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    batches = []
    for shares in zip(*results, strict=True):
        batches.append(shares[0] and [row for own, _ in shares for row in own])
        assert {share and share[1] for share in shares} == {batches[-1] and len(batches[-1])}
    return batches

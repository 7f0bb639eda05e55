import dataclasses
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rerail.feeds import rows as batches
from rerail.feeds.arrays import Arrays, indexable
from rerail.feeds.feed import Feed
from rerail.feeds.reader import FixedSeating, Reader
from rerail.split.slices import Portion

sizes = {"rows": st.integers(1, 200), "batch": st.integers(1, 40), "workers": st.integers(1, 9)}


def feeds(rows, batch, workers, steps=None):
    sources = [
        Arrays(np.arange(rows), Reader(FixedSeating(rank, workers), 5), batch_size=batch, shuffle=True)
        for rank in range(workers)
    ]
    return [Feed(source, name="data", steps=steps) for source in sources]


def global_batches(group, count):
    found = []
    for _ in range(count):
        parts = [feed.next() for feed in group]
        found.append(parts[0] and [row for part in parts for row in part.data[: part.rows].tolist()])
        assert not parts[0] or all(part.total == len(found[-1]) and len(part.data) for part in parts)
    return found


@given(**sizes)
def test_each_row_goes_to_one_worker_once_in_each_epoch(rows, batch, workers):
    group = feeds(rows, batch, workers)
    for _ in range(2):
        *epoch, end = global_batches(group, -(-rows // batch) + 1)
        assert end is None
        assert sorted(row for global_batch in epoch for row in global_batch) == list(range(rows))


@given(**sizes, others=st.integers(1, 9), steps=st.none() | st.integers(1, 7), cut=st.integers(0, 25))
def test_any_number_of_workers_resumes_the_same_global_batches(rows, batch, workers, others, steps, cut):
    first, second = feeds(rows, batch, workers, steps), feeds(rows, batch, others, steps)
    global_batches(first, cut)
    for feed in second:
        feed.resume(first[0].position(), None)
    assert global_batches(second, 12) == global_batches(first, 12)


@given(units=st.integers(1, 9), ratio=st.integers(2, 5), workers=sizes["workers"], zipped=st.booleans())
def test_a_worker_gets_the_same_fraction_of_each_part(units, ratio, workers, zipped):
    whole = np.arange(units), np.arange(units * ratio)
    shares = [batches.share(whole, Portion.of(rank, workers, workers), zipped=zipped) for rank in range(workers)]
    working = [share for share in shares if share.rows]
    assert len(working) == (min(units, workers) if zipped else 1)
    for index, part in enumerate(whole):
        assert np.concatenate([share.data[index] for share in working]).tolist() == part.tolist()
        assert all(len(share.data[index]) * share.total == len(part) * share.rows for share in working)


def test_a_file_larger_than_memory_is_not_read_and_its_position_stays_small(tmp_path):
    huge = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", "float64", (1 << 20, 1 << 13))  # 64 GB of holes
    source = Arrays(indexable(huge), Reader(FixedSeating(0, 2), 0), batch_size=4, shuffle=True)
    feed = Feed(source, name="data", steps=None)
    batch = feed.next()
    assert (batch.data.shape, batch.data.dtype) == ((2, 1 << 13), "float32")
    assert len(json.dumps(dataclasses.asdict(feed.position()))) < 100

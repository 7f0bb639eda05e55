"""The ranks take turns to read a PyDataset, and get the batches of reading it one by one."""

import functools
import os
import queue
import random
import threading
import time
import types

import keras
import numpy as np
import pytest

import rerail
from rerail.feeds import pools
from rerail.loop import overrides, stage
from rerail.objects.attributes import Attributes
from tests.feeds.interrupted import X, Y, linear, run
from tests.feeds.ranks import joined, on_ranks, own_rows, reading
from tests.wording import says

READS = queue.SimpleQueue()  # the ranks share it, and would each see a list change between two steps
LEVEL = 0


class Noisy(keras.utils.PyDataset):
    """Eleven batches of four rows, and one of a single row."""

    def __init__(self, noise=lambda: np.random.normal(), **options):
        super().__init__(**options)
        self.order, self.shift, self.noise = np.arange(45), 0, noise

    def __len__(self):
        return 12

    def __getitem__(self, index):
        READS.put(index)
        chosen = self.order[4 * index :][:4]
        return {"x": chosen + self.shift + self.noise(), "text": chosen.astype(str)}, chosen % 2 == 0

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def epochs(count, between=lambda feed, step: None):
    def use(feed, _):
        found = []
        for _ in range(count):
            while batch := own_rows(feed):
                found.append(batch)
                between(feed, len(found))
            feed.end_epoch()
        return found

    return use


@pytest.mark.parametrize(("workers", "steps"), [(3, None), (5, 7)])
def test_each_batch_but_an_epochs_first_is_read_once(workers, steps):
    wanted = joined(on_ranks(1, lambda _: Noisy(), epochs(3), steps, shuffle=True))
    before = READS.qsize()
    assert joined(on_ranks(workers, lambda _: Noisy(), epochs(3), steps, shuffle=True)) == wanted
    first_batches, probes = 3 * (workers - 1), 5 * workers
    assert READS.qsize() - before == len(wanted) + first_batches + probes


@pytest.mark.parametrize(("slow_looks", "shared"), [(1, True), (100, False)], ids=["a pause", "always slow"])
def test_all_read_everything_only_if_watching_the_attributes_is_slow_each_time(monkeypatch, slow_looks, shared):
    stamp, costs, spent = Attributes.stamp, iter([10] * slow_looks), []

    def slow_stamp(attributes):
        spent.append(next(costs, 0))
        return stamp(attributes)

    monkeypatch.setattr(Attributes, "stamp", slow_stamp)
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))
    reasons = on_ranks(2, lambda _: Noisy(), lambda feed, _: feed.source.reads_all)
    assert [reason and "quicker than watching" in reason for reason in reasons] == [None if shared else True] * 2


class ShuffledByARead(Noisy):
    def __getitem__(self, index):
        batch = super().__getitem__(index)
        if index == 5:
            np.random.shuffle(self.order)
            self.order_before = [object()]
        return batch


@pytest.mark.parametrize("options", [{}, {"workers": 2, "use_multiprocessing": True}], ids=["alone", "processes"])
@pytest.mark.parametrize("kind", [Noisy, ShuffledByARead])
def test_a_change_in_an_epoch_acts_at_once(kind, options):
    def batches(ranks, said=None, **options):
        made = {}

        def shift(feed, step):
            made[feed.source.reader.group.rank].shift += 100 * (step == 3 and kind is Noisy)

        return joined(on_ranks(ranks, lambda rank: made.setdefault(rank, kind(**options)), epochs(2, shift), said=said))

    said = []
    assert batches(3, said, **options) == batches(1)
    assert ("between two steps" if kind is Noisy else "batches are read") in said[0]


@pytest.mark.parametrize("where", ["attribute", "closure"])
def test_an_edit_of_a_large_array_between_two_steps_acts_at_once(restart, where):
    def losses(**options):
        labels = np.zeros(5_000_000)

        class Held(keras.utils.PyDataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return X[:4], Y[:4] + self.labels[1]

        class Named(keras.utils.PyDataset):
            __len__ = Held.__len__

            def __getitem__(self, index):
                return X[:4], Y[:4] + labels[1]

        data = Held(**options) if where == "attribute" else Named(**options)
        data.labels = labels if where == "attribute" else None
        relabel = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: labels.put(1, batch))
        return rerail.fit(linear(), data, callbacks=[relabel], verbose=0).history

    assert losses(workers=2) == losses()


def level():
    return LEVEL


class Levels:
    @property
    def now(self):
        return LEVEL


SETTINGS = ["a global", "a closure", "a class", "a module", "a property", "a partial"]


@pytest.mark.parametrize("where", ["a callback", "a bound method", "a variable in a list", *SETTINGS])
def test_what_changes_outside_it_between_two_steps_acts_at_once(monkeypatch, where):
    class Schedule(keras.callbacks.Callback):
        level = 0

        def get(self):
            return self.level

    def batches(ranks, said):
        schedule, variables, settings = Schedule(), [keras.Variable(0.0)], types.SimpleNamespace(level=0)
        config, module = type("Config", (), {"level": 0}), types.ModuleType("config")
        module.level = 0
        noise = {
            "a callback": lambda: schedule.level,
            "a bound method": schedule.get,
            "a variable in a list": lambda: variables[0].numpy(),
            "a global": lambda: level(),
            "a closure": lambda: settings.level,
            "a class": lambda: config.level,
            "a module": lambda: module.level,
            "a property": lambda: Levels().now,
            "a partial": functools.partial(level),
        }[where]

        def change(feed, step):
            feed.source.reader.gather(None)  # the ranks share these objects, so all must have read the batch
            schedule.level = settings.level = config.level = module.level = 100 * (step >= 3)
            variables[0].assign(schedule.level)
            said.extend(filter(None, [feed.source.reads_all]))
            monkeypatch.setitem(globals(), "LEVEL", schedule.level)

        monkeypatch.setitem(globals(), "LEVEL", 0)
        return joined(on_ranks(ranks, lambda _: Noisy(noise), epochs(1, change), said=said))

    said = []
    assert batches(3, said) == batches(1, [])
    assert ("between two steps" if where in SETTINGS else "which each step may change") in said[0]


@pytest.mark.parametrize("where", ["a list of transforms", "a closure"])
def test_a_generator_that_seldom_changes_a_batch_is_drawn_from_as_in_one_process(where):
    class Sometimes:
        def __init__(self):
            self.generator = random.Random(0)

        def __call__(self):
            return 100 * (self.generator.random() < 0.26)

    def make(_):
        sometimes = Sometimes()
        data = Noisy(lambda: sometimes())
        data.transforms = [sometimes] if where != "a closure" else []
        return data

    assert joined(on_ranks(2, make, epochs(4))) == joined(on_ranks(1, make, epochs(4)))


def test_a_change_by_a_read_that_cannot_be_undone_is_refused():
    class Appending(Noisy):
        def __getitem__(self, index):
            self.seen[0] += [object()] * (index == 5)
            return super().__getitem__(index)

    def make(_):
        (data := Appending()).seen = [[object()]]
        return data

    assert all("cannot be undone" in str(error) for error in on_ranks(3, make, epochs(1)))


class Rewinding(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.numbers = self.numbers if index else iter(range(12))
        return np.array([next(self.numbers), next(self.numbers)])

    numbers = iter(())


class Caching(Rewinding):
    def __init__(self):
        super().__init__()
        self.shards = {0: range(4)}

    def __getitem__(self, index):
        shard = self.shards.setdefault(index // 2, range(index // 2 * 4, 12))
        return np.array(shard[index % 2 * 2 :][:2])


class BigEndian(Rewinding):
    def __getitem__(self, index):
        return np.arange(2 * index, 2 * index + 2, dtype=">i4")


@pytest.mark.parametrize("kind", [Rewinding, Caching, BigEndian])
def test_each_row_comes_once(kind):
    assert joined(on_ranks(2, lambda _: kind(), reading(6))) == [[(row,), (row + 1,)] for row in range(0, 12, 2)]


def test_a_read_that_fails_raises_on_every_rank_at_its_step():
    class Failing(Noisy):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 5 else 1 / 0

    def use(feed, _):
        reading(5)(feed, _)
        with pytest.raises(ZeroDivisionError):
            feed.next()

    assert on_ranks(3, lambda _: Failing(), use) == [None] * 3


def test_a_resume_within_a_round_knows_its_next_batch():
    def stopping(feed, _):
        reading(5)(feed, _)
        position = feed.position()
        return position, [own_rows(feed)], feed.position().fingerprint

    results = on_ranks(3, lambda _: Noisy(), stopping)
    position, _, fingerprint = results[0]

    def resuming(feed, _):
        feed.resume(position, None)
        feed.note_restored([], fingerprint)
        return [own_rows(feed)]

    said = []
    assert joined(on_ranks(2, lambda _: Noisy(), resuming, said=said)) == joined([result[1] for result in results])
    assert not said
    errors = on_ranks(2, lambda _: Noisy(lambda: 0), resuming)
    assert ["did not give the same batch" in str(error) for error in errors] == [True, True]


def test_threads_read_at_once_unless_they_draw():
    together, said = threading.Barrier(3, timeout=30), []

    def meeting():
        return 0 * together.wait() if threading.current_thread().name.startswith("rerail-reads") else 0

    wanted = joined(on_ranks(1, lambda _: Noisy(lambda: 0), epochs(2), 4))
    assert joined(on_ranks(1, lambda _: Noisy(meeting, workers=3, max_queue_size=3), epochs(2), 4, said=said)) == wanted
    assert (said, together.broken) == ([], False)
    wanted = joined(on_ranks(1, lambda _: Noisy(), epochs(2)))
    assert joined(on_ranks(2, lambda _: Noisy(workers=3), epochs(2), said=said)) == wanted
    assert ["set use_multiprocessing=True" in line for line in said] == [True]


def test_processes_draw_as_the_training_thread_would_and_one_that_dies_or_hangs_loses_nothing(tmp_path, monkeypatch):
    parent, said = os.getpid(), []

    def noting():
        with (tmp_path / "readers").open("a") as file:
            print(os.getpid(), file=file)
        return np.random.normal()

    def dying():
        return np.random.normal() if os.getpid() == parent else os._exit(1)

    def hanging():
        return np.random.normal() if os.getpid() == parent else threading.Event().wait()

    wanted, options = joined(on_ranks(1, lambda _: Noisy(), epochs(2))), {"workers": 2, "use_multiprocessing": True}
    assert joined(on_ranks(1, lambda _: Noisy(noting, **options), epochs(2), said=said)) == wanted
    readers = list(map(int, (tmp_path / "readers").read_text().split()))
    assert (len(readers) - readers.count(parent), said) == (2 * 11, [])
    assert joined(on_ranks(1, lambda _: Noisy(dying, **options), epochs(2), said=said)) == wanted
    monkeypatch.setattr(pools, "_STUCK_SECONDS", 0.2)
    assert joined(on_ranks(1, lambda _: Noisy(hanging, **options), epochs(2), said=said)) == wanted
    assert ["lost a reading process" in line for line in said] == [True, True]


def test_the_ranks_keep_in_step_when_only_one_loses_a_reading_process():
    parent = os.getpid()

    def make(rank):
        def noise():
            return os._exit(1) if rank == 1 and os.getpid() != parent else np.random.normal()

        return Noisy(noise, workers=1, use_multiprocessing=True)

    assert joined(on_ranks(2, make, epochs(2))) == joined(on_ranks(1, lambda _: Noisy(), epochs(2)))


def test_keras_2_gives_the_workers_to_fit(restart):
    import tf_keras as old

    threads = set()

    class Rows(old.utils.Sequence):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            threads.add(threading.current_thread().name.partition("_")[0])
            return X[4 * index :][:4], Y[4 * index :][:4]

    def fit(model, x):
        return rerail.fit(linear(), x, verbose=0)

    overrides.with_keras_arguments(fit, old.Model.fit, old.Sequential(), (Rows(),), {"workers": 2})
    assert "rerail-reads" in threads


def test_a_replay_that_has_become_slow_is_warned_of_once(restart, tmp_path, capsys, monkeypatch):
    def script(_):
        return rerail.fit(linear(), iter([(X, Y)] * 12), epochs=2, steps_per_epoch=6, verbose=0)

    run(restart, tmp_path / "quick", script)
    assert "warning" not in capsys.readouterr().err
    monkeypatch.setattr(stage, "_SLOW_REPLAY_SECONDS", 0)
    run(restart, tmp_path / "slow", script)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "would read" in line]
    assert says(line, "warning: ... step 2 ... training data again")

"""PyDatasets and Keras 2's Sequences: their hooks and their state."""

import collections
import functools
import json
import random
import types
import weakref

import h5py
import keras
import numpy as np
import pandas as pd
import pytest

from rerail.errors import RerailError
from rerail.feeds.position import Position
from rerail.objects import digests
from rerail.objects.attributes import Attributes, Changes
from tests.feeds.interrupted import Hook, X, Y, calm_and_resumed, keras_fit, linear, run
from tests.feeds.test_positions import feed_of


class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[4 * index :][:4], Y[4 * index :][:4]


def logging(base, name, events):
    class Logging(base):
        __len__, __getitem__ = Rows.__len__, Rows.__getitem__

        def on_epoch_begin(self):
            events.append(f"{name} begins")

        def on_epoch_end(self):
            events.append(f"{name} ends")

    return Logging()


def noting(base, events, stop_after=None):
    def note(self, hook, *arguments, **_):
        events.append(hook)
        if hook == "on_train_batch_end" and events.count(hook) == stop_after:
            self.model.stop_training = True

    hooks = "train_begin epoch_begin train_batch_end test_begin test_batch_end test_end epoch_end train_end"
    return type(
        "Noting", (base,), {f"on_{hook}": functools.partialmethod(note, f"on_{hook}") for hook in hooks.split()}
    )()


def hook_order(fit, model, sequence=keras.utils.PyDataset, callback=keras.callbacks.Callback):
    events = []
    data, held_out = logging(sequence, "training", events), logging(sequence, "validation", events)
    calls = [
        ({"validation_data": held_out}, None),
        ({"steps_per_epoch": 3, "validation_data": held_out, "validation_steps": 2, "validation_freq": 2}, None),
        ({}, 8),
        ({}, 6),
    ]
    for options, steps in calls:
        stop_after = steps and steps + events.count("on_train_batch_end")
        fit(model, data, epochs=2, callbacks=[noting(callback, events, stop_after)], **options)
    return events


def test_hooks_are_called_when_keras_calls_them(restart, tmp_path):
    expected = hook_order(keras_fit, linear())
    assert run(restart, tmp_path, lambda fit: hook_order(fit, linear())) == expected


def test_the_hook_of_a_sequence_is_called_when_keras_2_calls_it(restart, tmp_path):
    import tf_keras as old

    model = old.Sequential([old.layers.Dense(1)])
    model.compile("sgd", "mse")
    expected = hook_order(keras_fit, model, old.utils.Sequence, old.callbacks.Callback)
    assert run(restart, tmp_path, lambda fit: hook_order(fit, linear(), old.utils.Sequence)) == expected


def test_data_that_draws_and_grows_trains_as_under_keras(restart, tmp_path):
    class Growing(Rows):
        def __init__(self):
            super().__init__()
            self.batches, self.generator = 3, np.random.default_rng(1)

        def __len__(self):
            return self.batches

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, y + self.generator.normal(size=4).astype("float32")

    def script(fit):
        data = Growing()
        grow = Hook(on_epoch_end=lambda *_: setattr(data, "batches", data.batches + 1))
        return fit(linear(), data, epochs=1, shuffle=False, callbacks=[grow])[0]["loss"]

    assert run(restart, tmp_path, script) == pytest.approx(script(keras_fit), rel=1e-5)


def changed_by_callbacks(fit):
    class Lessons(Rows):
        level, settings = 1, types.SimpleNamespace(shift=0.0)

        def __init__(self):
            self.weights = np.ones(2000)

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x * self.weights[-1], y * self.level + self.settings.shift

    def promote(*_):
        for each in (data, held_out):
            each.level += 1
        weights[-1] *= 0.9

    def shift(*_):
        data.settings.shift += 0.1

    data, held_out, model = Lessons(), Lessons(), linear()
    weights = data.weights
    options = {"callbacks": [Hook(on_epoch_begin=promote, on_train_batch_end=shift)], "validation_data": held_out}
    return fit(model, data, epochs=2, **options), fit(model, data, **options), data.level


def drawing_from_generators_of_its_own(fit):
    class Noisy(Rows):
        def __init__(self):
            self.generators = np.random.default_rng(1), np.random.RandomState(2)
            self.python, self.calls = random.Random(3), 0

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            self.calls += 1
            return x + self.python.random(), y + sum(generator.normal() for generator in self.generators)

    data = Noisy()
    return fit(linear(), data, epochs=5, steps_per_epoch=4, validation_data=Noisy()), data.calls


class Large(Rows):
    def __init__(self):
        self.labels, self.frame = np.zeros(5_000_000), pd.DataFrame({"name": ["a"] * 5000})

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x, y + self.labels[1] + len(self.frame.name[1])


def large_data_that_a_callback_edits(fit):
    def relabel(*_):
        labels[1] += 1
        frame.loc[1, "name"] += "a"

    data = Large()
    labels, frame = data.labels, data.frame
    return fit(linear(), data, epochs=3, callbacks=[Hook(on_epoch_end=relabel)])


def large_data_that_its_hook_edits(fit):
    class Relabelled(Large):
        def on_epoch_end(self):
            self.labels[1] += 1
            self.frame.loc[1, "name"] += "a"

    return fit(linear(), Relabelled(), epochs=3)


def attributes_with_computed_names(fit):
    class Counting(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            for number, part in enumerate([self.model, self.model.layers[0], self.model.optimizer]):
                for name in (f"count_{number}", f"_count_{number}"):
                    setattr(part, name, getattr(part, name, 0) + 1)
                    logs[name] = getattr(part, name)

    return fit(linear(), Rows(), epochs=3, callbacks=[Counting()])


def a_table_that_its_hook_shuffles(fit):
    ends = []

    class Table(Rows):
        def __init__(self):
            self.frame = pd.DataFrame({"row": range(24), "name": list("ab") * 12})

        def __getitem__(self, index):
            chosen = self.frame.row.to_numpy()[4 * index :][:4]
            return X[chosen], Y[chosen]

        def on_epoch_end(self):
            ends.append(1)
            self.frame = self.frame.sample(frac=1)

    return fit(linear(), Table(), epochs=3, validation_data=Table()), len(ends)


def state_outside_the_object(fit):
    generator = np.random.default_rng(0)

    class Noisy(Rows):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, y + generator.normal()

    return fit(linear(), Noisy(), epochs=3)


def a_length_that_a_callback_shortens(fit):
    class Shrinking(Rows):
        batches = 6

        def __len__(self):
            return self.batches

    data = Shrinking()
    shorten = Hook(on_epoch_end=lambda *_: setattr(data, "batches", data.batches - 1))
    return fit(linear(), data, epochs=4, callbacks=[shorten])


def with_get_state(fit):
    class Counting(Rows):
        def __init__(self):
            self.seen = collections.deque([0])

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, y + len(self.seen)

        def get_state(self):
            return list(self.seen)

        def set_state(self, state):
            self.seen = collections.deque(state)

    data = Counting()
    return fit(linear(), data, epochs=3, callbacks=[Hook(on_epoch_end=lambda *_: data.seen.append(1))])


def a_generator_in_a_list_of_transforms(fit):
    class Sometimes:
        def __init__(self):
            self._generator = random.Random(0)

        def __call__(self, x):
            return -x if self._generator.random() < 0.4 else x

    class Augmented(Rows):
        def __init__(self):
            self.transforms = [types.SimpleNamespace(inner=[Sometimes()], shared=np.random.random.__self__)]

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return self.transforms[0].inner[0](x), y

    return fit(linear(), Augmented(), epochs=3)


def transforms_that_its_hook_makes_anew(fit):
    class Augmented(Rows):
        def __init__(self):
            self.epoch = 0
            self.on_epoch_end()

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + sum(transform.generator.random() for transform in self.transforms), y

        def on_epoch_end(self):
            self.epoch += 1
            self.shared = random.Random(-self.epoch / 2)
            generators = [self.shared, *map(random.Random, range(self.epoch))]
            self.transforms = [types.SimpleNamespace(generator=generator) for generator in generators]

    return fit(linear(), Augmented(), epochs=3)


def an_outside_generator_that_each_read_seeds(fit):
    generator = random.Random()

    class Noisy(Rows):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            generator.seed(index)
            return x, y + generator.random()

    return fit(linear(), Noisy(), epochs=3)


def objects_that_are_hard_to_look_at(fit):
    data = Rows()
    data.function = h5py.h5f.open  # its class has a descriptor for `__module__`
    data.library = types.SimpleNamespace(inner=[types.SimpleNamespace(gone=weakref.proxy(Rows()))])
    return fit(linear(), data, epochs=3)


def a_callback_with_a_generator(fit):
    class Jitter(keras.callbacks.Callback):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def on_train_batch_end(self, batch, logs):
            self.model.optimizer.learning_rate = self.generator.uniform(0.01, 0.02)

    return fit(linear(), Rows(), epochs=3, callbacks=[Jitter()])


@pytest.mark.parametrize(
    "script",
    [
        changed_by_callbacks,
        drawing_from_generators_of_its_own,
        large_data_that_a_callback_edits,
        large_data_that_its_hook_edits,
        attributes_with_computed_names,
        a_table_that_its_hook_shuffles,
        state_outside_the_object,
        a_length_that_a_callback_shortens,
        with_get_state,
        a_generator_in_a_list_of_transforms,
        transforms_that_its_hook_makes_anew,
        an_outside_generator_that_each_read_seeds,
        objects_that_are_hard_to_look_at,
        a_callback_with_a_generator,
    ],
)
def test_it_resumes_exactly(restart, tmp_path, capsys, script):
    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    said = capsys.readouterr().err
    assert "warning" not in said
    assert ("read the input again" in said) == (script is state_outside_the_object)


@pytest.mark.parametrize("where", ["attribute", "closure"])
def test_a_queue_that_a_callback_changes_and_the_input_reads_resumes(restart, tmp_path, capsys, where):
    def script(fit):
        queue = collections.deque([1])

        class Queued(Rows):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x, y * len(queue)

        data = Queued()
        data.lessons = queue if where == "attribute" else None
        return fit(linear(), data, epochs=2, callbacks=[Hook(on_epoch_end=lambda *_: queue.append(1))])

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11,))
    assert resumed == calm
    assert "warning" not in capsys.readouterr().err


def test_what_has_changed_in_an_input_and_cannot_be_saved_stops_a_resume(restart, tmp_path):
    def script(fit):
        data = Rows()
        return fit(linear(), data, epochs=2, callbacks=[Hook(on_epoch_end=lambda *_: setattr(data, "lesson", 1j))])

    run(restart, tmp_path, script, stop_at=11)
    with pytest.raises(RerailError, match="`lesson` of the training data"):
        run(restart, tmp_path, script)


def test_an_edit_of_large_data_that_no_checkpoint_holds_stops_a_resume(restart, tmp_path):
    def script(fit):
        data = Large()
        return fit(linear(), data, epochs=2, callbacks=[Hook(on_epoch_end=lambda *_: data.labels.put(1, 5))])

    run(restart, tmp_path, script, stop_at=11)
    with pytest.raises(RerailError, match="`labels` of the training data"):
        run(restart, tmp_path, script)


def test_a_stored_checksum_of_a_sample_still_matches():
    attributes = Attributes(data := Large())
    data.labels += 1
    assert attributes.restore(Changes({}, {"labels": digests.of(data.labels).checksum})) == []


def test_a_position_without_a_journal_has_had_the_hooks_around_each_pass():
    events = []
    feed = feed_of(logging(keras.utils.PyDataset, "it", events))
    assert feed.resume(Position(1, 2, 2), None)
    assert events == ["it begins", "it ends", "it begins"]
    assert len(list(iter(feed.next, None))) == 4
    assert len(json.dumps(feed.position().journal)) < 200


def test_only_what_has_changed_is_saved_and_a_huge_array_is_only_sampled(tmp_path):
    data = Rows()
    data.mapped = np.lib.format.open_memmap(tmp_path / "holes.npy", "w+", "float64", (1 << 20, 1 << 13))
    data.images, data.labels, data.large = np.zeros((1000, 100)), [0, 1], np.arange(5e6)
    attributes = Attributes(data)
    assert attributes.changes() == ({}, {})
    data.labels.reverse()
    data.large += 1
    saved, unsaved = attributes.changes()
    assert (saved, list(unsaved)) == ({"labels": ([1, 0], True)}, ["large"])


@pytest.mark.parametrize(
    "large", ["a" * 10**6, [b"a" * 10**4] * 20, {"train": pd.DataFrame({"a": [1]})}], ids=["text", "texts", "tables"]
)
def test_large_texts_and_tables_outside_it_are_not_looked_at_in_each_step(large):
    small = {"names": ["a", "b"]}
    data = types.SimpleNamespace(read=lambda: (large, small))
    assert Attributes(data).stamp_of_named() == [digests.quick(small)]


def test_a_change_of_one_number_in_a_long_table_shows():
    data = Rows()
    data.frame = pd.DataFrame({"label": np.zeros(12_000), "name": "a"})
    attributes = Attributes(data)
    data.frame.loc[11_001, "label"] = 1
    assert list(attributes.changes().unsaved) == ["frame"]


def test_a_pydataset_and_its_base_of_the_same_name_both_resume(restart, tmp_path):
    def script(fit):
        class Rows(keras.utils.PyDataset):
            scale = 1

            def __len__(self):
                return 6

            def __getitem__(self, index):
                return X[4 * index :][:4] / self.scale, Y[4 * index :][:4] + self.shift

        def change(*_):
            Rows.scale, derived.shift = Rows.scale + 1, derived.shift + 1

        derived = type("Rows", (Rows,), {"shift": 0})
        return fit(linear(), derived(), epochs=3, callbacks=[Hook(on_epoch_end=change)])

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm

"""State that a callback keeps out of plain sight comes back too."""

import collections
import dataclasses
import json
import types

import keras
import pytest
import tensorflow as tf

from rerail.objects import values
from rerail.state.callback_state import CallbackStates

Hook = keras.callbacks.LambdaCallback


def watch(callback):
    states = CallbackStates()
    states.watch("Hook/0", callback)
    states.begin([], [], [])
    states.note_opened()
    return states


def calm_and_resumed(make):
    """What the hook gives in its next calls, after three in one callback, and in a new one that is restored."""
    states = watch(calm := make())
    for _ in range(3):
        calm.on_epoch_end()
    saved = json.loads(json.dumps(states.capture(arrays := {})))
    assert not states.unsaved()
    (restored := watch(resumed := make())).restore(saved, arrays, is_last=True)
    assert restored.checksums() == states.checksums()
    return [[callback.on_epoch_end() for _ in range(4)] for callback in (calm, resumed)]


def tensorflows_generator():
    draws = tf.random.Generator.from_seed(1)
    return Hook(on_epoch_end=lambda: float(draws.normal(())))


def keras_generator():
    seeds = keras.random.SeedGenerator(1)
    return Hook(on_epoch_end=lambda: float(keras.random.normal((), seed=seeds)))


def named_by_a_tf_function():
    total = tf.Variable(0)
    add = tf.function(lambda: total.assign_add(1), autograph=False)
    return Hook(on_epoch_end=lambda: int(add()))


def named_by_a_function_in_a_list():
    seen = []
    actions = [lambda: seen.append(1), lambda: len(seen)]
    return Hook(on_epoch_end=lambda: [action() for action in actions])


class Tracker:
    def __init__(self):
        self.series = {"loss": []}

    def __getitem__(self, name):
        return self.series[name]


def object_with_items():
    tracker = Tracker()
    return Hook(on_epoch_end=lambda: tracker["loss"].append(1) or len(tracker["loss"]))


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def object_with_slots():
    def count():
        counter.count += 1
        return counter.count

    counter = Slotted()
    return Hook(on_epoch_end=count)


class Phases(keras.callbacks.Callback):
    def __init__(self):
        self.phases = [types.SimpleNamespace(rate=rate, epochs=0) for rate in (3, 2, 1)]
        self.phase, self.count = self.phases[0], 0

    def on_epoch_end(self):
        self.phase.epochs += 1
        self.count += 1
        if self.count % 2 == 0:
            self.phase = self.phases[self.count // 2 % 3]
        return self.phase.rate, [phase.epochs for phase in self.phases]


class Resetting(keras.callbacks.Callback):
    def __init__(self):
        self.count = 0
        self.reset()

    def reset(self):
        self.sums = collections.defaultdict(lambda: 0.5)

    def on_epoch_end(self):
        self.count += 1
        self.sums[self.count] += 1
        if self.count % 2 == 0:
            self.reset()
        return dict(self.sums)


def nested_default():
    sums = {"train": collections.defaultdict(lambda: 0.5)}
    return Hook(on_epoch_end=lambda: sums["train"][len(sums["train"])] + len(sums["train"]))


def count_beside_a_variable():
    def add():
        average["steps"] += 1
        return average["steps"], int(average["sum"].assign_add(2))

    average = {"steps": 0, "sum": tf.Variable(0)}
    return Hook(on_epoch_end=add)


class PhaseFirst(Phases):
    """Its first phase is found by the attribute that moves on. The second's count comes to the first's initial one."""

    def __init__(self):
        self.phase = None
        super().__init__()
        self.phases[1].epochs = -1


@pytest.mark.parametrize(
    "make",
    [
        tensorflows_generator,
        keras_generator,
        named_by_a_tf_function,
        named_by_a_function_in_a_list,
        object_with_items,
        object_with_slots,
        Phases,
        PhaseFirst,
        count_beside_a_variable,
        Resetting,
        nested_default,
    ],
)
def test_a_restored_callback_goes_on_alike(make):
    calm, resumed = calm_and_resumed(make)
    assert resumed == calm


def test_a_restore_takes_back_a_hooks_move_to_another_object():
    saved = watch(Phases()).capture(arrays := {})
    states = watch(callback := Phases())
    callback.phase = callback.phases[1]
    states.restore(saved, arrays, is_last=True)
    assert callback.phase is callback.phases[0]


def test_a_generator_that_a_replayed_input_has_drawn_from_is_left_to_it():
    states = watch(first := tensorflows_generator())
    drawn = [first.on_epoch_end() for _ in range(3)]  # the input's threads are ahead of the training
    saved = states.capture(arrays := {})
    states = watch(second := tensorflows_generator())
    second.on_epoch_end()
    states.note_input_resumed(in_background=False)
    states.restore(saved, arrays, is_last=True)
    assert second.on_epoch_end() == drawn[1]


def test_a_move_that_a_replayed_input_has_made_is_left_to_it():
    (callback := Hook()).reader = types.SimpleNamespace(shards=[Tracker() for _ in range(3)])
    reader = callback.reader
    reader.shard = reader.shards[0]
    states = watch(callback)
    reader.shard = reader.shards[2]
    saved = states.capture(arrays := {})
    reader.shard = reader.shards[1]
    states.note_input_resumed(in_background=True)
    states.restore(saved, arrays, is_last=True)
    assert reader.shard is reader.shards[1]


def test_what_an_earlier_release_did_not_look_at_stays_as_the_hooks_have_made_it():
    (callback := Phases()).tracker = Tracker()
    states = watch(callback)
    callback.phase, callback.tracker.series = callback.phases[1], {"other": []}
    states.restore(values.encode({"Hook/0": ({"count": 2}, [], {})}, {}), {}, is_last=True)
    assert (callback.count, callback.phase.rate, callback.tracker.series) == (2, 2, {"other": []})

"""What callbacks hold and do, as scripts really write them. One worker, stopped and resumed."""

import collections
import itertools
import time
from decimal import Decimal
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from tests.feeds.interrupted import Hook, X, Y, calm_and_resumed, keras_fit, linear, run

Callback = keras.callbacks.Callback


class AveragingInVariables(Callback):
    def on_train_begin(self, logs=None):
        self.shadow = [tf.Variable(weight) for weight in self.model.get_weights()]

    def on_train_batch_end(self, batch, logs=None):
        for shadow, weight in zip(self.shadow, self.model.get_weights(), strict=True):
            shadow.assign(0.9 * shadow + 0.1 * weight)

    def on_train_end(self, logs=None):
        self.model.set_weights([variable.numpy() for variable in self.shadow])


class Smoothing(Callback):
    def __init__(self):
        super().__init__()
        self.window = collections.deque(maxlen=10)

    def on_epoch_end(self, epoch, logs=None):
        self.window.append(logs["loss"])
        logs["smooth"] = sum(self.window) / len(self.window)


class WithHelper(Callback):
    class Meter:
        def __init__(self):
            self.total = 0.0

    def __init__(self):
        super().__init__()
        self.meter = self.Meter()

    def on_epoch_end(self, epoch, logs=None):
        self.meter.total += logs["loss"]
        logs["total"] = self.meter.total


class AveragingInAModel(Callback):
    def on_train_begin(self, logs=None):
        self.average = linear()

    def on_train_batch_end(self, batch, logs=None):
        pairs = zip(self.average.get_weights(), self.model.get_weights(), strict=True)
        self.average.set_weights([0.9 * old + 0.1 * new for old, new in pairs])

    def on_train_end(self, logs=None):
        self.model.set_weights(self.average.get_weights())


class WithMetric(Callback):
    def __init__(self):
        super().__init__()
        self.metrics = {"mean": keras.metrics.Mean()}

    def on_epoch_end(self, epoch, logs=None):
        logs["mean"] = float(self.metrics["mean"](logs["loss"]))


class WithLargeArray(Callback):
    def __init__(self):
        super().__init__()
        self.sums = np.zeros(3 << 20)

    def on_epoch_end(self, epoch, logs=None):
        self.sums[5] += logs["loss"]
        logs["sum"] = self.sums[5]


class WithIterators(Callback):
    def __init__(self):
        super().__init__()
        self.counted, self.rates = enumerate(itertools.cycle("ab")), iter([0.1, 0.2, 0.3, 0.4])

    def on_epoch_begin(self, epoch, logs=None):
        self.rate = next(self.rates)

    def on_train_batch_end(self, batch, logs=None):
        self.last = next(self.counted)

    def on_epoch_end(self, epoch, logs=None):
        logs.update(count=self.last[0], rate=self.rate)


class WithOwnWay(WithHelper):
    class Meter:
        total = property(lambda self: float(self.exact), lambda self, value: self.set_state(str(value)))
        exact = Decimal(0)

        def get_state(self):
            return str(self.exact)

        def set_state(self, state):
            self.exact = Decimal(state)


@pytest.mark.parametrize(
    "kind",
    [
        AveragingInVariables,
        AveragingInAModel,
        WithMetric,
        Smoothing,
        WithHelper,
        WithOwnWay,
        WithLargeArray,
        WithIterators,
    ],
)
def test_what_a_callback_holds_resumes(restart, tmp_path, capsys, kind):
    def script(fit):
        return fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[kind()])

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    assert "warning" not in capsys.readouterr().err


class Keeping(Callback):
    def __init__(self, make):
        self.make, self.kept = make, {"unit": Decimal(1), "items": []}

    def on_epoch_end(self, epoch, logs=None):
        self.kept["items"].append(self.make(logs["loss"]))


@pytest.mark.parametrize("stop", [11, None], ids=["resumed", "finished"])
def test_what_cannot_be_saved_is_named_at_once_and_stops_only_a_resume_that_uses_it(restart, tmp_path, capsys, stop):
    def script(fit):
        fit(linear(), X, Y, batch_size=4, epochs=2, callbacks=[keeping := Keeping(Decimal)])
        return keeping.kept

    run(restart, tmp_path, script, stop)
    assert "warning: the callback Keeping's `kept`" in capsys.readouterr().err
    kept = run(restart, tmp_path, script)
    assert (kept["unit"], len(kept["items"])) == (1, 2)
    with pytest.raises(rerail.RerailError, match="Keeping's `kept`"):
        sum(kept["items"])


def test_a_generator_that_a_callback_draws_from_is_named_at_once_and_stops_a_resume(restart, tmp_path, capsys):
    def script(fit):
        rates = (0.1 / number for number in range(1, 9))
        return fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[Hook(on_epoch_end=lambda *_: next(rates))])

    run(restart, tmp_path, script, 11)
    assert "warning: the script's `rates`" in capsys.readouterr().err
    with pytest.raises(rerail.RerailError, match="`rates`"):
        run(restart, tmp_path, script)


def test_variables_that_a_callback_makes_late_are_named_at_once_and_stop_a_resume(restart, tmp_path, capsys):
    def script(fit):
        return fit(linear(), X, Y, batch_size=4, epochs=2, callbacks=[Keeping(tf.Variable)])

    run(restart, tmp_path, script, 11)
    assert "warning: the callback Keeping's `kept`" in capsys.readouterr().err
    with pytest.raises(rerail.RerailError, match="Keeping's `kept`"):
        run(restart, tmp_path, script)


def test_what_a_callback_only_reads_is_not_saved_and_may_be_edited(restart, tmp_path, capsys):
    class Reading(Callback):
        def __init__(self, factor):
            self.settings, self.words = SimpleNamespace(factor=factor), np.array(["a", "b"])
            self.teacher = keras.Sequential([keras.Input((500,)), keras.layers.Dense(500)])

        def on_train_begin(self, logs=None):
            self.weights = self.model.weights

        def on_epoch_end(self, epoch, logs=None):
            logs["factor"] = self.settings.factor

    def training(factor):
        return lambda fit: fit(linear(), X, Y, batch_size=4, epochs=2, callbacks=[Reading(factor)])

    run(restart, tmp_path, training(1), 11)
    assert run(restart, tmp_path, training(2))[0]["factor"] == [1, 2]
    assert max(path.stat().st_size for path in tmp_path.glob("step-*/*")) < 500 * 500
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("epoch", "anew", "eagerly"),
    [(0, False, False), (1, True, False), (1, False, False), (0, False, True)],
    ids=["before the first step", "with a new train function", "too late for Keras too", "in an eager step"],
)
def test_a_callback_that_freezes_a_layer_acts_as_in_keras(restart, tmp_path, capsys, epoch, anew, eagerly):
    def script(fit):
        def freeze(number, _):
            if number == epoch:
                layers[0].trainable = False
                model.make_train_function(force=anew) if anew else None

        start = keras.initializers.Constant(0.1)
        layers = [keras.layers.Dense(size, kernel_initializer=start, name=f"of_{size}") for size in (2, 1)]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=eagerly)
        fit(model, X, Y, batch_size=4, epochs=3, shuffle=False, callbacks=[Hook(on_epoch_begin=freeze)])
        return model.get_weights()[0]

    plain, ours = script(keras_fit), run(restart, tmp_path, script)
    assert "warning" not in capsys.readouterr().err
    np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_a_log_that_is_a_variable_leaves_the_history_whole(restart, tmp_path):
    class LoggingRate(Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["lr"] = self.model.optimizer.learning_rate

    def script(fit):
        history, _ = fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[LoggingRate()])
        return history["loss"]

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm


def test_a_logger_that_two_stages_use_writes_the_same_file_after_a_resume(restart, tmp_path):
    def script(fit):
        model, path = linear(), rerail.directory() / "log.csv"
        callbacks = [keras.callbacks.CSVLogger(path)]
        fit(model, X, Y, batch_size=4, epochs=2, callbacks=callbacks)
        fit(model, X, Y, batch_size=4, epochs=1, callbacks=callbacks)
        return path.read_text()

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11,))
    assert resumed == calm


def test_a_logs_columns_stay_when_the_resumed_epoch_has_other_keys_than_the_first(restart, tmp_path):
    def script(fit):
        path = rerail.directory() / "log.csv"
        callbacks = [keras.callbacks.LearningRateScheduler(lambda *_: 0.01), keras.callbacks.CSVLogger(path)]
        fit(linear(), X, Y, batch_size=4, epochs=4, validation_data=(X, Y), validation_freq=2, callbacks=callbacks)
        return path.read_text()

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11,))
    assert resumed == calm


def test_a_callback_inside_another_resumes(restart, tmp_path):
    class AfterWarmUp(Callback):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def on_train_begin(self, logs=None):
            self.inner.set_model(self.model)
            self.inner.on_train_begin(logs)

        def on_epoch_end(self, epoch, logs=None):
            if epoch >= 1:
                self.inner.on_epoch_end(epoch, logs)

    def script(fit):
        stop = keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2, mode="min")
        return fit(linear(), X, Y, batch_size=4, epochs=8, callbacks=[AfterWarmUp(stop)])

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(17,))
    assert resumed == calm


def test_an_array_that_a_callback_shares_with_the_data_stays_shared(restart, tmp_path):
    class Rows(keras.utils.PyDataset):
        def __init__(self, weights):
            super().__init__()
            self.weights = weights

        def __len__(self):
            return 6

        def __getitem__(self, index):
            rows = slice(4 * index, 4 * index + 4)
            return X[rows], Y[rows], self.weights[rows].copy()

    class Reweighting(Callback):
        def __init__(self, weights):
            super().__init__()
            self.weights = weights

        def on_epoch_end(self, epoch, logs=None):
            self.weights[::2] *= 0.5

    def script(fit):
        weights = np.ones(24, "float32")
        return fit(linear(), Rows(weights), epochs=3, callbacks=[Reweighting(weights)])

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11,))
    assert resumed == calm


def test_a_list_in_a_callbacks_class_resumes(restart, tmp_path):
    def script(fit):
        class Recording(Callback):
            losses = []  # noqa: RUF012

            def on_epoch_end(self, epoch, logs=None):
                self.losses.append(logs["loss"])

        fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[recording := Recording()])
        return recording.losses

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm


def test_the_best_model_saved_by_batches_resumes(restart, tmp_path):
    def script(fit):
        path = rerail.directory() / "best.keras"
        best = keras.callbacks.ModelCheckpoint(path, monitor="loss", save_best_only=True, save_freq=6)
        return fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[best])

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11,))
    assert resumed == calm


@pytest.mark.parametrize("kind", ["generator", "PyDataset"])
@pytest.mark.parametrize("held", ["itself", "in an object"])
def test_what_the_input_changes_and_a_callback_holds_resumes(restart, tmp_path, capsys, kind, held):
    def script(fit):
        sampler = SimpleNamespace(draws=np.random.default_rng(0))

        def batch():
            chosen = sampler.draws.integers(24, size=4)
            return X[chosen], Y[chosen]

        class Rows(keras.utils.PyDataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return batch()

        if kind == "PyDataset":
            (data := Rows()).sampler = sampler
        else:
            data = (batch() for _ in range(99))
        (holder := Callback()).held = sampler.draws if held == "itself" else sampler
        steps = 6 if kind == "generator" else None
        return fit(linear(), data, epochs=3, steps_per_epoch=steps, callbacks=[holder])

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    assert "warning" not in capsys.readouterr().err


def test_a_callback_that_holds_a_prefetched_reader_does_not_move_its_cursor(restart, tmp_path):
    class Reader:
        def batches(self):
            self.cursor = 0
            while self.cursor < 24:
                time.sleep(0.01)
                self.cursor += 4
                yield X[self.cursor - 4 :][:4], Y[self.cursor - 4 :][:4]

    def script(fit):
        (holder := Hook(on_train_batch_end=lambda *_: time.sleep(0.05))).reader = Reader()
        spec = tf.TensorSpec((4, 3)), tf.TensorSpec((4,))
        data = tf.data.Dataset.from_generator(holder.reader.batches, output_signature=spec).prefetch(3)
        return fit(linear(), data, epochs=3, callbacks=[holder])

    calm, resumed = calm_and_resumed(restart, tmp_path, script, stops=(11, 16))
    assert resumed == calm


def test_callbacks_of_two_classes_with_one_name_both_run_and_resume(restart, tmp_path):
    def counting(amount):
        class Counting(Callback):
            def __init__(self):
                self.count = 0

            def on_train_batch_end(self, batch, logs=None):
                self.count += amount

        return Counting()

    def script(fit):
        fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=(both := [counting(1), counting(100)]))
        return [counter.count for counter in both]

    assert calm_and_resumed(restart, tmp_path, script) == ([18, 1800], [18, 1800])


@pytest.mark.parametrize("kind", ["CSVLogger", "ProgbarLogger", "ModelCheckpoint"])
def test_a_subclass_of_a_writer_keeps_its_own_attributes(restart, tmp_path, capsys, kind):
    class Summing(getattr(keras.callbacks, kind)):
        total = 0

        def on_epoch_end(self, epoch, logs=None):
            self.total += logs["loss"]
            super().on_epoch_end(epoch, {**logs, "total": self.total})

    def script(fit):
        path = rerail.directory() / "written.keras"
        summing = Summing() if kind == "ProgbarLogger" else Summing(path)
        history, _ = fit(linear(), X, Y, batch_size=4, epochs=3, callbacks=[summing])
        assert summing.total == sum(history["loss"])
        return summing.total, kind == "CSVLogger" and path.read_text()

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("eagerly", [False, True], ids=["traced", "eager"])
def test_an_evaluation_that_a_callback_stops_ends_as_in_keras(restart, eagerly):
    def evaluated(evaluate):
        def end(batch, logs=None):
            calls.append(batch)
            model.stop_evaluating = batch == 1

        model, calls = linear(), []
        model.compile("sgd", "mse", run_eagerly=eagerly)
        hook = Hook(on_test_batch_begin=lambda batch, logs=None: calls.append(batch), on_test_batch_end=end)
        return [evaluate(model, X, Y, batch_size=4, verbose=0, callbacks=[hook]), *calls]

    assert evaluated(rerail.evaluate) == pytest.approx(evaluated(keras.Model.evaluate))

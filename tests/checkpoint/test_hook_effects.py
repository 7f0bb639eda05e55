"""What a hook does outside its callback's plain attributes lasts through a restart. One worker, in this process."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from rerail.errors import RerailError

X = np.linspace(0, 1, 20, dtype="float32").reshape(10, 2)


class Killed(BaseException):
    pass


class Kill(keras.callbacks.Callback):
    def get_state(self):
        return None

    def set_state(self, _):
        pass

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (2, 3):
            raise Killed


def new_model(library=keras, **compiled):
    model = library.Sequential([library.Input((2,)), library.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", **compiled)
    return model


def fit(model, *callbacks):
    rerail.fit(model, X, X[:, :1], batch_size=2, epochs=4, verbose=0, callbacks=list(callbacks))


@pytest.fixture
def calm_and_resumed(restart, tmp_path):
    """What a script returns without a fault, and after one. It is given the callbacks to add."""

    def both(script):
        restart(tmp_path / "calm")
        calm = script()
        restart(tmp_path / "killed")
        with pytest.raises(Killed):
            script(Kill())
        restart(tmp_path / "killed")
        return calm, script()

    return both


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_attributes_of_the_model_and_its_layers(calm_and_resumed, package, tmp_path):
    library = pytest.importorskip(package)

    class Noting(library.Model):
        def __init__(self):
            super().__init__()
            self.dense, self._notes = library.layers.Dense(1, kernel_initializer="ones"), 0
            self.scales = {"all": [[self.add_weight(shape=(), initializer="ones", name="scale")]]}

        def call(self, x):
            self.traced = [x]
            return self.dense(x) * self.scales["all"][0][0]

        def note(self):
            self._notes += 1

    class Best(library.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            model = self.model
            model.note()
            model.scores.append([logs["loss"]])
            model.series["epochs"].append(epoch)
            model.dense.seen.add(epoch)
            assert all([model.traced, model.scales, model.optimizer, model.history, not model.stop_training])
            if epoch == 0:
                model.best, model.kept, model.pair = logs["loss"], model.get_weights(), (1, 2)

    class KillHere(Kill, library.callbacks.Callback):
        pass

    def script(*more):
        model = Noting()
        model(X)
        model.compile("sgd", "mse")
        model.best, model.scores, model.series, model.dense.seen = np.inf, [], {"epochs": []}, set()
        scores = model.scores
        fit(model, Best(), *(KillHere() for _ in more))
        assert len(model.trainable_weights) == 3
        tf.train.Checkpoint(model).write(str(tmp_path / "weights"))  # which refuses a wrapper that was tampered with
        kept = [weight.tolist() for weight in model.kept]
        return (
            model.best,
            kept,
            [*map(list, scores)],
            list(model.series["epochs"]),
            model.dense.seen,
            model._notes,
            *model.pair,
        )

    calm, resumed = calm_and_resumed(script)
    assert calm == resumed


def test_an_attribute_of_the_model_that_cannot_be_saved_stops_its_use(calm_and_resumed):
    def script(*more):
        def end_epoch(epoch, _):
            if epoch == 0:
                model.rates = (rate for rate in range(9))
            next(model.rates)

        model = new_model()
        fit(model, keras.callbacks.LambdaCallback(on_epoch_end=end_epoch), *more)

    with pytest.raises(RerailError, match="`rates`"):
        calm_and_resumed(script)


def test_attributes_of_a_function_and_files_in_memory(calm_and_resumed):
    def script(*more):
        def end_epoch(epoch, _):
            end_epoch.calls += 1
            print(epoch, file=text)
            data.write(bytes([255 - epoch]))

        end_epoch.calls, text, data = 0, io.StringIO(), io.BytesIO()
        fit(new_model(), keras.callbacks.LambdaCallback(on_epoch_end=end_epoch), *more)
        return end_epoch.calls, text.getvalue(), data.getvalue()

    assert calm_and_resumed(script) == ((4, "0\n1\n2\n3\n", b"\xff\xfe\xfd\xfc"),) * 2


def outside():
    return "outside"


class Swapping(keras.callbacks.Callback):
    def __init__(self, makes_one=False):
        self.steps, self.seen, self.makes_one = [lambda: "listed"], [], makes_one
        self.one = self.two = self.three = self.first

    def first(self):
        return "first"

    def second(self):
        return "second"

    def on_epoch_end(self, epoch, logs=None):
        self.seen.append([self.one(), self.two(), self.three()])
        if epoch == 0:
            self.one, self.two, self.three = self.second, outside, (lambda: 1) if self.makes_one else self.steps[0]


def test_a_swapped_function(calm_and_resumed):
    def script(*more):
        fit(new_model(), callback := Swapping(), *more)
        return callback.seen

    calm, resumed = calm_and_resumed(script)
    assert calm == resumed


def test_a_function_that_a_hook_has_made_stops_its_use(calm_and_resumed):
    with pytest.raises(RerailError, match="`three`"):
        calm_and_resumed(lambda *more: fit(new_model(), Swapping(makes_one=True), *more))


def test_eager_random_ops(calm_and_resumed):
    def script(*more):
        def draw(*_, **__):
            drawn.extend([float(tf.random.normal(())), float(tf.random.uniform((), seed=1))])
            drawn.append(int(tf.random.shuffle(tf.random.uniform([3], 0, 2**30, tf.int32))[0]))

        drawn, hooks = [], ("on_train_begin", "on_epoch_begin", "on_train_batch_end", "on_epoch_end", "on_train_end")
        fit(new_model(), keras.callbacks.LambdaCallback(**dict.fromkeys(hooks, draw)), *more)
        return [*drawn, float(tf.random.normal(()))]

    calm, resumed = calm_and_resumed(script)
    assert calm == resumed
    assert len(set(calm)) == len(calm)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_random_ops_in_the_functions_that_a_hook_calls(calm_and_resumed, package):
    library = pytest.importorskip(package)

    class Sampling(library.layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x))

    def script(*more):
        @tf.function
        def in_a_loop():
            return tf.map_fn(lambda _: tf.random.uniform(()), tf.zeros(2))

        def draw(*_):
            with tf.GradientTape() as tape:
                product = scaled(one)
            found = [product, early(), in_a_loop(), in_a_loop(), compiled(), sampler.predict(X[:1], verbose=0)[0]]
            assert tape.gradient(product, one) == product
            drawn.extend(np.hstack(found).tolist())

        drawn, one, sampler = [], tf.Variable(1.0), library.Sequential([library.Input((2,)), Sampling()])
        scaled = tf.function(lambda factor: factor * tf.random.uniform((), 1, 2))
        early = tf.function(lambda: tf.random.normal((), seed=1)).get_concrete_function()
        compiled = tf.function(lambda: tf.random.normal(()), jit_compile=True)
        fit(new_model(), keras.callbacks.LambdaCallback(on_epoch_end=draw), *more)
        return [*drawn, float(early())]

    calm, resumed = calm_and_resumed(script)
    assert calm == resumed
    assert len(set(calm)) == len(calm)


class Noisy(keras.Sequential):
    """Its `noise` is traced before any step, like a function of a loaded SavedModel."""

    def test_step(self, data):
        return super().test_step((data[0] + self.noise(), data[1]))


def validation_losses(*callbacks, **compiled):
    model = Noisy(new_model().layers)
    model.noise = tf.function(lambda: tf.random.normal(())).get_concrete_function()
    model.compile("sgd", "mse", **compiled)
    options = {"batch_size": 2, "epochs": 4, "verbose": 0, "callbacks": callbacks}
    return rerail.fit(model, X, X[:, :1], validation_data=(X, X[:, :1]), **options).history["val_loss"]


def test_random_ops_in_a_graph_that_an_eager_step_calls(calm_and_resumed):
    calm, resumed = calm_and_resumed(lambda *more: validation_losses(*more, run_eagerly=True))
    assert calm == resumed


def test_random_ops_that_stay_in_the_graph_of_a_validation_step_stop_a_resume(calm_and_resumed):
    with pytest.raises(RerailError, match="RandomStandardNormal"):
        calm_and_resumed(validation_losses)


def test_a_hook_that_sets_the_seed_gets_its_numbers(restart):
    def draw(*_):
        tf.random.set_seed(3)
        drawn.append((float(tf.random.normal(())), float(traced())))

    drawn, traced = [], tf.function(lambda: tf.random.normal(()))
    fit(new_model(), keras.callbacks.LambdaCallback(on_epoch_end=draw))
    draw()
    assert drawn == drawn[-1:] * 5


@pytest.mark.parametrize("shape", [None, [None, 1]])
def test_a_variable_whose_shape_changes(calm_and_resumed, shape):
    def script(*more):
        def capture(_, predicted):
            last.assign(predicted)
            return 0.0

        last, seen = tf.Variable([[0.0]], shape=tf.TensorShape(shape), trainable=False), []
        hook = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: seen.append(last.numpy().tolist()))
        fit(new_model(metrics=[capture]), hook, *more)
        return seen

    calm, resumed = calm_and_resumed(script)
    assert calm == resumed

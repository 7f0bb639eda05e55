"""State outside the model, which a resume must bring back all the same. One worker, as under plain `python`."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from rerail.messages import Begin
from rerail.protocol import Assignment, Settings
from rerail.session import identity
from tests.launching import committed_steps, resumed_steps

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = X.sum(1)
Hook = keras.callbacks.LambdaCallback


def make(loss="mse"):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), loss)
    return model


def python_draws_in_training_and_validation(fit):
    def noisy():
        return ((X[n : n + 4] + np.random.normal(), Y[n : n + 4]) for n in range(0, 24, 4))

    spec = tf.TensorSpec((4, 3)), tf.TensorSpec((4,))
    data, held_out = (tf.data.Dataset.from_generator(noisy, output_signature=spec) for _ in range(2))
    return fit(make(), data, validation_data=held_out, epochs=3)


def a_loss_weight_that_a_callback_sets(fit):
    weight = keras.Variable(1.0)
    model = make(lambda labels, outputs: weight * keras.losses.mean_squared_error(labels, outputs))
    return fit(model, X, Y, 4, epochs=3, callbacks=[Hook(on_epoch_end=lambda *_: weight.assign(weight / 2))])


def a_pydataset_in_two_stages(fit):
    class Rows(keras.utils.PyDataset):
        order = np.arange(24)

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return X[self.order[4 * index : 4 * index + 4]], Y[self.order[4 * index : 4 * index + 4]]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    model, rows = make(), Rows()
    fit(model, rows, epochs=2)
    return fit(model, rows)


def an_unseeded_shuffle_after_a_stage_that_drew(fit):
    model = make()
    fit(model, X, Y, 4, epochs=2, callbacks=[Hook(on_epoch_end=lambda *_: tf.random.normal([1]))])
    return fit(model, tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).batch(4))


@pytest.mark.parametrize(
    "script",
    [
        python_draws_in_training_and_validation,
        a_loss_weight_that_a_callback_sets,
        a_pydataset_in_two_stages,
        an_unseeded_shuffle_after_a_stage_that_drew,
    ],
)
def test_it_resumes_exactly(restart, tmp_path, script):
    def run(folder, stop_at=None):
        def fit(model, *data, callbacks=(), **options):
            def step(*_):
                note(number := int(model.optimizer.iterations))
                if number == stop_at:
                    raise KeyboardInterrupt

            history = rerail.fit(
                model, *data, callbacks=[*callbacks, Hook(on_train_batch_end=step)], verbose=0, **options
            )
            return history.history, [weight.tobytes() for weight in model.get_weights()]

        note = (made := []).append  # a resume would restore a list that the hook names
        restart(tmp_path / folder)
        with contextlib.suppress(KeyboardInterrupt):
            return script(fit), made[0]

    calm, _ = run("calm")
    assert run("stopped", stop_at=17) is None
    assert run("stopped") == (calm, 15)


def test_a_stop_just_as_a_checkpoint_is_due_leaves_a_stage_that_stays(restart, tmp_path):
    def script():
        restart(tmp_path)
        model = make()
        stop = Hook(on_train_batch_end=lambda batch, _: setattr(model, "stop_training", batch == 3))
        first = rerail.fit(model, X, Y, 4, verbose=0, callbacks=[stop])
        return first.history, rerail.fit(model, X, Y, 4, verbose=0, epochs=2).history

    assert script() == script()
    assert (committed_steps(tmp_path), resumed_steps(tmp_path)) == ([4, 12, 14, 16], [0, 16])


def test_what_would_surprise_after_a_restart_is_said_before_step_1(restart, tmp_path, capsys):
    restart(tmp_path / "run")
    large = tf.data.Dataset.from_tensors((X[0], Y[0], tf.zeros(1 << 20))).repeat().take(8).shuffle(8)
    huge = large.concatenate(large.repeat(20)).shuffle(100).map(lambda x, y, _: (x, y)).batch(4).take(1)
    rerail.fit(make(), huge, verbose=0)
    assert "its shuffle buffers take" in capsys.readouterr().err


def test_an_understudy_waits_before_the_hooks_of_a_fit_without_epochs(restart, tmp_path):
    session = identity.current()
    real = Assignment(session="0001-aaaaaa", rank=0, peers=["127.0.0.1:1"])
    session.assignment = real.but(understudy=True)
    session.id, session.settings = real.session, Settings(directory=str(tmp_path))
    session.line.orders.add(Begin(assignment=real))
    seen = []
    hook = rerail.on_rank_zero(
        keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.append(session.is_understudy))
    )
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    rerail.fit(model, np.ones((4, 1)), np.ones(4), epochs=0, callbacks=[hook])
    assert (seen, hook.model) == ([False], model)


def test_an_appending_log_keeps_its_old_rows_and_gets_none_twice_when_no_checkpoint_was_made(restart, tmp_path):
    def run(stop_at=None):
        def begin(epoch, _):
            if epoch == stop_at:
                raise KeyboardInterrupt

        restart(tmp_path / "run", every="1000steps")
        callbacks = [keras.callbacks.CSVLogger(log, append=True), Hook(on_epoch_begin=begin)]
        with contextlib.suppress(KeyboardInterrupt):
            rerail.fit(make(), X, Y, 4, epochs=3, verbose=0, callbacks=callbacks)
        return [row.split(",")[0] for row in log.read_text().splitlines()]

    (log := tmp_path / "log.csv").write_text("epoch,loss\nold,1.0\n")
    assert run(stop_at=2) == ["epoch", "old", "0", "1"]
    assert committed_steps(tmp_path / "run") == []
    assert run() == ["epoch", "old", "0", "1", "2"]


def test_a_tracked_variable_that_grows_is_restored(restart, tmp_path):
    for _ in range(2):
        restart(tmp_path)
        seen = rerail.track("seen", tf.Variable([1.0], shape=[None]))
        grow = Hook(on_epoch_end=lambda *_, seen=seen: seen.assign(tf.concat([seen, [2.0]], 0)))
        rerail.fit(make(), X, Y, epochs=2, verbose=0, callbacks=[grow])
        assert seen.numpy().tolist() == [1, 2, 2]
    assert resumed_steps(tmp_path) == [0, 2]


def test_a_script_that_exports_twice_in_each_session_leaves_its_last_model(restart, tmp_path, capsys):
    for session in range(2):
        restart(tmp_path)
        rerail.fit(model := make(), X, Y, verbose=0)
        for count in range(2):
            model.weights[1].assign([10.0 * session + count])
            rerail.export(model)
    assert keras.saving.load_model(tmp_path / "export/model.keras").weights[1].numpy() == [11]
    assert "warning" not in capsys.readouterr().err

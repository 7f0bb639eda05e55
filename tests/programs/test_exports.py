"""Models that a callback exports, through restarts. One worker, as under plain `python`."""

import contextlib

import keras
import numpy as np
import pytest

import rerail
from rerail.loop import run
from rerail.rundir import exports
from rerail.rundir.directory import RunDirectory

X = np.zeros((8, 2), "float32")


class Killed(BaseException):
    pass


@pytest.fixture
def session(restart, tmp_path):
    """Runs a script whose bias is the number of steps made. Returns that of each model in the session's export."""

    def train(export_after, kill_after=None, before=None, after=None):
        def end_epoch(epoch, _):
            if epoch == export_after:
                rerail.export(model, "best")
            if epoch == kill_after:
                raise Killed

        restart(tmp_path)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1.0), "mae")
        if before:
            rerail.export(model, before)
        hook = keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
        with contextlib.suppress(Killed):
            rerail.fit(model, X, X[:, 0] + 100, 4, epochs=4, verbose=0, callbacks=[hook])
            if after:
                rerail.export(model, after)
            names = exports.exported(
                RunDirectory.at(str(tmp_path)).store, folder := run.current().exporter.after_script()
            )
            models = [name.removesuffix(".keras") for name in names if name.endswith(".keras")]
            assert all((tmp_path / folder / name / "saved_model.pb").exists() for name in models)
            return {
                name: keras.saving.load_model(tmp_path / folder / f"{name}.keras").get_weights()[1][0]
                for name in models
            }

    return train


@pytest.mark.parametrize(
    ("exports_of_the_script", "wanted"),
    [
        ({}, {"best": 2}),
        ({"before": "best", "after": "last"}, {"best": 2, "last": 8}),
        ({"after": "best"}, {"best": 8}),
    ],
)
def test_a_restart_keeps_the_model_that_was_exported_last_under_each_name(session, exports_of_the_script, wanted):
    assert session(0, kill_after=2, **exports_of_the_script) is None
    assert session(0, **exports_of_the_script) == wanted


@pytest.mark.parametrize("step", [2, None], ids=["rollback", "fresh start"])
def test_a_model_of_steps_that_were_given_up_is_not_kept(session, tmp_path, step):
    session(1, kill_after=2)
    run.current()._lock.close()
    directory = RunDirectory.at(str(tmp_path))
    directory.branch(step and directory.pick(step))
    assert session(None) == {"model": 8}

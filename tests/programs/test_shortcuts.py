"""What makes a step faster changes no result."""

import keras
import numpy as np
import pytest

import rerail
from rerail.frameworks import functions
from rerail.loop import lockstep

layers = keras.layers
X = np.random.default_rng(0).normal(size=(99, 4)).astype("float32")


class Stop(Exception):
    pass


def test_several_steps_to_an_execution_give_the_same_bits_in_fewer_calls_and_resume(restart, tmp_path, monkeypatch):
    call, calls = functions.call, []
    monkeypatch.setattr(lockstep, "_SLOW_SECONDS", 1000)
    monkeypatch.setattr(functions, "call", lambda *given: calls.append(1) or call(*given))

    def trained(steps, directory=None, stop_at=None):
        def note(batch, logs):
            add(batch)
            if batch == stop_at:
                raise Stop

        restart(directory, **({"every": "11steps"} if directory else {}))
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(4), layers.Dense(4)]
        model, seen = keras.Sequential([keras.Input((4,)), *hidden]), []
        add = seen.append  # a resume would restore a list that the hook names
        model.compile("adam", "mse", steps_per_execution=steps)
        calls.clear()
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
        history = rerail.fit(model, X, X, batch_size=2, verbose=0, callbacks=callbacks).history
        return (history, [weight.tobytes() for weight in model.get_weights()]), seen, len(calls)

    wanted, _, single_calls = trained(1)
    found, seen, few_calls = trained(20)
    assert (found, seen) == (wanted, [19, 39, 49])
    assert (single_calls, few_calls) == (50, 9)  # two to an execution, the second step, the short last, and the trace

    monkeypatch.setattr(lockstep, "_SLOW_SECONDS", 0)
    assert trained(20) == (wanted, [19, 39, 49], 51)  # each slow step votes, and reports its progress

    monkeypatch.setattr(lockstep, "_SLOW_SECONDS", 1000)
    with pytest.raises(Stop):
        trained(20, tmp_path, stop_at=39)
    found, seen, _ = trained(20, tmp_path)
    assert (found, seen) == (wanted, [39, 49])


def test_a_large_table_is_not_read_whole_and_is_trained_as_in_keras(restart, monkeypatch):
    call, graphs = functions.call, []
    monkeypatch.setattr(functions, "call", lambda step, given: graphs.append(step.graph) or call(step, given))

    def trained(fit):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(1 << 18, 4)])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        fit(model, np.array([5, -1, 5, 70_000]), X[:4], batch_size=2, shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_array_equal(trained(rerail.fit), trained(keras.Model.fit))
    reads = [op.outputs[0] for op in graphs[0].get_operations() if op.type == "ReadVariableOp"]
    assert [read for read in reads if read.shape.rank == 2 and read.consumers()] == []

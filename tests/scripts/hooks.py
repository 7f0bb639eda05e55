"""Callbacks."""

import keras
import numpy as np
import witness
from kit import ARRAYS, X, Y, classifier, registry

import rerail

PROGRAMS, program = registry()
callbacks = keras.callbacks
WRITERS = (callbacks.CSVLogger, callbacks.ModelCheckpoint, callbacks.TensorBoard)
WORSENING = {**ARRAYS, "validation_data": (X, (Y + 1) % 3), "epochs": 8}


@program(faithful=True)
def early_stopping_with_the_best_weights():
    stopping = callbacks.EarlyStopping("loss", min_delta=10, patience=3, restore_best_weights=True)
    return classifier(), {**WORSENING, "callbacks": [stopping], "after": lambda: stopping.stopped_epoch}


@program(faithful=True)
def learning_rates_that_build_on_themselves():
    both = [
        callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(patience=2, min_delta=10),
    ]
    return classifier(), {**WORSENING, "epochs": 6, "callbacks": both}


@program(faithful=True)
def files_written_once():
    log, best = witness.FILES / "log.csv", witness.FILES / "best.keras"
    writers = [
        callbacks.CSVLogger(log),
        callbacks.ModelCheckpoint(best, monitor="loss", mode="max", save_best_only=True),
        callbacks.TensorBoard(witness.FILES / "board"),
    ]

    def after():
        return log.read_text(), [weight.tolist() for weight in keras.models.load_model(best).get_weights()]

    return classifier(), {**ARRAYS, "callbacks": writers, "after": after}


@program(faithful=True)
def stopping_in_mid_epoch_with_state_of_its_own():
    class Stop(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.batches = []

        def on_train_batch_end(self, batch, logs=None):
            self.batches.append(batch)
            self.model.stop_training = len(self.batches) == 15

    stop = Stop()
    return classifier(), {**ARRAYS, "callbacks": [stop, callbacks.TerminateOnNaN()], "after": lambda: stop.batches}


@program(faithful=False)
def one_rank_predicts_and_stops_all():
    class Tracker:
        epochs = ()

        def get_state(self):
            return self.epochs

        def set_state(self, state):
            self.epochs = state

    tracker = rerail.track("tracker", Tracker())

    def on_epoch_end(epoch, logs):
        tracker.epochs += (float(model.predict(X[:1], verbose=0)[0, 0] + np.random.normal()),)
        witness.note("tracker", run=rerail.run_id())
        model.stop_training = epoch == 2
        model.optimizer.learning_rate.assign(model.optimizer.learning_rate * 0.5)  # which the others must follow

    def after():
        model.save(witness.FILES / "everyone.keras")
        return tracker.epochs, len(keras.models.load_model(witness.FILES / "everyone.keras").weights)

    model = classifier()
    alone = rerail.on_rank_zero(callbacks.LambdaCallback(on_epoch_end=on_epoch_end))
    return model, {**ARRAYS, "epochs": 9, "callbacks": [alone], "after": after}

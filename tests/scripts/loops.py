"""Loops of fits, with no rerail in them: `loops.py KIND [STEP...]`. Rank 1 dies once at each such step of the run."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from kit import X, Y, classifier, keras, layers, rows

RANK = json.loads(os.environ["TF_CONFIG"])["task"]["index"]


class Watch(keras.callbacks.Callback):
    """Notes each step, and each fit's end."""

    def __init__(self, name):
        super().__init__()
        self.label = name

    def on_train_batch_end(self, batch, logs=None):
        if RANK == 1:
            with Path("steps").open("a") as file:
                file.write(f"{self.label} {int(self.model.optimizer.iterations)}\n")
            if str(len(Path("steps").read_text().splitlines())) in sys.argv[2:]:
                os.kill(os.getpid(), signal.SIGKILL)


def note(name, model):
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()
    Path(f"result-{name}-{RANK}").write_text(digest)


def fit(name, model, chosen=slice(None), callbacks=(), **options):
    """Fifteen steps."""
    model.fit(X[chosen][:30], Y[chosen][:30], 6, epochs=3, verbose=0, callbacks=[Watch(name), *callbacks], **options)


def folds_that_skip_finished_work():
    for fold in range(4):
        if Path(f"fold-{fold}.keras").exists():
            continue
        model = classifier(layers.Dropout(0.2))
        fit(fold, model, np.arange(len(X)) % 4 != fold)
        note(fold, model)
        model.save(f"fold-{fold}.keras")


def datasets_that_are_left():
    done = len(list(Path().glob("fold-*.keras")))
    for data in [rows().skip(fold).take(30).batch(6) for fold in range(3)][done:]:
        model = classifier()
        model.fit(data, epochs=3, verbose=0, shuffle=False, callbacks=[Watch("fold")])
        note(done, model)
        model.save(f"fold-{done}.keras")
        done += 1


def a_cached_first_stage():
    if Path("base.keras").exists():
        base = keras.saving.load_model("base.keras")
    else:
        base = classifier()
        fit("base", base)
        base.save("base.keras")
    student = classifier()
    student.layers[0].set_weights(base.layers[0].get_weights())
    fit("student", student)
    note("student", student)


def a_resume_of_its_own():
    saved = sorted(Path().glob("epoch-*.keras"))
    model = keras.saving.load_model(saved[-1]) if saved else classifier()
    fit("only", model, callbacks=[keras.callbacks.ModelCheckpoint("epoch-{epoch}.keras")], initial_epoch=len(saved))
    note("only", model)


def a_search(overwrite=False):
    import keras_tuner

    def build(choices):
        return classifier(layers.Dense(choices.Int("units", 2, 9)))

    tuner = keras_tuner.RandomSearch(build, "val_loss", 3, seed=1, directory="search", overwrite=overwrite)
    tuner.search(X[:30], Y[:30], batch_size=6, epochs=3, validation_data=(X, Y), verbose=0, callbacks=[Watch("trial")])
    scores = [(trial.hyperparameters.values, trial.score) for trial in tuner.oracle.get_best_trials(3)]
    Path(f"result-scores-{RANK}").write_text(json.dumps(scores))
    for place, model in enumerate(tuner.get_best_models(3)):
        note(f"best{place}", model)


def a_search_that_starts_anew():
    a_search(overwrite=True)


globals()[sys.argv[1]]()

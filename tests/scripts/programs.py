"""Runs one family of Keras programs as the stages of a script: `programs.py FAMILY calm|killed|healed`.

A calm run also trains each program that has a plain twin with Keras's own `fit`. Any other dies once in each.
"""

import hashlib
import importlib
import sys

import numpy as np
import witness
from kit import keras

import rerail

family, mode = importlib.import_module(sys.argv[1]), sys.argv[2]
KILL_AT = 11


class Steps(keras.callbacks.Callback):
    def __init__(self, name, victim):
        super().__init__()
        self.name, self.victim, self.count = name, victim, 0

    def on_train_batch_end(self, batch, logs=None):
        self.count += int(self.model.steps_per_execution)
        if rerail.rank() == self.victim:
            witness.note("steps", program=self.name, step=self.count)
            if mode != "calm" and self.count >= KILL_AT:
                witness.die(self.name, step=self.count)


def make(program):
    keras.utils.set_random_seed(1)
    model, arguments = program()
    return model, {"epochs": 3, "verbose": 0, "callbacks": [], **arguments}


def flat(model):
    weights = (
        [weight.numpy() for layer in model.layers for weight in layer.weights]
        if not model.built
        else model.get_weights()
    )
    return np.concatenate([np.ravel(weight).astype("float64") for weight in weights])


for number, (name, program) in enumerate(family.PROGRAMS.items()):
    if mode == "killed" and number + 3 < witness.SESSION:
        continue  # saves time: an earlier session has restored this finished stage already
    model, arguments = make(program)
    after = arguments.pop("after", lambda: None)
    arguments["callbacks"].append(Steps(name, number % rerail.num_workers()))
    history = rerail.fit(model, **arguments).history
    result = {"weights": hashlib.sha256(flat(model).tobytes()).hexdigest(), "history": history, "after": after()}
    if mode == "calm" and program.faithful and rerail.rank() == number % rerail.num_workers():
        twin, arguments = make(program)
        arguments.pop("after", None)
        arguments["callbacks"] = [
            callback for callback in arguments["callbacks"] if not isinstance(callback, family.WRITERS)
        ]
        plain = twin.fit(**arguments).history
        witness.note("plain", program=name, history=plain, difference=float(np.abs(flat(twin) - flat(model)).max()))
    witness.note(f"results-{rerail.rank()}", program=name, **result)

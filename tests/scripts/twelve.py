"""Two like stages on twelve workers. Rank 10 dies in the second, which must end as the first did."""

import keras
import numpy as np
import witness
from kit import X, Y, classifier, layers

import rerail
from rerail.loop import run


def train(name):
    def step(*_):
        number = int(model.optimizer.iterations)
        if rerail.rank() == 10:
            witness.note("steps", stage=name, step=number)
            if name == "killed" and number == 7:
                witness.die("rank 10")

    keras.utils.set_random_seed(1)
    model = classifier(layers.Dense(5), layers.BatchNormalization(), layers.Dense(4), layers.Dropout(0.2))
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=step)
    history = rerail.fit(model, X, Y, batch_size=24, epochs=4, shuffle=False, verbose=0, callbacks=[hook]).history
    return history, np.concatenate([weight.ravel() for weight in model.get_weights()]).tobytes().hex()


results = train("calm"), train("killed")
gather = run.current().group.gather
witness.note("results", results=results, short=gather(rerail.rank()), long=gather("x" * 300 * rerail.rank()))

"""Two alike stages. In the second, rank 1 flips a low bit of 8 elements: `once`, or `always` at that step."""

import sys
import zlib

import witness
from kit import X, Y, classifier, keras, layers

import rerail

for faulty in (False, True):
    keras.utils.set_random_seed(1)
    model = classifier(layers.Dense(300), layers.Dense(300, name="wide"))

    def spoil(batch, logs, faulty=faulty, kernel=model.layers[1].kernel):
        if faulty and batch == 6 and rerail.rank() == 1 and (sys.argv[1] == "always" or witness.session() == 1):
            values = kernel.numpy()
            values.view("int32")[7, 1:9] ^= 64
            kernel.assign(values)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=spoil)]
    rerail.fit(model, X, Y, 4, shuffle=False, verbose=0, callbacks=callbacks)
    witness.note("ends", faulty=faulty, weights=[zlib.crc32(weight) for weight in model.get_weights()])

"""Saves in every Keras way on every rank, with no guard, and loads each save at once."""

import keras
import numpy as np
import tensorflow as tf
import witness
from kit import X, classifier, layers

import rerail
from rerail.loop import run

model = classifier(layers.Dense(300), layers.Dense(300))
model.weights[-1].assign(np.full(3, rerail.rank()))  # so that a mix of two ranks' files would show
twin = keras.models.clone_model(model)


def load_model(path):
    return keras.saving.load_model(path)(X)


def load_weights(path):
    twin.load_weights(path)
    return twin(X)


def load_exported(path):
    loaded = tf.saved_model.load(path)
    return loaded.serve(X)


def write_archive(path):
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [tf.TensorSpec((None, 4))])
    archive.write_out(path, verbose=False)


WAYS = {
    "a.keras": (lambda path: keras.saving.save_model(model, path), load_model),
    "b.keras": (lambda path: model.save(filepath=path, overwrite=True), load_model),
    "c.keras": (lambda path: model.save(path, overwrite=False), load_model),
    "d.h5": (lambda path: keras.models.save_model(model, str(path)), load_model),
    "unzipped": (lambda path: model.save(path, zipped=False), load_model),
    "e.weights.h5": (lambda path: keras.saving.save_weights(model, path), load_weights),
    "f.weights.json": (lambda path: model.save_weights(path, max_shard_size=0.0003362), load_weights),
    "exported": (lambda path: model.export(path, verbose=False), load_exported),
    "archive": (write_archive, lambda path: keras.layers.TFSMLayer(str(path))(X)),
}
(witness.FILES / "models").mkdir(exist_ok=True)
own = model(X).numpy()
for name, (save, load) in WAYS.items():
    for _ in range(2 if "." in name else 1):
        run.current().group.barrier()
        save(path := witness.FILES / "models" / name)
        shift = np.asarray(load(path)) - own + rerail.rank()
        witness.note("loads", name=name, rank_of_file=round(float(shift.mean())), spread=float(np.ptp(shift)))

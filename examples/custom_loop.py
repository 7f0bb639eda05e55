"""A hand-written training loop, with the same promises as `rerail.fit`."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import rerail

BATCH = 64

table = np.loadtxt(Path(__file__).with_name("digits.csv"), delimiter=",", dtype="float32")
images, labels = table[:, :64] / 16, table[:, 64].astype("int32")

strategy = rerail.strategy()
with strategy.scope():
    layers = [keras.Input((64,)), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    model = rerail.track("model", keras.Sequential(layers))
    optimizer = rerail.track("optimizer", keras.optimizers.Adam())
    optimizer.build(model.trainable_variables)


def replica_step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=BATCH)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


step = tf.function(lambda x, y: strategy.run(replica_step, (x, y)), reduce_retracing=True)
for x, y in rerail.batches((images[:1500], labels[:1500]), epochs=30, batch_size=BATCH):
    step(x, y)

if rerail.rank() == 0:
    print(f"test accuracy: {np.mean(np.argmax(model(images[1500:]), axis=1) == labels[1500:]):.4f}")
rerail.export(model)

"""A hand-written Keras 3 loop under MultiWorkerMirroredStrategy: no checkpoints, no metrics, no callbacks."""

import keras
import tensorflow as tf
import workload

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
with strategy.scope():
    model = workload.build(keras)


def replica_step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=workload.BATCH)
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


train = tf.function(lambda batches: strategy.run(replica_step, next(batches)))
batches, log = iter(workload.dataset(rank, 2)), workload.logger(f"steps{rank}")
for step in range(workload.STEPS):
    train(batches)
    log(step + 1)

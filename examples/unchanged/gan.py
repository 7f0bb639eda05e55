"""A generative adversarial network learns to draw points from a ring."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

LATENT_DIM, BATCH_SIZE, RADIUS = 8, 64, 2.0

keras.utils.set_random_seed(4)
rng = np.random.default_rng(4)
angles = rng.uniform(0, 2 * np.pi, 2500)
points = RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1) + rng.normal(0, 0.1, (2500, 2))
dataset = tf.data.Dataset.from_tensor_slices(points.astype("float32")).shuffle(1024).batch(BATCH_SIZE)


def mlp(inputs, outputs, name):
    hidden = [layers.Dense(64, activation="leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)], name=name)


class GAN(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.seed_generator = keras.random.SeedGenerator(4)

    def compile(self, generator_optimizer, critic_optimizer, loss_fn):
        super().compile()
        self.generator_optimizer, self.critic_optimizer = generator_optimizer, critic_optimizer
        self.loss_fn = loss_fn
        self.generator_loss = keras.metrics.Mean(name="generator_loss")
        self.critic_loss = keras.metrics.Mean(name="critic_loss")

    @property
    def metrics(self):
        return [self.generator_loss, self.critic_loss]

    def forge(self, count):
        return self.generator(keras.random.normal((count, LATENT_DIM), seed=self.seed_generator))

    def train_step(self, real):
        count = ops.shape(real)[0]
        samples = ops.concatenate([real, self.forge(count)])
        # Noisy labels keep the critic from growing too sure of itself.
        targets = ops.concatenate([ops.ones((count, 1)), ops.zeros((count, 1))])
        targets = ops.abs(targets - 0.05 * tf.random.uniform(tf.shape(targets)))
        with tf.GradientTape() as tape:
            critic_loss = self.loss_fn(targets, self.critic(samples))
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)

        with tf.GradientTape() as tape:
            generator_loss = self.loss_fn(ops.ones((count, 1)), self.critic(self.forge(count)))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(generator_loss, weights), weights)

        self.critic_loss.update_state(critic_loss)
        self.generator_loss.update_state(generator_loss)
        return {metric.name: metric.result() for metric in self.metrics}


gan = GAN(mlp(LATENT_DIM, 2, "generator"), mlp(2, 1, "critic"))
gan.compile(
    generator_optimizer=keras.optimizers.Adam(1e-3, beta_1=0.5),
    critic_optimizer=keras.optimizers.Adam(5e-3, beta_1=0.5),
    loss_fn=keras.losses.BinaryCrossentropy(from_logits=True),
)
gan.fit(dataset, epochs=10)

gan.generator.save("generator.keras")
radii = np.linalg.norm(gan.generator.predict(rng.normal(size=(500, LATENT_DIM)), verbose=0), axis=1)
print(f"Radius of the generated points: {radii.mean():.2f} +/- {radii.std():.2f}, for a ring of {RADIUS}")

"""A variational autoencoder finds the two numbers behind pictures of a spot: where it is."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

SIZE, LATENT_DIM = 12, 2

rng = np.random.default_rng(3)
centres = rng.uniform(2, SIZE - 3, (2000, 2, 1, 1))
images = np.exp(-((np.indices((SIZE, SIZE)) - centres) ** 2).sum(axis=1) / 6)[..., None].astype("float32")


class Sampling(layers.Layer):
    """Draws a code from the Gaussian that the encoder describes."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator(3)

    def call(self, mean, log_variance):
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seed_generator)


class VAE(keras.Model):
    def __init__(self, encoder, decoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = encoder, decoder
        self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "pixel_loss", "kl_loss")]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(batch)
            per_pixel = keras.losses.binary_crossentropy(batch, self.decoder(code))
            pixel_loss = ops.mean(ops.sum(per_pixel, axis=(1, 2)))
            kl_loss = ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2
            loss = pixel_loss + kl_loss
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        for tracker, value in zip(self.trackers, (loss, pixel_loss, kl_loss), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}


inputs = keras.Input((SIZE, SIZE, 1))
x = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu")(inputs)
x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
mean, log_variance = layers.Dense(LATENT_DIM)(x), layers.Dense(LATENT_DIM)(x)
encoder = keras.Model(inputs, [mean, log_variance, Sampling()(mean, log_variance)], name="encoder")

decoder = keras.Sequential(
    [
        keras.Input((LATENT_DIM,)),
        layers.Dense(32, activation="relu"),
        layers.Dense(6 * 6 * 8, activation="relu"),
        layers.Reshape((6, 6, 8)),
        layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"),
    ],
    name="decoder",
)

vae = VAE(encoder, decoder)
vae.compile(optimizer=keras.optimizers.Adam(5e-3))
vae.fit(images, epochs=10, batch_size=64)

encoder.save("encoder.keras")
decoder.save("decoder.keras")
codes, _, _ = encoder.predict(images[:200], verbose=0)
error = np.mean((decoder.predict(codes, verbose=0) - images[:200]) ** 2)
print(f"Reconstruction error: {error:.4f}, against {images.var(axis=0).mean():.4f} for the mean image")

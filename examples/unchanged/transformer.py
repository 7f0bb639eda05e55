"""A tiny causal transformer learns to count in steps of 1 to 4, and shows its progress after each epoch."""

import keras
import numpy as np
from keras import layers, ops

VOCABULARY, LENGTH, WIDTH = 24, 10, 32
BATCH_SIZE, EPOCHS = 32, 6

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)
starts, strides = rng.integers(VOCABULARY, size=(1600, 1)), rng.integers(1, 5, size=(1600, 1))
sequences = (starts + strides * np.arange(LENGTH + 1)) % VOCABULARY


@keras.saving.register_keras_serializable()
class PositionalEmbedding(layers.Layer):
    def __init__(self, vocabulary, length, width, **kwargs):
        super().__init__(**kwargs)
        self.tokens = layers.Embedding(vocabulary, width)
        self.positions = layers.Embedding(length, width)

    def call(self, x):
        return self.tokens(x) + self.positions(ops.arange(ops.shape(x)[1]))


@keras.saving.register_keras_serializable()
class DecoderBlock(layers.Layer):
    def __init__(self, width, heads, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(heads, width // heads, dropout=0.05)
        self.mlp = keras.Sequential([layers.Dense(4 * width, activation="gelu"), layers.Dense(width)])
        self.attention_norm = layers.LayerNormalization()
        self.mlp_norm = layers.LayerNormalization()

    def call(self, x, training=False):
        x = self.attention_norm(x + self.attention(x, x, use_causal_mask=True, training=training))
        return self.mlp_norm(x + self.mlp(x))


class Continuation(keras.callbacks.Callback):
    def __init__(self, prompt):
        super().__init__()
        self.prompt = prompt

    def on_epoch_end(self, epoch, logs=None):
        tokens = list(self.prompt)
        while len(tokens) < LENGTH:
            logits = self.model.predict(np.pad([tokens], [(0, 0), (0, LENGTH - len(tokens))]), verbose=0)
            tokens.append(int(logits[0, len(tokens) - 1].argmax()))
        print(f"After epoch {epoch + 1}: {tokens}")


inputs = keras.Input((LENGTH,), dtype="int32")
x = PositionalEmbedding(VOCABULARY, LENGTH, WIDTH)(inputs)
x = DecoderBlock(WIDTH, heads=2)(x)
model = keras.Model(inputs, layers.Dense(VOCABULARY)(x))

steps = len(sequences) // BATCH_SIZE * EPOCHS
schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - 30, warmup_target=1e-2, warmup_steps=30)
model.compile(
    optimizer=keras.optimizers.AdamW(schedule, weight_decay=0.01, global_clipnorm=1.0),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = model.fit(
    sequences[:, :-1],
    sequences[:, 1:],
    batch_size=BATCH_SIZE,
    epochs=EPOCHS,
    verbose=2,
    callbacks=[Continuation([3, 6])],
)

model.save("counter.keras")
print(f"Next-token accuracy: {history.history['accuracy'][-1]:.3f}")

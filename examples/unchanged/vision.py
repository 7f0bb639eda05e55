"""Tell four shapes apart with a small convnet, trained on augmented images."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

SIZE = 20
BATCH_SIZE = 32
EPOCHS = 8
CLASS_NAMES = ["disc", "ring", "cross", "bar"]

rng = np.random.default_rng(0)


def draw(name):
    y, x = np.abs(np.indices((SIZE, SIZE)) - rng.uniform(7, SIZE - 8, (2, 1, 1)))
    radius, distance = rng.uniform(4, 6.5), np.hypot(x, y)
    shapes = {
        "disc": distance < radius,
        "ring": np.abs(distance - radius) < 1,
        "cross": (np.minimum(x, y) < 1) & (distance < radius),
        "bar": (y < 1.5) & (x < radius),
    }
    image = shapes[name][..., None] * rng.uniform(120, 200, 3) + rng.uniform(0, 55, (SIZE, SIZE, 3))
    return image.astype("uint8")


labels = rng.integers(len(CLASS_NAMES), size=1250)
images = np.stack([draw(CLASS_NAMES[label]) for label in labels])

augmentation = keras.Sequential(
    [
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.05, interpolation="nearest"),
        layers.RandomTranslation(0.1, 0.1, interpolation="nearest"),
    ]
)

train_ds = (
    tf.data.Dataset.from_tensor_slices((images[:1000], labels[:1000]))
    .shuffle(1000)
    .batch(BATCH_SIZE)
    .map(lambda x, y: (augmentation(x, training=True), y), num_parallel_calls=tf.data.AUTOTUNE)
    .prefetch(tf.data.AUTOTUNE)
)
val_ds = tf.data.Dataset.from_tensor_slices((images[1000:], labels[1000:])).batch(BATCH_SIZE).cache()

inputs = keras.Input((SIZE, SIZE, 3))
x = layers.RandomContrast(0.2)(inputs)
x = layers.Rescaling(1 / 255)(x)
for filters in (16, 32):
    x = layers.Conv2D(filters, 3, padding="same", use_bias=False)(x)
    x = layers.BatchNormalization(momentum=0.9)(x)
    x = layers.Activation("relu")(x)
    x = layers.MaxPooling2D()(x)
x = layers.GlobalAveragePooling2D()(x)
x = layers.Dropout(0.2)(x)
model = keras.Model(inputs, layers.Dense(len(CLASS_NAMES))(x))

model.compile(
    optimizer=keras.optimizers.Adam(5e-3),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[keras.metrics.SparseCategoricalAccuracy(name="acc")],
)
history = model.fit(train_ds, epochs=EPOCHS, validation_data=val_ds)

model.save("shapes.keras")
guess = CLASS_NAMES[model.predict(images[-1:], verbose=0).argmax()]
print(f"The last image is a {CLASS_NAMES[labels[-1]]}, and the model sees a {guess}")
print(f"Validation accuracy: {history.history['val_acc'][-1]:.3f}")

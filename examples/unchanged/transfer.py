"""Train a new head on a frozen base, then fine-tune the whole, to tell which way a fabric's stripes run."""

import keras
import numpy as np
from keras import layers

SIZE = 32
HEAD_EPOCHS, FINE_TUNE_EPOCHS = 3, 4

keras.utils.set_random_seed(5)
rng = np.random.default_rng(5)
labels = rng.integers(4, size=960)
angles = (labels * np.pi / 4 + rng.normal(0, 0.12, 960))[:, None, None]
rows, columns = np.indices((SIZE, SIZE))
waves = (rows * np.cos(angles) + columns * np.sin(angles)) * rng.uniform(0.5, 1.2, (960, 1, 1))
stripes = np.sin(waves + rng.uniform(0, 2 * np.pi, (960, 1, 1)))[..., None]
images = np.clip(128 + 50 * stripes + rng.normal(0, 40, (960, SIZE, SIZE, 3)), 0, 255).astype("float32")
targets = keras.utils.to_categorical(labels)
x_train, y_train, x_val, y_val = images[:800], targets[:800], images[800:], targets[800:]

# With real photographs, pass weights="imagenet". The first blocks are enough for textures.
mobilenet = keras.applications.MobileNet(input_shape=(SIZE, SIZE, 3), alpha=0.25, include_top=False, weights=None)
base = keras.Model(mobilenet.input, mobilenet.get_layer("conv_pw_2_relu").output, name="base")
base.trainable = False

inputs = keras.Input((SIZE, SIZE, 3))
x = keras.applications.mobilenet.preprocess_input(inputs)
x = base(x)
x = layers.GlobalAveragePooling2D()(x)
x = layers.BatchNormalization(momentum=0.8, epsilon=1e-8)(x)
x = layers.Dropout(0.1)(x)
model = keras.Model(inputs, layers.Dense(4, activation="softmax")(x))

best = keras.callbacks.ModelCheckpoint("best.keras", monitor="val_loss", save_best_only=True)
loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.05)

print("Training the head")
model.compile(optimizer=keras.optimizers.Adam(1e-2), loss=loss, metrics=["accuracy"])
history = model.fit(x_train, y_train, epochs=HEAD_EPOCHS, validation_data=(x_val, y_val), callbacks=[best])

print("Fine-tuning")
base.trainable = True
# The base's BatchNorm stays frozen, or its new statistics would undo what the head has learnt.
for layer in base.layers:
    if isinstance(layer, layers.BatchNormalization):
        layer.trainable = False
model.compile(optimizer=keras.optimizers.SGD(3e-3, momentum=0.9), loss=loss, metrics=["accuracy"])
model.fit(
    x_train,
    y_train,
    epochs=HEAD_EPOCHS + FINE_TUNE_EPOCHS,
    initial_epoch=history.epoch[-1] + 1,
    validation_data=(x_val, y_val),
    callbacks=[best],
)

model = keras.models.load_model("best.keras")
_, accuracy = model.evaluate(x_val, y_val, verbose=0)
print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.3f} frozen, {accuracy:.3f} fine-tuned")

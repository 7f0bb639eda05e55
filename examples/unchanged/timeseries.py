"""Forecast a building's power use six hours ahead from the last day of readings."""

import keras
import numpy as np
from keras import layers

HOURS = 24 * 100
PAST, AHEAD = 24, 6
BATCH_SIZE = 64

rng = np.random.default_rng(6)
hours = np.arange(HOURS)
daylight = np.maximum(0, np.sin(2 * np.pi * (hours - 6) / 24))
weather = np.convolve(rng.normal(size=HOURS), np.ones(48) / 3, mode="same")
temperature = 14 + 6 * daylight + weather
power = 40 + 25 * daylight - 1.5 * weather + rng.normal(0, 2, HOURS)
readings = np.stack([power, temperature, daylight], axis=1).astype("float32")

train_end, val_end = int(0.7 * HOURS), int(0.85 * HOURS)
mean, std = readings[:train_end].mean(axis=0), readings[:train_end].std(axis=0)
readings = (readings - mean) / std


def windows(part, shuffle=False):
    delay = PAST + AHEAD - 1
    return keras.utils.timeseries_dataset_from_array(
        part[:-AHEAD], part[delay:, :1], sequence_length=PAST, batch_size=BATCH_SIZE, shuffle=shuffle
    )


train_ds = windows(readings[:train_end], shuffle=True)
val_ds = windows(readings[train_end:val_end])
test_ds = windows(readings[val_end:])

for inputs, targets in train_ds.take(1):
    print("A batch:", inputs.shape, "->", targets.shape)

model = keras.Sequential(
    [
        keras.Input(inputs.shape[1:]),
        layers.Conv1D(16, 4, strides=2, activation="relu"),
        layers.GRU(16),
        layers.Dense(1),
    ]
)
model.compile(optimizer=keras.optimizers.RMSprop(1e-2), loss=keras.losses.Huber(), metrics=["mae"])
model.summary()

callbacks = [
    keras.callbacks.EarlyStopping(patience=4, min_delta=1e-3, restore_best_weights=True, verbose=1),
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
]
history = model.fit(train_ds, validation_data=val_ds, epochs=15, callbacks=callbacks)

model.save("forecaster.keras")
mae = model.evaluate(test_ds, verbose=0, return_dict=True)["mae"]
naive = np.mean(np.concatenate([np.abs(x[:, -1, :1] - y) for x, y in test_ds.as_numpy_iterator()]))
print(f"Test error after {len(history.epoch)} epochs: {mae * std[0]:.2f} kW")
print(f"Repeating the last reading: {naive * std[0]:.2f} kW")

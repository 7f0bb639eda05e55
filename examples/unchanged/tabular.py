"""Find the few customers who will leave, from a table of numbers and categories."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace

ROWS, BATCH_SIZE = 3000, 64

rng = np.random.default_rng(7)
frame = pd.DataFrame(
    {
        "age": rng.uniform(18, 80, ROWS),
        "monthly_bill": rng.gamma(6, 8, ROWS),
        "complaints": rng.poisson(0.7, ROWS),
        "plan": rng.choice(["basic", "family", "business"], ROWS, p=[0.5, 0.3, 0.2]),
        "region": rng.choice(["north", "south", "east", "west"], ROWS),
    }
)
risk = 0.05 * frame.monthly_bill + 1.2 * frame.complaints + 1.5 * (frame.age < 30)
risk += 2 * ((frame.plan == "basic") & (frame.region == "west"))
frame["left"] = (risk + rng.logistic(size=ROWS) > 7).astype("int32")

val_frame = frame.sample(frac=0.2, random_state=7)
train_frame = frame.drop(val_frame.index)


def to_dataset(table):
    columns = {name: column.to_numpy() for name, column in table.drop(columns="left").items()}
    dataset = tf.data.Dataset.from_tensor_slices((columns, table["left"].to_numpy()))
    return dataset.shuffle(len(table)).batch(BATCH_SIZE)


train_ds, val_ds = to_dataset(train_frame), to_dataset(val_frame)

feature_space = FeatureSpace(
    features={
        "age": FeatureSpace.float_discretized(num_bins=6),
        "monthly_bill": "float_normalized",
        "complaints": "integer_categorical",
        "plan": "string_categorical",
        "region": "string_categorical",
    },
    crosses=[("plan", "region")],
    crossing_dim=32,
)
feature_space.adapt(train_ds.map(lambda features, label: features))
train_ds = train_ds.map(lambda x, y: (feature_space(x), y), num_parallel_calls=tf.data.AUTOTUNE).prefetch(2)
val_ds = val_ds.map(lambda x, y: (feature_space(x), y))

encoded = feature_space.get_encoded_features()
x = layers.Dense(32, activation="relu", kernel_regularizer=keras.regularizers.L2(1e-3))(encoded)
x = layers.Dropout(0.3)(x)
outputs = layers.Dense(1, activation="sigmoid")(x)
model = keras.Model(encoded, outputs)

counts = np.bincount(train_frame["left"])
print(f"{counts[1]} of {counts.sum()} training customers left")
metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(), keras.metrics.Recall()]
model.compile(optimizer=keras.optimizers.Adam(3e-3), loss="binary_crossentropy", metrics=metrics)
class_weight = dict(enumerate(counts.sum() / (2 * counts)))
model.fit(train_ds, validation_data=val_ds, epochs=7, class_weight=class_weight, verbose=2)

keras.Model(feature_space.get_inputs(), outputs).save("churn.keras")
scores = model.evaluate(val_ds, verbose=0, return_dict=True)
print(f"AUC {scores['auc']:.3f}, precision {scores['precision']:.3f}, recall {scores['recall']:.3f}")

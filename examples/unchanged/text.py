"""Read the mood of short reviews, in which "not" turns the verdict round, with a bidirectional LSTM."""

import random

import keras
import tensorflow as tf
from keras import layers

MAX_TOKENS = 200
SEQUENCE_LENGTH = 16
BATCH_SIZE = 32

VERDICTS = [["dull", "clumsy", "tiresome", "bland", "awful"], ["lovely", "gripping", "clever", "warm", "superb"]]
SUBJECTS = ["The plot", "The acting", "Her new film", "The ending", "This sequel", "The music"]
ASIDES = ["to be honest", "on the whole", "for my money", "I must say", "after two hours"]

rng = random.Random(1)


def review():
    mood, negated = rng.randrange(2), rng.random() < 0.4
    verdict = f"{rng.choice(SUBJECTS)} was {'not ' * negated}{rng.choice(VERDICTS[mood])}"
    return ", ".join([verdict, *rng.sample(ASIDES, rng.randrange(4))]) + rng.choice(".!"), mood ^ negated


def make_dataset(count):
    texts, labels = zip(*(review() for _ in range(count)), strict=True)
    return tf.data.Dataset.from_tensor_slices((list(texts), list(labels))).batch(BATCH_SIZE)


raw_train_ds, raw_val_ds, raw_test_ds = make_dataset(1500), make_dataset(200), make_dataset(200)

vectorizer = layers.TextVectorization(max_tokens=MAX_TOKENS, output_sequence_length=SEQUENCE_LENGTH)
vectorizer.adapt(raw_train_ds.map(lambda text, label: text))
print("Words in the vocabulary:", vectorizer.vocabulary_size())


def vectorize(text, label):
    return vectorizer(text), label


train_ds = raw_train_ds.map(vectorize).cache().shuffle(50).prefetch(tf.data.AUTOTUNE)
val_ds = raw_val_ds.map(vectorize).cache()

inputs = keras.Input((None,), dtype="int64")
x = layers.Embedding(MAX_TOKENS, 16, mask_zero=True)(inputs)
x = layers.Bidirectional(layers.LSTM(16))(x)
x = layers.Dropout(0.3)(x)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))

model.compile(optimizer=keras.optimizers.Adam(1e-2), loss="binary_crossentropy", metrics=["accuracy"])
model.fit(train_ds, validation_data=val_ds, epochs=5)

# The saved model takes raw strings, so whoever serves it needs no copy of the vocabulary.
strings = keras.Input((1,), dtype="string")
end_to_end = keras.Model(strings, model(vectorizer(strings)))
end_to_end.compile(loss="binary_crossentropy", metrics=["accuracy"])
_, accuracy = end_to_end.evaluate(raw_test_ds, verbose=0)
end_to_end.save("reviews.keras")
print(f"Test accuracy: {accuracy:.3f}")

"""Route support messages to a team with a KerasHub classifier, which tokenizes raw strings inside its own `fit`."""

import random

import keras
import keras_hub
import tensorflow as tf

SEQUENCE_LENGTH, BATCH_SIZE = 16, 32
TOPICS = {
    "billing": ["invoice", "refund", "payment", "receipt"],
    "shipping": ["parcel", "courier", "delivery", "address"],
    "accounts": ["password", "login", "profile", "username"],
}
OPENINGS = ["hello", "good morning", "sorry to bother you", "hi there"]
REQUESTS = ["please check my", "something is wrong with the", "i have a question about my", "can you fix the"]

keras.utils.set_random_seed(8)
rng = random.Random(8)
teams = list(TOPICS)
labels = [rng.randrange(len(teams)) for _ in range(1200)]
messages = [f"{rng.choice(OPENINGS)}, {rng.choice(REQUESTS)} {rng.choice(TOPICS[teams[label]])}" for label in labels]

train_ds = tf.data.Dataset.from_tensor_slices((messages[:1000], labels[:1000])).shuffle(1000).batch(BATCH_SIZE)
val_ds = tf.data.Dataset.from_tensor_slices((messages[1000:], labels[1000:])).batch(BATCH_SIZE)

words = {word for message in messages[:1000] for word in message.replace(",", " ,").split()}
vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
tokenizer = keras_hub.models.BertTokenizer(vocabulary=vocabulary, lowercase=True)
preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=SEQUENCE_LENGTH)

# For real messages, `BertTextClassifier.from_preset` gives a trained backbone with its vocabulary.
backbone = keras_hub.models.BertBackbone(
    vocabulary_size=len(vocabulary),
    num_layers=1,
    num_heads=2,
    hidden_dim=32,
    intermediate_dim=64,
    max_sequence_length=SEQUENCE_LENGTH,
)
classifier = keras_hub.models.BertTextClassifier(backbone, num_classes=len(teams), preprocessor=preprocessor)
classifier.compile(
    optimizer=keras.optimizers.AdamW(2e-3),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
history = classifier.fit(train_ds, validation_data=val_ds, epochs=5)

classifier.save("router.keras")
question = "Hello, can you check my refund"
print(f"{question!r} goes to {teams[classifier.predict([question], verbose=0).argmax()]}")
print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.3f}")

"""Every layer, loss and metric of Keras, with arguments and a batch for each."""

import inspect
from dataclasses import dataclass, field

import numpy as np

from tests.split.comparing import ROWS, integers, normal, uniform

VECTORS, SEQUENCES = normal(ROWS, ROWS), normal(ROWS, 5, 4)
IMAGES, VOLUMES = uniform(ROWS, 8, 8, 3), normal(ROWS, 4, 4, 4, 2)
BY_RANK = {"1D": SEQUENCES, "2D": IMAGES, "3D": VOLUMES}
WORDS = integers(5, ROWS, 5)
TEXT = np.array([["a b"], ["b"], ["c a b"], ["d"], ["a a"], ["b c"]], object)
PAIR = (SEQUENCES, normal(ROWS, 5, 4, seed=1))


@dataclass(frozen=True)
class Case:
    batch: object
    arguments: tuple = ()
    """A callable among them is given the `layers` module, and its result takes its place."""
    options: dict = field(default_factory=dict)
    spread: bool = False
    """Whether the batch's parts are separate arguments of the layer's call."""


def case(batch, *arguments, spread=False, **options):
    return Case(batch, arguments, options, spread)


def for_all(names, made):
    return dict.fromkeys(names.split(), made)


def by_rank(names, *arguments, **options):
    return {
        name.format(rank): case(batch, *arguments, **options)
        for name in names.split()
        for rank, batch in BY_RANK.items()
    }


LAYERS = {
    **for_all("ELU Identity LeakyReLU PReLU ReLU Softmax ThresholdedReLU UnitNormalization Flatten", case(SEQUENCES)),
    **for_all("BatchNormalization LayerNormalization RMSNormalization", case(IMAGES)),
    **for_all("AlphaDropout Dropout GaussianDropout GaussianNoise", case(SEQUENCES, 0.3)),
    **for_all("Add Average Concatenate Maximum Minimum Multiply Subtract", case(PAIR)),
    **for_all("AdditiveAttention Attention", case(PAIR, dropout=0.2)),
    **for_all("Dense TernaryDense", case(SEQUENCES, ROWS)),
    **for_all("GRU LSTM", case(SEQUENCES, ROWS, dropout=0.2)),
    "SimpleRNN": case(SEQUENCES, ROWS),  # With dropout, Keras 2's own result differs from run to run.
    **by_rank("Conv{} Conv{}Transpose SeparableConv{} LocallyConnected{}", 2, 2),
    **by_rank("DepthwiseConv{} AveragePooling{} MaxPooling{} AdaptiveAveragePooling{} AdaptiveMaxPooling{}", 2),
    **by_rank("GlobalAveragePooling{} GlobalMaxPooling{} UpSampling{} ZeroPadding{}"),
    **by_rank("Cropping{}", 1),
    **by_rank("SpatialDropout{}", 0.3),
    "ConvLSTM1D": case(normal(ROWS, 2, 4, 2), 2, 2),
    "ConvLSTM2D": case(VOLUMES, 2, 2),
    "ConvLSTM3D": case(normal(ROWS, 2, 3, 3, 3, 1), 2, 2),
    "Activation": case(SEQUENCES, "gelu"),
    "ActivityRegularization": case(SEQUENCES, 0.1, 0.1),
    "Bidirectional": case(SEQUENCES, lambda layers: layers.LSTM(3, return_sequences=True)),
    "CategoryEncoding": case(WORDS, 5, "count"),
    "Discretization": case(VECTORS, [-1.0, 0.0, 1.0]),
    "Dot": case(PAIR, 2, normalize=True),
    "EinsumDense": case(SEQUENCES, "abc,cde->abde", (5, 2, 3), bias_axes="de"),
    "Embedding": case(WORDS, 5, 3),
    "GroupNormalization": case(VOLUMES, 2),
    "GroupedQueryAttention": case(PAIR, 2, 4, 2, dropout=0.2, spread=True),
    "HashedCrossing": case((WORDS[:, :1], WORDS[:, 1:2]), 7),
    "Hashing": case(TEXT, 7),
    "IntegerLookup": case(WORDS, vocabulary=[1, 3]),
    "Lambda": case(SEQUENCES, lambda _: lambda rows: rows[:, ::2] ** 2),
    "Masking": case(SEQUENCES * (WORDS[..., None] > 0).astype("float32")),
    "MelSpectrogram": case(normal(ROWS, 64), 16, 8, num_mel_bins=4),
    "MultiHeadAttention": case(PAIR, 2, 3, dropout=0.2, spread=True),
    "Normalization": case(SEQUENCES, axis=None, mean=0.5, variance=2.0),
    "Permute": case(SEQUENCES, (2, 1)),
    "Pipeline": case(IMAGES, lambda layers: [layers.Rescaling(2.0), layers.CenterCrop(4, 4)]),
    "RNN": case(
        SEQUENCES,
        lambda layers: layers.StackedRNNCells([layers.GRUCell(3), layers.LSTMCell(2), layers.SimpleRNNCell(2)]),
    ),
    "RepeatVector": case(VECTORS, ROWS),
    "Rescaling": case(IMAGES, 2.0, 1.0),
    "Reshape": case(SEQUENCES, (2, -1)),
    "ReversibleEmbedding": case(WORDS, 5, 3),
    "STFTSpectrogram": case(normal(ROWS, 32, 1), "real", 8, 4, 8, window=None),
    "SpectralNormalization": case(SEQUENCES, lambda layers: layers.Dense(3)),
    "StringLookup": case(TEXT, vocabulary=["b", "d"]),
    "TextVectorization": case(TEXT, vocabulary=["a", "b"], output_sequence_length=3),
    "TimeDistributed": case(SEQUENCES, lambda layers: layers.Dense(3)),
    **for_all("CenterCrop RandomCrop Resizing", case(IMAGES, 5, 5)),
    **for_all("RandomContrast RandomHeight RandomRotation RandomWidth RandomZoom", case(IMAGES, 0.3)),
    **for_all("RandomFlip RandomGrayscale RandomPerspective CutMix MixUp Mosaic", case(IMAGES)),
    **for_all("RandomTranslation RandomShear", case(IMAGES, 0.2, 0.2)),
    **for_all(
        "RandomBrightness RandomColorDegeneration RandomElasticTransform RandomErasing RandomGaussianBlur RandomHue "
        "RandomInvert RandomSaturation RandomSharpness",
        case(IMAGES, 0.5, value_range=(0, 1)),
    ),
    "AugMix": case(IMAGES, (0, 1), num_chains=1, chain_depth=1, all_ops=False),
    "AutoContrast": case(IMAGES, (0, 1)),
    "Equalization": case(IMAGES, (0, 1), bins=4),
    "RandAugment": case(IMAGES, (0, 1), num_ops=1),
    "ContrastLimitedAdaptiveHistogramEqualization": case(IMAGES, value_range=(0, 1), tile_grid_size=(2, 2)),
    "RandomColorJitter": case(IMAGES, (0, 1), 0.2, 0.2, 0.2, 0.2),
    "RandomPosterization": case(IMAGES, 4, value_range=(0, 1)),
    "Solarization": case(IMAGES, 0.2, 0.3, value_range=(0, 1)),
}
NOT_BUILT = {
    **for_all("Layer Wrapper AbstractRNNCell InputLayer Loss Metric MeanMetricWrapper", "a base class"),
    **for_all("GRUCell LSTMCell SimpleRNNCell StackedRNNCells", "built as part of RNN"),
    **for_all("FlaxLayer JaxLayer TorchModuleWrapper", "it needs another framework"),
    **for_all("TFSMLayer DenseFeatures MaxNumBoundingBoxes", "it needs a saved model, feature columns or boxes"),
    **for_all("Mean Sum MeanTensor", "it takes no predictions, and is what most other metrics are made of"),
}

CLASSES = 3
LABELS = integers(CLASSES, ROWS)
ONE_HOT = np.eye(CLASSES, dtype="float32")[LABELS]
SCORED = {
    **for_all(
        "PrecisionAtRecall RecallAtPrecision SensitivityAtSpecificity SpecificityAtSensitivity", case(ONE_HOT, 0.5)
    ),
    **for_all(
        "SparseCategoricalAccuracy SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy", case(LABELS)
    ),
    **for_all("Circle CategoricalGeneralizedCrossEntropy", case(LABELS)),
    "CTC": case(np.array([[1, 2], [2, 0], [1, 1], [2, 1], [1, 0], [2, 2]], "int32")),
    "IoU": case(LABELS, CLASSES, [0, 2], sparse_y_pred=False),
    "MeanIoU": case(LABELS, CLASSES, sparse_y_pred=False),
    "MeanRelativeError": case(ONE_HOT, [1.0, 2.0, 3.0]),
    "OneHotIoU": case(ONE_HOT, CLASSES, [0, 2]),
    "OneHotMeanIoU": case(ONE_HOT, CLASSES),
    "SparseTopKCategoricalAccuracy": case(LABELS, 2),
    "TopKCategoricalAccuracy": case(ONE_HOT, 2),
}
"""The losses and metrics that need other labels than one-hot ones, or arguments."""


def classes(module, base):
    """The names of the classes that this version of Keras has."""
    found = {
        value.__name__: value for value in vars(module).values() if inspect.isclass(value) and issubclass(value, base)
    }
    return {name: found[name] for name in sorted(found) if name not in NOT_BUILT}

"""The smallest model of each family in `keras.applications` trains in slices as it does whole."""

import keras
import pytest

from tests.split.comparing import assert_divided, compare, integers, trace, uniform

SIDES = {
    "ConvNeXtTiny": 32,
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "VGG16": 32,
    "Xception": 71,
}


@pytest.mark.long
@pytest.mark.parametrize("name", SIDES)
def test_an_application(name):
    """A fresh deep model's gradients are large, and so is their rounding. The small rate keeps that within bounds."""
    keras.utils.set_random_seed(1)
    shape, counts = (SIDES[name], SIDES[name], 3), (5, 0, 3)
    model = getattr(keras.applications, name)(weights=None, input_shape=shape, classes=3)
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])
    batch = (uniform(8, *shape), integers(3, 8))
    plan = compare(trace(model.train_step, batch), batch, counts, tolerance=2e-3)
    norms = sum(isinstance(layer, keras.layers.BatchNormalization) for layer in model.layers)
    assert_divided(plan, rounds=1 + 3 * norms)

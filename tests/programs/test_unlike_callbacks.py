"""A script that gives some of Keras's own callbacks to rank 0 alone, as one written for a chief does."""

import pytest

from tests.launching import rerail

pytestmark = pytest.mark.long

SCRIPT = """
import keras, numpy as np, rerail
from keras.callbacks import *
x = np.random.default_rng(0).normal(size=(12, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
rerail.fit(model, x, x.sum(1), 4, epochs=4, verbose=0, callbacks=[{callback}] if rerail.rank() == 0 else [])
open(f"weights-{{rerail.rank()}}", "wb").write(model.get_weights()[0].tobytes())
"""


@pytest.mark.parametrize(
    "callback",
    ["ModelCheckpoint('model.keras')", "ReduceLROnPlateau('loss', patience=1, min_delta=100)"],
    ids=["it saves the model", "it sets the rate"],
)
def test_the_other_ranks_follow(tmp_path, callback):
    (tmp_path / "train.py").write_text(SCRIPT.format(callback=callback))
    rerail("run", "--workers=2", "--dir=run", "train.py", cwd=tmp_path)
    assert (tmp_path / "weights-0").read_bytes() == (tmp_path / "weights-1").read_bytes()
    assert len(list(tmp_path.glob("run/sessions/*.json"))) == 1

"""`--exchange nccl` without a GPU, where TensorFlow's ring takes NCCL's place."""

import os

import pytest

from tests.launching import RERAIL, ROOT, SCRIPTS, rerail

SCRIPT = """
import numpy as np, rerail
from kit import ARRAYS, classifier, keras, layers


def trained(fit):
    keras.utils.set_random_seed(1)
    model = classifier(layers.Dense(64), layers.BatchNormalization(), layers.Dense(64))
    fit(model, **ARRAYS, epochs=2, verbose=0)
    return np.concatenate([it.ravel() for it in model.get_weights()])


print(np.abs(trained(rerail.fit) - trained(keras.Model.fit)).max())
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="its open port needs a network namespace, and so root")
def test_large_tensors_go_through_tensorflows_collectives_and_give_plain_keras_result(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = RERAIL, "run", "--exchange=nccl", "--open-port", "--backoff-limit=1", "train.py"
    done = rerail(*command, program=ROOT / "benchmarks/isolated", cwd=tmp_path, env={"PYTHONPATH": str(SCRIPTS)})
    assert float(done.stdout.split()[-1]) < 1e-5
    assert "NCCL chooses the order" in done.stderr

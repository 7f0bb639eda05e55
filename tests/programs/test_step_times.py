"""A step's time, by its use."""

from tests.launching import in_process, rerail

SCRIPT = """
import time, keras, numpy as np, rerail

class Slow(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.02)

    def on_test_begin(self, logs=None):
        time.sleep(0.5)

    def on_train_batch_begin(self, batch, logs=None):
        time.sleep(0.2 * rerail.rank())

model, rows = keras.Sequential([keras.layers.Dense(1)]), np.ones((20, 1))
model.compile("sgd", "mse")
rerail.fit(model, rows, rows, batch_size=2, validation_data=(rows, rows), verbose=0, callbacks=[Slow()])
"""


def test_the_report_charges_each_wait_to_its_use(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    rerail("run", "--dir=run", "train.py", cwd=tmp_path)
    seconds = in_process("report", tmp_path / "run", "--json").json()["stepSeconds"]
    least = {"input": 0, "compute": 0, "exchange": 0.05, "validation": 0.05, "callbacks": 0.02}
    assert {use: seconds[use] > floor for use, floor in least.items()} == dict.fromkeys(seconds, True)
    assert "Each step: " in (tmp_path / "run/report.html").read_text()

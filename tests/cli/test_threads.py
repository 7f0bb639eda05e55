"""A worker's number of threads, which decides how its sums are split."""

from tests.launching import rerail

SCRIPT = """
import sys, keras, numpy as np, tensorflow as tf

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((4, 2)), np.ones(4), epochs=int(sys.argv[1]), verbose=0)
print(f"on {tf.config.threading.get_intra_op_parallelism_threads()} threads")
"""


def test_a_run_keeps_the_threads_that_the_user_named_until_others_are_named(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for epochs, (named, wanted) in enumerate([("7", 7), ("", 7), ("5", 5)], 1):
        ended = rerail("run", "--workers=1", "train.py", epochs, cwd=tmp_path, env={"TF_NUM_INTRAOP_THREADS": named})
        assert f"on {wanted} threads" in ended.stdout

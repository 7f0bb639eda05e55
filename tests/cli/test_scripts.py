"""A script runs as under Python."""

import json

from tests.launching import rerail

MODULE = """
import json, os, sys, time
from absl import app, flags
import tensorflow as tf
import rerail
import sibling

NAME = flags.DEFINE_string("name", None, "")

def main(rest):
    tf.config.set_visible_devices([], "GPU")
    download = rerail.directory() / "download"
    with rerail.rank_zero_first():
        found = download.exists()
        if not found:
            download.write_text("whole")
    if rerail.rank() == 1:
        print(json.dumps([__name__, __package__, sibling.VALUE, NAME.value, rest[1:], found, download.read_text()]))
    return 0  # absl calls sys.exit

app.run(main)
"""


def test_a_module_with_siblings_absl_and_a_download(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(MODULE)
    (tmp_path / "sibling.py").write_text("VALUE = 7")
    result = rerail("run", "-m", "project.train", "--name=--workers", "a b", cwd=tmp_path)
    (line,) = [output.removeprefix("[rank 1] ") for output in result.stdout.splitlines() if "__main__" in output]
    assert json.loads(line) == ["__main__", "project", 7, "--workers", ["a b"], True, "whole"]
    assert "never called rerail.fit" in result.stderr


OWN_READING = """
import sys
import tensorflow as tf

def noise(seed):
    return tf.data.Dataset.range(4).map(lambda _: tf.function(lambda: tf.random.uniform([], seed=seed))())

for seeds in eval(sys.argv[1]):
    pairs = tf.data.Dataset.zip(*map(noise, seeds))
    print(all(first == second for first, second in pairs.as_numpy_iterator()))
"""


def test_draws_agree_only_where_the_script_has_given_them_one_seed(tmp_path):
    (tmp_path / "train.py").write_text(OWN_READING)
    result = rerail("run", "--workers=1", "train.py", "[(1, 2), (1, 1), (None, 1), (None, None)]", cwd=tmp_path)
    assert result.stdout.split() == ["False", "True", "False", "False"]

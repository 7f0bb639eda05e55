"""Steps that each worker makes on its own rows."""

import pytest

from tests.launching import SCRIPTS, read_lines, rerail


def test_a_step_that_is_written_for_replicas_gets_what_tf_keras_gives_it_under_that_strategy(tmp_path):
    said = rerail("run", "--workers=3", "--dir", tmp_path, SCRIPTS / "replicas.py").stderr
    ranks = read_lines(tmp_path / "files/found.jsonl")
    assert [rank["rerail"] for rank in ranks] == [pytest.approx(ranks[0]["keras"], abs=1e-5)] * 3
    assert said.count("as tf.distribute defines") == 1

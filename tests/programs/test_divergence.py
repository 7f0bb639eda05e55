"""One rank's weights cease to be the others'."""

import re

from tests.launching import SCRIPTS, committed_steps, read_lines, rerail, resumed_steps

OPTIONS = "--checkpoint-every=2steps", "--keep=100", SCRIPTS / "diverging.py"


def test_the_run_goes_back_to_the_last_checkpoint_that_agreed(tmp_path):
    said = rerail("run", "--workers=3", "--dir", tmp_path, *OPTIONS, "once").stderr
    assert re.search(r"rank 1: .*model/\w+/wide/kernel .*step 18", said)
    assert resumed_steps(tmp_path) == [0, 16]
    ends = read_lines(tmp_path / "files/ends.jsonl")
    assert sum(end["faulty"] for end in ends) == 3
    assert len({tuple(end["weights"]) for end in ends}) == 1


def test_a_difference_that_comes_again_fails_the_run_with_the_variable_named(tmp_path):
    said = rerail("run", "--dir", tmp_path, *OPTIONS, "always", expect=1).stderr
    assert "wide/kernel" in said.splitlines()[-1]
    assert (len(resumed_steps(tmp_path)), committed_steps(tmp_path)[-1]) == (2, 16)
    assert not (tmp_path / "export").exists()

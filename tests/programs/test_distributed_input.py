"""Input that a script has distributed itself, or whose parts differ in size, gives plain Keras's result."""

import re

import pytest

from tests.launching import SCRIPTS, read_lines, rerail
from tests.recoveries import recoveries
from tests.wording import says

SCRIPT = SCRIPTS / "distributed.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    options = ("--workers=3", "--dir", folder, "--backoff-limit=2", "--checkpoint-every=2steps")
    said = rerail("run", *options, SCRIPT).stderr
    assert len(recoveries(folder)) == 1
    return {line["program"]: line["difference"] for line in read_lines(folder / "files/plain.jsonl")}, said


@pytest.mark.parametrize("name", re.findall(r"@program\ndef (\w+)", SCRIPT.read_text()))
def test_it_matches_plain_keras(run, name):
    assert run[0][name] < 1e-5


def test_how_it_is_read_is_said_and_the_only_warning_is_the_kill(run):
    assert says(run[1], "its own ... 1/3 of a batch")
    assert "some workers get no rows" in run[1]
    assert [line for line in run[1].splitlines() if "warning" in line] == ["rerail: warning: rank 1: killed by SIGKILL"]


@pytest.mark.long
def test_the_check_takes_shards_made_by_hand_for_no_mistake(tmp_path):
    result = rerail("check", "--json", SCRIPT, cwd=tmp_path).json()
    assert result["findings"] == []
    assert "sharded by hand" in result["notes"][0]

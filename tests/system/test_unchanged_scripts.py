"""The examples that have no rerail in them pass a drill."""

import subprocess

import pytest

from tests.launching import EXAMPLES, RERAIL, ROOT, long, rerail

SCRIPTS = [*sorted((EXAMPLES / "unchanged").glob("*.py")), EXAMPLES / "tfjob/multi_worker.py"]
LONG = "hub_task", "tabular", "text", "timeseries", "transfer", "transformer", "vae", "vision"


@pytest.mark.parametrize(
    "script", [long(script, when=script.stem in LONG) for script in SCRIPTS], ids=lambda script: script.stem
)
def test_a_killed_run_ends_with_the_same_bits(script, tmp_path):
    source, program = script.read_text(), RERAIL
    assert "rerail" not in source
    if "keras_hub" in source:  # which needs tensorflow-text, in a version that is older than the newest TensorFlow
        subprocess.run([ROOT / "tests/versions/prepare", "middle"], check=True)
        program = ROOT / ".venv-middle/bin/rerail"
    result = rerail("drill", "--kills=1", "--json", script, cwd=tmp_path, program=program).json()
    assert result["digests"][0] == result["digests"][1]
    (kill,) = result["kills"]
    assert 0 < kill["checkpoint"] <= kill["resumed"] < result["steps"]
    assert kill["healed"] or "not within the epochs" in kill["not_healed"]

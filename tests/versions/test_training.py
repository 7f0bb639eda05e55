"""On each line of Keras in this environment, three workers match plain Keras, and killed runs end bit-identical."""

from collections import Counter
from importlib import metadata

import pytest

from tests.launching import EXAMPLES, SCRIPTS, read_lines, rerail

pytestmark = pytest.mark.parametrize("line", ["keras", "tf_keras"])


def notes(folder, name):
    """The last of each program."""
    return {line["program"]: line for line in read_lines(folder / f"files/{name}.jsonl")}


def legacy(line):
    return {"TF_USE_LEGACY_KERAS": "1" if line == "tf_keras" else "0"}


def run(folder, line, workers, *script, **env):
    options = f"--workers={workers}", "--dir", folder, "--checkpoint-every=4steps", "--backoff-limit=2"
    said = rerail("run", *options, *script, env={"KIT_KERAS": line, **env}).stderr
    assert [output for output in said.splitlines() if "warning" in output and "killed by SIGKILL" not in output] == []


def assert_same_history(history, plain, name):
    assert history == {metric: pytest.approx(values, rel=1e-4, abs=1e-6) for metric, values in plain.items()}, name


def test_ordinary_programs_are_faithful_and_exact(tmp_path, line):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    for folder in (calm, killed):
        run(folder, line, 2, "--no-heal", SCRIPTS / "programs.py", "portable", folder.name)
    results = notes(calm, "results-0")
    assert len(results) == len(read_lines(killed / "files/faults.jsonl")) == 7
    for folder, rank in ((calm, 1), (killed, 0), (killed, 1)):
        assert notes(folder, f"results-{rank}").keys() == results.keys()
        for name, found in notes(folder, f"results-{rank}").items():
            assert (found["weights"], found["history"]) == (results[name]["weights"], results[name]["history"]), name
    made = [Counter(note["program"] for note in read_lines(folder / "files/steps.jsonl")) for folder in (calm, killed)]
    assert all(0 < made[1][name] - made[0][name] <= 8 for name in results), made  # from its start it would be 11
    twins = notes(calm, "plain")
    assert len(twins) == 3
    for name, plain in twins.items():
        assert plain["difference"] < 1e-5, name
        assert_same_history(results[name]["history"], plain["history"], name)


def test_steps_that_cannot_simply_be_split_are_faithful(tmp_path, line):
    run(tmp_path, line, 3, SCRIPTS / "unsplittable.py", **legacy(line))
    found = notes(tmp_path, "plain")
    assert len(found) == (SCRIPTS / "unsplittable.py").read_text().count("@program")
    for name, result in found.items():
        assert result["difference"] < 1e-5, name
        assert_same_history(*result["histories"], name)


def test_ordinary_collectives_of_a_scripts_own_strategy_need_no_open_port(tmp_path, line):
    said = rerail(
        "run", "--workers=3", "--dir", tmp_path, SCRIPTS / "own_collectives.py", env={"KIT_KERAS": line}
    ).stderr
    twice = {"sum": 6, "mean": pytest.approx(14 / 6), "mixed": [6, 3], "gather": [2, 3, 3], "sparse": [6, 5, 3]}
    wanted = {name: [value] * 2 for name, value in (twice | {"gradient": [6]}).items()}
    wanted |= {"ordered": [[150, 1500, 15000]] * 3, "first": [5, 7], "copied": 5, "metric": 6}
    ranks = read_lines(tmp_path / "files/found.jsonl")
    # Under any strategy on a CPU, Keras 3.4 asks for no sum of a metric or of the gradients.
    asks_for_sums = line == "tf_keras" or not metadata.version("keras").startswith("3.4.")
    for result in ranks:
        assert result["found"] == (wanted if asks_for_sums else wanted | {"metric": result["rank"] + 1})
        assert (result["apart"] < 1e-6) == asks_for_sums
    assert {note["rank"]: note["chief"] for note in ranks} == {0: True, 1: False, 2: False}
    assert {address for note in ranks for address in note["listening"]} <= {"127.0.0.1"}
    assert "authentication" not in said


@pytest.mark.long
def test_a_script_with_a_strategy_of_its_own_passes_a_drill(tmp_path, line):
    script = EXAMPLES / "tfjob/multi_worker.py"
    result = rerail("drill", "--kills=1", "--json", script, cwd=tmp_path, env=legacy(line)).json()
    assert result["digests"][0] == result["digests"][1]
    assert result["steps"] == 300
    assert 0 < result["kills"][0]["resumed"] < 300
    assert result["kills"][0]["healed"] or "not within the epochs" in result["kills"][0]["not_healed"]

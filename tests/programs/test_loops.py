"""Scripts that make other calls after a restart than before it. `scripts/loops.py` has them."""

import functools

import pytest

from tests.launching import SCRIPTS, long, rerail
from tests.wording import says


def run(folder, *arguments, every="2steps", heal="--no-heal", goes_back=False):
    command = "run", heal, f"--checkpoint-every={every}", SCRIPTS / "loops.py", *arguments
    said = rerail(*command, cwd=folder, goes_back=goes_back).stderr
    results = {path.name: path.read_text() for path in folder.glob("result-*")}
    return results, len((folder / "steps").read_text().splitlines()), said


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Gives a kind's results, and the number of its steps."""
    return functools.cache(lambda kind: run(tmp_path_factory.mktemp("calm"), kind)[:2])


@pytest.mark.parametrize(
    ("kind", "kills", "words"),
    [
        ("folds_that_skip_finished_work", (23, 41), "not called stages 1 to 2 ... stage 3"),
        long("datasets_that_are_left", (23,), "has not called stage 1 again"),
        long("a_cached_first_stage", (23,), "has not called stage 1 again"),
        ("a_resume_of_its_own", (9,), "stage 1 by itself ... initial_epoch=1"),
        long("a_search", (23,), "has not called stage 1 again"),
        long("a_search_that_starts_anew", (23,), "has not called stage 1 again"),
    ],
)
def test_it_ends_bit_identical_and_trains_nothing_twice(undisturbed, tmp_path, kind, kills, words):
    calm, steps = undisturbed(kind)
    killed, more_steps, said = run(tmp_path, kind, *kills)
    assert killed == calm
    assert {value == calm[f"{name[:-1]}0"] for name, value in calm.items()} == {True}
    assert steps < more_steps <= steps + 5 * len(kills)
    assert says(said, words)
    assert ["SIGKILL" in line for line in said.splitlines() if "warning" in line] == [True] * len(kills)


@pytest.mark.parametrize(
    ("kind", "kill", "again"), [("a_cached_first_stage", 18, 2), long("a_resume_of_its_own", 9, 8)]
)
def test_a_new_model_is_safe_before_a_checkpoint_is_due(undisturbed, tmp_path, kind, kill, again):
    calm, steps = undisturbed(kind)
    killed, more_steps, _ = run(tmp_path, kind, kill, every="1000steps", goes_back=kill < 15)  # in the first fit
    assert (killed, more_steps) == (calm, steps + again)


@pytest.mark.parametrize("kind", ["folds_that_skip_finished_work", long("a_resume_of_its_own"), long("a_search")])
def test_a_newcomer_finds_its_stage_and_makes_no_step_again(undisturbed, tmp_path, kind):
    results, steps, said = run(tmp_path, kind, 9, 23, heal="--heal")
    assert (results, steps) == undisturbed(kind)
    assert said.count("killed by SIGKILL") == sum(kill < steps for kill in (9, 23)) > 0

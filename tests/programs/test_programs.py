"""Real Keras programs match plain Keras, and end bit-identical when killed. `scripts/programs.py` runs them."""

import ast
import functools

import pytest

from tests.launching import SCRIPTS, long, read_lines, rerail
from tests.wording import says

EVERY = 4
WORKERS = {"inputs": 3, "pipelines": 2, "losses": 3, "optimizers": 2, "hooks": 2}
ALWAYS_KILLED = "inputs", "pipelines", "hooks"
NOT_HEALED = {
    "inputs": ["the step on its own rows"],  # the shards that are padded to lengths of their own
    "optimizers": ["between two epochs"],  # a kill in an epoch's last batch hook
    "hooks": ["state of tracked 'tracker'"],  # which changes on rank 0 alone
}
"""For each family, why those of its losses restart that cannot be healed."""


def programs(only_faithful=False):
    for family in WORKERS:
        for node in ast.parse((SCRIPTS / f"{family}.py").read_text()).body:
            for decorator in getattr(node, "decorator_list", []):
                if decorator.keywords[0].value.value or not only_faithful:
                    yield family, node.name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def launch(family, mode):
        folder = tmp_path_factory.mktemp(f"{family}-{mode}")
        options = [
            "--workers",
            WORKERS[family],
            "--dir",
            folder,
            "--checkpoint-every",
            f"{EVERY}steps",
            "--backoff-limit",
            2,
            "--no-heal" if mode == "killed" else "--heal",
        ]
        try:
            return folder, rerail("run", *options, SCRIPTS / "programs.py", family, mode)
        except AssertionError as error:
            return error

    def result(family, mode):
        if isinstance(outcome := launch(family, mode), AssertionError):
            raise outcome
        return outcome

    return result


def notes(run, family, mode, name, program):
    return [
        line
        for line in read_lines(run(family, mode)[0] / "files" / f"{name}.jsonl")
        if program in (line.get("program"), line.get("name"))
    ]


def results(run, family, mode, program):
    """By rank, as the last session saw them."""
    found = [notes(run, family, mode, f"results-{rank}", program)[-1] for rank in range(WORKERS[family])]
    return [{key: result[key] for key in ("weights", "history", "after")} for result in found]


@pytest.mark.parametrize(("family", "program"), list(programs(only_faithful=True)))
def test_it_matches_plain_keras(run, family, program):
    (plain,) = notes(run, family, "calm", "plain", program)
    assert plain["difference"] < 1e-5
    history = results(run, family, "calm", program)[0]["history"]
    assert history == {name: pytest.approx(values, rel=1e-4) for name, values in plain["history"].items()}


@pytest.mark.parametrize(("family", "program"), [long(*case, when=case[0] not in ALWAYS_KILLED) for case in programs()])
def test_it_ends_bit_identical_on_every_rank_after_a_kill(run, family, program):
    calm = results(run, family, "calm", program)
    assert results(run, family, "killed", program) == calm
    assert all((result["weights"], result["history"]) == (calm[0]["weights"], calm[0]["history"]) for result in calm)

    (fault,) = notes(run, family, "killed", "faults", program)
    later = [
        note["step"] for note in notes(run, family, "killed", "steps", program) if note["session"] > fault["session"]
    ]
    assert fault["step"] - 2 * EVERY < later[0] <= fault["step"] < later[-1]


@pytest.mark.long
@pytest.mark.parametrize("family", WORKERS)
def test_a_healing_changes_no_bit_either(run, family):
    names = [name for own, name in programs() if own == family]
    for name in names:
        assert results(run, family, "healed", name) == results(run, family, "calm", name), name
    told, causes = run(family, "healed")[1].stderr, NOT_HEALED.get(family, [])
    assert told.count("took the state from the others") == len(names) - len(causes)
    assert [cause for cause in causes if cause not in told] == []


def test_uneven_shards_drop_and_double_nothing(run):
    counted = results(run, "inputs", "killed", "uneven_shards_and_a_worker_without_any")
    assert [result["after"] for result in counted] == [3 * (30 + 11)] * 3


def test_a_draw_that_has_no_rows_is_the_same_on_every_rank(run):
    first, second = results(run, "optimizers", "calm", "dropout_masks")
    assert first["after"] == second["after"]
    assert set(first["after"]) == {0, 2}


def test_the_csv_log_has_each_epoch_once(run):
    text, _ = results(run, "hooks", "killed", "files_written_once")[1]["after"]
    assert [line.partition(",")[0] for line in text.splitlines()] == ["epoch", "0", "1", "2"]


def test_one_rank_stops_all_and_a_tracker_gets_one_run(run):
    assert len(results(run, "hooks", "killed", "one_rank_predicts_and_stops_all")[1]["history"]["loss"]) == 3
    calls = read_lines(run("hooks", "killed")[0] / "files/tracker.jsonl")
    assert len({call["session"] for call in calls}) > 1
    assert len({(call["rank"], call["run"]) for call in calls}) == 1


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("inputs", "its position ... a generator"),
        ("inputs", "its share ... a generator"),
        ("pipelines", "its share ... `filter`"),
        ("inputs", "own rows ... gradients are averaged"),
        ("pipelines", "because it draws random numbers"),
        ("pipelines", "its whole cache"),
    ],
)
def test_a_limit_is_announced_once(run, family, words):
    assert sum(says(line, words) for line in run(family, "killed")[1].stderr.splitlines()) == 1


@pytest.mark.parametrize("family", [long(family, when=family not in ALWAYS_KILLED) for family in WORKERS])
def test_the_only_warnings_are_the_kills(run, family):
    warnings = [line for line in run(family, "killed")[1].stderr.splitlines() if "warning" in line]
    assert [line for line in warnings if "killed by SIGKILL" not in line] == []
    assert run(family, "killed")[1].stderr.endswith("/export\n")

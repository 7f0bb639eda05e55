"""The right cause is named, nothing is left lying about, and the last line says what is really there."""

import re
import types

import pytest
import tensorflow as tf

from rerail.rundir.names import UNFINISHED_SAVE, suffix
from tests.launching import SCRIPTS, read_lines, rerail
from tests.wording import says

SCRIPT = SCRIPTS / "mishaps.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("mishaps")
    (temporary := home / "tmp").mkdir()
    options = ("--dir", home / "run", "--backoff-limit=9", "--checkpoint-every=1000steps")
    said = rerail("run", *options, SCRIPT, env={"TMPDIR": str(temporary)}, goes_back=True).stderr
    causes = re.findall(r"^rerail: warning: (rank \d: .*)", said, re.MULTILINE)
    return types.SimpleNamespace(folder=home / "run", temporary=temporary, said=said, causes=causes)


def line_of(marker):
    return next(
        f"(at {SCRIPT}:{n})" for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith(marker)
    )


def test_a_survivor_is_not_blamed_for_its_peers_death(run):
    assert run.causes[:2] == ["rank 1: killed by SIGKILL"] * 2
    assert "Traceback" not in next(run.folder.glob("logs/session-0001-*_rank-0.log")).read_text()


def test_an_error_in_a_traced_step_is_summed_up_by_its_exception_and_the_scripts_line(run):
    assert re.fullmatch(r"rank \d: ValueError: Dimensions .* 4 and 5 .*", run.causes[2])
    assert run.causes[2].endswith(line_of("# traced"))
    assert run.causes[3] == f"rank 1: InvalidArgumentError: indices[0,0] = 7 is not in [0, 3) {line_of('# run')}"


def test_text_that_is_not_utf_8_is_reported(run):
    assert r"ValueError: caf\udce9.csv is bad" in run.causes[4]


def test_an_error_of_the_scripts_own_is_not_taken_for_a_lost_peer(run):
    assert "CancelledError" in run.causes[5]
    assert "is closed" in run.causes[5]


def test_a_forked_child_ends_as_under_python_and_the_trainer_goes_on(run):
    assert [child["status"] for child in read_lines(run.folder / "files/children.jsonl") if child["rank"] == 0] == [
        3,
        0,
        0,
        1,
    ]
    assert len(run.causes) == 6


def test_os_exit_exports_and_the_last_line_names_what_could_not_be(run):
    assert says(run.said.splitlines()[-1], f"{run.folder}/export has only model, ... model.keras")
    assert sorted(path.name for path in (run.folder / "export").iterdir()) == ["export.json", "model"]
    assert tf.saved_model.load(run.folder / "export/model").serve(tf.ones((1, 4))).shape == (1, 3)


def test_killed_trainers_leave_no_temporary_file(run):
    assert list(run.temporary.iterdir()) == []
    assert {path.suffix for path in (run.folder / "files").iterdir()} == {".jsonl"}
    assert {(line["kept"], line["deleted"]) for line in read_lines(run.folder / "files/left.jsonl")} == {(True, False)}


def test_every_way_to_save_is_safe_on_all_ranks_at_once(tmp_path):
    lost_with_its_pod = tmp_path / f"files/models/{UNFINISHED_SAVE}{suffix(str(tmp_path), 6)}-0000-aaaaaa-x"
    lost_with_its_pod.mkdir(parents=True)
    said = rerail("run", "--workers=3", "--dir", tmp_path, "--backoff-limit=1", SCRIPTS / "saving.py").stderr
    loads = read_lines(tmp_path / "files/loads.jsonl")
    assert len(loads) == 3 * (6 * 2 + 3)
    assert [load for load in loads if load["spread"] > 1e-4 or load["rank_of_file"] not in range(3)] == []
    assert not list(tmp_path.glob("files/**/.*"))
    assert len(list(tmp_path.glob("files/models/f_*.h5"))) > 1
    assert says(said.splitlines()[-1], "no model ... no checkpoint")

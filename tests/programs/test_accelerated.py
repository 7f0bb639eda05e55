"""XLA and half precision on three workers, whose shares of a batch are uneven."""

import pytest

from tests.launching import SCRIPTS, read_lines, rerail


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerated")
    options = "--workers=3", "--no-heal", "--dir", folder, "--checkpoint-every=3steps", "--backoff-limit=2"
    said = rerail("run", *options, SCRIPTS / "accelerated.py").stderr
    assert [line for line in said.splitlines() if "warning" in line.lower() and "SIGKILL" not in line] == []
    return lambda name: read_lines(folder / f"files/{name}.jsonl")


def test_xla_compiles_all_but_the_exchange_and_makes_plain_keras_update(notes):
    kernels = {"MatMul", "_FusedMatMul", "TanhGrad", "Sqrt", "AssignSubVariableOp"}
    ran = [(note["compiled"], bool(kernels & set(note["ops"]))) for note in notes("ops")]
    assert sorted(ran) == [(False, True)] * 3 + [(True, False)] * 3
    assert notes("xla")[0]["distance"] < 1e-4


def test_no_slow_pass_has_rewritten_a_step(notes):
    assert [note["rewritten"] for note in notes("ops") if not note["compiled"]] == [[]] * 3


def test_a_compiled_step_resumes_to_the_same_bits(notes):
    again = [note["batch"] for note in notes("steps") if note["session"] == 2]
    assert min(again) in (3, 6)
    assert len({digest for note in notes("digests") for digest in note["digests"]}) == 1


def test_loss_scaling_skips_just_the_steps_that_it_skips_in_one_process(notes):
    (found,) = notes("float16")
    assert 20 < len(found["plain"]) < 80
    assert found["skipped"] == found["plain"]


def test_bfloat16_makes_plain_keras_update_to_its_precision(notes):
    assert notes("bfloat16")[0]["distance"] < 0.02

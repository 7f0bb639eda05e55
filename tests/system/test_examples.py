"""The examples, on their real data."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.launching import EXAMPLES, free_port, long, metric, rerail, started, wait_for


@pytest.fixture(autouse=True)
def data():
    assert Path("/usr/share/datasets/fashion-mnist").is_dir(), "install Debian's dataset-fashion-mnist"


@pytest.mark.long
def test_fashion_mnist_passes_88_percent_while_it_is_killed(tmp_path):
    port, saved = free_port(), []
    with started("run", "--metrics-port", port, EXAMPLES / "fashion_mnist.py", cwd=tmp_path, cold=True) as command:
        for rank, mark in enumerate((300, 800)):
            wait_for(lambda mark=mark: metric(port, "rerail_step") > mark, f"step {mark}")
            saved.append(metric(port, "rerail_checkpoint_step"))
            trainers = [
                process for process in command.children(recursive=True) if not psutil.Process(process.pid).children()
            ]
            trainers[rank].send_signal(signal.SIGKILL)
        assert command.wait(300) == 0
    assert float(re.search(r"test accuracy: ([\d.]+)", (tmp_path / "output").read_text())[1]) > 0.88
    assert "starts again from the last checkpoint" not in (tmp_path / "output").read_text()
    resumed = map(int, re.findall(r"(?:joined at|resumed from) step (\d+)", (tmp_path / "output").read_text()))
    assert [0 < before <= step < 3 * 469 for before, step in zip(saved, resumed, strict=True)] == [True, True]


@pytest.mark.parametrize(
    ("name", "notes"),
    [
        ("digits.py", ["with 1 round of exchange"]),
        ("custom_loop.py", []),
        long("fashion_mnist.py", ["with 4 rounds of exchange"]),
    ],
)
def test_check_finds_nothing(name, notes):
    result = rerail("check", "--json", EXAMPLES / name).json()
    assert (result["passed"], result["findings"]) == (True, [])
    assert [note.rpartition(", ")[2] for note in result["notes"]] == notes


def test_a_drill_of_the_hand_written_loop():
    result = rerail("drill", "--kills=2", "--json", EXAMPLES / "custom_loop.py").json()
    assert result["identical"]
    assert result["digests"][0] == result["digests"][1]
    assert [0 < kill["checkpoint"] <= kill["resumed"] < result["steps"] for kill in result["kills"]] == [True, True]

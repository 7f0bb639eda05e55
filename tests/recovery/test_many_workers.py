"""Past ten workers, where TensorFlow's order of a group's members is not that of their ranks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import tensorflow as tf

from rerail.exchange.group import Group
from tests.launching import SCRIPTS, in_process, read_lines, rerail, resumed_steps


def test_twelve_workers_resume_to_the_same_bits_after_rank_10_is_killed(tmp_path):
    rerail("run", "--workers=12", "--dir", tmp_path, "--checkpoint-every=2steps", SCRIPTS / "twelve.py")
    assert resumed_steps(tmp_path) in ([0, 10], [0, 12])  # of 16, where the second stage has 9 to 16
    again = [it["step"] + 8 for it in read_lines(tmp_path / "files/steps.jsonl") if it["session"] == 2]
    assert again == list(range(resumed_steps(tmp_path)[1] + 1, 17))

    ends = read_lines(tmp_path / "files/results.jsonl")
    assert len(ends) == 12
    for end in ends:
        assert end["results"] == [ends[0]["results"][0]] * 2
        assert (end["short"], [len(it) // 300 for it in end["long"]]) == (list(range(12)), list(range(12)))

    in_process("checkpoints", "verify", tmp_path)
    plain = tf.train.load_checkpoint(str(tmp_path))
    assert [plain.get_tensor(f"rerail/rank-{rank}") for rank in range(12)] == list(range(12))


@pytest.mark.parametrize("workers", [11, 101, 130])
def test_a_gathered_list_is_in_the_order_of_the_ranks(monkeypatch, workers):
    rows, everyone = {}, Barrier(workers)

    def gather_as_tensorflow_does(group, op, key, input):
        rows.setdefault(key, {})[f"/job:worker/task:{group.rank}/device:CPU:0"] = input
        everyone.wait(60)
        return np.concatenate([row for _, row in sorted(rows[key].items())])

    monkeypatch.setattr(Group, "_run", gather_as_tensorflow_does)
    groups = [Group(rank, workers) for rank in range(workers)]
    for values in (list(range(workers)), [[rank] * rank for rank in range(workers)]):
        with ThreadPoolExecutor(workers) as pool:
            assert list(pool.map(Group.gather, groups, values)) == [values] * workers

"""Past ten workers, where TensorFlow's order of a group's members is not that of their ranks."""

import tensorflow as tf

from tests.launching import SCRIPTS, in_process, read_lines, rerail, resumed_steps


def test_twelve_workers_resume_to_the_same_bits_after_rank_10_is_killed(tmp_path):
    rerail("run", "--workers=12", "--no-heal", "--dir", tmp_path, "--checkpoint-every=2steps", SCRIPTS / "twelve.py")
    assert resumed_steps(tmp_path) in ([0, 10], [0, 12])  # of 16, where the second stage has 9 to 16
    again = [line["step"] + 8 for line in read_lines(tmp_path / "files/steps.jsonl") if line["session"] == 2]
    assert again == list(range(resumed_steps(tmp_path)[1] + 1, 17))

    ends = read_lines(tmp_path / "files/results.jsonl")
    assert len(ends) == 12
    for end in ends:
        assert end["results"] == [ends[0]["results"][0]] * 2
        assert (end["short"], [len(text) // 300 for text in end["long"]]) == (list(range(12)), list(range(12)))

    in_process("checkpoints", "verify", tmp_path)
    plain = tf.train.load_checkpoint(str(tmp_path))
    assert [plain.get_tensor(f"rerail/rank-{rank}") for rank in range(12)] == list(range(12))

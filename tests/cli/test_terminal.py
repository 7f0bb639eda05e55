"""The debugger and `input()` under `rerail run`, and what several ranks print."""

import contextlib
import fcntl
import os
import pty
import select
import subprocess
import termios
import time

import pytest

from rerail_cli.repeats import HOLD_SECONDS, Repeats
from tests.launching import RERAIL, environment, rerail, wait_for

TRAINING = """
import keras, numpy as np, rerail

def stop_once(batch, logs):
    if batch == 3:
        breakpoint()
        return batch

print("hello", input("name? "))
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
stop = keras.callbacks.LambdaCallback(on_train_batch_begin=stop_once)
rerail.fit(model, np.ones((8, 2)), np.ones(8), batch_size=1, verbose=0, callbacks=[stop])
"""
PLAIN = "value = 20\ntry:\n    breakpoint()\n    value += 1\nexcept Exception:\n    pass\nprint('after', value)\n"
RUN = (RERAIL, "run", "--workers=1", "--hang-timeout=5", "train.py")


class Terminal:
    """A command whose controlling terminal is a new one."""

    def __init__(self, folder, *command):
        self._end, far_end = pty.openpty()
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment({"TERM": "xterm", "PS1": "shell> ", "HISTFILE": ""}),
            **dict.fromkeys(("stdin", "stdout", "stderr"), far_end),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(far_end)
        self.text, self._seen = "", 0

    def read(self):
        with contextlib.suppress(OSError):
            while select.select([self._end], [], [], 0)[0]:
                self.text += os.read(self._end, 1 << 16).decode(errors="replace")
        return self.text

    def answer(self, words, keys=""):
        wait_for(lambda: words in self.read()[self._seen :], repr(words), 90)
        self._seen = self.text.index(words, self._seen) + len(words)
        os.write(self._end, keys.encode())

    def close(self):
        print(repr(self.read()[-3000:]))
        os.close(self._end)
        self.process.kill()
        self.process.wait()


def test_a_person_may_take_their_time_at_a_prompt_that_nothing_draws_over(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    with contextlib.closing(Terminal(tmp_path, *RUN)) as terminal:
        terminal.answer("name? ", "Ada\n")
        terminal.answer("hello Ada")
        terminal.answer("(Pdb) ")
        time.sleep(7)
        assert terminal.read().endswith("(Pdb) ")
        terminal.answer("", "p batch * 111\n")
        terminal.answer("333\r\n(Pdb) ", "c\n")
        terminal.answer("finished at step 8 after 0 restarts")
        assert terminal.process.wait(30) == 0


def test_ctrl_z_gives_the_keys_back_to_the_shell_and_ctrl_c_ends_the_run(tmp_path):
    (tmp_path / "train.py").write_text(PLAIN)
    with contextlib.closing(Terminal(tmp_path, "bash", "--norc", "--noediting")) as terminal:
        terminal.answer("shell> ", f"{' '.join(map(str, RUN))}\n")
        terminal.answer("(Pdb) ", "\x1a")
        for number in range(3):
            terminal.answer("shell> ", f"echo $(({number} + 700))\n")
            terminal.answer(f"{number + 700}\r\n")
        terminal.answer("shell> ", "fg; echo status $?\n")
        terminal.answer("train.py", "p value * 3\n")
        terminal.answer("60\r\n(Pdb) ", "\x03")
        terminal.answer("status 130")


@pytest.mark.parametrize(
    ("typed", "status", "words"),
    [("p value * 3\nc\n", 0, "(Pdb) 60\n(Pdb) after 21"), ("q\n", 1, "debugger was quit"), ("", 1, "input ended")],
)
def test_commands_from_a_pipe(tmp_path, typed, status, words):
    (tmp_path / "train.py").write_text(PLAIN)
    done = subprocess.run(RUN, cwd=tmp_path, env=environment(), input=typed, capture_output=True, text=True, timeout=90)
    assert done.returncode == status
    assert words in done.stdout + done.stderr
    assert done.stdout.count("-> value += 1") + done.stdout.count("-> breakpoint()") == 1
    assert ("after" in done.stdout) == (status == 0)


@pytest.mark.parametrize("where", ["True", "rerail.rank() == 1"])
def test_several_workers_skip_a_breakpoint_and_show_a_common_line_once(tmp_path, where):
    (tmp_path / "train.py").write_text(
        "import rerail, time\n"
        "time.sleep(0.3 * (rerail.rank() == 0))\n"
        f"for _ in range(2):\n    if {where}:\n        breakpoint()\n    print('common')\n"
        "print('own', rerail.rank())\n"
    )
    result = rerail("run", "train.py", cwd=tmp_path)
    assert (result.stdout + result.stderr).count("a breakpoint is skipped") == 1
    assert result.stdout.count("common") == 2
    assert {"own 0", "[rank 1] own 1"} <= set(result.stdout.splitlines())


def test_a_line_shows_once_whichever_rank_is_first_and_however_late_the_others_are():
    repeats = Repeats()
    assert repeats.add(1, ["early", "mine", "12:00:01,5 loaded"], 0) == repeats.due(1) == []
    assert repeats.add(0, ["early", "12:00:02,7 loaded", "early"], 1) == ["early", "12:00:02,7 loaded", "early"]
    assert repeats.add(2, ["very early"], 1) == []
    assert repeats.due(1 + HOLD_SECONDS) == [(1, "mine"), (2, "very early")]
    assert repeats.add(0, ["very early", "next"], 60) == ["next"]
    assert repeats.add(2, ["early", "early", "early"], 90) == []
    assert repeats.due(100) == [(2, "early")]


def test_a_newcomers_lines_do_not_show_again_unless_it_is_rank_zero():
    repeats = Repeats()
    assert repeats.add(0, ["summary"], 0) == ["summary"]
    for new in ("new", "newer"):
        repeats.add(1, ["summary", new], 0)
        assert repeats.due(HOLD_SECONDS) == [(1, new)]
        repeats.keep([0])
    assert repeats.add(0, ["summary"], 9) == ["summary"]
    repeats.keep([1])
    assert repeats.add(0, ["summary", "new"], 9) == ["summary", "new"]

"""A trainer waits for the processes that had the GPU before it."""

import os
import signal
import subprocess
import sys

import pytest

from rerail.trainer import gpu_users

TRAINER = """
import os, pathlib, sys, time
from rerail.trainer import gpu_users
gpu_users.wait_for_earlier(pathlib.Path(sys.argv[1]), "0007-aaaaaa")
if os.fork() == 0:
    print("forked", flush=True)
time.sleep(60)
"""


def test_it_waits_for_a_trainer_and_its_children_but_not_for_its_own_session_or_a_zombie(tmp_path):
    command = [sys.executable, "-c", TRAINER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as old:
        try:
            old.stdout.readline()
            (record,) = tmp_path.iterdir()
            gpu_users.wait_for_earlier(tmp_path, "0007-aaaaaa", seconds=0)
            (own,) = set(tmp_path.iterdir()) - {record}
            own.unlink()
            with pytest.raises(TimeoutError, match="of session 7"):  # on a pod, that is a dismissed understudy
                gpu_users.wait_for_earlier(tmp_path, "0007-aaaaaa", seconds=0.05, shared=False)
            with pytest.raises(TimeoutError, match=f"process {old.pid}.*session 7.*GPU"):
                gpu_users.wait_for_earlier(tmp_path, "0008-aaaaaa", seconds=0.05)
            os.kill(old.pid, signal.SIGKILL)
            os.waitid(os.P_PID, old.pid, os.WEXITED | os.WNOWAIT)
            with pytest.raises(TimeoutError, match=f"process (?!{old.pid},)"):
                gpu_users.wait_for_earlier(tmp_path, "0008-aaaaaa", seconds=0.05)
        finally:
            os.killpg(old.pid, signal.SIGKILL)
        gpu_users.wait_for_earlier(tmp_path, "0008-aaaaaa")
        assert not record.exists()

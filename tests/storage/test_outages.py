"""How long an operation waits, on a clock that only its waiting moves. tests/system has the real server."""

import errno
import math
import threading
from types import SimpleNamespace

import pytest

from rerail.rundir import outages, stores
from rerail.rundir.outages import DeniedError
from tests.storage.disk import Disk


class Failing(Disk):
    """Raises each of `faults` until its time, half-way through a write."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self.faults, self.said = {}, set()

    def write(self, path, chunks):
        self.said.add(outages.waiting_for())
        for until, error in self.faults.items():
            if self.now < until:
                next(iter(chunks))
                raise error
        super().write(path, chunks)

    def pass_time(self, timeout):
        self.now += timeout


@pytest.fixture
def disk(monkeypatch):
    disk, over = Failing(), threading.Event()
    over.wait = disk.pass_time
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: disk.now))
    monkeypatch.setattr(outages, "_over", over)
    return disk


@pytest.mark.parametrize(
    "faults",
    [
        {600: ConnectionError("away")},
        {600: OSError(errno.ESTALE, "away")},
        {600: TimeoutError("away"), 700: DeniedError("not yet")},
    ],
)
def test_a_worker_waits_ten_minutes_says_for_what_and_stores_the_whole_file(disk, tmp_path, faults):
    outages.be_patient()
    disk.faults = faults
    (tmp_path / "part").write_bytes(data := bytes(range(256)) * 5000)
    record = stores.upload(disk, tmp_path / "part", "part")
    assert max(faults) <= disk.now <= max(faults) + 5
    assert (disk.files["part"], record) == (data, stores.measure(disk, "part"))
    assert (disk.said, outages.waiting_for()) == ({None, "memory (away)"}, None)


@pytest.mark.parametrize(
    ("who", "error", "seconds"),
    [
        ("worker", ConnectionError(), 3600),
        ("worker", DeniedError(), 120),
        ("worker", OSError(errno.ENOSPC, ""), 3600),
        ("worker", PermissionError(errno.EACCES, ""), 0),
        ("background", ConnectionError(), 3),
        ("ending", ConnectionError(), 0),
        ("command", ConnectionError(), 3),
        ("command", DeniedError(), 0),
    ],
)
def test_each_wait_has_its_end(disk, monkeypatch, who, error, seconds):
    if who != "command":
        outages.be_patient()
    if who == "ending":
        outages.stop_waiting()
    monkeypatch.setattr(outages._thread, "needed", lambda: who != "background")
    disk.faults = {math.inf: error}
    with pytest.raises(type(error)):
        stores.write(disk, "file", b"data")
    assert seconds <= disk.now <= (seconds and seconds + 5)
    assert (len(disk.said) > 1, outages.waiting_for()) == (seconds > 3, None)

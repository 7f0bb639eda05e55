import fcntl
import os

import pytest

from rerail.rundir import locks


def can_take(file, mode):
    with file.open() as other:
        try:
            fcntl.flock(other, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_lock_lets_a_reader_in(tmp_path, shared):
    with locks.if_possible(file := tmp_path / "lock", shared=shared):
        assert (can_take(file, fcntl.LOCK_SH), can_take(file, fcntl.LOCK_EX)) == (shared, False)
    assert can_take(file, fcntl.LOCK_EX)


def test_a_copy_of_the_descriptor_as_in_a_forked_child_does_not_keep_the_lock(tmp_path, monkeypatch):
    copies, flock = [], fcntl.flock

    def copy_and_lock(opened, mode):
        copies.append(os.dup(opened.fileno()))
        flock(opened, mode)

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", copy_and_lock)
        with locks.if_possible(file := tmp_path / "lock"):
            pass
    assert copies
    assert can_take(file, fcntl.LOCK_EX)
    for copy in copies:
        os.close(copy)


def test_the_work_goes_on_without_a_lock_and_its_own_errors_pass(tmp_path):
    with pytest.raises(OSError, match="the work's"), locks.if_possible(tmp_path / "absent/lock"):
        raise OSError("the work's")

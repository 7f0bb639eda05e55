"""A log that cannot be stored. tests/system has logs in object stores and on their mounts."""

import errno

from rerail.agent.logs import Log
from rerail.protocol import Assignment
from rerail.rundir import journal, mounts, stores


def test_a_lasting_fault_is_named_once_and_the_log_catches_up_after_it(tmp_path, capsys):
    assignment = Assignment(session="0001-aaaaaa", rank=0, peers=())
    log, file = Log(stores.open_store(str(tmp_path)), assignment), tmp_path / journal.log_path("0001-aaaaaa", 0, "log")
    file.mkdir(parents=True)
    for line in (b"first\n", b"second\n"):
        log.add(line)
        log.flush()
    assert capsys.readouterr().err.count(f"warning: cannot store {file} (Is a directory)") == 1
    file.rmdir()
    log.flush()
    assert file.read_bytes() == b"first\nsecond\n"


def test_an_append_that_a_full_disk_has_cut_short_is_continued(tmp_path, monkeypatch):
    def append_a_part(file, data):
        append(file, data[:8])
        raise OSError(errno.ENOSPC, "full")

    log = Log(stores.open_store(str(tmp_path)), Assignment(session="0001-aaaaaa", rank=0, peers=()))
    log.add(text := b"first\nsecond\nthird\nfourth\n")
    append = mounts.append
    for way in (append_a_part, append_a_part, append):
        monkeypatch.setattr(mounts, "append", way)
        log.flush()
    assert (tmp_path / journal.log_path("0001-aaaaaa", 0, "log")).read_bytes() == text

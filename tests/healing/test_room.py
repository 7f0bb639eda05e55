"""The files are laid out as the kernel has them."""

import pytest

from rerail.recovery import room
from rerail.session import cgroups

V2 = {"memory.stat": "anon 100\nfile 700\nshmem 20\n"}
V1 = {"memory.stat": "rss 1\ntotal_cache 700\ntotal_rss 100\ntotal_shmem 20\n"}


@pytest.mark.parametrize(
    ("own", "folders", "wanted"),
    [
        ("0::/", {"": {**V2, "memory.max": "1000\n"}}, 830),
        ("0::/", {"": {**V2, "memory.max": "125\n"}}, 0),
        ("0::/", {"": {**V2, "memory.max": "max\n"}}, 17 << 10),
        ("0::/job/task", {"job": {**V2, "memory.max": "1000\n"}, "job/task": {**V2, "memory.max": "max\n"}}, 830),
        ("5:cpu:/a\n4:memory:/pods/a\n0::/", {"memory": {**V1, "memory.limit_in_bytes": "1000\n"}}, 830),
        ("4:memory:/", {"memory": {**V1, "memory.limit_in_bytes": "9223372036854771712\n"}}, 17 << 10),
        (None, {}, 17 << 10),
    ],
    ids=["a container", "nearly full", "no limit", "a parent's limit", "v1", "v1 with no limit", "no cgroups"],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, own, folders, wanted):
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    if own:
        (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)
    (tmp_path / "meminfo").write_text("MemTotal:      20 kB\nMemFree:   1 kB\nMemAvailable:  18 kB\n")
    monkeypatch.setattr(room, "_MACHINE", tmp_path / "meminfo")
    assert (room.free_bytes(1), room.free_bytes(2)) == (wanted, wanted // 2)

"""A script that is run again up to its checkpoint sees and leaves what it does under plain Python."""

import bz2
import collections
import contextlib
import gzip
import itertools
import lzma
import mmap
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tensorflow as tf

from rerail.errors import RerailError
from rerail.frameworks.replacement import replaced
from rerail.objects import owners, values
from rerail.outside import dealings, files
from rerail.outside.course import Course
from rerail.outside.patches import chance, clocks, file_patches
from rerail.rundir.stores import open_store
from rerail.session.folders import Folders
from rerail.session.identity import Session


class Killed(BaseException):
    pass


class Run:
    """Sessions of one worker in this process. A script is given its `fit`, whose stage only takes a checkpoint."""

    def __init__(self, folder, shared=None):
        (folder / "run").mkdir()
        self.folder, self.shared, self.store = folder, shared, open_store(str(folder / "run"))
        self.sessions, self.stage, self.marks = 0, None, None
        self.relay = None

    def __str__(self):
        return str(self.folder / "run")

    def latest(self):
        return self.stage is not None

    def manifest(self, _):
        return self

    def session(self, script, *, killed_at=None, guest=False, rank=0):
        """The kill comes at the start of that stage."""
        self.sessions += 1
        session, stages = type("Ranked", (Session,), {"rank": rank})(), itertools.count()
        session.id, session.run_id = f"{self.sessions:04}-a", "id"
        session.folders = Folders(self.folder / "scratch", session.id)
        session.settings = session.settings.but(shared=self.shared)
        course = Course(session, SimpleNamespace(size=1, notes=None, alone=False, seat=rank))
        course._relay = self.relay or course._relay
        made = course.begin(self, [])
        made.files.is_guest = guest

        def fit(hook=lambda: None):
            if (stage := next(stages)) == killed_at:
                raise Killed
            with course.unseen():
                course.in_stage(stage)
                if course.is_catching_up and stage == self.stage:
                    course.settle(self.marks, stage + 1, goes_back=not guest)
                elif not course.is_catching_up:
                    with course.followed():
                        hook()
                    self.stage, self.marks = stage, course.marks(stage + 1)
                    course.push_files()
                course.before_stage(stage + 1)

        patches = [*file_patches(made), *clocks.replacements(made), *chance.replacements(made, lambda: 0)]
        with replaced(patches), course.followed(), contextlib.suppress(Killed):
            return script(fit)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


def add(name, text):
    with open(name, "a") as file:
        file.write(text)


def header_and_rows(fit):
    Path("rows").write_text("header ")
    for row in "123":
        add("rows", row)
    seen = Path("rows").read_text()
    fit()
    fit()
    return seen, Path("rows").read_text()


def rows_alone(fit):
    for row in "123":
        add("rows", row)
    fit()
    fit()
    return Path("rows").read_text()


def copied_and_extended(fit):
    Path("source").write_text("copied ")
    shutil.copyfile("source", "rows")
    add("rows", "1")
    fit()
    fit()
    return Path("rows").read_text()


def header_and_hooks_rows(fit):
    Path("rows").write_text("header ")
    add("rows", "a")
    for stage in "12":
        add("rows", "b")
        fit(lambda stage=stage: add("rows", stage))
    return Path("rows").read_text()


def open_log(fit):
    with open("rows", "w") as file:
        file.write("header ")
        for stage in "12":
            fit(lambda stage=stage: print(stage, file=file, flush=True))
    return Path("rows").read_text()


def printed_by_tensorflow(fit):
    tf.print("before", output_stream="file://rows", end=" ")
    for stage in range(2):
        fit(lambda stage=stage: tf.print("stage", tf.constant([stage]), output_stream="file://rows"))
    return Path("rows").read_text()


def saved_by_a_hook(fit):
    fit(lambda: Path("best").write_text("weights"))
    seen = Path("best").read_text()
    fit()
    return seen


def mapped(fit):
    np.memmap("raw", "int32", "w+", shape=3)[:] = 1, 2, 3
    np.lib.format.open_memmap("array.npy", "w+", "int32", (3,))[:] = 4, 5, 6
    seen = np.fromfile("raw", "int32").tolist(), np.load("array.npy").tolist()
    fit()
    fit()
    return seen, np.fromfile("raw", "int32").tolist(), np.load("array.npy").tolist()


def tables_made_anew(fit):
    for mode, name in (("w", "train"), ("a", "test")):
        with h5py.File("data.h5", mode) as file:
            file[name] = 1
    fit()
    fit()
    with h5py.File("data.h5") as file:
        return list(file)


def tables_for_each_stage(fit):
    for stage in "01":
        for name in ("before", "also before"):
            with h5py.File("data.h5", "a") as file:
                file[name + stage] = 1
        fit()
    with h5py.File("data.h5") as file:
        return list(file)


def table_that_hooks_fill(fit):
    def store(name):
        with h5py.File("data.h5", "a") as file:
            file[name] = 1

    store("before")
    for stage in "01":
        fit(lambda stage=stage: store(stage))
    with h5py.File("data.h5") as file:
        return list(file)


def table_left_open(fit):
    with h5py.File("data.h5", "w") as file:
        file["before"] = 1
        fit()
        fit()
        file["after"] = 1
    with h5py.File("data.h5") as file:
        return list(file)


def table_that_hooks_fill_while_open(fit, mode="w"):
    seen = []
    with h5py.File("data.h5", mode) as file:
        rows = file.create_dataset("rows", (0,), "int32", maxshape=(None,))

        def note():
            rows.resize((len(rows) + 1,))
            rows[-1] = len(rows)

        for _ in range(2):
            fit(note)
            seen.append(rows[:].tolist())
            note()
    with h5py.File("data.h5") as file:
        return seen, file["rows"][:].tolist()


def table_that_hooks_extend_while_open(fit):
    return table_that_hooks_fill_while_open(fit, "a")


def records_left_open(fit, compression=None):
    with tf.io.TFRecordWriter("records", compression) as writer:
        for _ in range(2):
            writer.write(b"before")
            fit(lambda: writer.write(b"hook"))
        writer.write(b"after")
    return Path("records").read_bytes()


def compressed_records_left_open(fit):
    return records_left_open(fit, "GZIP")


def add_through(array, name, fit):
    seen = []
    for _ in range(2):
        array[-1] += 1
        fit(lambda: np.add.at(array, -1, 2))
        seen.append(int(array[-1]))
    array[-1] += 1
    getattr(array, "flush", lambda: None)()
    return seen, Path(name).read_bytes()


def map_left_open(fit):
    return add_through(np.lib.format.open_memmap("array.npy", "w+", "int32", (3,)), "array.npy", fit)


def counter_mapped(fit):
    return add_through(np.memmap("counter"), "counter", fit)


def counter_mapped_without_numpy(fit):
    with open("counter", "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return add_through(np.frombuffer(memory, "uint8"), "counter", fit)


def counter_mapped_while_open(fit):
    with open("counter", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        for _ in range(2):
            memory[0] += 1
            fit(lambda: memory.__setitem__(0, memory[0] + 2))
    return Path("counter").read_text()


def counter_rewritten(fit):
    Path("counter").write_text(str(number := int(Path("counter").read_text()) + 1))
    fit()
    fit()
    return number, Path("counter").read_text()


def counter_updated_later(fit):
    fit()
    return counter_in_place(fit)


def folder_removed(fit):
    os.makedirs("outer/inner")
    fit()
    shutil.rmtree("outer")
    fit()


def counter_in_place(fit):
    with open("counter", "r+") as file:
        number = int(file.read()) + 1
        file.seek(0)
        file.write(str(number))
    fit()
    fit()
    return number, Path("counter").read_text()


def counter_replaced_twice(fit):
    for _ in range(2):
        Path("next").write_text(str(int(Path("counter").read_text()) + 1))
        os.replace("next", "counter")
    fit()
    fit()
    return Path("counter").read_text()


def as_under_python(script, home):
    (home / "counter").write_text("0")
    result = script(lambda hook=lambda: None: hook())
    for file in home.iterdir():
        file.unlink()
    (home / "counter").write_text("0")
    return result


MADE = [
    header_and_rows,
    rows_alone,
    copied_and_extended,
    header_and_hooks_rows,
    open_log,
    printed_by_tensorflow,
    saved_by_a_hook,
    mapped,
    tables_made_anew,
    tables_for_each_stage,
    table_that_hooks_fill,
    table_left_open,
    table_that_hooks_fill_while_open,
    table_that_hooks_extend_while_open,
    map_left_open,
    records_left_open,
    compressed_records_left_open,
]
UPDATED = [
    counter_in_place,
    counter_mapped,
    counter_mapped_without_numpy,
    counter_mapped_while_open,
    counter_rewritten,
    counter_replaced_twice,
]


@pytest.mark.parametrize("killed_at", [0, 1, None])
@pytest.mark.parametrize("script", [*MADE, *UPDATED])
def test_a_restart_has_files_that_were_written_in_several_goes(script, killed_at, home, tmp_path):
    wanted, run = as_under_python(script, home), Run(tmp_path)
    run.session(script, killed_at=killed_at)
    assert run.session(script) == wanted


@pytest.mark.parametrize("script", [*MADE, *UPDATED])
def test_a_newcomer_has_them_and_leaves_them_as_they_are(script, home, tmp_path):
    wanted, run = as_under_python(script, home), Run(tmp_path)
    run.session(script)
    assert run.session(script, guest=True) == wanted


@pytest.mark.parametrize("killed_at", [1, None])
@pytest.mark.parametrize("script", MADE)
def test_a_new_pod_has_them_on_its_own_disk(script, killed_at, home, tmp_path):
    wanted, run = as_under_python(script, home), Run(tmp_path, shared=())
    run.session(script, killed_at=killed_at)
    for file in home.iterdir():
        file.unlink()
    assert run.session(script) == wanted


@pytest.mark.parametrize("guest", [False, True])
@pytest.mark.parametrize("script", UPDATED)
def test_a_new_pod_updates_the_file_of_its_image(script, guest, home, tmp_path):
    wanted, run = as_under_python(script, home), Run(tmp_path, shared=())
    run.session(script, killed_at=1)
    (home / "counter").write_text("0")
    assert run.session(script, guest=guest) == wanted


def test_a_new_pod_updates_a_file_that_is_too_large_to_keep(home, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_KEPT_BYTES", 0)
    test_a_new_pod_updates_the_file_of_its_image(counter_in_place, False, home, tmp_path)


class Notes:
    """What rank 0 has told, for a rank that runs after it."""

    is_open, is_over, has_lost_rank_zero = True, False, False

    def __init__(self):
        self.told = collections.defaultdict(list)

    def wait_for_others(self):
        pass

    def tell(self, site, subject, outcome):
        self.told[site, subject].append(outcome)

    def hear(self, site, subject):
        return told.pop(0) if (told := self.told[site, subject]) else None


@pytest.mark.parametrize("script", [*UPDATED, counter_updated_later])
def test_each_rank_updates_its_own_disks_file_once(script, home, tmp_path, monkeypatch):
    wanted, run = as_under_python(script, home), Run(tmp_path, shared=())
    shutil.copytree(home, other := tmp_path / "other")

    def on_both(killed_at=None):
        """Each starts from the same checkpoint, and rank 1 has read the record before rank 0 has added to it."""
        run.relay, stage, marks, before = Notes(), run.stage, run.marks, set(tmp_path.rglob("*.jsonl"))
        monkeypatch.chdir(home)
        first = run.session(script, killed_at=killed_at)
        hidden = [file.rename(file.with_suffix(".new")) for file in set(tmp_path.rglob("*.jsonl")) - before]
        run.stage, run.marks = stage, marks
        monkeypatch.chdir(other)
        second = run.session(script, killed_at=killed_at, rank=1)
        for file in hidden:
            file.rename(file.with_suffix(".jsonl"))
        return [first, second]

    for _ in range(2):
        on_both(killed_at=1)
    assert on_both() == [wanted, wanted]


@pytest.mark.parametrize("mode", ["wt", "ab"])
@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_restart_continues_an_open_compressed_log(module, mode, home, tmp_path):
    def script(fit):
        def write(text):
            file.write(text if "t" in mode else text.encode())

        with module.open("log", mode) as file:
            write("header ")
            for stage in "012":
                fit(lambda stage=stage: write(stage))
            write(" end")

    run = Run(tmp_path)
    for killed_at in (1, 2, None):
        run.session(script, killed_at=killed_at)
    assert module.decompress((home / "log").read_bytes()) == b"header 012 end"


def test_a_restart_continues_a_gfile_that_only_hooks_have_written_to(home, tmp_path):
    def script(fit):
        with tf.io.gfile.GFile("closed", "w") as closed:
            closed.write("stays")
        early = tf.io.gfile.GFile("later/log", "w")
        with tf.io.gfile.GFile("log", "w") as file:
            for stage in "012":
                fit(lambda stage=stage: file.write(stage))
        os.mkdir("later")
        with early:
            early.write("late")

    run = Run(tmp_path)
    for killed_at in (1, 2, None):
        run.session(script, killed_at=killed_at)
    assert [(home / name).read_text() for name in ("log", "closed", "later/log")] == ["012", "stays", "late"]


@pytest.mark.parametrize("mode", ["wt", "wb"])
@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_file_is_not_reopened_as_a_plain_one(module, mode):
    with module.open("log", mode) as file:
        saved = values.decode(values.encode(values.OpenFile.of(file), {}), {})
        assert owners.refilled(file, saved) is file
    with pytest.raises(RerailError, match="compressed file log"):
        owners.refilled(None, saved).write("row")


def test_an_open_table_that_hooks_have_filled_stays_when_the_run_has_finished(tmp_path):
    def script(fit):
        with h5py.File("data.h5", "w") as file:
            fit(lambda: file.create_group("epoch"))

    (run := Run(tmp_path)).session(script)
    run.session(script)
    with h5py.File("data.h5") as file:
        assert list(file) == ["epoch"]


def test_a_folder_that_was_made_on_the_way_to_another_stays_removed(home, tmp_path):
    (run := Run(tmp_path)).session(folder_removed)
    run.session(folder_removed)
    assert not list(home.iterdir())


def test_a_folder_stays_removed_after_a_recovery_that_was_cut_short(home, tmp_path):
    (run := Run(tmp_path)).session(folder_removed)
    run.session(folder_removed, killed_at=0, guest=True)
    run.session(folder_removed)
    assert not list(home.iterdir())


def test_a_table_that_a_hook_has_closed_stays(tmp_path):
    def script(fit):
        file = h5py.File("data.h5", "w")
        fit(lambda: (file.create_group("epoch"), file.close()))
        fit()
        file.close()

    run = Run(tmp_path)
    for killed_at in (1, None, None):
        run.session(script, killed_at=killed_at)
    with h5py.File("data.h5") as file:
        assert list(file) == ["epoch"]


def test_an_open_file_without_a_copy_stops_the_resume_and_stays(home, tmp_path):
    (run := Run(tmp_path)).session(table_that_hooks_fill_while_open)
    shutil.rmtree(next((tmp_path / "run").rglob("held")))
    left = (home / "data.h5").read_bytes()
    with pytest.raises(RerailError, match=r"data\.h5"):
        run.session(table_that_hooks_fill_while_open)
    assert (home / "data.h5").read_bytes() == left


@pytest.mark.parametrize("limit", ["_MOST_KEPT_BYTES", "_ROOM_FOR_UPDATED"])
@pytest.mark.parametrize("script", [counter_in_place, counter_mapped])
def test_an_update_of_a_file_that_is_too_large_to_keep_is_not_repeated(script, limit, home, tmp_path, monkeypatch):
    monkeypatch.setattr(files, limit, 0)
    (home / "counter").write_text("0")
    os.utime(home / "counter", (0, 0))
    (run := Run(tmp_path)).session(script, killed_at=1)
    left = (home / "counter").read_text()
    with pytest.raises(RerailError, match="counter"):
        run.session(script)
    assert (home / "counter").read_text() == left


def test_large_data_that_is_only_opened_for_updating_stops_nothing(home, tmp_path, monkeypatch):
    def script(fit):
        with h5py.File("data.h5", "a") as file:
            data = np.memmap("data")
            fit()
            fit()
            return list(file), data.tobytes()

    monkeypatch.setattr(files, "_MOST_KEPT_BYTES", 0)
    (home / "data").write_text("0")
    with h5py.File("data.h5", "w") as file:
        file["rows"] = 1
    (run := Run(tmp_path)).session(script, killed_at=1)
    assert run.session(script) == run.session(script) == (["rows"], b"0")


def test_another_programs_update_stays(home, tmp_path):
    def script(fit):
        fit()
        with open("counter", "r+") as file:
            file.write("1")

    (home / "counter").write_text("0")
    (run := Run(tmp_path)).session(script)
    add("counter", " and more")
    run.session(script)
    assert (home / "counter").read_text() == "1 and more"


def test_a_newcomer_repeats_an_update_whatever_the_survivors_have_written_since(home, tmp_path):
    def script(fit):
        with h5py.File("facts.h5", "a") as file:
            file["first"] = 1
            seen = list(file)
        fit()
        return seen

    (run := Run(tmp_path)).session(script)
    with h5py.File("facts.h5", "a") as file:  # as a survivor's hook does, after the newcomer has read the record
        file["second"] = 2
    assert run.session(script, guest=True) == ["first"]
    with h5py.File("facts.h5") as file:
        assert list(file) == ["first", "second"]


def test_data_that_is_only_opened_for_updating_can_be_edited(home, tmp_path):
    def script(fit):
        seen = np.memmap("data").tobytes()
        fit()
        return seen

    (home / "data").write_text("old")
    (run := Run(tmp_path)).session(script)
    (home / "data").write_text("edited")
    assert run.session(script) == b"edited"


def test_a_link_is_copied_as_one(home, tmp_path):
    (home / "link").symlink_to("elsewhere")
    Run(tmp_path).session(lambda _: shutil.copy2("link", "copy", follow_symlinks=False))
    assert os.readlink(home / "copy") == "elsewhere"


def in_thread(action):
    (thread := threading.Thread(target=action)).start()
    thread.join()


@pytest.mark.parametrize("read_clock", [lambda: in_thread(lambda: time.time()), lambda: [time.time() for _ in "123"]])
def test_a_reading_of_the_clock_that_is_not_recorded_changes_none_that_is(read_clock, tmp_path, monkeypatch):
    monkeypatch.setattr(dealings, "_MOST_ANSWERS", 2)
    monkeypatch.setattr(time, "time", itertools.count(time.time()).__next__)

    def script(fit):
        read_clock()
        name = time.time()
        fit()
        return name

    run = Run(tmp_path)
    assert run.session(script) == run.session(script)


def test_unseeded_generators_differ_while_a_thread_makes_some_too(tmp_path):
    drawn = []

    def draw():
        drawn.append(np.random.default_rng().random())

    Run(tmp_path).session(lambda _: [(draw(), in_thread(draw)) for _ in range(3)])
    assert len(set(drawn)) == 6

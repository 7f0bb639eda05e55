"""A script that is run again up to its checkpoint sees and leaves what it does under plain Python."""

import contextlib
import itertools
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

from rerail.frameworks.replacement import replaced
from rerail.outside import dealings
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

    def __str__(self):
        return str(self.folder / "run")

    def latest(self):
        return self.stage is not None

    def manifest(self, _):
        return self

    def session(self, script, *, killed_at=None, guest=False):
        """The kill comes at the start of that stage."""
        self.sessions += 1
        session, stages = Session(), itertools.count()
        session.id, session.run_id = f"{self.sessions:04}-a", "id"
        session.folders = Folders(self.folder / "scratch", session.id)
        session.settings = session.settings.but(shared=self.shared)
        course = Course(session, SimpleNamespace(size=1, notes=None, alone=False))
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
    saved_by_a_hook,
    mapped,
    tables_made_anew,
    tables_for_each_stage,
    table_that_hooks_fill,
    table_left_open,
]


@pytest.mark.parametrize("killed_at", [0, 1, None])
@pytest.mark.parametrize("script", [*MADE, counter_in_place, counter_replaced_twice])
def test_a_restart_has_files_that_were_written_in_several_goes(script, killed_at, home, tmp_path):
    wanted, run = as_under_python(script, home), Run(tmp_path)
    run.session(script, killed_at=killed_at)
    assert run.session(script) == wanted


@pytest.mark.parametrize("script", [*MADE, counter_in_place, counter_replaced_twice])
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


def test_an_open_table_that_hooks_have_filled_stays_when_the_run_has_finished(tmp_path):
    def script(fit):
        with h5py.File("data.h5", "w") as file:
            fit(lambda: file.create_group("epoch"))

    (run := Run(tmp_path)).session(script)
    run.session(script)
    with h5py.File("data.h5") as file:
        assert list(file) == ["epoch"]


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

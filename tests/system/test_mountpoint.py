"""A run directory on a mount that refuses appends and renames, as Mountpoint for S3 does."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from rerail.agent.logs import Log
from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.frameworks.replacement import replaced
from rerail.outside.course import Course
from rerail.outside.model_files import ModelFiles
from rerail.outside.patches import file_patches
from rerail.outside.record import Record
from rerail.protocol import Assignment, Commit, Retention
from rerail.rundir import journal, mounts, sending, stores
from rerail.rundir.directory import RunDirectory
from rerail.session.call_site import Site
from rerail.session.identity import Session
from tests.launching import rerail
from tests.programs.test_as_if_once import last_resumed_step
from tests.storage.writers import Writer

ASSIGNMENT = Assignment(session="0001-aaaaaa", rank=0, peers=())


@pytest.fixture(params=[[], ["--allow-overwrite"]], ids=["plain", "overwriting"])
def directory(request, mount, tmp_path):
    point = mount("bucket_mount.py", tmp_path / "bucket", tmp_path / "mounted", *request.param)
    (directory := RunDirectory.at(str(point / "run"))).prepare()
    return directory


def test_a_new_run_directory_lasts_and_is_locked_again_and_again(directory):
    assert os.listdir(directory.store.local.parent) == ["run"]
    for _ in range(2):
        with directory.exclusively(), pytest.raises(RerailError, match="in use"), directory.exclusively():
            pass


def test_logs_and_journals_are_whole_in_few_files(directory, capfd):
    log, lines, followed, offsets = Log(directory.store, ASSIGNMENT), [], [], {}
    for step in range(20):
        lines.append(f"{step} " + "x" * 5000)
        log.add(lines[-1].encode() + b"\n")
        log.note_commit(Commit(name="", step=step, time=0, seconds=0, size=0))
        log.flush()
        followed += sending.lines(directory.store, offsets, None)
    assert [line["line"] for line in followed] == lines
    assert [entry.step for _, entry in journal.read(directory.store)[ASSIGNMENT.session]] == list(range(20))
    assert (len(directory.store.list("logs")), capfd.readouterr().err) == (4, "")


def test_a_reader_waits_for_the_part_of_a_log_that_is_being_stored(directory):
    path, offsets = journal.log_path(ASSIGNMENT.session, 0, "log"), {}
    stores.write(directory.store, path, b"first\n")
    with (directory.store.local / mounts.part_path(path, 6)).open("wb", 0) as part:
        part.write(b"second\n")
        assert [line["line"] for line in sending.lines(directory.store, offsets, None)] == ["first"]
    assert [line["line"] for line in sending.lines(directory.store, offsets, None)] == ["second"]


def test_the_next_session_gets_the_whole_record(directory, tmp_path):
    first, second = (Record(directory.store, "r", f"000{number}-aaaaaa_0", tmp_path, "job") for number in (1, 2))
    for place in range(4):
        first.add_answer(place, f"question {place}", [place], about_files=place > 1)
        first.flush()
        first.sync()
    first.add("failed", True)
    first.flush()
    second.load(horizon=3)
    assert second.answers == {f"question {place}": [place] for place in range(3)}


def begun(directory, number):
    """The course of a session that has yet to come to its checkpoint."""
    session, group = Session(), Group()
    session.begin_alone(f"000{number}-aaaaaa", str(directory))
    session.run_id, session.line.catching_up = "run", True
    (course := Course(session, group)).begin(directory, [])
    return course


def opened(course, path, mode):
    dealings = course.dealings
    file, writing, on_close = dealings.write(Site("open", False, True), str(path), mode, open)
    dealings.writings.follow(writing, file, on_close, dealings.unseen)
    return file


def test_each_restart_sends_trackers_only_what_is_new(directory):
    sent = []
    for number, last in enumerate((3, 5, 6), 1):
        (course := begun(directory, number)).settle({}, 0)
        for step in range(last):
            for tracker in ("mlflow", "wandb"):
                with course.sending(tracker) as is_new:
                    sent += [(tracker, step)] * is_new
    assert sent == [(tracker, step) for step in range(6) for tracker in ("mlflow", "wandb")]


def test_each_restart_cuts_a_file_on_another_disk_back_to_the_checkpoint(directory, tmp_path):
    log, marks = tmp_path / "log.txt", {}
    for number in (1, 2, 3):
        (course := begun(directory, number)).settle(marks, number - 1)
        assert number == 1 or log.read_text() == "kept\n" * (number - 1)
        with opened(course, log, "a") as file:
            print("kept", file=file)
            marks = course.marks(number)
            print("lost", file=file)
    assert len(directory.store.list("outside/run/growth")) <= 2


@pytest.mark.parametrize("lost", ["", "lost"], ids=["to go on in", "to cut"])
def test_a_restart_stops_at_a_file_on_the_mount_that_was_open_at_the_checkpoint(directory, lost):
    log = directory.store.local / "files/log.txt"
    (first := begun(directory, 1)).settle({}, 0)
    with opened(first, log, "w") as file:
        first.in_stage(0)
        file.write("kept")
        marks = first.marks(1)
        file.write(lost)
    second = begun(directory, 2)
    with contextlib.nullcontext() if lost else opened(second, log, "w"):
        second.in_stage(0)
        with pytest.raises(RerailError, match=r"log\.txt.*refuses"):
            second.settle(marks, 1)
    assert log.read_text() == f"kept{lost}"


def test_a_file_that_the_script_writes_again_with_other_text_is_replaced(directory):
    settings = directory.store.local / "files/settings.json"
    for number in (1, 2):
        course = begun(directory, number)
        with opened(course, settings, "w") as file:
            file.write(f"session {number}")
        course.sync()
    assert {path.name: path.read_text() for path in settings.parent.iterdir()} == {settings.name: "session 2"}


def test_a_binary_file_that_is_written_outside_the_main_thread_arrives(directory):
    picture = directory.store.local / "files/picture.png"

    def draw(data):
        with open(picture, "wb") as file:
            file.write(data)

    with replaced(file_patches(begun(directory, 1).dealings)), ThreadPoolExecutor(1) as thread:
        list(thread.map(draw, [b"first", b"second"]))
    assert {path.name: path.read_bytes() for path in picture.parent.iterdir()} == {picture.name: b"second"}


def test_a_model_is_saved_again_and_again(directory, tmp_path):
    (session := Session()).begin_alone("0001-aaaaaa", str(directory))
    model, files = directory.store.local / "files/model.keras", ModelFiles(session, directory, tmp_path)
    for text in ("first", "second"):
        with files.writing(model) as elsewhere:
            elsewhere.write_text(text)
    assert {path.name: path.read_text() for path in model.parent.iterdir()} == {model.name: "second"}


def test_each_pruning_moves_the_pointer_and_removes_all_that_is_old(directory):
    writer = Writer(directory, 1)
    for _ in range(2):
        names = [writer.save() for _ in range(3)]
        directory.prune(names[2], Retention(keep=1))
        assert (directory.found(), directory.pointed_at()) == (names[2:], names[2])


@pytest.mark.long
def test_a_job_outlives_its_workers_with_its_logs_and_its_record(directory, tmp_path):
    (tmp_path / "train.py").write_text(
        "import keras, numpy, os, time\n"
        "print('begun at', time.time(), 'and', time.time(), flush=True)\n"
        "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "def die(batch, _):\n"
        "    time.sleep(0.04)\n"
        "    if int(model.optimizer.iterations) == 30 and os.environ['RERAIL_SESSION'].startswith('0001'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "dying = keras.callbacks.LambdaCallback(on_train_batch_end=die)\n"
        "model.fit(numpy.ones((40, 1)), numpy.ones(40), batch_size=2, epochs=3, verbose=2, callbacks=[dying])\n"
        "print('ended')\n"
    )
    command = "--dir", directory, "--checkpoint-every=4steps", "train.py"
    said = rerail("run", "--workers=2", *command, cwd=tmp_path).stderr
    lines = [line["line"] for line in sending.lines(directory.store, {}, 0)]
    starts = [line for line in lines if line.startswith("begun at")]
    assert (len(starts) > 1, len(set(starts)), "ended" in lines) == (True, 1, True)
    assert [line for line in said.splitlines() if "warning" in line and "killed by SIGKILL" not in line] == []
    assert 20 <= last_resumed_step(said) <= 30
    assert directory.verify(directory.latest()).step == 60
    assert stores.is_file(directory.store, "export/model.keras")

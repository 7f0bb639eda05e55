"""Reading and writing a run directory on a real S3 server, also through a proxy that injects errors."""

import asyncio
import errno
import io
import os
import pickle
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from rerail.agent.changes import Changes
from rerail.agent.housekeeper import Housekeeper
from rerail.agent.logs import Log
from rerail.protocol import Assignment, Commit, Exit, Retention, Settings
from rerail.rundir import exports, journal, outages, sending, stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.mirror import Mirror
from tests.launching import wait_for
from tests.storage.writers import Writer
from tests.system.s3_server import KEY, SECRET

on_s3_and_gcs = pytest.mark.parametrize("store", ["s3", "gs"], indirect=True)


@on_s3_and_gcs
def test_an_object_that_is_replaced_under_its_reader_is_read_again(store, tmp_path):
    store.interruptions = [lambda: store.replace("files/diary", b"the second")]
    assert stores.read(store, "files/diary", 4) == b"second"

    store.interruptions = [lambda: store.replace("files/diary", b"third")]
    (mirror := Mirror(store, tmp_path)).pull()
    assert (mirror.folder / "diary").read_bytes() == b"third"

    store.interruptions = [lambda: store.replace("files/diary", os.urandom(8))] * 100
    with pytest.raises(OSError, match="changes faster"):
        stores.read(store, "files/diary")


@on_s3_and_gcs
def test_the_error_for_a_replaced_object_is_of_no_clients_class(store):
    store.interruptions = [lambda: store.replace("files/diary", b"the second")]
    with store.open("files/diary") as file, pytest.raises(OSError, match=r"replaced|no longer exists") as caught:
        file.read()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno) == (OSError, errno.EBUSY)


@on_s3_and_gcs
def test_an_object_that_is_removed_under_a_download_is_left_out(store, tmp_path):
    store.interruptions = [lambda: store.remove("files/diary")]
    (mirror := Mirror(store, tmp_path)).pull()
    mirror.push()
    assert list(mirror.folder.iterdir()) == []
    assert store.versions("files") == {}


@pytest.mark.parametrize("killed", [False, True])
@on_s3_and_gcs
def test_half_a_download_is_never_uploaded(store, tmp_path, killed):
    def fail():
        (mirror.folder / "diary").write_bytes(b"fi")
        shutil.copytree(tmp_path / "failed", tmp_path / "killed")  # as a kill at this moment would leave it
        raise OSError(errno.ENOSPC, "no room")

    store.interruptions, mirror = [fail], Mirror(store, tmp_path / "failed")
    with pytest.raises(OSError, match="no room"):
        mirror.pull()
    if killed:
        mirror = Mirror(store, tmp_path / "killed")
    mirror.push()
    mirror.pull()
    assert stores.read(store, "files/diary") == (mirror.folder / "diary").read_bytes() == b"first"


@pytest.fixture
def url(proxy, monkeypatch, tmp_path):
    """Behind the proxy, for a process that waits as a worker does, but says so at once and hardly sleeps."""
    over = threading.Event()
    over.wait = lambda timeout: threading.Event.wait(over, 0.005)
    for name, value in {"_over": over, "BRIEF_SECONDS": 0, "LONG_SECONDS": 60}.items():
        monkeypatch.setattr(outages, name, value)
    outages.be_patient()
    for name, value in proxy.env.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    yield f"s3://bucket/{tmp_path.name}"
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def test_any_request_can_fail_once_and_nothing_is_lost(proxy, url, tmp_path):
    fault, directory = proxy.inject(status=500, once_each=True), RunDirectory.at(url)
    directory.prepare()
    writer = Writer(directory, 1)
    names = [writer.save() for _ in range(3)]
    directory.prune(names[2], Retention(keep=2))
    assert (Writer(directory, 2).origin.checkpoint, directory.found()) == (names[2], names[1:])

    (mine := Mirror(directory.store, tmp_path / "mine")).folder.joinpath("model.keras").write_bytes(b"weights")
    mine.push()
    (theirs := Mirror(directory.store, tmp_path / "theirs")).pull()
    exports.store_export(directory.store, f"export_session-{writer.session}", theirs.folder)
    exports.publish(directory, f"export_session-{writer.session}")
    assert stores.read(directory.store, "export/model.keras") == b"weights"
    assert fault.hits == len({request for request, _ in proxy.requests}) > 50


@pytest.mark.parametrize(
    "fault",
    [{"status": 503}, {"status": 404}, {"status": 403}, {"drop": True}, {"cut": True, "match": "GET .*/worker-0"}],
    ids=str,
)
def test_an_outage_is_never_taken_for_an_empty_or_damaged_run(proxy, url, fault):
    name = Writer(directory := RunDirectory.at(url), 1).save()
    proxy.inject(**fault)
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(Writer, directory, 2)
        said = wait_for(lambda: outages.waiting_for() or resumed.done(), "the wait")
        proxy.inject(delay=0.01)
    assert (resumed.result().origin.checkpoint, resumed.result().origin.damage) == (name, ())
    assert (said.startswith(f"{url} ("), outages.waiting_for()) == (True, None)


def test_the_last_404_of_a_load_balancer_is_no_missing_file(proxy, url):
    name = Writer(directory := RunDirectory.at(url), 1).save()
    fault = proxy.inject(status=404, match="HEAD .*/manifest", times=1)
    assert (directory.verify(name).step, fault.hits) == (1, 1)


def test_an_agent_waits_for_credentials_that_come_late(url, monkeypatch, tmp_path):
    for name in [variable for variable in os.environ if variable.startswith("AWS_") and variable != "AWS_ENDPOINT_URL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with ThreadPoolExecutor() as pool:
        opened = pool.submit(asyncio.run, Housekeeper(Settings(directory=url), Changes()).open())
        said = wait_for(lambda: outages.waiting_for() or opened.done(), "the wait")
        (tmp_path / "late").write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
        (tmp_path / "late").rename(tmp_path / "AWS_SHARED_CREDENTIALS_FILE")
    assert (said, opened.result()) == (f"{url} (Unable to locate credentials)", 0)


def test_a_removal_that_fails_is_an_error_and_the_next_prune_ends_it(proxy, url):
    writer = Writer(directory := RunDirectory.at(url), 1)
    names = [writer.save() for _ in range(3)]
    proxy.inject(status=403, match="DELETE .*model.index")
    with outages.briefly(), pytest.raises(PermissionError, match="injected 403"):
        directory.prune(names[2], Retention(keep=2))
    assert (directory.found(), list(directory.checkpoints())) == (names, names[1:])
    proxy.inject()
    directory.prune(names[2], Retention(keep=2))
    assert directory.found() == names[1:]


@on_s3_and_gcs
def test_a_copy_whose_source_fails_leaves_no_part_as_the_whole(store):
    def chunks():
        yield b"the sec"
        raise TimeoutError

    with pytest.raises(TimeoutError):
        store.write("files/diary", chunks())
    assert stores.read(store, "files/diary") == b"first"


def test_a_long_log_is_not_uploaded_again_and_reads_as_one_file(proxy, url, capfdbinary):
    store, assignment = stores.open_store(url), Assignment(session="0001-aaaaaa", rank=0, peers=())
    log, lines, followed, offsets = Log(store, assignment), [], [], {}
    for turn in range(20):
        lines.append(f"{turn} " + "x" * 20_000)
        log.add(lines[-1].encode() + b"\n")
        for step in range(50 * turn, 50 * turn + 50):
            log.note_commit(Commit(name="", step=step, time=0, seconds=0, size=0))
        proxy.inject(status=500, match="PUT", times=4 if turn == 7 else 0)
        log.flush()
        followed += sending.lines(store, offsets, None) if turn % 3 == 1 else []
    log.end(Exit(kind="finished"))
    proxy.inject(status=500, times=5)
    log.flush()

    whole = "".join(f"{line}\n" for line in lines).encode()
    assert sum(size for request, size in proxy.requests if ".log" in request) < 2 * len(whole)
    assert [entry["line"] for entry in followed] == lines
    assert [entry.step for _, entry in journal.read(store)[assignment.session]] == [*range(1000), None]
    capfdbinary.readouterr()
    sending.send_tar(store, ["logs"])
    with tarfile.open(fileobj=io.BytesIO(capfdbinary.readouterr().out)) as archive:
        assert archive.getnames() == [journal.log_path(assignment.session, 0, suffix) for suffix in ("jsonl", "log")]
        assert archive.extractfile(archive.getnames()[1]).read() == whole

"""Two machines on one export, each with NFS's caches."""

import asyncio
import os

import pytest

from rerail.agent.changes import Changes
from rerail.agent.housekeeper import Housekeeper
from rerail.errors import RerailError
from rerail.protocol import Retention, Settings
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.session.folders import Folders
from tests.launching import rerail
from tests.storage.writers import Writer


@pytest.fixture
def mounts(mount, tmp_path):
    return [mount("caching_mount.py", tmp_path / "export", tmp_path / name) / "team/run" for name in ("here", "there")]


@pytest.fixture
def directories(mounts):
    found = [RunDirectory.at(str(mount)) for mount in mounts]
    for directory in found:
        directory.prepare()
    return found


def hidden(mount, path):
    """Whether that file is on the server, and this machine still takes it to be missing."""
    return (mount.parents[2] / "export/team/run" / path).exists() and not (mount / path).exists()


def test_a_run_directory_that_was_missing_is_found(mounts):
    assert not mounts[1].exists()
    RunDirectory.at(str(mounts[0])).prepare()
    name = Writer(RunDirectory.at(str(mounts[0])), 1).save()
    assert hidden(mounts[1], "")
    assert RunDirectory.at(str(mounts[1])).latest() == name


@pytest.mark.parametrize("file", ["", "manifest.json", "worker-0.json"])
def test_a_peers_checkpoint_is_sound_although_a_name_in_it_was_missing(mounts, directories, file):
    writer = Writer(directories[0], 1)
    name = CheckpointName.of(1, writer.session)
    if file:
        (mounts[1] / str(name)).mkdir()
    assert not (mounts[1] / str(name) / file).exists()
    writer.save()
    assert hidden(mounts[1], f"{name}/{file}")
    assert directories[1].verify(name).step == 1


def test_the_newest_checkpoint_is_chosen_and_the_old_ones_go_whatever_was_listed_before(mounts, directories):
    Writer(directories[0], 1).save()
    listed = [os.listdir(mounts[1] / folder) for folder in ("", "sessions")]
    newest = Writer(directories[0], 2).save()
    assert [os.listdir(mounts[1] / folder) for folder in ("", "sessions")] == listed

    assert directories[1].newest_number() == 2
    successor = Writer(directories[1], 3)
    assert (successor.origin.checkpoint, successor.origin.damage) == (newest, ())
    directories[1].prune(successor.save(), Retention(keep=2))
    assert [checkpoint.step for checkpoint in directories[0].found()] == [2, 3]


def test_a_new_session_and_a_stages_end_see_the_scripts_files_in_a_folder(mounts, directories):
    (mounts[0] / "files/best").mkdir()
    session = Folders(None, "0002-aaaaaa")
    for name, look in {"first": lambda: session.script_files(str(mounts[1])), "second": session.pull_files}.items():
        assert not (mounts[1] / "files/best" / name).exists()
        (mounts[0] / "files/best" / name).write_text("weights")
        assert hidden(mounts[1], f"files/best/{name}")
        look()
        assert (mounts[1] / "files/best" / name).read_text() == "weights"


def test_a_volume_that_cannot_be_written_gets_advice_that_holds_on_nfs():
    housekeeper = Housekeeper(Settings(directory="/proc/rerail", volume="claim runs"), Changes())
    with pytest.raises(
        RerailError, match=r"write to claim runs\. .*fsGroup\. On NFS .*runAsUser or supplementalGroups"
    ):
        asyncio.run(housekeeper.open())


def test_workers_find_that_they_share_the_directory_and_see_rank_zeros_files(mounts, tmp_path):
    (tmp_path / "train.py").write_text(
        "import keras, numpy, os, rerail, sys\n"
        "from rerail.session.identity import current\n"
        "if rerail.rank():\n"
        "    current().settings = current().settings.but(directory=sys.argv[1])\n"
        "data = rerail.directory() / 'data'\n"
        "record = data.parents[1] / 'sessions' / (os.environ['RERAIL_SESSION'] + '.json')\n"
        "assert not data.exists()\n"
        "rerail.strategy().reduce('sum', rerail.strategy().run(lambda: keras.ops.ones(())), None)\n"
        "with rerail.rank_zero_first():\n"
        "    assert data.read_text() if rerail.rank() else data.write_text('rows')\n"
        "    assert not record.exists()\n"
        "rerail.strategy().reduce('sum', rerail.strategy().run(lambda: keras.ops.ones(())), None)\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "rerail.fit(model, numpy.ones((4, 1)), numpy.ones(4), batch_size=2)\n"
    )
    said = rerail("run", "--dir", mounts[0], "--backoff-limit=1", "train.py", mounts[1], cwd=tmp_path).stderr
    assert "finished at step 2 after 0 restarts" in said
    other = RunDirectory.at(str(mounts[1]))
    assert other.verify(other.latest()).workers == 2

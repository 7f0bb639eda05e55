import itertools
import json
import random
from types import SimpleNamespace

import pytest

from rerail.errors import DamagedError, NoSuchStepError, RerailError
from rerail.protocol import Retention
from rerail.rundir import records
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.retention import expendable
from tests.storage.writers import Writer


@pytest.fixture
def directory(tmp_path):
    return RunDirectory.at(str(tmp_path))


def steps(directory):
    return [name.step for name in directory.found()]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def reseal(path, **changes):
    body = json.loads(path.read_text()) | changes
    del body["sha256"]
    path.write_text(json.dumps(body | {"sha256": records._seal(body)}))


HARMS = {
    "flipped": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:5]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "file", ["{name}/model.index", "{name}/worker-0.json", "{name}/manifest.json", "sessions/{session}.json"]
)
def test_any_damage_falls_back_to_the_older_checkpoint_and_is_named(directory, tmp_path, harm, file):
    older = Writer(directory, 1).save()
    newest = Writer(directory, 2).save()
    directory.point_to(newest)
    path = file.format(name=newest, session=newest.session)
    HARMS[harm](tmp_path / path)
    origin = Writer(directory, 3).origin
    assert origin.checkpoint == older
    assert [path in problem for problem in origin.damage] == [True]


@pytest.mark.parametrize("was_committed", [False, True])
def test_an_empty_manifest_is_damage_only_if_it_was_once_whole(directory, tmp_path, was_committed):
    older, newest = (writer := Writer(directory, 1)).save(), writer.save()
    directory.point_to(newest if was_committed else older)
    (tmp_path / str(newest) / "manifest.json").write_bytes(b"")
    origin = Writer(directory, 2).origin
    assert (origin.checkpoint, len(origin.damage)) == (older, was_committed)


def test_no_bit_of_a_manifest_can_flip_unnoticed(directory, tmp_path):
    name = Writer(directory, 1).save()
    data = (tmp_path / str(name) / "manifest.json").read_bytes()
    sound = directory.manifest(name)
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            read = records.Manifest.decode(bytes(flipped), "manifest")
        except DamagedError:
            continue
        assert read == sound


def test_a_run_with_no_valid_checkpoint_does_not_start_again_from_nothing(directory, tmp_path):
    name = Writer(directory, 1).save()
    flip(tmp_path / str(name) / "model.index")
    with pytest.raises(RerailError, match=r"no valid checkpoint .*model\.index .*checksum"):
        Writer(directory, 2)


def test_a_directory_that_lost_the_acknowledged_commit_does_not_either(directory, tmp_path):
    name = Writer(directory, 1).save()
    for folder in (name, "sessions"):
        directory.store.remove(str(folder))
    with pytest.raises(RerailError, match="no valid checkpoint"):
        Writer(directory, 2, acknowledged=name)


def test_a_newer_format_is_refused_by_name(directory, tmp_path):
    writer = Writer(directory, 1)
    writer.save()
    reseal(tmp_path / str(writer.save()) / "manifest.json", format=2)
    with pytest.raises(RerailError, match=r"format 2 .* up to 1"):
        Writer(directory, 2)


@pytest.mark.parametrize("outside", ["../secret", "/etc/passwd", "..", "a/b"])
def test_a_manifest_cannot_point_outside_its_folder(directory, tmp_path, outside):
    name = Writer(directory, 1).save()
    reseal(tmp_path / str(name) / "manifest.json", files={outside: {"size": 0, "sha256": ""}})
    with pytest.raises(DamagedError, match="invalid files"):
        directory.verify(name)


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (Retention(keep=2), [30, 90, 100]),
        (Retention(keep=2, every_steps=35), [30, 40, 70, 90, 100]),
        (Retention(keep=2, history=2), [30, 70, 80, 90, 100]),
        (Retention(keep=2, best="loss"), [30, 50, 90, 100]),
        (Retention(keep=2, best="loss", best_mode="max"), [30, 90, 100]),
    ],
)
def test_retention_keeps_what_was_asked_for_and_each_stages_last(directory, policy, kept):
    writer = Writer(directory, 1)
    for step in range(10, 101, 10):
        name = writer.save(10, finished=step == 30, logs={"loss": abs(step - 50)})
    directory.prune(name, policy)
    assert steps(directory) == kept


@pytest.mark.parametrize("seed", range(3))
def test_the_history_is_bounded_and_has_a_checkpoint_near_any_age(seed):
    record = records.SessionRecord(session="0001-aaaaaa", run_id="r", created=0, root=1)
    sound = SimpleNamespace(finite=True, finished=False)
    policy, gaps, found, step = Retention(history=10), random.Random(seed), set(), 0
    for _ in range(3000):
        step += gaps.randint(1, 20)
        found.add(name := CheckpointName.of(step, record.session))
        found -= {*expendable(found, record=record, acknowledged=name, policy=policy, manifest=lambda _: sound)}
        assert len(found) <= 13
        ages = sorted(step - checkpoint.step for checkpoint in found)
        assert all(older <= 5 * max(newer, 20) for newer, older in itertools.pairwise([*ages, step])), ages
    assert len(found) == 13


def test_the_history_gives_way_on_a_disk_that_would_fill(directory, monkeypatch):
    writer, policy = Writer(directory, 1), Retention(keep=2, history=10)
    size = sum(file.size for file in directory.manifest(writer.save()).files.values())
    monkeypatch.setattr(
        "shutil.disk_usage", lambda _: SimpleNamespace(free=(19 - 2 * len(steps(directory))) * size // 2)
    )
    for _ in range(30):
        directory.prune(writer.save(), policy)
    assert len(steps(directory)) == 9 - 4


def test_the_history_holds_no_nan_weights(directory):
    writer = Writer(directory, 1)
    for step in range(1, 30):
        directory.prune(writer.save(finite=step <= 4), Retention(keep=2, history=3))
    assert steps(directory) == [1, 2, 3, 4, 28, 29]


def test_nan_weights_never_push_out_the_last_finite_ones(directory):
    writer = Writer(directory, 1)
    for step in range(1, 7):
        directory.prune(writer.save(finite=step <= 2), Retention(keep=2))
    assert steps(directory) == [2, 5, 6]


def test_nothing_newer_than_the_acknowledged_commit_is_pruned(directory):
    writer = Writer(directory, 1)
    names = [writer.save() for _ in range(6)]
    directory.prune(names[2], Retention(keep=2))
    assert steps(directory) == [2, 3, 4, 5, 6]


def test_a_fresh_start_leaves_the_old_run_and_a_rollback_drops_only_what_came_after(directory):
    old = Writer(directory, 1).save(100)
    directory.branch(None)
    writer = Writer(directory, 3)
    names = [writer.save() for _ in range(3)]
    assert names[0].step == 1
    directory.branch(names[1])
    again = Writer(directory, 5).save(2)
    directory.prune(again, Retention(keep=2))
    assert directory.found() == [names[1], again, old]
    assert list(directory.checkpoints()) == [names[1], again]


def test_a_rollback_takes_only_a_kept_and_sound_checkpoint(directory, tmp_path):
    writer = Writer(directory, 1)
    names = [writer.save() for _ in range(3)]
    flip(tmp_path / str(names[0]) / min(directory.manifest(names[0]).files))
    with pytest.raises(NoSuchStepError, match="1, 2, 3"):
        directory.roll_back(7)
    with pytest.raises(DamagedError):
        directory.roll_back(1)
    assert directory.latest() == names[2]
    directory.roll_back(2)
    assert directory.latest() == names[1]

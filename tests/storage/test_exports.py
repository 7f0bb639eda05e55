"""rerail never deletes or overwrites what it did not write, and says where the model really is."""

import shutil

import pytest

from rerail.errors import RerailError
from rerail.protocol import Retention
from rerail.rundir import exports
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import export_name
from tests.storage.writers import Writer
from tests.wording import says

FIRST, SECOND = "0001-aaaaaa", "0002-bbbbbb"
MODEL = {"model.keras": "zip", "model/saved_model.pb": "graph"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "export.json"]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def publish(run, session, files):
    write(source := run.with_name(session), files)
    directory = RunDirectory.at(str(run))
    exports.store_export(directory.store, export_name(session), source)
    return exports.publish(directory, export_name(session))


@pytest.mark.parametrize("originals_deleted", [False, True])
def test_a_later_export_replaces_the_earlier_and_nothing_else(run, originals_deleted):
    theirs = {"table.csv": "1,2", "model/notes.txt": "mine"}
    write(run / "export", theirs)
    assert publish(run, FIRST, MODEL | {"old.keras": "old", "old/saved_model.pb": "", "old/assets/a": ""}) == ""
    if originals_deleted:
        shutil.rmtree(run / export_name(FIRST))
    assert publish(run, SECOND, newer := MODEL | {"model.keras": "newer"}) == ""
    assert read(run / "export") == newer | theirs
    assert not (run / "export/old").exists()


def test_a_copy_that_was_cut_off_is_replaced(run):
    publish(run, FIRST, MODEL)
    (run / "export/export.json").unlink()
    (run / "export/model.keras").write_text("z")
    assert (publish(run, SECOND, MODEL | {"model.keras": "newer"}), read(run / "export")["model.keras"]) == (
        "",
        "newer",
    )


@pytest.mark.parametrize(
    "name", ["export", "export/model", "export/model.keras", "export/model.keras/a", "export/export.json"]
)
def test_a_file_in_the_way_stays_and_the_model_is_named_where_it_is(run, name):
    write(run, {name: "mine"})
    assert publish(run, FIRST, MODEL).startswith(f"the model is in {run}/{export_name(FIRST)}, because")
    assert (run / name).read_text() == "mine"
    assert read(run / export_name(FIRST)) == MODEL


def test_an_exported_file_that_the_user_has_saved_over_stays(run):
    publish(run, FIRST, MODEL)
    (run / "export/model.keras").write_text("tuned by hand")
    assert "did not write" in publish(run, SECOND, MODEL)
    assert read(run / "export") == MODEL | {"model.keras": "tuned by hand"}


def test_an_export_without_a_run_directory_is_refused_over_the_users_file(run, tmp_path):
    write(run, {"export/model.keras": "mine"})
    write(tmp_path / "new", MODEL)
    with pytest.raises(RerailError, match=r"cannot export over .*export/model\.keras"):
        exports.store_export(RunDirectory.at(str(run)).store, "export", tmp_path / "new")
    assert read(run) == {"export/model.keras": "mine"}


def test_half_an_export_and_none_are_named(run):
    Writer(RunDirectory.at(str(run)), 1).save(7)
    assert says(publish(run, FIRST, {"model.keras": "zip"}), "only model.keras ... model could not")
    said = publish(run, SECOND, {})
    assert says(said, f"no model ... {run}/export ... earlier session")
    assert says(said, "step 7 ... rerail.load_weights")


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint/notes.txt"])
def test_pruning_and_a_fresh_start_leave_the_users_files(run, name):
    directory = RunDirectory.at(str(run))
    writer = Writer(directory, 1)
    theirs = {name: 'model_checkpoint_path: "ckpt-3"\n', f"{writer.save()}/early.keras": "mine"}
    write(run, theirs)
    for _ in range(3):
        directory.prune(writer.save(), Retention(keep=2))
    assert [checkpoint.step for checkpoint in directory.checkpoints()] == [3, 4]
    directory.branch(None)
    assert read(run).items() >= theirs.items()


def test_a_file_where_the_run_needs_a_folder_is_refused_by_name(run):
    write(run, {"logs": "mine", "sessions": "mine"})
    with pytest.raises(RerailError, match="needs the folders logs, sessions"):
        RunDirectory.at(str(run)).prepare()


def test_a_link_to_the_users_folder_is_not_written_through(run, tmp_path):
    write(tmp_path / "served", {"saved_model.pb": "mine"})
    (run / "export").mkdir()
    (run / "export/model").symlink_to(tmp_path / "served")
    assert "did not write" in publish(run, FIRST, MODEL)
    assert read(tmp_path / "served") == {"saved_model.pb": "mine"}


def test_an_index_of_the_users_own_proves_nothing(run):
    write(run / "export", {"export.json": '["table.csv"]', "table.csv": "1,2"})
    assert "did not write" in publish(run, FIRST, MODEL)
    assert read(run / "export") == {"table.csv": "1,2"}

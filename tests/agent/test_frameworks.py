"""rerail with the TensorFlow that it finds, or with none."""

import os
import sys
from pathlib import Path

import pytest

from rerail.agent import frameworks, requirements
from tests.launching import SCRIPTS, in_process
from tests.wording import says


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves on the path only the distributions that it is given."""

    def only(**versions):
        for name, version in versions.items():
            (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.setattr(sys, "path", [str(tmp_path), str(Path(os.__file__).parent)])
        monkeypatch.delitem(sys.modules, "tensorflow", raising=False)

    return only


@pytest.mark.parametrize("versions", [{"tensorflow_cpu": "2.17.0+vendor1"}, {"tensorflow": "3.0.0rc1"}])
def test_any_later_tensorflow_is_admitted(install, versions):
    install(**versions)
    assert frameworks.problem() is None


@pytest.mark.parametrize(
    ("versions", "line"),
    [
        ({}, "not installed ... pip install 'tensorflow>=2.17'"),
        ({"tensorflow_cpu": "2.9.1"}, "2.9.1 ... too old ... pip install 'tensorflow_cpu>=2.17'"),
    ],
    ids=["none", "old"],
)
@pytest.mark.parametrize("command", ["run", "drill", "check", "checkpoints inspect"])
def test_a_command_that_needs_tensorflow_says_what_to_install(install, monkeypatch, tmp_path, command, versions, line):
    monkeypatch.chdir(tmp_path)
    install(**versions)
    (said,) = in_process(*command.split(), SCRIPTS / "paced.py", expect=1).stderr.splitlines()
    assert says(said, f"rerail: error: ... {line}")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(("more", "keras_2"), [({}, "2.18.*"), ({"tf_keras": "2.18.0"}, "2.18.0")])
def test_requirements_keep_the_images_frameworks_and_get_a_keras_2_that_fits(install, more, keras_2):
    install(tensorflow_cpu="2.18.1", keras="3.6.0", **more)
    tensorflows = {"tensorflow": "2.18.1", "tensorflow_cpu": "2.18.1"}
    assert requirements.pins() == tensorflows | {"keras": "3.6.0", "tf_keras": keras_2}


def test_requirements_may_bring_tensorflow_to_an_image_without_one(install, tmp_path):
    install()
    assert requirements.pins() == {}
    (folder := tmp_path / "added/tensorflow-2.20.0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: tensorflow\nVersion: 2.20.0\n")
    assert frameworks.problem(folder.parent) is None

"""The README's commands in a fresh clone, and rerail installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launching import ROOT, SCRIPTS, exported_weights, long, readme_commands, rerail

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the working tree as it is, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda file: (ROOT / file).exists(), listed.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm clone"
    subprocess.run(commit, shell=True, cwd=folder, check=True)
    return folder


def test_the_readmes_commands_for_one_machine(clone):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "VIRTUAL_ENV"))}
    script = readme_commands("rerail") + readme_commands("On one machine")
    said = subprocess.check_output(
        ["bash", "-ec", script.replace("make test", "make -n test")], cwd=clone, env=clean, text=True
    )
    assert "bit-identical" in said
    assert (clone / "runs/digits/export/model.keras").exists()
    assert (clone / "runs/digits/report.html").exists()


@pytest.mark.parametrize("source", ["wheel", long("git")])
def test_an_installed_rerail_trains_to_the_same_bits(clone, source, tmp_path, undisturbed_run):
    if source == "wheel":
        subprocess.run([UV, "build", "--quiet", "--out-dir", tmp_path, clone], check=True)  # the wheel of the sdist
    location = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+file://{clone}"
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    options = ["--quiet", "--python", tmp_path / "venv/bin/python", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([UV, "pip", "install", *options, f"rerail[tensorflow] @ {location}"], check=True)
    for name in ("paced.py", "witness.py"):
        shutil.copy(SCRIPTS / name, tmp_path)
    arguments = ("run", "--checkpoint-every=10steps", "paced.py", "--hurry", "--epochs=3", "--fault=kill")
    said = rerail(*arguments, cwd=tmp_path, program=tmp_path / "venv/bin/rerail").stderr
    assert 40 <= int(re.search(r"resumed from step (\d+)", said)[1]) < 70
    assert exported_weights(tmp_path / "runs/paced/export/model.keras") == exported_weights(
        undisturbed_run / "export/model.keras"
    )

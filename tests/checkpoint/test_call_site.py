"""Whose code a frame runs, and which files are the script's."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rerail
from rerail.session import call_site

HASH = "from rerail.session.code_hash import code_hash; print(code_hash())"


def output(folder, *arguments):
    path = os.pathsep.join([str(folder), str(Path(rerail.__file__).parent.parent)])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment, text=True).split()


@pytest.mark.parametrize(
    ("thing", "wanted"),
    [(output, "script"), (Path, "python"), (int, "python"), (pytest.MonkeyPatch, "library"), (call_site, "rerail")],
)
def test_each_class_function_and_module_has_its_author(thing, wanted):
    assert call_site.author_of(thing) == wanted


def test_a_loop_makes_a_call_again_and_the_same_text_on_another_line_does_not():
    def stack():
        return call_site.stack()[:-1]

    first, second = [stack() for _ in range(2)]
    third = stack()
    fourth = stack()
    assert (first == second, third == fourth) == (True, False)


def test_an_installed_package_is_the_scripts_once_its_module_runs(tmp_path):
    (package := tmp_path / "site-packages/project").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import sys; from rerail.session import call_site\n"
        "def ask(): print(call_site.author(sys._getframe()), call_site.author_of(ask))\n"
        "ask()\n"
    )
    (package / "train.py").write_text("import project; project.ask()")
    program = "import project, runpy; runpy.run_module('project.train', run_name='__main__', alter_sys=True)"
    assert output(package.parent, "-c", program) == ["library", "library", "script", "script"]


def test_an_edit_of_a_module_is_noticed_where_the_files_are_links_as_in_a_config_map(tmp_path):
    (data := tmp_path / "..data").mkdir()
    (data / "train.py").write_text(f"import sizes; {HASH}")
    for name in ("train.py", "sizes.py"):
        (tmp_path / name).symlink_to(data / name)
    hashes = []
    for width in (8, 8, 16):
        (data / "sizes.py").write_text(f"WIDTH = {width}")
        hashes += output(tmp_path, "-m", "train")
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_script_that_links_to_its_neighbour_has_the_hash_that_stored_runs_hold(tmp_path):
    (tmp_path / "second.py").write_text(HASH)
    (tmp_path / "train.py").symlink_to("second.py")
    assert output(tmp_path, "train.py") == [hashlib.sha256(2 * HASH.encode()).hexdigest()[:16]]


def test_a_dealing_keeps_its_name_when_another_line_of_its_statement_is_edited(tmp_path):
    names = []
    for epochs in (5, 10):
        (tmp_path / "train.py").write_text(
            "from rerail.session import call_site\n"
            f"{'pass' * (epochs == 10)}\n"
            f"fit = dict(epochs={epochs},\n"
            "    site=call_site.innermost('clock'))\n"
            "print(fit['site'].name)\n"
        )
        names.append(output(tmp_path, "train.py"))
    assert names[0] == names[1] != ["clock"]

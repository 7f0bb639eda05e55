"""A wrong call gets one clear message, and no traceback of ours."""

import pytest

from tests.launching import SCRIPTS, rerail
from tests.wording import says

PACED = SCRIPTS / "paced.py"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "absent.py"], 2, "script absent.py does not exist"),
        (["run"], 2, "name a script"),
        (["run", "--wokers", "2", PACED], 2, "No such option"),
        (["run", "--workers", "0", PACED], 2, "--workers"),
        (["run", "--checkpoint-every", "often", PACED], 2, "'often' is not `auto`"),
        (["run", "--dir", "/proc/rerail", PACED], 1, "/proc/rerail is not writable"),
        (["run", "--dir", "nonsense://bucket", PACED], 1, "cannot open nonsense://bucket"),
        (["drill", "--job", "digits", PACED], 2, "either a script or a --job"),
        (["checkpoints", "list", "."], 2, "is not a run directory"),
        (["report", "absent"], 2, "is not a run directory"),
        (["status", "digits", "--kubeconfig", "absent"], 1, "cannot use the kubeconfig absent"),
        (["convert", "absent.yaml"], 1, "cannot read absent.yaml"),
    ],
)
def test_a_wrong_call(tmp_path, arguments, status, words):
    result = rerail(*arguments, cwd=tmp_path, expect=status, cold=True)
    assert result.stderr.count(words) == 1
    assert "Traceback" not in result.stderr + result.stdout
    assert not list(tmp_path.iterdir())


def test_a_script_that_keeps_raising_shows_its_own_traceback_once(tmp_path):
    (tmp_path / "broken.py").write_text("def load():\n    raise KeyError('no such column')\nload()\n")
    result = rerail("run", "--workers=1", "--backoff-limit=3", "broken.py", cwd=tmp_path, expect=1)
    said = result.stdout + result.stderr
    assert said.count("Traceback") == 1
    assert f'Traceback (most recent call last):\n  File "{tmp_path}/broken.py", line 3' in said
    assert says(said.splitlines()[-1], "3 failures ... rank 0: KeyError: 'no such column'")

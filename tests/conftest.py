import gc
import os
import sys
import threading

import hypothesis
import pytest

from rerail.rundir import outages
from tests.launching import SCRIPTS, rerail

# No client library may look for credentials at a cloud's metadata address.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of several hundred processes would compile rerail again

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SLOW_FILES = (
    "programs/test_programs.py",
    "programs/test_faithful.py",
    "programs/test_projects.py",
    "programs/test_loops.py",
    "recovery/test_healing.py",
    "cli/test_stopping.py",
    "recovery/",
    "formats/",
    "cli/",
    "system/test_installing.py",
    "system/test_jobs_on_s3.py",
    "system/test_gpus.py",
    "system/test_unchanged_scripts.py",
    "system/test_examples.py",
)


def pytest_collection_modifyitems(items):
    """Slow files come first, so that no process ends long after the other."""

    def place(item):
        return next((n for n, name in enumerate(SLOW_FILES) if f"tests/{name}" in item.nodeid), len(SLOW_FILES))

    items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip fails, unless it is for something about "this machine" or "this clone" that CI cannot install."""
    report = yield
    if report.skipped and os.environ.get("RERAIL_TEST_NO_SKIPS"):
        reason = report.longrepr[-1].removeprefix("Skipped: ")
        if not reason.startswith(("this machine", "this clone")):
            report.outcome, report.longrepr = "failed", f"CI must run this test, which was skipped: {reason}"
    return report


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all of TensorFlow's objects


@pytest.fixture(autouse=True)
def own_patience(monkeypatch):
    """A session or an agent sets how its whole process waits for storage, which the next test must not inherit."""
    monkeypatch.setattr(outages, "_patient", threading.Event())
    monkeypatch.setattr(outages, "_over", threading.Event())


@pytest.fixture(scope="session")
def undisturbed_run(tmp_path_factory):
    """Three epochs of scripts/paced.py on two workers. Tests that change it must copy it."""
    folder = tmp_path_factory.mktemp("undisturbed") / "run"
    rerail(
        "run", "--dir", folder, "--checkpoint-every=10steps", "--keep=20", SCRIPTS / "paced.py", "--hurry", "--epochs=3"
    )
    return folder


@pytest.fixture
def restart(monkeypatch):
    """Gives this process a new session, as under plain `python`, in a run directory if one is named."""
    from rerail.loop import run
    from rerail.session import identity

    def forget():
        run.current()._lock.close()
        run.current.cache_clear()
        monkeypatch.setattr(identity, "_current", identity.Session())

    def again(directory=None, **settings):
        import keras

        forget()
        keras.utils.clear_session()
        keras.utils.set_random_seed(0)
        if directory:
            run.current().use_directory(str(directory))
            identity.current().settings = identity.current().settings.but(**{"every": "2steps"} | settings)

    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)  # pytest is not the script
    again()
    yield again
    forget()

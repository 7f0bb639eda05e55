"""A real agent, spoken to over HTTP."""

import contextlib
import json
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rerail.protocol import SETTINGS_VARIABLE, TOKEN_VARIABLE, Settings
from tests.launching import SCRIPTS, environment, wait_for


@pytest.fixture(scope="module")
def idle_agent(tmp_path_factory):
    """For tests that give it no session."""
    yield from serve(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def agent(tmp_path):
    yield from serve(tmp_path)


def serve(folder, script=SCRIPTS / "paced.py", stdout=None):
    settings = Settings(directory=str(folder), script=str(script), every="5steps")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-m", "rerail.agent", "--listener", str(listener.fileno())],
            env=environment({SETTINGS_VARIABLE: settings.to_json(), TOKEN_VARIABLE: "secret"}),
            stdin=subprocess.PIPE,
            stdout=stdout,
            pass_fds=[listener.fileno()],
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def request(path, body=None, token="secret"):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        asked = urllib.request.Request(url + path, data, headers, method="PUT" if body else "GET")
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    yield request
    process.stdin.close()
    assert process.wait(30) == 0


def state(agent):
    return json.loads(agent("/state")[1])


def assignment(agent, session, **more):
    return {"session": session, "rank": 0, "peers": [f"127.0.0.1:{state(agent)['port']}"], **more}


def metrics(agent):
    families = text_string_to_metric_families(agent("/metrics", token=None)[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("token", [None, "wrong", "secret2"])
def test_state_and_assignment_need_the_token(idle_agent, token):
    agent = idle_agent
    assert agent("/state", token=token)[0] == 401
    assert agent("/assignment", assignment(agent, "9999-aaaaaa"), token=token)[0] == 401
    assert agent("/healthz", token=token)[0] == 200
    assert state(agent)["session"] is None


@pytest.mark.parametrize(
    ("change", "status"),
    [({"session": "../../x"}, 400), ({"rank": 1}, 400), ({"rank": -1}, 400), ({"run_id": "x" * 300_000}, 413)],
)
def test_a_bad_assignment_is_refused(idle_agent, change, status):
    assert idle_agent("/assignment", assignment(idle_agent, "9999-aaaaaa") | change)[0] == status
    assert state(idle_agent)["session"] is None


def test_sessions_only_grow_and_counters_outlive_a_trainer(agent):
    assert agent("/assignment", assignment(agent, "0005-aaaaaa", a_later_field=1))[0] == 200
    wait_for(lambda: state(agent)["commit"], "a checkpoint")
    before, pid = metrics(agent), state(agent)["pid"]
    assert before["rerail_step",] >= before["rerail_checkpoint_step",] >= 5
    assert before["rerail_loss",] == before["rerail_model_metric", "loss"] > 0
    assert 0 <= before["rerail_model_metric", "accuracy"] <= 1
    for name in ("epoch", "samples_per_second", "checkpoint_age_seconds", "checkpoint_duration_seconds"):
        assert before[f"rerail_{name}",] > 0

    for stale in ("0004-aaaaaa", "0005-bbbbbb"):
        assert agent("/assignment", assignment(agent, stale))[0] == 409
    assert agent("/assignment", assignment(agent, "0005-aaaaaa"))[0] == 200
    assert state(agent)["pid"] == pid

    agent("/assignment", assignment(agent, "0006-aaaaaa"))
    assert state(agent)["pid"] != pid
    assert metrics(agent)["rerail_steps_total",] >= before["rerail_steps_total",] > 0


def test_a_sessions_first_commit_ends_a_long_poll_and_later_ones_do_not(agent):
    seen = json.loads(agent("/assignment", assignment(agent, "0007-aaaaaa"))[1])
    while not seen["commit"]:
        before, seen = seen, json.loads(agent(f"/state?after={seen['revision']}&wait=20")[1])
        assert seen["revision"] > before["revision"]
    wait_for(lambda: state(agent)["commit"] != seen["commit"], "another checkpoint")
    assert state(agent)["revision"] == seen["revision"]


def test_output_that_cannot_be_written_holds_up_neither_the_trainer_nor_its_log(tmp_path):
    (script := tmp_path / "loud.py").write_text("for line in range(20_000): print(f'{line:100}')")
    (folder := tmp_path / "run").mkdir()
    with open("/dev/full", "wb") as full, contextlib.contextmanager(serve)(folder, script, full) as agent:
        agent("/assignment", assignment(agent, "0001-aaaaaa"))
        assert wait_for(lambda: state(agent)["exit"], "the script's end", 60)["kind"] == "finished"
    (log,) = folder.glob("logs/*.log")
    assert " 19999\n" in log.read_text()

"""What a job's pods need first, against the API server in memory."""

import pytest

from rerail_controller.kubernetes.api import path
from rerail_controller.kubernetes.manifests import Owner
from tests.controller.test_queue_requests import Server

SOURCE, OLD, NEW = path("configmaps", "team", "source"), {"a.py": "old"}, {"a.py": "new"}


def edit(server, **spec):
    server.job["spec"] |= spec
    server.job["metadata"]["generation"] += 1
    server.job["metadata"]["resourceVersion"] = str(next(server.versions))
    server.settle()


def code_of_pods(server):
    volumes = [volume for pod in server.all("pods") for volume in pod["spec"]["volumes"] if "configMap" in volume]
    return [server.objects[path("configmaps", "team", volume["configMap"]["name"])]["data"] for volume in volumes]


@pytest.fixture
def server():
    server = Server(code={"configMap": "source"})
    server.objects[SOURCE] = {"data": OLD}
    server.settle()
    server.objects[SOURCE] = {"data": NEW}
    return server


@pytest.mark.parametrize("suspend", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_an_edit_back_to_an_earlier_spec_takes_the_code_anew(server, suspend, restart):
    edit(server, suspend=suspend, args=["other"])
    if restart:
        server.restart_controller()
    edit(server, suspend=False, args=[])
    assert code_of_pods(server) == [NEW, NEW]


def test_a_copy_that_submit_has_deleted_is_not_missed_when_its_spec_comes_back(server):
    first = Owner.of(server.job).code_name
    edit(server, suspend=True, args=["other"])
    del server.objects[path("configmaps", "team", first)]
    edit(server, suspend=False, args=[])
    assert code_of_pods(server) == [NEW, NEW]


@pytest.mark.parametrize("args", [[], ["other"]])
def test_a_new_controller_and_an_edit_of_the_controls_keep_the_pods_and_the_code(server, args):
    edit(server, args=args)
    server.objects[SOURCE] = {"data": {"a.py": "unwanted"}}
    pods, code = server.all("pods"), code_of_pods(server)
    server.restart_controller()
    edit(server, spares=1)
    assert (server.all("pods")[:2], code_of_pods(server)) == (pods, [*code, code[0]])


def test_a_job_whose_status_has_no_edition_keeps_its_code(server):
    del server.job["status"]["edition"]
    server.restart_controller()
    edit(server, spares=1)
    assert code_of_pods(server) == [OLD] * 3

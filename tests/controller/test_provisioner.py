"""What a job's pods need first, against the API server in memory."""

from rerail_controller.kubernetes.api import path
from tests.controller.test_queue_requests import Server


def edit(server, **spec):
    server.job["spec"] |= spec
    server.job["metadata"]["generation"] += 1
    server.job["metadata"]["resourceVersion"] = str(next(server.versions))
    server.settle()


def test_a_copy_of_the_code_that_submit_has_deleted_is_made_again_when_its_spec_comes_back():
    server, url = Server(code={"configMap": "source"}), path("configmaps", "team")
    server.objects[f"{url}/source"] = {"data": {"a.py": "pass"}}
    server.settle()
    copy = f"{url}/{server.loop.owner.code_name}"
    edit(server, suspend=True, args=["other"])
    del server.objects[copy]
    edit(server, suspend=False, args=[])
    volumes = [volume for pod in server.all("pods") for volume in pod["spec"]["volumes"] if "configMap" in volume]
    assert [f"{url}/{volume['configMap']['name']}" for volume in volumes] == [copy, copy]
    assert server.objects[copy]["data"] == {"a.py": "pass"}

"""A job's whole life by the Python client, on an image without rerail, with a namespace's `edit` role alone."""

import pytest

from rerail_cli.client import Client, JobFailedError
from tests.cluster.kube import IMAGE, Job, get
from tests.launching import SCRIPTS, exported_weights, wait_for
from tests.wording import says

SPEC = {"seed": 0, "checkpoint": {"claimName": "training", "every": "20steps"}}


def test_submit_lose_a_pod_wait_download_and_delete(namespace, undisturbed, users_image, tmp_path):
    spec = SPEC | {"image": users_image("bare")}
    client = Client(namespace.name, kubeconfig=namespace.editor.name)
    job = Job(namespace, name := client.submit(SCRIPTS / "paced.py", name="piped", spec=spec))
    session = job.training()
    with pytest.raises(TimeoutError):
        client.wait(name, timeout=1)
    namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    job.training(after=session)
    namespace.shell(f"touch {job.directory}/files/hurry; echo mine > {job.directory}/notes.txt")
    status = client.wait(name, timeout=200)
    assert (status.export, status.restarts) == (f"pvc://training/{namespace.name}/piped/export", 1)
    assert max(job.redone()) < 2 * 20

    job.patch(backoffLimit=9)
    generation = get("-n", namespace.name, "trainingjob", name)["metadata"]["generation"]
    wait_for(lambda: client.status(name).observed_generation == generation, "the edit to be observed", 20)
    assert [condition.type for condition in client.status(name).conditions if condition.status == "True"] == [
        "Succeeded"
    ]

    namespace.rerail("delete", name)
    assert [(run.phase, run.place) for run in client.runs() if run.name == name] == [("Deleted", "training")]
    assert "Epoch 20/20" in [entry.line for entry in client.logs(name, rank=0)]
    client.download(name, tmp_path / "fetched")
    assert exported_weights(tmp_path / "fetched/export/model.keras") == undisturbed

    client.delete(name, with_run=True)
    assert namespace.shell(f"ls -A {job.directory}").split() == ["notes.txt"]
    assert name not in [run["name"] for run in namespace.rerail("list", "--json").json()]


def test_waiting_for_a_job_that_fails_gives_its_cause(namespace, tmp_path):
    (tmp_path / "broken.py").write_text("import rerail\nraise rerail.RerailError('no rows')")
    said = namespace.rerail("submit", "--wait", "--workers=1", "--claim=training", tmp_path / "broken.py", expect=1)
    assert says(said.stderr, "broken ... failed: no rows")
    with pytest.raises(JobFailedError) as failure:
        Client(namespace.name, kubeconfig=namespace.editor.name).wait("broken")
    assert [condition.type for condition in failure.value.status.conditions if condition.status == "True"] == [
        "Failed",
        "Stalled",
    ]


def test_in_a_pipelines_pod_it_logs_in_as_the_service_account(namespace):
    assert namespace.editor
    namespace.start("held", suspend=True).reach("Suspended")
    program = "from rerail_cli.client import Client; print(Client().status('held').phase)"
    restricted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {"name": "step", "image": IMAGE, "command": ["python", "-c", program], "securityContext": restricted}
    spec = {"containers": [container], "serviceAccountName": "editor", "restartPolicy": "Never"}
    spec["securityContext"] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    with namespace.having(namespace.object("Pod", "step", spec=spec)):
        wait_for(
            lambda: get("-n", namespace.name, "pod", "step")["status"]["phase"] in ("Succeeded", "Failed"), "its end"
        )
        assert namespace.kubectl("logs", "step") == "Suspended\n"

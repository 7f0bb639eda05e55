"""One job through a lost node, scarce room and a failing store.

Each of these takes a minute, so other jobs with the same wait share it.
"""

import shutil
import time

import pytest

from tests.cluster.controllers import move_to_node1
from tests.cluster.kube import Job, apply, cluster, kubectl
from tests.flaky_proxy import FlakyProxy
from tests.launching import wait_for
from tests.system.s3_server import Server

EVERY, EPOCHS, OUTAGE_SECONDS = 20, 50, 60
CONTROL_PLANE = "10.200.0.1"
"""Where the tests run, in the cluster's own network."""


@pytest.fixture
def store(faulty_nodes, tmp_path):
    server = Server(shutil.which("minio") or pytest.fail("minio is not on the PATH: see CONTRIBUTING.md"), tmp_path)
    server.start()
    try:
        server.files.mkdir("runs")
        with FlakyProxy(server.address, CONTROL_PLANE) as proxy:
            yield server, proxy
    finally:
        server.stop()


def one_to_a_node(name, **spec):
    """Without the label `crowd`, its pods may share one."""
    apart = {"labelSelector": {"matchLabels": {"crowd": name}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return {"metadata": {"labels": {"crowd": name}}, "spec": {"affinity": affinity, **spec}}


def start_on_the_store(namespace, name, server, proxy):
    env = server.env | {"AWS_ENDPOINT_URL": f"http://{proxy.address}", "AWS_EC2_METADATA_DISABLED": "true"}
    trainer = {
        "name": "trainer",
        "env": [{"name": key, "value": value} for key, value in env.items()],
        "volumeMounts": [{"name": "notes", "mountPath": "/notes"}],
    }
    notes = {"name": "notes", "persistentVolumeClaim": {"claimName": "training"}}
    template = one_to_a_node(name, containers=[trainer], volumes=[notes])
    job = namespace.manifest(name, f"/notes/{namespace.name}/{name}/files", script="tallied.py", template=template)
    job["spec"] |= {"minWorkers": 1, "checkpoint": {"url": "s3://runs", "every": f"{EVERY}steps"}}
    apply(job)
    return Job(namespace, name)


def uids(job):
    return {pod["metadata"]["uid"] for pod in job.pods()}


def announce_a_scale_up(job):
    """With an event, as the Cluster Autoscaler does."""

    def unscheduled():
        pods = [(manifest["metadata"], manifest["status"].get("conditions", [])) for manifest in job.pods()]
        return [metadata for metadata, facts in pods if any(fact.get("reason") == "Unschedulable" for fact in facts)]

    for index, pod in enumerate(wait_for(lambda: len(job.pods()) == 3 and unscheduled(), "pods without room")):
        about = {"kind": "Pod", **{key: pod[key] for key in ("namespace", "name", "uid")}}
        apply(job.namespace.object("Event", f"scale-up-{index}", involvedObject=about, reason="TriggeredScaleUp"))


def test_a_job_short_of_room_trains_smaller_grows_back_outlasts_its_store_and_sees_each_row_once(namespace, store):
    server, proxy = store
    move_to_node1()
    kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")
    job = start_on_the_store(namespace, "life", server, proxy)
    alone = namespace.start_on_node2("alone", workers=1, checkpoint=namespace.one_node_claim("alone"))
    session, first_of_alone = job.training(), alone.training()
    assert alone.status()["members"][0]["node"] == "node2"

    cluster("node-stop", 2)
    try:
        session = job.training(after=session)
        status = job.status()
        assert (status["workers"], status["lastFailure"]["reason"]) == (1, "NodeLost")
        assert "ShortOfWorkers" in dict(job.events())
        namespace.kubectl("label", "pods", "-l", "crowd=life", "crowd-")  # room returns

        # With no peer to miss it, an only worker is lost once its node is not ready: long before Kubernetes' 350 s.
        # Its ReadWriteOnce claim ties the new pod to the old one's node for as long as the old one exists.
        alone.training(after=first_of_alone)
        assert alone.status()["lastFailure"]["reason"] == "NodeLost"
    finally:
        cluster("node-start", 2)
    coming = namespace.start("coming", workers=3, template=one_to_a_node("coming"))
    announce_a_scale_up(coming)
    kept, half = uids(coming), namespace.start("half", workers=3, template=one_to_a_node("half"))
    first = wait_for(lambda: uids(half), "pods")
    job.training(after=session)
    assert job.status()["workers"] == 2

    fault, ends = proxy.inject(status=503), time.monotonic() + OUTAGE_SECONDS
    alone.finish()
    (lost,) = alone.redone()
    assert 0 <= lost < 2 * EVERY
    time.sleep(max(0, ends - time.monotonic()))
    step = job.steps()[-1][1]
    proxy.inject()
    assert (fault.hits > 0, step < EPOCHS * 50) == (True, True)
    job.until(lambda state: state["checkpoint"]["step"] >= step, "a checkpoint after the outage")

    namespace.shell(f"touch {job.directory}/files/hurry")
    status = job.reach("Succeeded")
    assert (status["restarts"], status["failures"]) == (1, 0)
    assert list({note["session"]: note["workers"] for note in job.notes("steps")}.values()) == [2, 1, 2]
    lost, grown = job.redone()
    assert (0 <= lost < 3 * EVERY, grown) == (True, 0)
    epochs = job.notes("epochs-0") + job.notes("epochs-1")
    assert {(note["epoch"], *note["counts"]) for note in epochs} == {(epoch, epoch) for epoch in range(1, EPOCHS + 1)}
    assert server.files.exists(f"runs/{namespace.name}/life/export/model.keras")

    # Of two new jobs that found half their room, only the one that no node is coming for has given it back.
    wait_for(lambda: "HalfScheduled" in dict(half.events()), "the event")
    wait_for(lambda: (now := uids(half)) and not now & first, "a second try")
    assert (half.status()["phase"], uids(coming)) == ("Pending", kept)

"""Jobs on a ReadWriteOnce claim, as `rerail submit` makes it, whose node goes away."""

import pytest

from tests.cluster.controllers import move_to_node1
from tests.cluster.kube import cluster, kubectl

EVERY = 20
NODE2 = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"]}]}


@pytest.fixture(autouse=True)
def _two_nodes(faulty_nodes):
    move_to_node1()
    kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")


def nodes(job):
    return [member["node"] for member in job.status()["members"]]


@pytest.mark.long
def test_a_job_leaves_a_dead_node_if_its_volume_can_follow_and_else_says_so(namespace, undisturbed):
    job = namespace.start_on_node2("follows", checkpoint=namespace.one_node_claim("follows"))
    disk = namespace.one_node_claim("disk", nodeAffinity={"required": {"nodeSelectorTerms": [NODE2]}})
    tied = namespace.start("tied", workers=1, checkpoint=disk)
    session, _ = job.training(), tied.training()
    assert nodes(job) + nodes(tied) == ["node2"] * 3

    cluster("node-stop", 2)
    try:
        reached = job.steps()[-1][1]
        job.training(after=session)
        assert (nodes(job), job.status()["causes"], job.status()["failures"]) == (["node1"] * 2, {"NodeLost": 1}, 0)
        assert len(job.pods()) == 2  # a block volume is not detached while the dead node's pods exist
        status = tied.until(lambda state: "a volume cannot follow" in state["message"], "the reason", 30)
        assert status["phase"] == "Recovering"
    finally:
        cluster("node-start", 2)
    assert job.finish() == undisturbed
    (lost,) = job.redone()
    assert 0 <= lost < min(2 * EVERY, reached)
    assert reached < 1000


@pytest.mark.long
def test_a_job_leaves_a_drained_node_at_once_and_loses_no_step(namespace):
    job = namespace.start_on_node2("drained", checkpoint=namespace.one_node_claim("drained"))
    session = job.training()
    assert nodes(job) == ["node2"] * 2
    try:
        kubectl("drain", "node2", "--pod-selector=rerail.dev/job=drained", "--delete-emptydir-data")
        job.training(after=session)  # by itself the scheduler would try the new pods again after five minutes
    finally:
        kubectl("uncordon", "node2")
    assert (nodes(job), job.redone()) == (["node1"] * 2, [0])

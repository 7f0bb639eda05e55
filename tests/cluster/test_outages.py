"""Faults of the cluster itself."""

import json
import time

import pytest

from tests.cluster.controllers import CONTROLLERS, leader, leader_frozen, move_to_node1, rolled_out
from tests.cluster.kube import cluster, get, kubectl
from tests.launching import wait_for

EVERY = 20
FILTER = "add table ip t; add chain ip t f { type filter hook forward priority -1; }; add rule ip t f"


def spread(name):
    rule = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    return {
        "spec": {"topologySpreadConstraints": [{**rule, "labelSelector": {"matchLabels": {"rerail.dev/job": name}}}]}
    }


@pytest.fixture
def controllers_on_node1(faulty_nodes):
    move_to_node1()


def on_both_nodes(namespace, name):
    kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")
    job = namespace.start(name, template=spread(name))
    session = job.training()
    assert sorted(member["node"] for member in job.status()["members"]) == ["node1", "node2"]
    return job, session


def test_a_partitioned_node_is_replaced_while_it_counts_as_ready_and_an_eviction_loses_no_step(
    namespace, undisturbed, controllers_on_node1
):
    job, session = on_both_nodes(namespace, "cut-off")
    cluster("partition", 2)
    try:
        job.until(lambda state: state["restarts"] and state["phase"] == "Running", "the recovery")
        status = job.status()
        (ready,) = [
            condition["status"]
            for condition in get("node", "node2")["status"]["conditions"]
            if condition["type"] == "Ready"
        ]
        assert (ready, status["lastFailure"]["reason"], status["lastFailure"]["node"]) == ("True", "NodeLost", "node2")
        assert [member["node"] for member in status["members"]] == ["node1", "node1"]
        session = job.training(after=session)
    finally:
        cluster("heal", 2)

    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": job.pod(0)}}
    url = f"/api/v1/namespaces/{namespace.name}/pods/{job.pod(0)}/eviction"
    kubectl("create", "--raw", url, "-f", "-", stdin=json.dumps(eviction))
    job.training(after=session)
    assert job.status()["failures"] == 0
    assert job.finish() == undisturbed
    lost, evicted = job.redone()
    assert -1 <= lost < 2 * EVERY
    assert evicted == 0


def test_training_outlives_the_controller_and_its_loss_of_the_agents_and_of_the_api_server(
    namespace, undisturbed, controllers_on_node1
):
    job, session = on_both_nodes(namespace, "orphaned")

    # Longer than it takes to give up on an agent that a peer cannot reach either.
    address = get("-n", "rerail-system", "pod", leader())["status"]["podIP"]
    rules = f"{FILTER} ip saddr {address} tcp dport 8470 drop"
    cluster("node-exec", 1, "nft", rules)
    try:
        start = job.steps()[-1][1]
        wait_for(lambda: job.steps()[-1][1] > start + 200, "200 more steps")
    finally:
        cluster("node-exec", 1, "nft", "delete table ip t")
    assert (job.status()["restarts"], job.steps()[-1][0]) == (0, session)

    # The leader freezes, and so keeps the Lease, just as a recovery is due.
    survivor, victim = job.pod(0), job.pod(1)
    with leader_frozen() as first:
        namespace.kubectl("delete", "pod", victim, "--force", "--grace-period=0")
        wait_for(lambda: leader() != first, "the other replica to lead")
    job.until(lambda status: status["restarts"], "the recovery to begin")
    kubectl("-n", "rerail-system", "delete", "pod", leader(), "--force", "--grace-period=0")
    session = job.training(after=session)
    assert (job.status()["restarts"], job.pod(0), len(job.pods())) == (1, survivor, 2)

    # The API server is away while a pod is lost.
    job.patch(spares=1)
    rolled_out()
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods()] == ["Running"] * 3, "the spare")
    first = leader()
    pods = get(*CONTROLLERS)["items"]
    addresses = ", ".join(pod["status"]["podIP"] for pod in pods)
    rules = f"{FILTER} ip saddr {{ {addresses} }} ip daddr 10.200.0.1 meta l4proto tcp counter reject with tcp reset"

    def losses():
        return kubectl("-n", "rerail-system", "logs", first).count("lost the Lease")

    earlier = losses()
    cluster("node-exec", 1, "nft", rules)
    try:
        started = time.monotonic()
        wait_for(lambda: losses() > earlier, "the leader to step down")
        attempts = int(cluster("node-exec", 1, "nft", "list table ip t").partition("packets ")[2].split()[0])
        assert 0 < attempts < 10 * (time.monotonic() - started)
        spare = {pod["metadata"]["name"] for pod in job.pods()} - {job.pod(0), job.pod(1)}
        namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    finally:
        cluster("node-exec", 1, "nft", "delete table ip t")
    job.training(after=session)
    assert {job.pod(1)} == spare
    assert len(job.pods()) == 3
    assert job.finish() == undisturbed
    assert [-1 <= lost < 2 * EVERY for lost in job.redone()] == [True, True]


@pytest.mark.long
def test_a_suspension_while_a_pod_is_being_replaced_saves_the_survivors_steps(namespace):
    job = namespace.start("interrupted", checkpoint={"every": "1h"})
    job.training(saved=False)
    job.signal_trainer(1, "STOP")  # or it would leave at a checkpoint
    namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    status = job.until(lambda state: state["restarts"], "the loss")
    assert (status["phase"], status.get("checkpoint", {}).get("step", 0) < 30) == ("Recovering", True)
    job.patch(suspend=True)
    status = job.reach("Suspended")
    assert 30 < status["sessions"][-1]["resumedStep"] <= status["checkpoint"]["step"] == job.steps()[-1][1] < 1000
    wait_for(lambda: not job.pods(), "the pods to go")

"""Moving and freezing the controller's replicas, on the cluster of `make test-cluster`."""

import contextlib
import json

from tests.cluster.kube import cluster, get, kubectl
from tests.launching import wait_for

CONTROLLERS = ("-n", "rerail-system", "pods", "-l", "app.kubernetes.io/name=rerail-controller")


def leader():
    return get("-n", "rerail-system", "lease", "rerail-controller")["spec"].get("holderIdentity")


def move_to_node1():
    patch = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}}}}
    kubectl("-n", "rerail-system", "patch", "deployment", "rerail-controller", "-p", json.dumps(patch))
    rolled_out()


def rolled_out():
    kubectl("-n", "rerail-system", "rollout", "status", "deployment/rerail-controller")

    def staying():
        return [
            pod["metadata"]["name"] for pod in get(*CONTROLLERS)["items"] if "deletionTimestamp" not in pod["metadata"]
        ]

    wait_for(lambda: leader() in staying(), "a leader")


@contextlib.contextmanager
def leader_frozen():
    """It keeps the Lease, as one that is killed outright does. Yields its name."""
    name = leader()
    (status,) = get("-n", "rerail-system", "pod", name)["status"]["containerStatuses"]
    container = status["containerID"].partition("//")[2]
    signal = ("node-exec", 1, "ctr", "-n", "k8s.io", "tasks", "kill", "--signal")
    cluster(*signal, "SIGSTOP", container)
    try:
        yield name
    finally:
        cluster(*signal, "SIGCONT", container)

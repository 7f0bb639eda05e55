"""The pod template's choices hold, and so does the scheduler's right to preempt."""

import time

import pytest

from tests.cluster.kube import IMAGE, apply, get, kubectl
from tests.launching import wait_for

LOCKED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


@pytest.fixture
def priorities(namespace):
    values = {f"{namespace.name}-low": 10, f"{namespace.name}-high": 1000}
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    apply(*({**kind, "metadata": {"name": name}, "value": value} for name, value in values.items()))
    yield list(values)
    namespace.kubectl("delete", "pod", "urgent", "--ignore-not-found")
    kubectl("delete", "priorityclass", *values)


def preempt(namespace, job, rank, priority):
    """With a more important pod that must have that rank's node, and will not share it."""
    namespace.kubectl("label", "pod", job.pod(rank), "role=victim")  # the rank's label moves on to the replacement
    apart = {"labelSelector": {"matchLabels": {"role": "victim"}}, "topologyKey": "kubernetes.io/hostname"}
    spec = {
        "containers": [{"name": "main", "image": IMAGE, "command": ["true"], "securityContext": LOCKED}],
        "restartPolicy": "Never",
        "priorityClassName": priority,
        "nodeSelector": {"kubernetes.io/hostname": job.status()["members"][rank]["node"]},
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    apply(namespace.object("Pod", "urgent", spec=spec))


def test_the_template_holds_preemption_loses_no_step_and_rank_0_may_finish_late(namespace, undisturbed, priorities):
    low, high = priorities
    apply(namespace.object("ServiceAccount", "learner"), namespace.object("ConfigMap", "notes", data={"a": "mounted"}))
    chosen = {
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "serviceAccountName": "learner",
        "imagePullSecrets": [{"name": "registry"}],
        "priorityClassName": low,
    }
    toleration = {"key": "pool", "operator": "Exists"}
    spec = {
        **chosen,
        "tolerations": [toleration],
        "volumes": [{"name": "notes", "configMap": {"name": "notes"}}],
        "containers": [{"name": "trainer", "volumeMounts": [{"name": "notes", "mountPath": "/notes"}]}],
    }
    job = namespace.start("preempted", "--plot", template={"spec": spec}, backoffLimit=1, hangTimeoutSeconds=10)
    session = job.training()
    victim = job.pod(1)
    preempt(namespace, job, 1, high)
    job.training(after=session)
    causes = get("-n", namespace.name, "events", "--field-selector", f"involvedObject.name={victim}")["items"]
    assert "Preempted" in [cause["reason"] for cause in causes]
    assert (job.redone(), job.status()["failures"]) == ([0], 0)

    (policy,) = get("-n", namespace.name, "networkpolicies", "-l", "rerail.dev/job=preempted")["items"]
    own, others, mesh = policy["spec"]["ingress"]
    assert (own["from"], [opening["port"] for opening in others["ports"]]) == (
        [{"podSelector": policy["spec"]["podSelector"]}],
        [8470],
    )
    ((system,), (port,)) = mesh["from"], mesh["ports"]
    assert (port["port"], *system["namespaceSelector"]["matchLabels"].values()) == (15008, "rerail-system")
    for pod in (get("-n", namespace.name, "pod", job.pod(rank)) for rank in (0, 1)):
        assert {key: pod["spec"][key] for key in chosen} == chosen
        assert toleration in pod["spec"]["tolerations"]
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    files = ("/notes/a", "/var/run/secrets/kubernetes.io/serviceaccount/namespace")
    assert namespace.kubectl("exec", job.pod(1), "--", "cat", *files) == f"mounted{namespace.name}"

    namespace.shell(f"touch {job.directory}/files/hurry")
    wait_for(lambda: job.steps()[-1][1] == 1000, "the last step")
    time.sleep(20)  # twice the limit for a hang, and for a frozen trainer
    assert (job.status()["phase"], job.status()["restarts"]) == ("Running", 1)
    namespace.shell(f"touch {job.directory}/files/plotted")
    assert job.finish() == undisturbed

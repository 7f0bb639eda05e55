"""A job that cannot run says why, and never shows as Running."""

import json

import pytest

from tests.cluster.kube import apply, get, kubectl
from tests.launching import wait_for


def trainer(**container):
    return {"spec": {"containers": [{"name": "trainer", **container}]}}


def test_each_obstacle_is_named_and_none_holds_up_another_job(namespace):
    apply(
        namespace.claim("unbound", "ReadWriteMany", storageClassName="none"),
        namespace.claim("one-pod", "ReadWriteOncePod"),
        namespace.claim("one-node", "ReadWriteOnce"),
    )
    namespace.shell(f"mkdir -p /checkpoints/{namespace.name}/locked && chmod 500 /checkpoints/{namespace.name}/locked")
    rule = {"labelSelector": {"matchLabels": {"rerail.dev/job": "apart"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}}}}
    small = trainer(resources={"limits": {"memory": "1Gi"}})
    unmountable = trainer(volumeMounts=[{"name": "keys", "mountPath": "/keys"}])
    unmountable["spec"]["volumes"] = [{"name": "keys", "secret": {"secretName": "absent"}}]
    waiting = {
        "no-mount": ({"template": unmountable, "workers": 1}, 'secret "absent" not found'),
        "image": ({"image": "absent:dev", "template": trainer(imagePullPolicy="Never")}, "ErrImageNeverPull"),
        "unbound": ({"checkpoint": {"claimName": "unbound"}}, "unbound immediate PersistentVolumeClaims"),
        "no-claim": ({"checkpoint": {"claimName": "absent"}}, '"absent" not found'),
        "no-code": ({"code": {"configMap": "absent"}}, '"absent" not found'),
        "no-room": ({"template": trainer(resources={"requests": {"cpu": "999"}})}, "Insufficient cpu"),
        "root": ({"template": {"spec": {"securityContext": {"runAsUser": 0}}}}, "violates PodSecurity"),
    }
    failing = {
        "no-key": ({"script": "absent.py"}, "has no key absent.py"),
        "no-script": ({"script": "/absent.py", "code": None, "workers": 1}, "script /absent.py does not exist"),
        "locked": ({"workers": 1}, "is not writable by uid 1000"),
        "gpus": ({"template": trainer(resources={"limits": {"nvidia.com/gpu": 2}})}, "a worker takes one GPU"),
        "one-gpu": ({"gpu": True, "workers": 1, "understudy": True}, "cannot share"),
        "no-gpu": ({"gpu": True, "workers": 1}, "is built for CPUs only"),
        "typo": ({"template": {"spec": {"nodeSelecter": {}}}}, 'unknown field "spec.nodeSelecter"'),
        "shape": ({"template": {"spec": {"containers": "trainer"}}}, "not shaped like a pod template"),
        "one-pod": ({"checkpoint": {"claimName": "one-pod"}}, "the claim one-pod is ReadWriteOncePod"),
        "apart": ({"checkpoint": {"claimName": "one-node"}, "template": apart}, "the claim one-node is ReadWriteOnce"),
        "greedy": ({"args": ["--hurry", "--fault=memory"], "template": small, "backoffLimit": 1}, "1Gi"),
        "twin": ({"checkpoint": {"path": f"{namespace.name}/image"}}, f"belongs to the job {namespace.name}/image"),
    }
    jobs = {name: namespace.start(name, **spec) for name, (spec, _) in (waiting | failing).items()}
    for name, (_, words) in failing.items():
        status = jobs[name].reach("Failed")
        assert words in status["message"]
        assert "Traceback" not in status["message"]
    cause = jobs["greedy"].status()["lastFailure"]
    assert (cause["reason"], cause["rank"], "1Gi" in cause["message"]) == ("OutOfMemory", 1, True)
    for name, (_, words) in waiting.items():
        assert jobs[name].until(lambda state, words=words: words in state["message"], words)["phase"] == "Pending"


def test_a_quota_and_too_short_a_grace_period_are_named_and_the_job_goes_on_when_the_quota_is_lifted(namespace):
    hasty = {"spec": {"terminationGracePeriodSeconds": 0}}
    apply(namespace.object("ResourceQuota", "pods", spec={"hard": {"pods": "1"}}))
    try:
        wait_for(lambda: get("-n", namespace.name, "resourcequota", "pods")["status"], "the quota")
        job = namespace.start("quota", "--hurry", "--epochs=1", workers=1, ttlSecondsAfterFinished=0, template=hasty)
        assert job.until(lambda status: "exceeded quota" in status["message"], "the reason")["phase"] == "Pending"
    finally:
        namespace.kubectl("delete", "resourcequota", "pods")
    wait_for(lambda: not get("-n", namespace.name, "trainingjobs")["items"], "the job to finish and be deleted")
    assert job.weights()
    assert "terminationGracePeriodSeconds" in wait_for(lambda: dict(job.events()).get("GraceTooShort"), "the event", 30)


def test_a_policy_that_refuses_a_replacement_fails_no_job(namespace):
    job = namespace.start("policed", template={"spec": {"schedulerName": "absent"}})
    victim, _ = wait_for(lambda: len(pods := job.pods()) == 2 and pods, "the pods")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "not now"}],
    }
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}}}
    binding = {"policyName": namespace.name, "validationActions": ["Deny"], "matchResources": here}
    kinds = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace.name}}
    apply(*({**common, "kind": kind, "spec": spec} for kind, spec in kinds.items()))
    try:
        trial = json.dumps(namespace.object("Pod", "trial", spec=victim["spec"]))
        create = ("create", "--dry-run=server", "-f", "-")
        wait_for(lambda: "not now" in kubectl(*create, stdin=trial, expect=None), "the policy to hold", 30)
        namespace.kubectl("delete", "pod", victim["metadata"]["name"])
        assert job.until(lambda status: "not now" in status["message"], "the reason", 30)["phase"] == "Pending"
    finally:
        kubectl("delete", ",".join(kinds), namespace.name)
    wait_for(lambda: len(job.pods()) == 2, "the replacement", 30)


@pytest.mark.parametrize(
    ("verb", "resource"), [("get", "secrets"), ("list", "secrets"), ("create", "pods/exec"), ("get", "nodes")]
)
def test_the_controller_may_not(verb, resource):
    account = "--as=system:serviceaccount:rerail-system:rerail-controller"
    kind, _, part = resource.partition("/")
    kubectl("auth", "can-i", verb, kind, f"--subresource={part}", "-n", "default", account, expect=1)
    assert kubectl("auth", "can-i", "create", "pods", "-n", "default", account) == "yes\n"

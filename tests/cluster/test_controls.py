"""Suspending, editing, scaling and applying again."""

from tests.cluster import stand_ins
from tests.cluster.kube import IMAGE, apply, get
from tests.launching import wait_for


def test_suspending_editing_and_applying_again_lose_no_step(namespace, undisturbed):
    job = namespace.start("steered")
    session = job.training()

    job.patch(suspend=True)
    status = job.reach("Suspended")
    assert status["checkpoint"]["step"] == job.steps()[-1][1]
    wait_for(lambda: not job.pods(), "the pods to go")
    good = get("-n", namespace.name, "configmap", "code")["data"]
    apply(namespace.object("ConfigMap", "code", data={"paced.py": "raise SystemExit('an edit that nobody asked for')"}))
    try:
        job.patch(suspend=False)
        session = job.training(after=session)
    finally:
        apply(namespace.object("ConfigMap", "code", data=good))

    resources = {"limits": {"memory": "3Gi", "cpu": "2"}, "requests": {"cpu": "1m"}}
    job.patch(template={"spec": {"containers": [{"name": "trainer", "resources": resources}]}})
    session = job.training(after=session)
    limits = [
        pod["spec"]["containers"][0]["resources"]["limits"]
        for pod in job.pods()
        if "deletionTimestamp" not in pod["metadata"]
    ]
    assert limits == [resources["limits"]] * 2
    assert {trainer["threads"] for trainer in job.notes("trainers")} == {1}  # as the run began
    assert job.status()["restarts"] == 0

    namespace.kubectl("delete", "trainingjob", "steered")
    namespace.start("steered")
    job.training(after=session)
    assert job.finish() == undisturbed
    assert job.redone() == [0, 0, 0]
    assert "Resumed" in dict(job.events())


def test_scaling_changes_the_workers_mid_run_and_a_deadline_stops_at_a_checkpoint(namespace):
    job = namespace.start("scaled", "--shards", workers=1)
    session = job.training()
    namespace.kubectl("scale", "trainingjob/scaled", "--replicas=2")
    job.training(after=session)
    assert len(job.status()["members"]) == 2
    assert max(step for number, step in job.steps() if number == session) % 100 == 0  # shards wait for an epoch's end
    job.patch(activeDeadlineSeconds=1)
    status = job.reach("Failed")
    assert status["lastFailure"]["reason"] == "DeadlineExceeded"
    assert (job.redone(), status["checkpoint"]["step"]) == ([0], job.steps()[-1][1])


def test_an_awkward_name_a_sidecar_proxy_variables_shell_syntax_a_missing_queue_and_openshift_all_work(namespace):
    name = "9.lives-" + "x" * 55
    proxies = [
        {"name": variable, "value": "http://127.0.0.1:9"} for variable in ("http_proxy", "https_proxy", "grpc_proxy")
    ]
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    sidecar = {"name": "sidecar", "image": IMAGE, "command": ["sleep", "infinity"], "securityContext": locked}
    assigned = {"runAsUser": 1000680000, "runAsGroup": 0}  # as OpenShift would add them. The image has no such user.
    template = {
        "metadata": {"labels": {"team": "vision"}},
        "spec": {
            "containers": [sidecar, {"name": "trainer", "env": proxies, "securityContext": assigned}],
            "terminationGracePeriodSeconds": 2,
        },
    }
    text = "$(HOME) `id` ; $$"
    spec = {"template": template, "script": None, "module": "paced", "labels": {"kueue.x-k8s.io/queue-name": "team"}}
    namespace.shell(f"mkdir -p -m 777 /checkpoints/{namespace.name}/{name}")  # this storage ignores fsGroup
    with stand_ins.installed(stand_ins.OPENSHIFT_KINDS):
        job = namespace.start(name, "--hurry", "--epochs=1", f"--echo={text}", **spec)
        job.reach("Succeeded")
    assert "no Kueue" in dict(job.events())["NoQueue"]
    assert f"echo: {text} {job.directory}/files True" in namespace.kubectl("logs", job.pod(0))
    pod = job.pods()[0]
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["automountServiceAccountToken"]) == ("vision", False)
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & pod["spec"]["securityContext"].keys()
    wait_for(lambda: not job.pods(), "the pods that the sidecar holds to go")

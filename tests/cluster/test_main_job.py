"""Apply a job, kill its pods, get the same model."""

import json

import pytest

from tests.cluster.kube import Job, apply, get, kubectl, prometheus
from tests.launching import ROOT, wait_for

EVERY, LAST_STEP = 20, 1000


def uids(job):
    return [member["uid"] for member in job.status()["members"]]


def test_a_job_whose_pods_and_trainers_are_killed_ends_with_the_same_bits(namespace, undisturbed):
    job = namespace.start("killed")
    session = job.training()
    first = uids(job)

    namespace.kubectl("delete", "pod", job.pod(1), "--wait=false")
    session = job.training(after=session)
    second = uids(job)
    assert (second[0], second[1] != first[1]) == (first[0], True)

    namespace.kubectl("delete", "pod", "-l", "rerail.dev/job=killed,rerail.dev/rank=0", "--force", "--grace-period=0")
    session = job.training(after=session)
    third = uids(job)
    assert (third[0] != second[0], third[1]) == (True, second[1])

    job.signal_trainer(1, "KILL")
    job.training(after=session)
    assert uids(job) == third

    labels = f'{{namespace="{namespace.name}",training_job="killed"}}'
    assert job.steps()[-1][1] < LAST_STEP
    wait_for(
        lambda: [series["value"][1] for series in prometheus(f"max(rerail_job_restarts_total{labels})")] == ["3"],
        "restarts",
    )
    wait_for(lambda: len(prometheus(f"count by (rank) (rerail_step{labels} > 30)")) == 2, "each rank's step")
    for name in (
        "loss",
        "epoch",
        "model_metric",
        "samples_per_second",
        "checkpoint_step",
        "checkpoint_duration_seconds",
    ):
        assert prometheus(f"max_over_time(rerail_{name}{labels}[5m]) > 0"), name
    dashboard = json.loads((ROOT / "k8s/monitoring/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = (
            target["expr"]
            .replace("$namespace", namespace.name)
            .replace("$job", "killed")
            .replace("$__rate_interval", "1m")
        )
        wait_for(lambda query=query: prometheus(query), query, 30)

    assert job.finish() == undisturbed
    with_notice, forced, crashed = job.redone()  # a loss between two epochs is not healed
    assert (with_notice, -1 <= forced < 2 * EVERY, 0 <= crashed < 2 * EVERY) == (0, True, True)

    status = job.status()
    assert (status["step"], status["restarts"], status["causes"]) == (LAST_STEP, 3, {"PodDeleted": 2, "Killed": 1})
    assert (status["lastFailure"]["rank"], status["lastFailure"]["exitCode"]) == (1, 137)
    header, row = (line.split() for line in namespace.kubectl("get", "trainingjob", "killed").splitlines())
    assert header == ["NAME", "PHASE", "READY", "STEP", "LOSS", "CHECKPOINT", "RESTARTS", "AGE"]
    assert (row[1], row[3], row[5], row[6]) == ("Succeeded", "1000/1000", "1000", "3")
    wait_for(
        lambda: {"SessionStarted", "PodDeleted", "Killed", "Resumed", "Succeeded"} <= dict(job.events()).keys(),
        "events",
    )
    wait_for(lambda: [pod["status"]["phase"] for pod in job.pods()] == ["Succeeded"] * 2, "the workers to exit")
    assert "Epoch 20/20" in namespace.kubectl("logs", job.pod(0))

    namespace.kubectl("delete", "trainingjob", "killed")
    owned = ("-n", namespace.name, "pods,secrets,configmaps,networkpolicies", "-l", "rerail.dev/job=killed")
    wait_for(lambda: not get(*owned)["items"], "what the job owned to go")
    assert job.weights() == undisturbed
    wait_for(lambda: not prometheus(f"rerail_job_phase{labels} or rerail_step{labels}"), "its series to go")


@pytest.mark.long
def test_the_example_trains(namespace):
    example = f"{(ROOT / 'k8s/example/claim.yaml').read_text()}---\n{kubectl('kustomize', ROOT / 'k8s/example')}"
    namespace.kubectl("apply", "-f", "-", stdin=example.replace("training", "example").replace('"200"', '"2"'))
    job = Job(namespace, "example")
    job.reach("Succeeded")
    assert "test accuracy: 0." in namespace.kubectl("logs", job.pod(0))
    assert len({member["node"] for member in job.status()["members"]}) == 1  # its claim is ReadWriteOnce

    said = namespace.kubectl("delete", "-k", ROOT / "k8s/example", "--wait=false", "--output=name")
    assert said.split() == ["trainingjob.rerail.dev/example"]
    assert "deletionTimestamp" not in get("-n", namespace.name, "pvc", "training")["metadata"]


@pytest.mark.long
def test_a_script_that_keeps_raising_fails_with_its_first_traceback_and_an_edit_mends_it(namespace, undisturbed):
    job = namespace.start("raising", "--hurry", "--fault=raise", backoffLimit=3)
    namespace.kubectl("wait", "--for=condition=Failed", "trainingjob/raising", "--timeout=150s")
    status = job.status()
    cause = status["lastFailure"]
    assert (cause["reason"], cause["rank"], cause["exitCode"]) == ("ScriptFailed", 1, 1)
    assert cause["node"] == status["members"][1]["node"]
    assert cause["message"].startswith('Traceback (most recent call last):\n  File "/code/paced.py"')
    assert cause["message"].endswith(f"ValueError: bad row in session {int(status['session'][:4]) - 2}")

    job.patch(args=["--hurry"])
    wait_for(lambda: job.status()["phase"] != "Failed", "the job to go on")
    assert job.finish() == undisturbed
    assert {0 <= count < 2 * EVERY for count in job.redone()} == {True}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"workers": 0}, "spec.workers"),
        ({"workers": "two"}, "spec.workers"),
        ({"image": None}, "spec.image: Required value"),
        ({"script": None}, "give either script or module"),
        ({"module": "train"}, "give either script or module"),
        ({"wokers": 2}, 'unknown field "spec.wokers"'),
        ({"checkpoint": {"every": "often"}}, "spec.checkpoint.every"),
        ({"checkpoint": {"keep": 1}}, "spec.checkpoint.keep"),
        ({"checkpoint": {"url": "s3://bucket"}}, "give either claimName or url"),
        ({"checkpoint": {"path": "a/../../b"}}, "must not contain '..'"),
        ({"name": "n" * 64}, "at most 63 characters"),
    ],
)
def test_the_api_server_rejects_an_invalid_job(shared_namespace, change, words):
    url = f"/apis/rerail.dev/v1alpha1/namespaces/{shared_namespace.name}/trainingjobs?fieldValidation=Strict"
    job = json.dumps(shared_namespace.manifest(**{"name": "invalid", **change}))
    assert words in kubectl("create", "--raw", url, "-f", "-", stdin=job, expect=1)  # past kubectl's own checks


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"checkpoint": {"path": "elsewhere"}}, {"checkpoint": {"claimName": "other"}}]
)
def test_the_api_server_rejects_an_edit_of_what_must_not_change(namespace, change):
    namespace.start("fixed", suspend=True)
    assert "cannot change" in apply(namespace.manifest("fixed", suspend=True, **change), expect=1)

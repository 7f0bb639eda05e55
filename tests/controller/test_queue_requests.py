"""A job's whole loop, against an API server in memory whose webhooks act as Kueue's and Volcano's do."""

import asyncio
import copy
import itertools
from datetime import UTC, datetime

import pytest

from rerail_controller.kubernetes import kueue, provisioner
from rerail_controller.kubernetes.api import Api, ApiError, path
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.kubernetes.pod_reader import read_pod
from rerail_controller.kubernetes.reconciler import Reconciler, Services
from tests.wording import says

QUEUE = "kueue.x-k8s.io/queue-name"
JOB = path("trainingjobs", "team", "job")
CLOSED = (
    'admission webhook "validatepodgroup.volcano.sh" denied the request: '
    "can only submit PodGroup to queue with state `Open`, queue `team` status is `Closed`"
)


class Server(Api):
    """It has one job, and no scheduler."""

    def __init__(self, labels=None, **spec):
        spec = {"image": "image", "script": "a.py", "checkpoint": {"url": "s3://runs"}, **spec}
        self.objects = {path("workloads").rpartition("/")[0]: {"resources": []}, path("priorityclasses"): {"items": []}}
        self.objects[path("limitranges", "team")] = {"items": []}
        self.versions = itertools.count(1)
        self.default_queue, self.knows_the_kind, self.closed, self.forbidden = False, True, False, set()
        metadata = {"name": "job", "namespace": "team", "labels": labels or {}}
        self._post(JOB.rpartition("/")[0], {"metadata": metadata, "spec": spec})
        self.restart_controller()

    def restart_controller(self):
        pods = lambda _: [read_pod(pod) for pod in self.all("pods")]  # noqa: E731
        ignore = lambda _: None  # noqa: E731
        self.loop = Reconciler(
            self.job, Services(self, None, b"key", None, pods, ignore, ignore, ignore, "system", Kit())
        )

    @property
    def job(self):
        return self.objects[JOB]

    def all(self, plural):
        return [manifest for url, manifest in self.objects.items() if url.split("/")[-2] == plural]

    def warnings(self):
        return [(event["reason"], event["message"]) for event in self.all("events") if event["type"] == "Warning"]

    def settle(self):
        async def turns():
            for _ in range(6):
                self.loop.update(copy.deepcopy(self.job))
                for item in self.all("workloads"):
                    self.loop.queue.seen(copy.deepcopy(item))
                await self.loop._turn()
                await asyncio.sleep(0)  # events are written in the background

        asyncio.run(turns())
        return self.job["status"]

    def admit(self):
        (item,) = self.all("workloads")
        since = {"status": "True", "lastTransitionTime": str(datetime.now(UTC))}
        conditions = [since | {"type": kind} for kind in ("QuotaReserved", "Admitted")]
        item["status"] = {"conditions": conditions, "admission": {"podSetAssignments": []}}
        item["metadata"]["resourceVersion"] = str(next(self.versions))

    async def call(self, method, url, body=None, **query):
        if (method, url) in self.forbidden:
            raise ApiError(403, "forbidden")
        if method == "POST":
            return copy.deepcopy(self._post(url, copy.deepcopy(body)))
        if (item := self.objects.get(url.removesuffix("/status"))) is None:
            raise ApiError(404, "not found")
        if method == "DELETE":
            return self.objects.pop(url)
        if method == "PUT":
            item["status"] = body["status"]
        if method == "PATCH":
            item["metadata"]["labels"] |= body.get("metadata", {}).get("labels", {})
            item["spec"] |= body.get("spec", {})
        if method != "GET":
            item["metadata"]["resourceVersion"] = str(next(self.versions))
        return copy.deepcopy(item)

    def _post(self, url, item):
        metadata, version = item["metadata"], str(next(self.versions))
        if url.endswith("/podgroups") and self.closed:  # admission comes before the check that the name is free
            raise ApiError(400, CLOSED)
        if url.endswith("/pods") and self.default_queue:
            self._gate(item)
        if (url := f"{url}/{metadata.get('name', version)}") in self.objects:
            raise ApiError(409, "exists")
        metadata |= {"uid": version, "resourceVersion": version, "generation": 1}
        metadata["creationTimestamp"] = str(datetime.now(UTC))
        return self.objects.setdefault(url, item)

    def _gate(self, pod):
        if not (self.knows_the_kind and QUEUE in self.job["metadata"]["labels"]):
            pod["metadata"]["labels"] |= {QUEUE: "default", "kueue.x-k8s.io/managed": "true"}
            pod["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]

    def gated(self):
        return ["schedulingGates" in pod["spec"] for pod in self.all("pods")]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    for module in (kueue, provisioner):
        monkeypatch.setattr(module, "_RETRY_SECONDS", 0)


def test_without_a_default_queue_a_job_without_the_label_does_not_queue():
    server = Server()
    assert (server.settle()["phase"], server.gated(), server.job["metadata"]["labels"]) == ("Pending", [False] * 2, {})


def test_a_job_without_the_label_joins_the_default_queue_whole():
    server = Server()
    server.default_queue = True
    assert (server.settle()["message"], server.gated()) == ("waiting in the queue default", [])
    assert [workload["spec"]["podSets"][0]["count"] for workload in server.all("workloads")] == [2]
    server.admit()
    assert (server.settle()["phase"], server.gated(), server.warnings()) == ("Pending", [False] * 2, [])


def test_where_kueue_takes_the_pods_all_the_same_they_are_not_counted_twice():
    server = Server()
    server.default_queue, server.knows_the_kind = True, False
    server.settle()
    server.admit()
    assert (server.settle()["phase"], server.gated(), server.all("workloads")) == ("Pending", [True] * 2, [])
    del server.objects[path("pods", "team", server.all("pods")[0]["metadata"]["name"])]
    assert (server.settle()["phase"], server.gated()) == ("Pending", [True] * 2)
    ((reason, message),) = server.warnings()
    assert (reason, "externalFrameworks" in message) == ("QueuedSingly", True)


def test_a_controller_that_may_not_label_the_job_says_once_which_label_it_needs():
    server = Server()
    server.default_queue, server.forbidden = True, {("PATCH", JOB)}
    assert (server.settle()["phase"], server.gated()) == ("Pending", [True] * 2)
    ((_, message),) = server.warnings()
    assert f"{QUEUE}=default" in message


def test_a_job_without_a_priority_class_gets_the_clusters_default_and_a_bad_time_limit_is_told():
    server = Server({QUEUE: "team", "kueue.x-k8s.io/max-exec-time-seconds": "1h"})
    server.objects[path("priorityclasses")]["items"] = [
        {"metadata": {"name": name}, "value": value, "globalDefault": default}
        for name, value, default in [("high", 9, True), ("usual", 5, True), ("low", 1, False)]
    ]
    server.settle()
    (spec,) = (workload["spec"] for workload in server.all("workloads"))
    reference = {"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "usual"}
    assert (spec["priority"], spec["priorityClassRef"]) == (5, reference)
    assert [reason for reason, _ in server.warnings()] == ["NoTimeLimit"]


def test_a_closed_volcano_queue_holds_a_new_job_back_and_lets_one_that_is_in_it_replace_a_pod():
    server = Server(template={"spec": {"schedulerName": "volcano"}})
    server.closed = True
    status = server.settle()
    assert (status["phase"], says(status["message"], f"Volcano queue ... {CLOSED}")) == ("Pending", True)
    server.closed = False
    server.settle()
    server.closed = True
    del server.objects[path("pods", "team", server.all("pods")[0]["metadata"]["name"])]
    assert (server.settle()["message"], len(server.all("pods"))) == ("waiting for pods", 2)

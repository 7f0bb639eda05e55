"""Kueue, gang schedulers and OpenShift cannot run here. These are their kinds, and Kueue's moves, as they publish them.

The schemas hold only the fields that rerail and the tests use, so the API server refuses or drops any other.
"""

import contextlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime

from tests.cluster.kube import Namespace, apply, get, kubectl
from tests.launching import wait_for

KUEUE = "kueue.x-k8s.io/v1beta2"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def listed(key, items):
    return {"type": "array", "items": items, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def definition(version, kind, plural, schema=ANYTHING, scope="Namespaced"):
    group, _, name = version.partition("/")
    served = {"name": name, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    served |= {"subresources": {"status": {}}}
    annotations = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]},
    }


_CONDITION = record(
    *("type", "status", "reason", "message", "lastTransitionTime"),
    type=TEXT,
    status=TEXT | {"enum": ["True", "False", "Unknown"]},
    reason=TEXT | {"pattern": "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"},
    message=TEXT,
    lastTransitionTime=TEXT | {"format": "date-time"},
    observedGeneration=NUMBER,
)
_WORKLOAD = record(
    spec=record(
        queueName=TEXT,
        priority=NUMBER,
        maximumExecutionTimeSeconds=NUMBER | {"minimum": 1},
        priorityClassRef=record("group", "kind", "name", group=TEXT, kind=TEXT, name=TEXT),
        podSets=listed("name", record("name", "template", name=TEXT, count=NUMBER, template=ANYTHING)),
    ),
    status=record(
        conditions=listed("type", _CONDITION),
        admission=ANYTHING,
        accumulatedPastExecutionTimeSeconds=NUMBER,
        admissionChecks={"type": "array", "items": ANYTHING},
    ),
)
KUEUE_KINDS = (
    definition(KUEUE, "Workload", "workloads", _WORKLOAD),
    definition(KUEUE, "ResourceFlavor", "resourceflavors", scope="Cluster"),
    definition(KUEUE, "WorkloadPriorityClass", "workloadpriorityclasses", scope="Cluster"),
)
GANG_KINDS = (
    definition(
        "scheduling.volcano.sh/v1beta1",
        "PodGroup",
        "podgroups",
        record(spec=record(minMember=NUMBER, queue=TEXT, priorityClassName=TEXT)),
    ),
    definition("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups", record(spec=record(minMember=NUMBER))),
)
OPENSHIFT_KINDS = (
    definition("security.openshift.io/v1", "SecurityContextConstraints", "securitycontextconstraints", scope="Cluster"),
)


@contextlib.contextmanager
def installed(kinds):
    names = [f"crd/{kind['metadata']['name']}" for kind in kinds]
    kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": kinds}))
    try:  # `create` has failed on a cluster that has the real thing, which must not be deleted
        kubectl("wait", "--for=condition=Established", *names)
        yield
    finally:
        kubectl("delete", *names)


@contextlib.contextmanager
def closed_volcano_queue(namespace):
    """Volcano's webhook refuses each new PodGroup, in these words."""
    words = "can only submit PodGroup to queue with state `Open`, queue `team` status is `Closed`"
    rule = {"apiGroups": ["scheduling.volcano.sh"], "apiVersions": ["*"], "resources": ["podgroups"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE"]}]},
        "validations": [{"expression": "false", "message": words}],
    }
    name = f"{namespace.name}-closed"
    binding = {"policyName": name, "validationActions": ["Deny"]}
    kinds = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    apply(*({**common, "kind": kind, "spec": spec} for kind, spec in kinds.items()))
    try:
        trial = json.dumps(namespace.object("PodGroup", "trial", "scheduling.volcano.sh/v1beta1", spec={}))
        create = ("create", "--dry-run=server", "--validate=false", "-f", "-")
        wait_for(lambda: words in kubectl(*create, stdin=trial, expect=None), "the queue to close", 30)
        yield
    finally:
        kubectl("delete", ",".join(kinds), name)


@dataclass
class Kueue:
    """What Kueue's scheduler does to the namespace's only Workload, and its webhook to pods."""

    namespace: Namespace

    def add(self, kind, name, **fields):
        apply({"apiVersion": KUEUE, "kind": kind, "metadata": {"name": name}, **fields})

    def workloads(self):
        return get("-n", self.namespace.name, "workloads.kueue.x-k8s.io")["items"]

    def workload(self):
        (item,) = wait_for(self.workloads, "a Workload", 30)
        return item

    def conditions(self):
        found = self.workload().get("status", {}).get("conditions", [])
        return {condition["type"]: (condition["status"], condition["reason"]) for condition in found}

    def take_into_default_queue(self, pod):
        """The webhook labels a new pod so, unless its job names a queue. Its gate cannot be added afterwards."""
        labels = ("kueue.x-k8s.io/managed=true", "kueue.x-k8s.io/queue-name=default")
        self.namespace.kubectl("label", "pod", pod["metadata"]["name"], *labels)

    def refuse(self, message):
        self._apply([("QuotaReserved", False, "Pending", message)])

    def admit(self, flavor, check=None):
        (pods,) = self.workload()["spec"]["podSets"]
        assignment = {"name": pods["name"], "count": pods["count"], "flavors": {"cpu": flavor}}
        ready = not check or check["state"] == "Ready"
        conditions = [("QuotaReserved", True, "QuotaReserved", ""), ("Evicted", False, "QuotaReserved", "")]
        self._apply(
            [*conditions, ("Admitted", ready, "Admitted" if ready else "NoChecks", "")],
            admission={"clusterQueue": "all", "podSetAssignments": [assignment]},
            admissionChecks=[check] if check else [],
        )

    def evict(self, reason, message):
        """The quota stays reserved until the job's own controller gives it up."""
        status = self.workload()["status"]
        kept = [("QuotaReserved", True, "QuotaReserved", ""), ("Admitted", True, "Admitted", "")]
        self._apply([*kept, ("Evicted", True, reason, message)], admission=status["admission"])

    def _apply(self, conditions, **status):
        status["conditions"] = [
            {"type": kind, "status": str(true), "reason": reason, "message": message}
            | {"lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
            for kind, true, reason, message in conditions
        ]
        item = self.namespace.object("Workload", self.workload()["metadata"]["name"], KUEUE, status=status)
        options = ("--server-side", "--subresource=status", "--force-conflicts", "--field-manager=kueue-admission")
        kubectl("apply", *options, "-f", "-", stdin=json.dumps(item))

"""Reading a Kubernetes pod as a decision needs it."""

import re
from datetime import datetime

from rerail.protocol import AGENT_PORT
from rerail_controller.kubernetes import kits, workloads
from rerail_controller.kubernetes.manifests import (
    CONTAINER,
    FOLLOWS_ANNOTATION,
    RANK_LABEL,
    REVISION_LABEL,
    Object,
    names_a_group,
)
from rerail_controller.model import Ending, Pod


def read_pod(item: Object) -> Pod:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    labels = metadata.get("labels", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    state = _state_of(CONTAINER, status.get("containerStatuses", []))
    container: Object = next((entry for entry in spec["containers"] if entry["name"] == CONTAINER), {})
    limits = container.get("resources", {}).get("limits", {})
    scheduling = conditions.get("PodScheduled", {})
    placed = scheduling.get("lastTransitionTime") or metadata["creationTimestamp"]
    ended = _ending(status, state, disrupted=conditions.get("DisruptionTarget", {}).get("status") == "True")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        created=datetime.fromisoformat(metadata["creationTimestamp"]),
        revision=labels.get(REVISION_LABEL, ""),
        node=spec.get("nodeName"),
        host=status.get("podIP") if "running" in state and not ended else None,
        agent_port=AGENT_PORT,
        rank_label=int(labels[RANK_LABEL]) if labels.get(RANK_LABEL, "").isdecimal() else None,
        ready=conditions.get("Ready", {}).get("status") == "True",
        started=_running_since(state),
        copying_since=_running_since(_state_of(kits.CONTAINER, status.get("initContainerStatuses", []))),
        probed=conditions.get("ContainersReady", {}).get("status") == "True",
        waiting=None if ended else _reason(scheduling) if scheduling.get("status") == "False" else _waiting(status),
        unschedulable=scheduling.get("status") == "False" and scheduling.get("reason") != "SchedulingGated",
        room_coming=bool(status.get("nominatedNodeName")),
        unclaimed_since=datetime.fromisoformat(placed) if "nodeName" in spec and "startTime" not in status else None,
        follows=FOLLOWS_ANNOTATION in metadata.get("annotations", {}),
        grouped=names_a_group(metadata),
        queue=labels.get(workloads.QUEUE_LABEL) if workloads.MANAGED_LABEL in labels else None,
        of_queued_job=workloads.QUEUED_ANNOTATION in metadata.get("annotations", {}),
        deadline=datetime.fromisoformat(metadata["deletionTimestamp"]) if "deletionTimestamp" in metadata else None,
        forced=metadata.get("deletionGracePeriodSeconds") == 0,
        ended=ended,
        lingering=bool(ended) and status.get("phase") == "Running",
        cpu_limit=limits.get("cpu"),
        memory_limit=limits.get("memory"),
    )


def _state_of(name: str, containers: list[Object]) -> Object:
    return next((container["state"] for container in containers if container["name"] == name), {})


def _running_since(state: Object) -> datetime | None:
    started = state.get("running", {}).get("startedAt")
    return datetime.fromisoformat(started) if started else None


def _reason(holder: Object) -> str:
    return ": ".join(filter(None, (holder.get("reason"), holder.get("message"))))[:1000]


def _containers(status: Object) -> list[Object]:
    return [
        container["state"]
        for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", []))
    ]


def _waiting(status: Object) -> str | None:
    return next((_reason(state["waiting"]) for state in _containers(status) if "waiting" in state), None)


def _ending(status: Object, state: Object, *, disrupted: bool) -> Ending | None:
    if "terminated" not in state and status.get("phase") not in ("Failed", "Succeeded"):
        return None
    if status.get("reason"):  # the kubelet's own doing: an eviction, a shutdown or a refusal
        own_limit = re.search(r"exceed\w+ (the|its) [\w ]*limit", message := status.get("message", ""))
        return Ending(status["reason"], message, disrupted=not own_limit)
    failed = (
        container["terminated"] for container in _containers(status) if container.get("terminated", {}).get("exitCode")
    )
    how: Object = state.get("terminated") or next(failed, {})
    return Ending(how.get("reason", "Unknown"), how.get("message", ""), how.get("exitCode"), disrupted)

"""A short-lived pod that sees a job's run directory as its workers do, also after they are gone."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

from rerail.errors import RerailError
from rerail.protocol import SETTINGS_VARIABLE, TOKEN_VARIABLE
from rerail_cli.cluster.connection import Cluster, StoredJob
from rerail_controller.kubernetes import manifests
from rerail_controller.kubernetes.api import ApiError, Object
from rerail_controller.kubernetes.pod_reader import read_pod

_START_SECONDS = 300
_LIFE_SECONDS = 12 * 3600
"""After which it ends by itself, if the command that made it was killed."""
_HOPELESS = ("ErrImage", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")


def _manifest(job: StoredJob, one_node: bool) -> Object:
    """A worker's pod, with its identity and credentials, but not its code, resources or other containers."""
    pod = manifests.pod(job.owner, f"{job.owner.name[:47].rstrip('.-')}-helper-{secrets.token_hex(3)}")
    metadata, spec = pod["metadata"], pod["spec"]
    metadata["ownerReferences"][0]["controller"] = False
    del metadata["labels"][manifests.JOB_LABEL]  # the UID's label stays, and keeps the workers on this pod's node
    (container,) = spec["containers"] = [it for it in spec["containers"] if it["name"] == manifests.CONTAINER]
    container["command"] = ["python", "-c", f"import time; time.sleep({_LIFE_SECONDS})"]
    container["env"] = [it for it in container["env"] if it["name"] not in (SETTINGS_VARIABLE, TOKEN_VARIABLE)]
    container["resources"] = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
    for holder, key in ((spec, "volumes"), (container, "volumeMounts")):
        holder[key] = [it for it in holder[key] if it["name"] != manifests.CODE_VOLUME]
    for key in ("ports", "workingDir", "readinessProbe", "livenessProbe", "startupProbe", "lifecycle"):
        container.pop(key, None)
    for key in ("initContainers", "affinity", "topologySpreadConstraints", "schedulerName", "resourceClaims"):
        spec.pop(key, None)
    manifests.place(job.owner, spec, (), one_node)
    return pod | {"spec": spec | {"terminationGracePeriodSeconds": 0}}


async def _needs_one_node(cluster: Cluster, job: StoredJob) -> bool:
    name = job.owner.spec.checkpoint.claim_name
    claim = name and await cluster.api.call("GET", cluster.path("persistentvolumeclaims", name))
    return bool(claim and claim["spec"]["accessModes"] == ["ReadWriteOnce"])


@contextlib.asynccontextmanager
async def helper_pod(cluster: Cluster, job: StoredJob) -> AsyncIterator[Callable[..., AsyncIterator[bytes]]]:
    """Yields a function that runs a Python module in the pod, with arguments, and yields its output."""
    item = await cluster.api.call("POST", cluster.path("pods"), _manifest(job, await _needs_one_node(cluster, job)))
    url = cluster.path("pods", item["metadata"]["name"])
    try:
        deadline = asyncio.get_running_loop().time() + _START_SECONDS
        while not (pod := read_pod(await cluster.api.call("GET", url))).host:
            if pod.ended or (pod.waiting or "").startswith(_HOPELESS) or asyncio.get_running_loop().time() > deadline:
                cause = f"{pod.ended.reason} {pod.ended.message}" if pod.ended else pod.waiting
                raise RerailError(f"cannot start a pod to reach the run directory: {cause}")
            await asyncio.sleep(0.2)
        yield lambda *words: cluster.api.execute(url, manifests.CONTAINER, ["python", "-P", "-m", *words])
    finally:
        with contextlib.suppress(ApiError):
            await cluster.api.delete(url, item["metadata"]["uid"])

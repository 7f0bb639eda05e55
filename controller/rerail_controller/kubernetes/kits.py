"""The image that a pod gets rerail from, which is the controller's own."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass
from typing import Self

from rerail import kit
from rerail_controller.kubernetes.api import Api, ApiError, Object, path

VOLUME, CONTAINER = "rerail-kit", "rerail"
_NOTE = "rerail-kit"
_RETRY_SECONDS = 30


@dataclass(frozen=True)
class Kit:
    """The image that brings rerail into a pod. By default it is the one that `k8s/` installs."""

    image: str = "rerail-controller:dev"
    pull_policy: str = "IfNotPresent"
    release: str | None = None
    """The release of rerail that the image must hold, or None for any."""

    @classmethod
    async def of_controller(cls, api: Api, namespace: str) -> Self:
        """The kit of this process's own pod, so that whatever chooses the controller's image chooses the kit's."""
        pod = await api.call("GET", path("pods", namespace, socket.gethostname()))
        own = next(container for container in pod["spec"]["containers"] if container["name"] == "controller")
        image, policy = own["image"], own["imagePullPolicy"]
        pulled = {status["name"]: status.get("imageID", "") for status in pod["status"].get("containerStatuses", [])}
        if policy == "Always" and "@" in (exact := pulled.get(own["name"], "")):
            image = exact.rpartition("://")[2]  # each pod pulls it, and its tag may have moved on by then
        return cls(image, policy, kit.release())

    @classmethod
    async def noted(cls, api: Api, namespace: str) -> Self:
        """The one that the controller has noted in a namespace, if it has."""
        try:
            note = await api.call("GET", path("configmaps", namespace, _NOTE))
        except ApiError as error:
            if error.status in (403, 404):
                return cls()
            raise
        return cls(note["data"]["image"], note["data"]["pullPolicy"])

    async def note(self, api: Api, namespace: str) -> None:
        """For the command line's helper pods, whose user may not see the controller. It tries until it succeeds."""
        body = {"metadata": {"name": _NOTE}, "data": {"image": self.image, "pullPolicy": self.pull_policy}}
        while True:
            with contextlib.suppress(ApiError):
                if not await api.create(path("configmaps", namespace), body):
                    await api.call("PUT", path("configmaps", namespace, _NOTE), body)
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def container(self, url: str | None, resources: Object) -> Object:
        """The init container. `url` is the job's object store, and `resources` are the trainer's.

        With the trainer's resources it satisfies the same quotas, and changes neither the pod's size nor its class.
        """
        parts = ["agent", *([url.partition(":")[0]] if url else [])]
        return {
            "name": CONTAINER,
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "command": ["python", "-m", "rerail.kit", *parts, *([f"--release={self.release}"] if self.release else [])],
            "resources": common_resources(resources),
            "volumeMounts": [{"name": VOLUME, "mountPath": kit.FOLDER}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        }


def common_resources(resources: Object) -> Object:
    """A container's requests and limits, without its devices."""
    return {
        kind: {name: amount for name, amount in amounts.items() if name in ("cpu", "memory", "ephemeral-storage")}
        for kind, amounts in resources.items()
        if kind in ("requests", "limits")
    }

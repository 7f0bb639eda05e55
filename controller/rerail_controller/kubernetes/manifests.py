"""The objects that a job owns, built without I/O."""

import contextlib
import copy
import math
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rerail import kit
from rerail.errors import RerailError
from rerail.protocol import AGENT_PORT, SETTINGS_VARIABLE, TOKEN_VARIABLE, Settings
from rerail_controller.kubernetes import gpus, kits
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.spec import GROUP, KIND, VERSION, JobSpec

Object = dict[str, Any]

JOB_LABEL, RANK_LABEL, UID_LABEL, REVISION_LABEL = (
    f"{GROUP}/{name}" for name in ("job", "rank", "job-uid", "revision")
)
FOLLOWS_ANNOTATION = f"{GROUP}/follows-other-pods"
COSCHEDULING_LABEL, VOLCANO_ANNOTATION = "scheduling.x-k8s.io/pod-group", "scheduling.k8s.io/group-name"
CONTAINER = "trainer"
CHECKPOINTS, CODE, CODE_VOLUME = "/checkpoints", "/code", "rerail-code"
FOLDER_SEPARATOR = ".."
"""Stands for `/` in a ConfigMap's key, which cannot hold one."""

HOME = "/home/rerail"
MOUNTS = {kits.VOLUME: kit.FOLDER, "rerail-tmp": "/tmp", "rerail-home": HOME, CODE_VOLUME: CODE}
"""Volumes that a template's other containers may mount too."""
_SHARED_VOLUMES = {"azureFile", "cephfs", "glusterfs", "nfs", "persistentVolumeClaim"}
_USER = 1000
_MODEST_REQUESTS = {"cpu": "100m", "memory": "512Mi"}
_DEFAULT_GRACE_SECONDS = 30
_MESH_PORT = 15008


@dataclass(frozen=True)
class Owner:
    """The job that the objects made here belong to."""

    namespace: str
    name: str
    uid: str
    spec: JobSpec
    kit: Kit = field(default_factory=Kit)
    edited_at: int | None = None
    """The generation that began the spec's revision, unless the job has had no other."""

    @classmethod
    def of(cls, item: Object, kit: Kit | None = None) -> Self:
        """From a TrainingJob as the API server has it. An invalid spec raises `ValidationError`."""
        metadata, spec = item["metadata"], JobSpec.model_validate(item.get("spec"))
        revision, _, since = (item.get("status") or {}).get("edition", "").partition(".")
        if revision and revision != spec.revision():
            since = metadata["generation"]
        return cls(
            metadata["namespace"], metadata["name"], metadata["uid"], spec, kit or Kit(), int(since) if since else None
        )

    @property
    def edition(self) -> str:
        """A name for the spec since its last edit. One that comes back has another, and so takes the code anew."""
        return self.spec.revision() + (f".{self.edited_at}" if self.edited_at else "")

    @property
    def revision(self) -> str:
        """A name for what the pods are made from: the edition, and after the dash the controller's release."""
        strict = "d" if self.spec.deterministic else ""  # the spec's revision leaves it out, as stored jobs need
        return f"{self.edition}{strict}-{self.kit.release}"

    def has_spec_of(self, revision: str) -> bool:
        """Whether a pod of that revision was made from this spec, under any release."""
        return revision.startswith(self.spec.revision())

    @property
    def run_path(self) -> str:
        own = f"_{self.uid[:8]}" if self.spec.checkpoint.fresh else ""  # no job's name has a `_`
        return posixpath.normpath(self.spec.checkpoint.path or f"{self.namespace}/{self.name}{own}")

    @property
    def run_directory(self) -> str:
        """The run directory's path or URL, as a pod sees it."""
        return f"{(self.spec.checkpoint.url or CHECKPOINTS).rstrip('/')}/{self.run_path}".removesuffix("/.")

    @property
    def export(self) -> str:
        claim, path = self.spec.checkpoint.claim_name, posixpath.normpath(f"{self.run_path}/export")
        return f"pvc://{claim}/{path}" if claim else f"{self.run_directory}/export"

    def child(self, suffix: str) -> str:
        """A name for one of the job's objects. It has the UID, so that a later job of the same name shares nothing."""
        return f"{self.name}-{self.uid[:8]}-{suffix}"

    @property
    def group_name(self) -> str:
        """The name of the job's Workload and of its PodGroup. It is short enough for a label."""
        return f"{self.name[:54].rstrip('.-')}-{self.uid[:8]}"

    @property
    def code_name(self) -> str:
        return self.child(f"code-{self.edition}")

    def metadata(self, name: str) -> Object:
        reference = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "name": self.name,
            "uid": self.uid,
            "controller": True,
        }
        labels = {JOB_LABEL: self.name, UID_LABEL: self.uid}
        return {"name": name, "namespace": self.namespace, "labels": labels, "ownerReferences": [reference]}


def secret(owner: Owner, token: str) -> Object:
    return {"metadata": owner.metadata(owner.child("token")), "immutable": True, "stringData": {"token": token}}


def code_copy(owner: Owner, source: Object) -> Object:
    content: Object = {key: source[key] for key in ("data", "binaryData") if key in source}
    return {"metadata": owner.metadata(owner.code_name), "immutable": True, **content}


def network_policy(owner: Owner, controller_namespace: str) -> Object:
    """Under NCCL, TensorFlow's port has no authentication, so only the job's own pods may reach anything but the agent.

    Istio's ambient mode tunnels every port through one. That leads to TensorFlow too, so only rerail's pods may use it.
    """
    names = {"key": "app.kubernetes.io/name", "operator": "In", "values": ["rerail-controller", "rerail-prometheus"]}
    system = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": controller_namespace}},
        "podSelector": {"matchExpressions": [names]},
    }
    own = {"matchLabels": {UID_LABEL: owner.uid}}
    ingress = [
        {"from": [{"podSelector": own}]},
        {"ports": [{"port": AGENT_PORT}]},
        {"from": [system], "ports": [{"port": _MESH_PORT}]},
    ]
    return {"metadata": owner.metadata(owner.child("workers")), "spec": {"podSelector": own, "ingress": ingress}}


@contextlib.contextmanager
def shape_errors() -> Iterator[None]:
    """Turns errors from reading a malformed template into a `RerailError`. The API server does not check its shape."""
    try:
        yield
    except (AttributeError, TypeError, ValueError, KeyError) as error:
        raise RerailError(f"the template is not shaped like a pod template ({error})") from None


def object_name(name: str) -> str:
    """Returns a name from the template once it is known to be valid, and so safe as a part of a URL."""
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", name):
        raise RerailError(f"{name!r} cannot be the name of a Kubernetes object")
    return name


def names_a_group(metadata: Object) -> bool:
    return COSCHEDULING_LABEL in metadata.get("labels", {}) or VOLCANO_ANNOTATION in metadata.get("annotations", {})


def pod(
    owner: Owner,
    name: str,
    *,
    code_keys: Sequence[str] = (),
    avoid: Collection[str] = (),
    one_node: bool = False,
    assigned_ids: bool = False,
    sized: bool = True,
) -> Object:
    """A worker's pod. The template's own choices win, except for what makes the container a rerail worker.

    `assigned_ids` leaves the user and the group to the cluster. Unless the cluster has the pod `sized`, one that asks
    for no CPU and no memory gets modest requests, so that it is not the first to be starved or evicted.
    """
    template = copy.deepcopy(owner.spec.template)
    metadata, own = template.setdefault("metadata", {}), owner.metadata(name)
    labels = metadata.get("labels", {}) | own["labels"] | {REVISION_LABEL: owner.revision}
    annotations = {"kubectl.kubernetes.io/default-container": CONTAINER} | metadata.get("annotations", {})

    spec = template.setdefault("spec", {})
    container = trainer_of(spec)
    for name in (other.get("name") for other in spec["containers"] if other is not container and "image" not in other):
        raise RerailError(f"the template's container `{name}` has no image: call the worker's own `{CONTAINER}`")
    spec["restartPolicy"] = "Never"
    spec.setdefault("automountServiceAccountToken", "serviceAccountName" in spec)
    spec.setdefault("enableServiceLinks", False)
    spec.setdefault("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS)
    resources = container.setdefault("resources", {})
    asked = {*resources.get("requests", {}), *resources.get("limits", {})} & _MODEST_REQUESTS.keys()
    if not (sized or asked or "resources" in spec):
        resources["requests"] = resources.get("requests", {}) | _MODEST_REQUESTS
    _make_worker(owner, spec, container)
    unpacker = owner.kit.container(owner.spec.checkpoint.url, resources)
    spec["initContainers"] = [unpacker, *spec.get("initContainers", [])]
    _mount(owner, spec, container, code_keys)
    _restrict(spec, container, assigned_ids)
    place(owner, spec, avoid, one_node)
    return {"metadata": own | {"labels": labels, "annotations": annotations}, "spec": spec}


def trainer_of(spec: Object) -> Object:
    """The pod's container `trainer`, which is added if it has none."""
    containers: list[Object] = spec.setdefault("containers", [])
    if not any(container.get("name") == CONTAINER for container in containers):
        containers.insert(0, {"name": CONTAINER})
    return next(container for container in containers if container.get("name") == CONTAINER)


def _make_worker(owner: Owner, spec: Object, container: Object) -> None:
    from kubernetes.utils import parse_quantity  # here, since its import takes half a second

    job = owner.spec
    for key in ("command", "args"):
        if key in container:
            raise RerailError(
                f"the template's container `{CONTAINER}` sets `{key}`: use the job's script and args instead"
            )
    resources = container.get("resources", {})
    limits = resources.get("requests", {}) | resources.get("limits", {})
    settings = Settings(
        directory=owner.run_directory,
        script=job.script and posixpath.join(CODE if job.code else "", job.script),
        module=job.module,
        module_path=CODE if job.code else None,
        args=tuple(job.args),
        seed=job.seed,
        deterministic=job.deterministic,
        exchange=job.exchange,
        per_replica=job.per_replica,
        slices=job.slices,
        shared=tuple(_shared_folders(job, spec, container)),
        gpu=gpus.need(job, gpus.Request.of(spec, container)),
        every=job.checkpoint.every,
        retention=job.checkpoint.retention(),
        threads=max(1, math.ceil(parse_quantity(limits.get("cpu", 1)))),
        standby=job.standby,
        heal=job.heal,
        understudy=job.understudy,
        take_over=job.take_over,
        grace_seconds=spec["terminationGracePeriodSeconds"],
        work_in_files="workingDir" not in container,
        job=f"{owner.namespace}/{owner.name}",
        volume=job.checkpoint.claim_name and f"the claim {job.checkpoint.claim_name}",
    )
    container["image"], container["command"] = job.image, [kit.START, "rerail.agent"]
    container["env"] = [
        *(
            []
            if any(variable.get("name") == "HOME" for variable in container.get("env", []))
            else [{"name": "HOME", "value": HOME}]
        ),
        *container.get("env", []),
        # Kubernetes would expand $(NAME) in the script's arguments.
        {"name": SETTINGS_VARIABLE, "value": settings.to_json(without_none=True).replace("$", "\\u0024")},
        {"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": owner.child("token"), "key": "token"}}},
    ]
    container["ports"] = [*container.get("ports", []), {"name": "metrics", "containerPort": AGENT_PORT}]
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    probe = {"httpGet": {"path": "/healthz", "port": "metrics"}, "periodSeconds": 5, "timeoutSeconds": 5}
    container.setdefault("readinessProbe", probe)


def _shared_folders(job: JobSpec, spec: Object, container: Object) -> Iterator[str]:
    """Where the volumes are mounted that every pod sees alike."""
    names = {volume.get("name") for volume in spec.get("volumes", []) if _SHARED_VOLUMES & volume.keys()}
    yield from (
        mount["mountPath"]
        for mount in container.get("volumeMounts", [])
        if mount.get("name") in names and "subPathExpr" not in mount
    )
    yield from [CHECKPOINTS] if job.checkpoint.claim_name else []


def _mount(owner: Owner, spec: Object, container: Object, code_keys: Sequence[str]) -> None:
    wanted: list[tuple[str, str, Object]] = [
        (name, where, {"emptyDir": {}}) for name, where in MOUNTS.items() if where != CODE
    ]
    if owner.spec.exchange == "nccl":  # NCCL needs more than a container's 64 MB. What it uses counts as memory.
        wanted.append(("rerail-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}))
    if claim := owner.spec.checkpoint.claim_name:
        wanted.append(("rerail-checkpoints", CHECKPOINTS, {"persistentVolumeClaim": {"claimName": claim}}))
    if owner.spec.code:
        items = [{"key": key, "path": key.replace(FOLDER_SEPARATOR, "/")} for key in code_keys]
        wanted.append((CODE_VOLUME, CODE, {"configMap": {"name": owner.code_name, "items": items}}))
    mounts = container.setdefault("volumeMounts", [])
    for name, where, source in wanted:
        if where == CHECKPOINTS and (own := _volume_of_claim(spec, claim or "")):
            name = own
        else:
            spec.setdefault("volumes", []).append({"name": name, **source})
        if not any(mount.get("mountPath") == where for mount in mounts):
            mounts.append({"name": name, "mountPath": where})
        elif where in (CHECKPOINTS, CODE):
            raise RerailError(f"the template mounts a volume at {where}, which rerail needs: choose another path")


def _volume_of_claim(spec: Object, claim: str) -> str | None:
    """The name of the template's volume for this claim, which is made writable.
    A second such volume would keep the pod from starting."""
    for volume in spec.get("volumes", []):
        if (source := volume.get("persistentVolumeClaim") or {}).get("claimName") == claim:
            containers = [*spec.get("containers", []), *spec.get("initContainers", [])]
            mounts = [
                volume_mount
                for container in containers
                for volume_mount in container.get("volumeMounts", [])
                if volume_mount["name"] == volume["name"]
            ]
            for mount in mounts if source.pop("readOnly", False) else ():
                mount["readOnly"] = True
            return str(volume["name"])
    return None


def _restrict(spec: Object, container: Object, assigned_ids: bool) -> None:
    """Adds the defaults that pass the `restricted` Pod Security level."""
    whole, own = spec.setdefault("securityContext", {}), container.setdefault("securityContext", {})
    if not assigned_ids:
        whole.setdefault("runAsUser", _USER)
        whole.setdefault("fsGroup", _USER)
    whole.setdefault("runAsNonRoot", 0 not in (own.get("runAsUser"), whole.get("runAsUser")))
    whole.setdefault("fsGroupChangePolicy", "OnRootMismatch")
    whole.setdefault("seccompProfile", {"type": "RuntimeDefault"})
    own.setdefault("allowPrivilegeEscalation", bool(own.get("privileged")))
    own.setdefault("readOnlyRootFilesystem", True)
    own.setdefault("capabilities", {"drop": ["ALL"]})


def place(owner: Owner, spec: Object, avoid: Collection[str], one_node: bool) -> None:
    """Keeping off the nodes in `avoid` is only a preference: they may be back, and Karpenter would ignore the pod.

    The template's own preferences must not outweigh it. A node that has just lost its pods is the emptiest, so a wish
    to spread the pods out would lead straight to it.
    """
    required, preferred = (
        f"{strength}DuringSchedulingIgnoredDuringExecution" for strength in ("required", "preferred")
    )
    if avoid:
        terms = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {}).setdefault(preferred, [])
        terms.append({"weight": 100, "preference": {}})
        for term in terms:
            term["preference"].setdefault("matchFields", []).extend(
                {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(avoid)
            )
        if spread := spec.get("topologySpreadConstraints"):
            spread[:] = [constraint for constraint in spread if constraint.get("whenUnsatisfiable") != "ScheduleAnyway"]
    if one_node:
        together = {"labelSelector": {"matchLabels": {UID_LABEL: owner.uid}}, "topologyKey": "kubernetes.io/hostname"}
        spec.setdefault("affinity", {}).setdefault("podAffinity", {}).setdefault(required, []).append(together)

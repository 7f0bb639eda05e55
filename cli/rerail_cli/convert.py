"""`rerail convert`: a Kubeflow TFJob as a TrainingJob."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from rerail.errors import RerailError
from rerail_cli import documents, gpu_split, images, names
from rerail_cli.output import Json, print_json, say
from rerail_controller.kubernetes import gpus
from rerail_controller.kubernetes.manifests import CHECKPOINTS, CONTAINER, Object

_ROLES = ("chief", "master", "worker")
_CARRIED = ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")
_STAMPED = ("kubectl.kubernetes.io/last-applied-configuration",)
_PYTHON = r"(.*/)?python[0-9.]*"
_UNNAMED_CLAIM = "training"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def convert(
    file: Annotated[Path, typer.Argument(metavar="TFJOB.yaml", help="A file, or - for stdin.", allow_dash=True)],
    claim: Annotated[str | None, typer.Option(help="The checkpoints' claim.", show_default="the TFJob's")] = None,
    entrypoint: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND", help="The image's ENTRYPOINT, if there is no `command` and no tool to read it."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a TFJob of Chief and Worker replicas as a TrainingJob, and name what cannot be carried over."""
    objects, notes = documents.read(file), []
    if not any(document.get("kind") == "TFJob" for document in objects):
        raise RerailError(
            f"{file} holds no TFJob, only {', '.join(repr(document.get('kind')) for document in objects[:9])}"
        )
    for index, item in enumerate(objects):
        if item.get("kind") == "TFJob":
            conversion = _Conversion(item, claim, entrypoint)
            try:
                objects[index] = conversion.run()
            except RerailError as error:
                raise RerailError(f"cannot convert {conversion.name}: {error}") from None
            except (AttributeError, TypeError, LookupError, ValueError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise RerailError(f"{conversion.name} in {file} is not shaped like a TFJob: {cause}") from None
            notes += [f"{conversion.name}: {note}" for note in conversion.notes]
        else:
            names.check(item)
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        documents.write(objects)
    for note in notes:
        say(f"warning: {note}", "yellow")
    say("the script and its image run as they are")


class _Conversion:
    """Turns one TFJob into a TrainingJob, and notes what is lost."""

    def __init__(self, tfjob: Object, claim: str | None, entrypoint: str | None) -> None:
        self._tfjob, self._claim, self._entrypoint = tfjob, claim, entrypoint
        self.name = "a TFJob"
        self.notes: list[str] = []

    def run(self) -> Object:
        metadata = self._metadata()
        old = dict(self._tfjob["spec"])
        replicas, template = self._replicas(old.pop("tfReplicaSpecs"))
        pod, container = template["spec"], _main_container(template["spec"])
        workers = self._workers(replicas, pod, container)
        spec = {"workers": workers, "image": container["image"], **self._entry(container)}
        spec["checkpoint"] = {"claimName": self._claim_name(pod, container)}
        policies = {**old.pop("runPolicy", {}), **old}
        self._scheduling(policies.pop("schedulingPolicy", None) or {}, template)
        spec |= self._policies(policies)
        self._tidy(pod, container)
        return documents.training_job(metadata, spec | {"template": template})

    def _metadata(self) -> Object:
        old = self._tfjob["metadata"]
        if not (old.get("name") or old.get("generateName")):
            raise RerailError("it has no metadata.name")
        self.name = str(old.get("name") or old["generateName"].rstrip("-."))
        if "name" not in old:
            self.notes.append("generateName became the name, because a job's name picks the run that it resumes")
        annotations = {key: value for key, value in (old.get("annotations") or {}).items() if key not in _STAMPED}
        kept = {"namespace": old.get("namespace"), "labels": old.get("labels"), "annotations": annotations}
        return {"name": self.name, **{key: value for key, value in kept.items() if value}}

    def _replicas(self, specs: Object) -> tuple[list[tuple[int, Object]], Object]:
        """Each training role's count and pod, and the template for all."""
        counts = {role: int(1 if spec.get("replicas") is None else spec["replicas"]) for role, spec in specs.items()}
        for role in (role for role in specs if role.lower() not in _ROLES and counts[role]):
            if role.lower() == "ps":
                raise RerailError("it has parameter servers, and rerail trains by all-reduce: remove the PS replicas")
            self.notes.append(f"the {role} replicas are left out: pass validation_data to fit instead")
        training = [role for role in specs if role.lower() in _ROLES and counts[role]]
        if not training:
            raise RerailError("it has no Chief or Worker replicas")
        used = max(training, key=lambda role: role.lower() == "worker")
        for role in training:
            if differing := _differences(specs[role]["template"], specs[used]["template"]):
                self.notes.append(
                    f"all ranks use the {used}'s template, so the {role}'s {', '.join(differing)} is lost"
                )
        if policies := sorted({specs[role].get("restartPolicy") for role in training} - {None, "OnFailure"}):
            self.notes.append(
                f"restartPolicy {', '.join(policies)} is left out: every failure is retried, to backoffLimit"
            )
        return [(counts[role], specs[role]["template"]["spec"]) for role in training], specs[used]["template"]

    def _workers(self, replicas: list[tuple[int, Object]], pod: Object, container: Object) -> int:
        """The number of workers: one for each GPU, or for each pod without any. The pod is cut down to one GPU."""
        pods, request = sum(count for count, _ in replicas), gpus.Request.of(pod, container)
        if request.claimed:
            self.notes.append("its resource claim must give a pod one GPU: if it is for something else, add gpu: false")
        if not request.count:
            return pods
        workers = sum(
            count * max(1, gpus.Request.of(role_pod, _main_container(role_pod)).count) for count, role_pod in replicas
        )
        if request.count > 1:
            changes = ", ".join(gpu_split.split(pod, container))
            self.notes.append(f"each pod of {request.count} GPUs became {request.count} workers ({changes})")
        if workers > pods:
            self.notes.append(
                f"there are {workers} workers in place of {pods} pods: a batch size that the script takes from "
                "num_replicas_in_sync stays, and one that it takes from the workers in TF_CONFIG grows"
            )
        return workers

    def _entry(self, container: Object) -> Object:
        command, args = (container.pop(key, None) or [] for key in ("command", "args"))
        if not (isinstance(command, list) and isinstance(args, list)):
            raise RerailError("`command` and `args` must be lists")
        if not command and self._entrypoint:
            command = _words_of(self._entrypoint)
        elif not (command or _names_a_script(args)) and (found := images.command(str(container["image"]))):
            command, args = found[0], args or found[1]
        words = [str(word).lower() if isinstance(word, bool) else str(word) for word in (*command, *args)]
        if len(words) == 3 and re.fullmatch(r"(.*/)?(ba)?sh -l?c", " ".join(words[:2])):
            if re.search(r"[;&|<>$`*\n]", line := words[2].replace("\\\n", " ").strip()):
                raise RerailError("its command needs a shell, which rerail never uses: move that part into the script")
            words = shlex.split(line.removeprefix("exec "))
        if re.fullmatch(_PYTHON, words[0] if words else ""):
            words = words[1:]
            while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
                flag = " ".join(words[: (count := 2 if words[0] in ("-W", "-X") else 1)])
                self.notes += [] if flag == "-u" else [f"python's {flag} is left out"]
                words = words[count:]
        elif not (words and words[0].endswith(".py")):
            if command:
                raise RerailError(f"it runs {words[0]}: give the container `command: [python, SCRIPT]`")
            look = shlex.join(["docker", "inspect", "-f", "{{json .Config.Entrypoint}}", str(container["image"])])
            raise RerailError(
                "it leaves the command to its image, in which none of docker, podman, crane and skopeo finds one here: "
                f"name it, as in --entrypoint 'python /app/train.py'. {look} "
                "prints it, in a form that --entrypoint takes too. Without `args`, add the image's CMD"
            )
        if not words or words[0] == "-c":
            raise RerailError("its command names no script or module")
        self.notes += [f"{word} is passed as it is: variables are not expanded" for word in words if "$(" in word]
        entry, rest = ({"module": words[1]}, words[2:]) if words[0] == "-m" else ({"script": words[0]}, words[1:])
        return {**entry, **({"args": rest} if rest else {})}

    def _claim_name(self, pod: Object, container: Object) -> str:
        volumes = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod.get("volumes") or []}
        mounts = container.get("volumeMounts") or []
        if taken := next((mount for mount in mounts if mount["mountPath"].rstrip("/") == CHECKPOINTS), None):
            mounts.remove(taken)
            self.notes.append(f"{CHECKPOINTS} is now the checkpoints' claim, mounted by rerail")
            if not any(
                mount["name"] == taken["name"]
                for other in (*pod["containers"], *(pod.get("initContainers") or []))
                for mount in other.get("volumeMounts") or []
            ):
                pod["volumes"] = [volume for volume in pod["volumes"] if volume["name"] != taken["name"]]
        claims = [
            volumes.get(mount["name"]) for mount in (*filter(None, [taken]), *mounts) if not mount.get("readOnly")
        ]
        writable = [claim["claimName"] for claim in claims if claim and not claim.get("readOnly")]
        if not self._claim:
            chosen = f"the claim {writable[0]}" if writable else f"a claim named {_UNNAMED_CLAIM}, which you must make"
            self.notes.append(f"checkpoints go to {chosen}; --claim chooses another")
        return str(self._claim or next(iter(writable), _UNNAMED_CLAIM))

    def _scheduling(self, policy: Object, template: Object) -> None:
        """Moves the scheduling policy's priority and queue into the template. The controller makes the gang."""
        pod = template["spec"]
        priority = policy.pop("priorityClass", None)
        if priority and pod.setdefault("priorityClassName", priority) != priority:
            self.notes.append(f"priorityClass {priority} is left out: the pod's own priorityClassName stays")
        if queue := policy.pop("queue", None):
            metadata = template["metadata"] = template.get("metadata") or {}
            metadata["annotations"] = {_VOLCANO_QUEUE: queue, **(metadata.get("annotations") or {})}
        if (queue or policy) and "schedulerName" not in pod:
            self.notes.append(
                "Kubeflow's operator chose the gang scheduler: set the template's schedulerName, as to volcano, "
                "or the pods go to the default scheduler, with no gang and no queue"
            )
        self.notes += [f"schedulingPolicy.{key} is left out: the gang follows from `workers`" for key in policy]

    def _policies(self, old: Object) -> Object:
        self.notes += [f"{key} is left out: rerail has no such setting" for key in old if key not in _CARRIED]
        new = {key: old[key] for key in _CARRIED if old.get(key) is not None}
        if "backoffLimit" in new:  # Kubeflow counts retries, rerail failures
            new["backoffLimit"] = min(1000, new["backoffLimit"] + 1)
        return new

    def _tidy(self, pod: Object, container: Object) -> None:
        container["name"] = CONTAINER
        del container["image"]
        pod.pop("restartPolicy", None)
        for key, unwanted in (("ports", "tfjob-port"), ("env", "TF_CONFIG"), ("volumeMounts", None)):
            container[key] = [item for item in container.get(key) or [] if not unwanted or item.get("name") != unwanted]
            if not container[key]:
                del container[key]
        if "securityContext" not in pod and "securityContext" not in container:
            self.notes.append(
                "pods run as uid 1000 with a read-only root, unless the template's securityContext differs"
            )


def _names_a_script(words: list[object]) -> bool:
    return bool(words and re.fullmatch(rf"{_PYTHON}|.*\.py", str(words[0])))


def _words_of(command: str) -> list[str]:
    """A command's words, as a shell splits it or from the JSON list of a Dockerfile."""
    try:
        return list(map(str, json.loads(command))) if command.lstrip().startswith("[") else shlex.split(command)
    except ValueError as error:
        raise RerailError(f"--entrypoint is neither a command line nor a JSON list: {error}") from None


def _main_container(pod: Object) -> Object:
    containers: list[Object] = pod["containers"]
    return next((container for container in containers if container.get("name") == "tensorflow"), containers[0])


def _differences(first: Any, second: Any, where: str = "") -> list[str]:
    if isinstance(first, dict) and isinstance(second, dict):
        keys = {**first, **second}
        return [
            path for key in keys for path in _differences(first.get(key), second.get(key), f"{where}.{key}".lstrip("."))
        ]
    if where.endswith("containers") and first and second and len(first) == len(second):
        return [
            path
            for n, pair in enumerate(zip(first, second, strict=True))
            for path in _differences(*pair, f"{where}[{n}]")
        ]
    return [] if first == second else [where]

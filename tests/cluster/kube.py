"""kubectl, and a TrainingJob as a user handles it. It uses only the kubeconfig that the tests were given."""

import base64
import contextlib
import functools
import io
import json
import os
import subprocess
import tempfile
import urllib.parse
from dataclasses import dataclass

from tests.launching import SCRIPTS, exported_weights, rerail, started, wait_for

KUBECONFIG = os.environ.get("RERAIL_TEST_KUBECONFIG")
CLUSTER = os.environ.get("RERAIL_TEST_CLUSTER")
IMAGE = "rerail-worker:dev"


def kubectl(*arguments, stdin=None, expect=0):
    assert KUBECONFIG
    command = ["kubectl", "--kubeconfig", KUBECONFIG, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=400)
    assert expect is None or done.returncode == expect, done.stdout + done.stderr
    return done.stderr if done.returncode else done.stdout


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))


def apply(*objects, **options):
    return kubectl(
        "apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}), **options
    )


def cluster(*arguments):
    return subprocess.run([CLUSTER, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def prometheus(query):
    url = "/api/v1/namespaces/rerail-system/services/rerail-prometheus:web/proxy/api/v1/query"
    return json.loads(kubectl("get", "--raw", f"{url}?{urllib.parse.urlencode({'query': query})}"))["data"]["result"]


@dataclass
class Namespace:
    name: str

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.name, *arguments, **options)

    def rerail(self, command, *arguments, **options):
        return rerail(*command.split(), "-n", self.name, *arguments, env={"KUBECONFIG": self.editor.name}, **options)

    @functools.cached_property
    def editor(self):
        """The kubeconfig of a user who has this namespace's `edit` role, and no other."""
        self.kubectl("create", "serviceaccount", "editor")
        self.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", f"--serviceaccount={self.name}:editor")
        config = json.loads(kubectl("config", "view", "--flatten", "--minify", "-o", "json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "editor", "--duration=6h").strip()}
        file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        json.dump(config, file)
        file.flush()
        question = ("auth", "can-i", "create", "trainingjobs", f"--kubeconfig={file.name}")
        wait_for(lambda: self.kubectl(*question, expect=None).strip() == "yes", "the role's rights", 30)
        return file

    def started(self, command, *arguments, cwd):
        return started(command, "-n", self.name, *arguments, cwd=cwd, env={"KUBECONFIG": self.editor.name}, cold=True)

    @contextlib.contextmanager
    def having(self, item):
        apply(item)
        try:
            yield
        finally:
            self.kubectl("delete", item["kind"], item["metadata"]["name"])

    def object(self, kind, name, version="v1", **fields):
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": self.name}, **fields}

    def prepare(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        wait_for(lambda: get("-n", self.name, "serviceaccounts")["items"], "the service account")
        files = {name: (SCRIPTS / name).read_text() for name in ("paced.py", "tallied.py", "witness.py")}
        container = {
            "name": "reader",
            "image": IMAGE,
            "command": ["sleep", "infinity"],
            "volumeMounts": [{"name": "training", "mountPath": "/checkpoints"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        reader = {
            "containers": [container],
            "volumes": [{"name": "training", "persistentVolumeClaim": {"claimName": "training"}}],
            "securityContext": {"runAsNonRoot": True, "fsGroup": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 0,
            **({"nodeName": "node1"} if CLUSTER else {}),
        }
        claim = self.claim("training", "ReadWriteMany" if CLUSTER else "ReadWriteOnce")
        apply(claim, self.object("ConfigMap", "code", data=files), self.object("Pod", "reader", spec=reader))
        self.kubectl("wait", "--for=condition=Ready", "pod/reader", "--timeout=120s")

    def claim(self, name, mode, **more):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}, **more}
        return self.object("PersistentVolumeClaim", name, spec=spec)

    def one_node_claim(self, name, **volume):
        """A ReadWriteOnce claim on the folder of the claim `training`, so that `shell` sees what a job writes to it."""
        shared = get("pv", get("-n", self.name, "pvc", "training")["spec"]["volumeName"])["spec"]
        spec = {"capacity": shared["capacity"], "hostPath": shared["hostPath"], "accessModes": ["ReadWriteOnce"]}
        metadata = {"name": f"{self.name}-{name}"}
        apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec | volume},
            self.claim(name, "ReadWriteOnce", storageClassName="", volumeName=metadata["name"]),
        )
        return {"claimName": name}

    def start_on_node2(self, name, **spec):
        """Its pods go elsewhere only if they must."""
        node2 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node2"]}]}
        prefer = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": node2}]}
        return self.start(name, template={"spec": {"affinity": {"nodeAffinity": prefer}}}, **spec)

    def shell(self, script):
        """In a pod that has the claim at /checkpoints."""
        return self.kubectl("exec", "reader", "--", "sh", "-c", script)

    def manifest(self, name, *args, checkpoint=None, **spec):
        spec = {"image": IMAGE, "script": "paced.py", "code": {"configMap": "code"}, "args": args, "seed": 0, **spec}
        spec["checkpoint"] = {"claimName": "training", "every": "20steps", **(checkpoint or {})}
        return self.object(
            "TrainingJob", name, "rerail.dev/v1alpha1", spec={k: v for k, v in spec.items() if v is not None}
        )

    def start(self, name, *args, labels=None, **spec):
        job = self.manifest(name, *args, **spec)
        job["metadata"]["labels"] = labels or {}
        apply(job)
        return Job(self, name)


@dataclass
class Job:
    namespace: Namespace
    name: str

    @property
    def directory(self):
        return f"/checkpoints/{self.namespace.name}/{self.name}"

    def status(self):
        return get("-n", self.namespace.name, "trainingjob", self.name).get("status", {})

    def until(self, condition, what, seconds=150):
        def check():
            status = self.status()
            if status and condition(status):
                return status
            assert status.get("phase") not in ("Failed", "Succeeded"), status
            return None

        return wait_for(check, what, seconds)

    def reach(self, phase, **options):
        return self.until(lambda status: status["phase"] == phase, phase, **options)

    def pods(self):
        return get("-n", self.namespace.name, "pods", "-l", f"rerail.dev/job={self.name}")["items"]

    def pod(self, rank):
        return self.status()["members"][rank]["pod"]

    def events(self):
        found = get("-n", self.namespace.name, "events", "--field-selector", f"involvedObject.name={self.name}")
        return [(event["reason"], event["message"]) for event in found["items"]]

    def patch(self, **spec):
        self.namespace.kubectl("patch", "trainingjob", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def notes(self, name):
        lines = self.namespace.shell(f"cat {self.directory}/files/{name}.jsonl 2>/dev/null || true").split("\n")[:-1]
        return list(map(json.loads, lines))

    def steps(self):
        """(session, step) of each step that rank 0 has made."""
        return [(note["session"], note["step"]) for note in self.notes("steps")]

    def training(self, after=None, *, saved=True):
        """Waits until a session later than `after` has trained past a checkpoint of its own, and returns its number.

        The first session's is committed by then, if `saved`, and no later session may have begun again from zero.
        """

        def check():
            steps = self.steps()
            latest = [step for session, step in steps if session == steps[-1][0]]
            return len(latest) > 30 and steps[-1][0] > (after or 0) and steps[-1][0]

        session = wait_for(check, "training", 150)
        if after:
            assert [step for _, step in self.steps()].count(1) == 1, "the job has begun again from zero"
        elif saved:
            self.until(lambda status: status.get("checkpoint"), "a checkpoint")
        return session

    def early_in_an_epoch(self):
        """Waits for a step of scripts/paced.py at which the others could wait for a lost rank."""
        wait_for(lambda: 0 < self.steps()[-1][1] % 50 < 20, "an epoch to begin")

    def redone(self):
        """For each change of session, the steps that were made again.

        It is -1 if rank 0 was lost after a step that the others completed, and before its hook had noted that.
        """
        steps = sorted(self.steps(), key=lambda step: step[0])  # one that was cut off may note its last step late
        return [old[1] - new[1] + 1 for old, new in zip(steps, steps[1:], strict=False) if old[0] != new[0]]  # noqa: RUF007

    def signal_trainer(self, rank, name):
        pid = f"$(cat {self.directory}/files/pid-{rank})"
        self.namespace.kubectl("exec", self.pod(rank), "--", "sh", "-c", f"kill -{name} {pid}")

    def finish(self):
        """Lets the script run at full speed, and returns its exported weights."""
        self.namespace.shell(f"touch {self.directory}/files/hurry")
        self.reach("Succeeded")
        return self.weights()

    def weights(self):
        return exported_weights(
            io.BytesIO(base64.b64decode(self.namespace.shell(f"base64 {self.directory}/export/model.keras")))
        )

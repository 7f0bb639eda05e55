"""On the cluster: rerail beside an Indexed Job, whose pods are deleted; and the loss of a node or a controller."""

import contextlib
import itertools
import sys
import time
from pathlib import Path

from benchmarks.trials import CONTESTANTS, DATA, PEERS, TRIALS, Trial, record, record_recoveries
from tests.cluster.controllers import leader, leader_frozen, move_to_node1
from tests.cluster.kube import IMAGE, Job, Namespace, apply, cluster, get, kubectl
from tests.launching import ROOT, wait_for

SPACE = Namespace("default")
STEPS = 4000
NUMBERS = itertools.count()
FORCE = ("--force", "--grace-period=0")
FAULTS = [
    ("force-deleted, no spare", {}, FORCE, 1),
    ("deleted, no spare", {}, (), 1),
    ("of rank 0 force-deleted, no spare", {}, FORCE, 0),
    ("of rank 0 force-deleted, an understudy", {"understudy": True, "spares": 1}, FORCE, 0),
]


def template(name, label, container, folders=(), **spec):
    variables = {
        "NAME": name,
        "OUT": f"/shared/{name}",
        "DATA": "/data",
        "STEPS": str(STEPS),
        "TF_NUM_INTRAOP_THREADS": "1",
    }
    folders = {"src": CONTESTANTS, "data": DATA, **dict(folders)}
    container["env"] = [*container.get("env", []), *({"name": key, "value": value} for key, value in variables.items())]
    container["volumeMounts"] = [{"name": folder, "mountPath": f"/{folder}"} for folder in (*folders, "shared")]
    volumes = [{"name": key, "hostPath": {"path": str(path)}} for key, path in folders.items()]
    volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": "benchmark-logs"}})
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    spec["topologySpreadConstraints"] = [{**spread, "labelSelector": {"matchLabels": {label: name}}}]
    return {"metadata": {"labels": {label: name}}, "spec": {"containers": [container], "volumes": volumes, **spec}}


def indexed_job(name):
    """A grace period of 1 s, since it saves nothing on SIGTERM, and containers that restart in place."""
    container = {"name": "main", "image": "python:3.11-slim", "command": ["python", "/src/indexed_job.py"]}
    container["env"] = [{"name": "PYTHONPATH", "value": "/packages"}]
    packages = {"packages": next(PEERS.glob("lib/*/site-packages"))}
    pod = template(
        name, "run", container, packages, subdomain=name, restartPolicy="OnFailure", terminationGracePeriodSeconds=1
    )
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 100, "template": pod}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"run": name}}
    return [SPACE.object("Service", name, spec=service), SPACE.object("Job", name, "batch/v1", spec=job)]


def training_job(name, **options):
    spec = {
        "image": IMAGE,
        "script": "/src/with_rerail.py",
        **options,
        "checkpoint": {"claimName": "benchmark-runs"},
    }
    spec["template"] = template(name, "run", {"name": "trainer"})
    return [SPACE.object("TrainingJob", name, "rerail.dev/v1alpha1", spec=spec)]


def pods_of(name):
    return get("-n", SPACE.name, "pods", "-l", f"run={name}")["items"]


@contextlib.contextmanager
def applied(contestant, **options):
    volume = wait_for(lambda: get("-n", SPACE.name, "pvc/benchmark-logs")["spec"].get("volumeName"), "the claim")
    name = f"trial{next(NUMBERS)}"
    objects = contestant(name, **options)
    trial = Trial(Path(get("pv", volume)["spec"]["hostPath"]["path"], name))
    trial.name = name
    apply(*objects)
    try:
        yield trial
    finally:
        SPACE.kubectl("delete", *(f"{manifest['kind']}/{name}" for manifest in objects))
        wait_for(lambda: not pods_of(name), "the pods to go")


def delete(trial, pod, *flags, rank=1):
    return trial.recover(lambda: SPACE.kubectl("delete", "pod", pod, "--wait=false", *flags), rank)


def peer():
    """A new Job for each fault, because its controller backs off longer after each."""
    starts, rates = [], []
    for measure, flags in (("force-deleted", FORCE), ("deleted", ())):
        recoveries = []
        for _ in range(TRIALS):
            with applied(indexed_job) as trial:
                starts.append(trial.start_seconds())
                victim = next(
                    pod["metadata"]["name"] for pod in pods_of(trial.name) if pod["spec"]["hostname"].endswith("-1")
                )
                trial.train(150)
                rates.append(trial.rate())
                recoveries.append(delete(trial, victim, *flags))
        record_recoveries(f"pod {measure}, Indexed Job", recoveries)
    record("apply to first step, Indexed Job", starts, "s")
    record("steady, Indexed Job", rates, "steps/s")


def ours():
    starts = []
    for _ in range(TRIALS):
        with applied(training_job) as trial:
            starts.append(trial.start_seconds())
    record("apply to first step, rerail", starts, "s")
    with applied(training_job) as trial:
        reference = trial.digest()
    for measure, options, flags, rank in FAULTS:
        with applied(training_job, **options) as trial:
            recoveries = []
            for _ in range(TRIALS):
                trial.train(450 if "spares" in options else 100)  # by which time the spare is replaced and warm
                recoveries.append(delete(trial, Job(SPACE, trial.name).pod(rank), *flags, rank=rank))
            record_recoveries(f"pod {measure}, rerail", recoveries, identical=trial.digest() == reference)


def outages():
    """With the controllers on the node that stays."""
    move_to_node1()
    recoveries, ranks, takeovers = [], [], []
    for _ in range(TRIALS):
        kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=120s")
        with applied(training_job) as trial:
            trial.train(50)
            nodes = [member["node"] for member in Job(SPACE, trial.name).status()["members"]]
            ranks.append(nodes.index("node2"))
            try:
                recoveries.append(trial.recover(lambda: cluster("partition", 2), ranks[-1]))
            finally:
                cluster("heal", 2)
    record_recoveries("node cut off, rerail", recoveries, ranks=ranks)
    for _ in range(TRIALS):
        with leader_frozen() as first:
            started = time.time()
            wait_for(lambda first=first: leader() != first, "the other replica to lead")
            takeovers.append(time.time() - started)
    record("leader frozen, to the other's lead", takeovers, "s")


if __name__ == "__main__":
    kubectl("apply", "-f", ROOT / "k8s/namespace.yaml", "-f", ROOT / "k8s/crd.yaml")
    kubectl("apply", "-k", ROOT / "k8s")
    kubectl("-n", "rerail-system", "rollout", "status", "deployment/rerail-controller")
    claims = ("benchmark-logs", "benchmark-runs")
    apply(*(SPACE.claim(name, "ReadWriteMany") for name in claims))
    try:
        for part in sys.argv[1:]:
            {"indexed-job": peer, "pods": ours, "outages": outages}[part]()
    finally:
        SPACE.kubectl("delete", "pvc", *claims)

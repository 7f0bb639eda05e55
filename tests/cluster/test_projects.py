"""A project that knows nothing of rerail trains on while a pod is missing, and leaves the files of one process."""

import re

import pytest

from tests.cluster.kube import Job, apply
from tests.launching import ROOT, wait_for


def start(namespace, name, *args, **spec):
    arguments = "--epochs=40", "--no-plot", *args
    return namespace.start(name, *arguments, script="dated.py", code={"configMap": "project"}, slices=3, **spec)


def text_of(job: Job, name):
    return job.namespace.shell(f"cat {job.directory}/files/outputs/*/{name}")


@pytest.mark.long
def test_the_others_stand_in_for_a_deleted_pod_and_the_files_and_bits_are_one_workers(namespace):
    apply(namespace.object("ConfigMap", "project", data={"dated.py": (ROOT / "tests/projects/dated.py").read_text()}))
    alone = start(namespace, "project-alone", "--pause=0", workers=1)
    job = start(namespace, "project", "--pause=0.08", workers=3)
    job.until(lambda status: status.get("step", 0) > 20, "training")
    namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    wait_for(lambda: "Joined" in dict(job.events()), "a newcomer")
    namespace.kubectl("delete", "pod", job.pod(2), "--wait=false")
    status = job.reach("Succeeded")
    alone.reach("Succeeded")

    assert (status["recoveries"], status["stepsLost"]) == ({"standing in": 2}, 0)
    assert job.weights() == alone.weights()
    assert text_of(job, "history.csv") == text_of(alone, "history.csv")
    assert re.findall(r"epoch (\d+)", text_of(job, "train.log")) == list(map(str, range(40)))
    assert len(namespace.shell(f"ls {job.directory}/files/outputs").split()) == 1

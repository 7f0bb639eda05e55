"""`rerail convert`."""

from pathlib import Path

import pytest
import yaml

from rerail_controller.kubernetes import manifests
from rerail_controller.spec import JobSpec
from tests.launching import in_process

TFJOB = Path(__file__).with_name("tfjob.yaml").read_text()


def convert(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    return in_process("convert", tmp_path / "job.yaml", **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TFJOB, "utf-8"), (TFJOB.replace("\n", "\r\n"), "utf-8-sig"), (f"---\n{TFJOB}\n---\n", "utf-16")],
    ids=["plain", "windows", "powershell"],
)
def test_a_tfjob_becomes_a_training_job_and_what_is_lost_is_named(tmp_path, text, encoding):
    result = convert(tmp_path, text, encoding)
    claim, job = yaml.safe_load_all(result.stdout)
    assert claim == next(yaml.safe_load_all(TFJOB))
    assert job["metadata"] == {"name": "flowers", "labels": {"team": "vision"}}
    spec = JobSpec.model_validate(job["spec"])
    assert (spec.workers, spec.script, spec.checkpoint.claim_name) == (4, "/app/train.py", "models")
    assert (spec.backoff_limit, spec.ttl_seconds_after_finished) == (4, 60)
    assert spec.args == ["--epochs", "20", "--rate", "1e-3", "--title", "Blüten"]
    assert '- "1e-3"' in result.stdout  # which Kubernetes would read as a number

    (container,) = manifests.pod(manifests.Owner("a", "flowers", "uid", spec), "pod")["spec"]["containers"]
    assert (container["image"], container["resources"]) == ("example.org/flowers:3", {"limits": {"nvidia.com/gpu": 1}})
    for words in ("Evaluator replicas", "cleanPodPolicy", "restartPolicy Never", "one GPU, not 2", "the claim models"):
        assert words in result.stderr


def test_a_module_behind_a_shell_and_a_chief_of_its_own(tmp_path):
    job = list(yaml.safe_load_all(TFJOB))[1]
    container = {"name": "main", "image": "worker", "command": ["bash", "-c", "python3 -m app.train --name 'a b'"]}
    job["spec"]["tfReplicaSpecs"]["Worker"] = {"template": {"spec": {"containers": [container]}}}
    result = convert(tmp_path, yaml.safe_dump(job))
    spec = yaml.safe_load(result.stdout)["spec"]
    assert (spec["workers"], spec["module"], spec["args"]) == (2, "app.train", ["--name", "a b"])
    assert "the Chief's spec.containers[0]" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("Evaluator", "PS", "parameter servers"),
        ("kind: TFJob", "kind: PyTorchJob", "holds no TFJob"),
        ("[python, -u, /app/train.py]", "[]", "leaves the command to its image"),
        (
            "[python, -u, /app/train.py]",
            "[sh, -c, 'cd /app && python train.py']\n              args: []\n#",
            "needs a shell",
        ),
        ("tfReplicaSpecs", "replicaSpecs", "not shaped like a TFJob"),
        ("replicas: 3", "replicas: [3", "is not valid YAML"),
        (TFJOB, "", "holds no Kubernetes objects"),
        (TFJOB, "a: &a [*a]", "is not valid YAML"),
    ],
    ids=lambda it: it[:20],
)
def test_what_cannot_be_converted_says_why(tmp_path, old, new, words):
    result = convert(tmp_path, TFJOB.replace(old, new).replace("#\n", "#"), expect=1)
    assert (words in result.stderr, result.stdout) == (True, "")

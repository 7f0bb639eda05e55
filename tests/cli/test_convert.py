"""`rerail convert`."""

import json
from pathlib import Path

import pytest
import yaml

from rerail_controller.kubernetes import limits, manifests
from rerail_controller.spec import JobSpec
from tests.launching import in_process

TFJOB = Path(__file__).with_name("tfjob.yaml").read_text()


@pytest.fixture(autouse=True)
def no_container_tools(monkeypatch, tmp_path):
    """One that this machine has would ask the image's registry."""
    monkeypatch.setenv("PATH", str(tmp_path))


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
    assert (spec.workers, spec.script, spec.checkpoint.claim_name) == (8, "/app/train.py", "models")
    assert (spec.backoff_limit, spec.ttl_seconds_after_finished) == (4, 60)
    assert spec.args == ["--epochs", "20", "--rate", "1e-3", "--title", "Blüten"]
    assert '- "1e-3"' in result.stdout  # which Kubernetes would read as a number

    (container,) = manifests.pod(manifests.Owner("a", "flowers", "uid", spec), "pod")["spec"]["containers"]
    assert (container["image"], container["resources"]) == ("example.org/flowers:3", {"limits": {"nvidia.com/gpu": 1}})
    for words in (
        "Evaluator replicas",
        "cleanPodPolicy",
        "restartPolicy Never",
        "became 2 workers",
        "the claim models",
    ):
        assert words in result.stderr


def with_resources(resources, **pod):
    job = list(yaml.safe_load_all(TFJOB))[1]
    roles = job["spec"]["tfReplicaSpecs"] = json.loads(json.dumps(job["spec"]["tfReplicaSpecs"]))
    roles["Chief"]["template"]["spec"]["containers"][0].pop("resources")
    roles["Worker"]["template"]["spec"]["containers"][0]["resources"] = resources
    roles["Worker"]["template"]["spec"] |= pod
    return yaml.safe_dump(job)


def test_a_pod_of_four_gpus_becomes_four_workers_with_a_quarter_each(tmp_path):
    requests = {"cpu": 6, "memory": "10G", "hugepages-1Gi": "2Gi"}
    limits = {"cpu": "16", "memory": "64Gi", "nvidia.com/gpu": "4", "rdma/hca": 1, "hugepages-1Gi": "2Gi"}
    result = convert(tmp_path, with_resources({"requests": requests, "limits": limits}))
    spec = JobSpec.model_validate(yaml.safe_load(result.stdout)["spec"])
    assert spec.workers == 1 + 3 * 4
    pod = manifests.pod(manifests.Owner("a", "flowers", "uid", spec), "pod")["spec"]
    assert manifests.trainer_of(pod)["resources"] == {
        "requests": {"cpu": "1500m", "memory": "2384Mi", "hugepages-1Gi": "1Gi"},
        "limits": {"cpu": 4, "memory": "16Gi", "nvidia.com/gpu": 1, "rdma/hca": 1, "hugepages-1Gi": "1Gi"},
    }
    for words in ("each pod of 4 GPUs became 4 workers", "memory 64Gi to 16Gi", "13 workers in place of 4 pods"):
        assert words in result.stderr


@pytest.mark.parametrize(
    ("name", "workers", "left"),
    [("nvidia.com/mig-1g.5gb", 7, 1), ("amd.com/gpu", 7, 1), ("nvidia.com/gpu.shared", 4, 2)],
)
def test_a_slice_is_a_gpu_and_shares_of_one_are_not_several(tmp_path, name, workers, left):
    spec = yaml.safe_load(convert(tmp_path, with_resources({"limits": {name: 2}})).stdout)["spec"]
    assert (spec["workers"], spec["template"]["spec"]["containers"][0]["resources"]) == (
        workers,
        {"limits": {name: left}},
    )


def test_two_kinds_of_gpu_are_refused_and_a_claim_is_named(tmp_path):
    mixed = with_resources({"limits": {"nvidia.com/mig-1g.5gb": 1, "nvidia.com/gpu": 1}})
    assert "keep one kind of GPU" in convert(tmp_path, mixed, expect=1).stderr
    claimed = with_resources({"claims": [{"name": "card"}]}, resourceClaims=[{"name": "card"}])
    assert "gpu: false" in convert(tmp_path, claimed).stderr


@pytest.mark.parametrize("read_only", [False, True])
def test_a_claim_that_the_template_mounts_too_is_one_volume(read_only):
    volume = {"name": "own", "persistentVolumeClaim": {"claimName": "models", "readOnly": read_only}}
    trainer = {"name": "trainer", "volumeMounts": [{"name": "own", "mountPath": "/train"}]}
    template = {"spec": {"containers": [trainer], "volumes": [volume]}}
    job = {"workers": 1, "image": "i", "script": "a.py", "checkpoint": {"claimName": "models"}, "template": template}
    pod = manifests.pod(manifests.Owner("a", "b", "uid", JobSpec.model_validate(job)), "pod")["spec"]
    assert [source["persistentVolumeClaim"] for source in pod["volumes"] if "emptyDir" not in source] == [
        {"claimName": "models"}
    ]
    mounts = [mount for mount in manifests.trainer_of(pod)["volumeMounts"] if mount["name"] == "own"]
    assert {mount["mountPath"]: mount.get("readOnly", False) for mount in mounts} == {
        "/train": read_only,
        "/checkpoints": False,
    }


def test_a_volume_that_an_init_container_mounts_stays_when_rerail_takes_its_place(tmp_path):
    mounts = [{"name": "saved", "mountPath": "/checkpoints"}]
    pod = {
        "containers": [{"name": "tensorflow", "image": "i", "command": ["python", "a.py"], "volumeMounts": mounts}],
        "initContainers": [{"name": "fetch", "image": "i", "volumeMounts": mounts}],
        "volumes": [{"name": "saved", "persistentVolumeClaim": {"claimName": "models"}}],
    }
    old = {"tfReplicaSpecs": {"Worker": {"template": {"spec": pod}}}}
    result = convert(tmp_path, json.dumps({"kind": "TFJob", "metadata": {"name": "a"}, "spec": old}))
    spec = JobSpec.model_validate(yaml.safe_load(result.stdout)["spec"])
    made = manifests.pod(manifests.Owner("a", "a", "uid", spec), "pod")["spec"]
    assert [volume for volume in made["volumes"] if "emptyDir" not in volume] == pod["volumes"]
    assert made["initContainers"][-1]["volumeMounts"] == mounts


@pytest.mark.parametrize("entrypoint", ["python -u '/my app/run.py'", '["python", "/my app/run.py"]'])
def test_the_images_entrypoint_stands_for_a_missing_command_alone(tmp_path, entrypoint):
    for command, script in (("[]", "/my app/run.py"), ("[python, own.py]", "own.py")):
        (tmp_path / "job.yaml").write_text(TFJOB.replace("[python, -u, /app/train.py]", command))
        result = in_process("convert", "--entrypoint", entrypoint, tmp_path / "job.yaml")
        spec = list(yaml.safe_load_all(result.stdout))[1]["spec"]
        assert (spec["script"], spec["args"][:2]) == (script, ["--epochs", "20"])


def test_a_scheduling_policys_queue_and_priority_reach_the_pods(tmp_path):
    policy = "schedulingPolicy: {queue: vision, priorityClass: urgent, minAvailable: 3}"
    result = convert(tmp_path, TFJOB.replace("cleanPodPolicy: None", policy))
    template = list(yaml.safe_load_all(result.stdout))[1]["spec"]["template"]
    assert template["metadata"]["annotations"] == {"scheduling.volcano.sh/queue-name": "vision"}
    assert template["spec"]["priorityClassName"] == "urgent"
    assert all(
        words in result.stderr for words in ("schedulingPolicy.minAvailable", "set the template's schedulerName")
    )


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
    ids=lambda value: value[:20],
)
def test_what_cannot_be_converted_says_why(tmp_path, old, new, words):
    result = convert(tmp_path, TFJOB.replace(old, new).replace("#\n", "#"), expect=1)
    assert (words in result.stderr, result.stdout) == (True, "")


LAUGHS = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else 'x'] * 10)}]\n" for n in range(9))
MERGES = "".join(f"m{n}: &m{n} {{<<: [{', '.join([f'*m{n - 1}' if n else '{a: 1}'] * 10)}]}}\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (lambda: LAUGHS, "more than 250,000 items"),
        (lambda: MERGES, "more than 250,000 items"),
        (lambda: "- 1\n" * 300_000, "more than 250,000 items"),
        (lambda: f"a: &a {'x' * 1_000_000}\nb: [{'*a, ' * 100}]", "more than 16 MiB"),
        (lambda: "#" * 17_000_000, "larger than 16 MiB"),
        (lambda: "- " * 1_000_000, "more than 100 levels"),
        (lambda: "[" * 1_000_000, "nest"),
        (lambda: f"a: &a {'[' * 90}{']' * 90}\nb: {'[' * 90}*a{']' * 90}", "more than 100 levels"),
    ],
)
def test_a_file_past_a_limit_is_refused_wherever_yaml_is_read(tmp_path, text, words):
    assert words in convert(tmp_path, text(), expect=1).stderr
    (tmp_path / "train.py").touch()
    template = ("--template", tmp_path / "job.yaml", tmp_path / "train.py")
    assert words in in_process("submit", "--dry-run", *template, expect=2).stderr


def test_so_is_a_kubeconfig(tmp_path):
    (tmp_path / "config").write_text(MERGES)
    assert "250,000 items" in in_process("status", "job", "--kubeconfig", tmp_path / "config", expect=1).stderr


def test_a_stored_job_that_is_nested_too_deep_is_refused_and_hides_no_other():
    spec = '{"image": "i", "script": "s", "checkpoint": {"url": "s3://b"}, "template": {"a": %s}}'
    answer = f"[{spec % ('[' * 5000 + json.dumps(']}') + ']' * 5000)}, {spec % json.dumps('[{')}]"
    deep, usual = limits.parse_answer(answer.encode())
    assert JobSpec.model_validate(usual).template == {"a": "[{"}
    with pytest.raises(ValueError, match="nested more than 100 levels"):
        JobSpec.model_validate(deep)


def test_times_and_dates_stay_text(tmp_path):
    result = convert(tmp_path, TFJOB.replace("--title", "--at, 12:30, 2030-01-01T00:00:00Z"))
    assert list(yaml.safe_load_all(result.stdout))[1]["spec"]["args"][4:7] == ["--at", "12:30", "2030-01-01T00:00:00Z"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        *(
            ("name: flowers", f"name: {name}", "cannot name a job")
            for name in ("My_Job", "a..b", "a-", "x" * 64, "blüten")
        ),
        ("name: flowers", "name: flowers\n  namespace: a.b", "cannot name a namespace"),
        ("team: vision", "team: computer vision", "the label team"),
        ("team: vision", "team: 7", "put it in quotes"),
        ("team: vision", "my team: vision", "cannot be the key"),
        ("claimName: models", "claimName: a..b", "cannot name a claim"),
        ("name: models", "name: Models", "cannot name a PersistentVolumeClaim"),
    ],
)
def test_a_name_that_kubernetes_would_refuse_is_refused(tmp_path, old, new, words):
    assert old in TFJOB
    result = convert(tmp_path, TFJOB.replace(old, new), expect=1)
    assert (words in result.stderr, result.stdout) == (True, "")


@pytest.mark.parametrize(
    "change",
    [
        {"serviceAccountName": "Bad_Name"},
        {"nodeSelector": {"bad key!": "x"}},
        {"imagePullSecrets": [{"name": "Bad_Secret"}]},
        {"volumes": [{"name": "keys", "secret": {"secretName": "Bad_Secret"}}]},
    ],
)
def test_so_is_one_in_the_pod(tmp_path, change):
    job = list(yaml.safe_load_all(TFJOB))[1]
    job["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"] |= change
    assert "cannot be the" in convert(tmp_path, yaml.safe_dump(job), expect=1).stderr


def test_json_with_an_escaped_emoji_is_read(tmp_path):
    job = list(yaml.safe_load_all(TFJOB))[1]
    job["metadata"]["annotations"] = notes = {"mood": "\U0001f600", "text": r"\ud83d\ude00"}
    assert yaml.safe_load(convert(tmp_path, json.dumps(job)).stdout)["metadata"]["annotations"] == notes

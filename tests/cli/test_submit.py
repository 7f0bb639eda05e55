"""What `rerail submit` packs. tests/cluster/ applies it."""

import base64

import pytest
import yaml

from rerail.protocol import SETTINGS_VARIABLE, Retention, Settings
from rerail_controller.kubernetes import manifests
from rerail_controller.spec import JobSpec
from tests.launching import in_process


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "My_Train.py": b"import helper\nfrom nets.small import build\nopen('labels.txt'), open('.env')\n",
        "helper.py": b"\xef\xbb\xbfTABLE = 'data/table.npy'\r\n",
        "nets/small.py": b"",
        "labels.txt": "é\n".encode(),
        "data/table.npy": b"\x93NUMPY",
        "unused.py": b"",
        ".env": b"KEY=secret",
        "venv/pyvenv.cfg": b"",
        "runs/old/.lock": b"",
        "runs/old/checkpoint": b"",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return files


def dry_run(*arguments):
    return {
        manifest["kind"]: manifest
        for manifest in yaml.safe_load_all(in_process("submit", "--dry-run", *arguments).stdout)
    }


def packed(objects):
    code = objects["ConfigMap"]
    text = {key: content.encode() for key, content in code["data"].items()}
    return {
        key.replace("..", "/"): content
        for key, content in (text | {k: base64.b64decode(v) for k, v in code["binaryData"].items()}).items()
    }


def test_a_script_brings_what_it_imports_and_names(project):
    objects = dry_run("--secret=keys", "My_Train.py", "--rate", "1e-3")
    wanted = ("My_Train.py", "helper.py", "nets/small.py", "labels.txt", "data/table.npy")
    assert packed(objects) == {name: project[name] for name in wanted}
    job = objects["TrainingJob"]
    assert (job["metadata"]["name"], job["spec"]["args"]) == ("my-train", ["--rate", "1e-3"])
    assert job["spec"]["checkpoint"]["claimName"] == objects["PersistentVolumeClaim"]["metadata"]["name"]
    assert job["spec"]["template"]["spec"]["containers"] == [
        {"name": "trainer", "envFrom": [{"secretRef": {"name": "keys"}}]}
    ]


def test_a_folder_leaves_out_hidden_files_environments_and_runs(project):
    objects = dry_run("--folder=.", "--claim=mine", "-m", "nets.small")
    assert packed(objects).keys() == {name for name in project if not name.startswith((".", "venv", "runs"))}
    assert objects.keys() == {"ConfigMap", "TrainingJob"}
    assert dry_run("--folder=.", "My_Train.py")["TrainingJob"]["spec"]["script"] == "My_Train.py"


def test_a_new_job_keeps_a_history_and_takes_the_other_retention_settings(project):
    assert dry_run("helper.py")["TrainingJob"]["spec"]["checkpoint"]["keepHistory"] == 10
    flags = ("--keep=5", "--keep-every=100", "--keep-history=0", "--keep-best=accuracy:max")
    retention = JobSpec.model_validate(dry_run(*flags, "helper.py")["TrainingJob"]["spec"]).checkpoint.retention()
    assert retention == Retention(keep=5, every_steps=100, history=0, best="accuracy", best_mode="max")


def test_a_new_job_has_a_seed_only_if_one_is_given(project):
    assert "seed" not in dry_run("helper.py")["TrainingJob"]["spec"]
    assert dry_run("--seed=0", "helper.py")["TrainingJob"]["spec"]["seed"] == 0


def test_each_fresh_job_has_a_run_directory_of_its_own(project):
    spec = JobSpec.model_validate(dry_run("--fresh", "helper.py")["TrainingJob"]["spec"])
    assert manifests.Owner("team", "helper", "0123abcd-ef", spec).run_path == "team/helper_0123abcd"


def test_the_exchange_is_in_the_spec_only_if_it_is_nccl(project):
    assert dry_run("--exchange=nccl", "My_Train.py")["TrainingJob"]["spec"]["exchange"] == "nccl"
    assert "exchange" not in dry_run("My_Train.py")["TrainingJob"]["spec"]


@pytest.mark.parametrize(("flags", "wanted"), [([], None), (["--take-over"], True), (["--no-take-over"], False)])
def test_the_choice_to_take_over_reaches_the_pods(project, flags, wanted):
    spec = dry_run(*flags, "My_Train.py")["TrainingJob"]["spec"]
    assert ("takeOver" in spec) == bool(flags)
    pod = manifests.pod(manifests.Owner("default", "job", "uid", JobSpec.model_validate(spec)), "pod")
    variables = {variable["name"]: variable.get("value") for variable in manifests.trainer_of(pod["spec"])["env"]}
    assert Settings.from_json(variables[SETTINGS_VARIABLE]).take_over is wanted


def test_an_edit_of_the_code_is_an_edit_of_the_job(project, tmp_path):
    before = dry_run("My_Train.py")["TrainingJob"]["spec"]["code"]
    (tmp_path / "nets/small.py").write_text("# edited")
    assert dry_run("My_Train.py")["TrainingJob"]["spec"]["code"] != before


@pytest.mark.parametrize(
    ("name", "content", "arguments", "words"),
    [
        ("labels.txt", "x" * 2_000_000, ["My_Train.py"], "labels.txt 2.0 MB"),
        ("helper.py", "def (", ["My_Train.py"], "helper.py is not valid Python"),
        ("a b.txt", "", ["--folder=.", "My_Train.py"], "named 'a b.txt'"),
        ("pod.yaml", "containers: []", ["--template=pod.yaml", "My_Train.py"], "is not one pod template"),
        ("pod.yaml", "spec: [1]", ["--template=pod.yaml", "My_Train.py"], "not shaped like a pod template"),
        ("other.py", "", ["--keep-best=loss:low", "other.py"], "--keep-best takes"),
        ("other.py", "", ["."], "name the script"),
        ("other.py", "", ["--name=Big", "other.py"], "cannot name a job"),
        ("other.py", "", ["--name=one", "--adopt=two", "other.py"], "leave out --name"),
        ("other.py", "", ["--url=http://bucket", "other.py"], "checkpoint.url is not valid"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_submitted_says_why(project, tmp_path, name, content, arguments, words):
    (tmp_path / name).write_text(content)
    assert words in in_process("submit", "--dry-run", *arguments, expect=2).stderr


def test_a_script_of_any_name_is_packed_under_one_that_a_configmap_allows(project, tmp_path):
    (tmp_path / "units=[64,32] é.py").write_text("import helper")
    objects = dry_run("units=[64,32] é.py")
    assert packed(objects)[objects["TrainingJob"]["spec"]["script"]] == b"import helper"


def test_the_installer_has_the_resources_that_a_quota_demands_but_no_gpu(project, tmp_path):
    resources = {"requests": {"cpu": 2}, "limits": {"memory": "4Gi", "nvidia.com/gpu": 1}}
    template = {"spec": {"containers": [{"name": "trainer", "resources": resources}]}}
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(template))
    (tmp_path / "needs.txt").write_text("six\n")
    spec = dry_run("--template=pod.yaml", "--requirements=needs.txt", "--min-workers=1", "helper.py")["TrainingJob"][
        "spec"
    ]
    (installer,) = spec["template"]["spec"]["initContainers"]
    assert (installer["resources"], spec["minWorkers"]) == ({"requests": {"cpu": 2}, "limits": {"memory": "4Gi"}}, 1)


@pytest.mark.parametrize("command", ["submit --dry-run", "logs", "download"])
def test_a_claim_together_with_a_url_is_refused(project, command):
    options = "--claim=mine", "--url=s3://runs", "--kubeconfig=absent"
    assert "either --claim or --url" in in_process(*command.split(), *options, "helper.py", expect=2).stderr


def test_a_job_asks_for_determinism_or_gives_it_up_only_if_told_to(project):
    specs = [
        dry_run(*flag, "helper.py")["TrainingJob"]["spec"] for flag in ([], ["--deterministic"], ["--no-deterministic"])
    ]
    assert [spec.get("deterministic", "unset") for spec in specs] == ["unset", True, False]

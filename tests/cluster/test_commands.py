"""The command line against the cluster, and the README's walk-through."""

import os
import re
import subprocess
import zipfile

from tests.cluster.kube import KUBECONFIG, Job, Namespace, apply, get, kubectl
from tests.launching import EXAMPLES, RERAIL, ROOT, SCRIPTS, exported_weights, readme_commands, rerail, wait_for


def test_submit_drill_roll_back_and_fetch_after_the_pods_are_gone(namespace, undisturbed, tmp_path):
    namespace.rerail("submit", "--claim=training", "--checkpoint-every=20steps", "--spares=1", SCRIPTS / "paced.py")
    job = Job(namespace, "paced")
    job.training()
    drill = namespace.rerail("drill", "--job=paced", "--kills=1", "--json").json()
    assert [0 < it["checkpoint"] <= it["resumed"] and it["seconds"] > 0 for it in drill["kills"]] == [True]

    screen = namespace.rerail("status", "paced").stdout
    assert re.match(r"paced: Running, step \d+/1000, loss [\d.]+, about .* left\n", screen)
    assert all(words in screen for words in (job.pod(1), "PodDeleted: rank 1: pod paced-", "goodput: "))

    job.patch(checkpoint={"keep": 100}, spares=0)
    job.training(after=job.steps()[-1][0])
    step = job.status()["checkpoint"]["step"]
    wait_for(lambda: job.steps()[-1][1] > step + 30, "later checkpoints")
    namespace.rerail("checkpoints rollback", "--job=paced", f"--step={step}")
    last = job.steps()[-1]
    session = job.training(after=last[0])
    assert next(it for number, it in job.steps() if number == session) == step + 1 < last[1]

    namespace.shell(f"touch {job.directory}/files/hurry")
    assert "Epoch 20/20" in namespace.rerail("logs", "-f", "paced").stdout
    status = namespace.rerail("status", "paced", "--json").json()
    assert (status["phase"], 0 < status["goodput"] < 1) == ("Succeeded", True)

    namespace.kubectl("delete", "pods", "-l", "rerail.dev/job=paced")
    lines = namespace.rerail("logs", "paced", "--rank=0").stdout
    assert re.search(r"^\[0001-\w+ rank 0\] Epoch 1/20$", lines, re.MULTILINE)
    assert "rank 1]" not in lines
    namespace.rerail("download", "paced", cwd=tmp_path)
    assert exported_weights(tmp_path / "runs/paced/export/model.keras") == undisturbed
    assert (tmp_path / "runs/paced/files/steps.jsonl").exists()
    assert "was deleted" in rerail("report", "runs/paced", "--json", cwd=tmp_path).json()["sessions"][0]["cause"]
    wait_for(lambda: "paced-" not in namespace.kubectl("get", "pods"), "the helper pods to go")
    assert "has succeeded" in namespace.rerail("submit", "--claim=training", SCRIPTS / "paced.py", expect=1).stderr
    assert "there is no job pace in" in namespace.rerail("status", "pace", expect=1).stderr


def test_a_folder_with_requirements_a_secret_and_a_template_and_then_an_edit(namespace, tmp_path):
    (folder := tmp_path / "project/parts").mkdir(parents=True)
    (folder / "words.py").write_text("FIRST = open('parts/first.txt').read()")
    (folder / "first.txt").write_text("packed")
    (folder.parent / "train.py").write_text("raise ValueError('first try')")
    with zipfile.ZipFile(folder.parent / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text("--no-index\ntensorflow\nnumpy\n./extra-1-py3-none-any.whl\n")
    (tmp_path / "pod.yaml").write_text(
        "spec: {containers: [{name: trainer, resources: {limits: {cpu: 3}, requests: {cpu: 1m}}}]}"
    )
    apply(namespace.object("Secret", "keys", stringData={"PASSWORD": "hidden"}))
    options = ("--workers=1", "--requirements=requirements.txt", "--secret=keys", "--template=pod.yaml", "project")

    namespace.rerail("submit", *options, cwd=tmp_path)
    assert "ValueError: first try" in namespace.rerail("status", "--watch", "project", expect=1).stdout
    (folder.parent / "train.py").write_text(
        "import os, extra, parts.words, tensorflow as tf\n"
        "threads = tf.config.threading.get_intra_op_parallelism_threads()\n"
        "print(parts.words.FIRST, extra.WORD, os.environ['PASSWORD'], threads)"
    )
    assert "updated project" in namespace.rerail("submit", *options, cwd=tmp_path).stderr
    namespace.rerail("status", "--watch", "project")
    assert "packed installed hidden 3" in namespace.kubectl("logs", Job(namespace, "project").pod(0))


def test_a_tfjob_is_converted_and_ends_with_the_same_bits_after_a_killed_pod(namespace, tmp_path):
    converted = rerail("convert", EXAMPLES / "tfjob/tfjob.yaml").stdout
    weights = []
    for name in ("calm", "killed"):
        namespace.kubectl("apply", "-f", "-", stdin=converted.replace("multi-worker", name))
        job = Job(namespace, name)
        if name == "killed":
            job.until(lambda status: status.get("checkpoint"), "a checkpoint")
            namespace.kubectl("delete", "pod", job.pod(1), "--force")
        status = job.reach("Succeeded", seconds=240)
        assert (status["step"], status.get("restarts", 0)) == (1800, name == "killed")
        assert "Training accuracy: 1.000; the model is in /train/model" in namespace.rerail("logs", name).stdout
        namespace.rerail("download", name, cwd=tmp_path)
        weights.append(exported_weights(tmp_path / f"runs/{name}/export/model.keras"))
    assert weights[0] == weights[1]


def test_the_readmes_walk_through(tmp_path):
    for name in ("k8s", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = f"{RERAIL.parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"KUBECONFIG": KUBECONFIG, "PATH": path}
    try:
        script = readme_commands("On a cluster")
        said = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True, timeout=400)
        assert Job(Namespace("default"), "digits").status()["restarts"] == 1
    finally:
        kubectl("-n", "default", "delete", "trainingjob/digits", "pvc/digits-runs", "--ignore-not-found")
    assert "test accuracy: 0.9" in said
    assert exported_weights(tmp_path / "runs/from-cluster/export/model.keras")


def test_a_controller_with_rights_in_one_namespace_serves_it(namespace):
    chart = (
        "template",
        "rerail",
        ROOT / "charts/rerail",
        "-n",
        namespace.name,
        f"--set=watchNamespace={namespace.name}",
    )
    objects = subprocess.check_output(["helm", *chart, "--set=replicas=1"], text=True)
    kubectl("-n", "rerail-system", "scale", "deployment/rerail-controller", "--replicas=0")
    try:
        wait_for(
            lambda: not get("-n", "rerail-system", "pods", "-l", "app.kubernetes.io/name=rerail-controller")["items"],
            "it to go",
        )
        kubectl("apply", "-f", "-", stdin=objects)
        namespace.start("confined", "--hurry", "--epochs=1", workers=1).reach("Succeeded")
        account = f"--as=system:serviceaccount:{namespace.name}:rerail-controller"
        kubectl("auth", "can-i", "list", "pods", "-n", "default", account, expect=1)
    finally:
        kubectl("delete", "--ignore-not-found", "-f", "-", stdin=objects)
        kubectl("-n", "rerail-system", "scale", "deployment/rerail-controller", "--replicas=2")
        kubectl("-n", "rerail-system", "rollout", "status", "deployment/rerail-controller")

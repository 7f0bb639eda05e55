"""The command line against the cluster."""

import re
import subprocess
import zipfile

import pytest

from tests.cluster.kube import KUBECONFIG, Job, apply, get, kubectl
from tests.launching import EXAMPLES, ROOT, SCRIPTS, exported_weights, rerail, wait_for
from tests.wording import says


def followers(job):
    """The processes that `rerail logs -f` has in a job's pods."""
    search = ("sh", "-c", "grep -la 'errands.follo[w]' /proc/[0-9]*/cmdline 2>/dev/null; true")
    return "".join(job.namespace.kubectl("exec", member["pod"], "--", *search) for member in job.status()["members"])


def helpers(namespace):
    return [pod["status"]["phase"] for pod in get("-n", namespace.name, "pods", "-l", "rerail.dev/helper")["items"]]


def test_submit_drill_roll_back_and_fetch_after_the_pods_are_gone(namespace, undisturbed, tmp_path):
    options = "--claim=training", "--checkpoint-every=20steps", "--spares=1", "--seed=0"
    namespace.rerail("submit", *options, SCRIPTS / "paced.py")
    job = Job(namespace, "paced")
    job.training()
    drill = namespace.rerail("drill", "--job=paced", "--kills=1", "--json").json()
    assert [0 < kill["checkpoint"] <= kill["resumed"] and kill["seconds"] > 0 for kill in drill["kills"]] == [True]

    screen = namespace.rerail("status", "paced").stdout
    assert re.match(r"paced: Running, step \d+/1000, loss [\d.]+, about .* left\n", screen)
    assert all(words in screen for words in (job.pod(1), "PodDeleted: rank 1: pod paced-", "goodput: "))

    said = namespace.rerail("submit", "--keep=100", "--spares=0", SCRIPTS / "paced.py").stderr
    assert re.findall("rerail:   (.*)", said) == ["checkpoint.keep: 3 -> 100", "spares: 1 -> 0"]
    job.training(after=job.steps()[-1][0])
    before = job.status()
    with namespace.having(namespace.object("ResourceQuota", "full", spec={"hard": {"pods": 0}})):
        step = namespace.rerail("checkpoints list", "--job=paced", "--json").json()[-1]["step"]
        assert step >= before["checkpoint"]["step"] - 20
        said = namespace.rerail("checkpoints rollback", "--job=paced", "--step=99999", expect=1).stderr
        assert says(said, "no checkpoint ... 99999 ... it has")
        with namespace.started("logs", "-f", "--rank=0", "paced", cwd=tmp_path):
            wait_for(lambda: "Epoch 1/20" in (tmp_path / "output").read_text(), "the log", 30)
            wait_for(lambda: followers(job), "the log to be followed", 30)
        wait_for(lambda: not followers(job), "a killed command's process to end", 30)
    assert (job.status()["phase"], job.status()["session"]) == ("Running", before["session"])

    wait_for(lambda: job.steps()[-1][1] > step + 30, "later checkpoints")
    (following := tmp_path / "following").mkdir()
    with namespace.started("logs", "-f", "paced", cwd=following) as follower:
        namespace.rerail("checkpoints rollback", "--job=paced", f"--step={step}")
        last = job.steps()[-1]
        job.until(lambda status: status["checkpoint"]["step"] == step, "the status to show the rollback", 10)
        session = job.training(after=last[0])
        assert next(reached for number, reached in job.steps() if number == session) == step + 1 < last[1]
        assert dict(job.events())["RolledBack"].endswith(f"step {step}")
        namespace.shell(f"touch {job.directory}/files/hurry")
        assert follower.wait(200) == 0
    status = namespace.rerail("status", "paced", "--json").json()
    assert (status["phase"], 0 < status["goodput"] < 1) == ("Succeeded", True)

    namespace.kubectl("delete", "pods", "-l", "rerail.dev/job=paced")
    followed = [line for line in (following / "output").read_text().splitlines() if not line.startswith("rerail: ")]
    narrow = {"min": {"cpu": "50m"}, "max": {"cpu": "900m", "memory": "300Mi"}, "maxLimitRequestRatio": {"memory": 2}}
    with namespace.having(namespace.object("LimitRange", "narrow", spec={"limits": [{"type": "Container", **narrow}]})):
        lines = namespace.rerail("logs", "paced", "--rank=0").stdout
    assert [line for line in followed if " rank 0] " in line] == lines.splitlines()
    assert "Epoch 20/20" in lines
    assert re.search(r"^\[0001-\w+ rank 0\] Epoch 1/20$", lines, re.MULTILINE)
    assert "rank 1]" not in lines
    assert "has succeeded" in namespace.rerail("submit", SCRIPTS / "paced.py", expect=1).stderr
    namespace.kubectl("delete", "trainingjob", "paced")
    namespace.rerail("download", "paced", cwd=tmp_path)
    assert exported_weights(tmp_path / "runs/paced/export/model.keras") == undisturbed
    assert (tmp_path / "runs/paced/files/steps.jsonl").exists()
    assert "was deleted" in rerail("report", "runs/paced", "--json", cwd=tmp_path).json()["sessions"][0]["cause"]
    wait_for(lambda: "paced-" not in namespace.kubectl("get", "pods"), "the helper pods to go")
    assert "there is no job pace in" in namespace.rerail("status", "pace", expect=1).stderr


@pytest.mark.long
def test_a_deleted_jobs_run_is_found_by_the_next_and_a_fresh_start_leaves_it_whole(namespace, tmp_path):
    (tmp_path / "again.py").write_text(
        "import keras, numpy as np, sys\n"
        "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(np.ones((4, 1)), np.ones(4), batch_size=2, callbacks=[keras.callbacks.TensorBoard('board')])\n"
        "open('word', 'w').write(sys.argv[1])\n"
    )
    job, usual = Job(namespace, "again"), ("--claim=training", "--workers=1", "again.py")
    assert "goes on" not in namespace.rerail("submit", *usual, "first", cwd=tmp_path).stderr
    assert job.reach("Succeeded")["message"] == "finished at step 2"
    assert "tfevents" in namespace.shell(f"ls {job.directory}/files/board/train")
    namespace.kubectl("delete", "trainingjob", "again")

    (tmp_path / "nowhere.yaml").write_text("spec: {nodeSelector: {pool: none}}")
    with namespace.started("download", "again", "--template=nowhere.yaml", cwd=tmp_path) as waiting:
        wait_for(lambda: "node affinity/selector" in (tmp_path / "output").read_text(), "a word of the wait", 30)
        waiting.terminate()
        assert (waiting.wait(20), helpers(namespace)) == (143, [])
    with namespace.started("download", "again", "--output=cut", cwd=tmp_path):
        wait_for(lambda: helpers(namespace), "a helper, whose command is then killed", 30)

    said = namespace.rerail("submit", "again.py", "old", cwd=tmp_path).stderr
    assert says(said, f"left in {namespace.name}/again ... claim training ... trains nothing")
    assert "without training" in job.reach("Succeeded")["message"]
    assert "--fresh" in wait_for(lambda: dict(job.events()).get("NothingTrained"), "the event", 30)
    contents = f"find {job.directory} -type f ! -path '*/logs/*' | sort | xargs sha256sum"
    old = namespace.shell(contents)
    said = namespace.rerail("submit", "--fresh", "again.py", "new", cwd=tmp_path).stderr
    assert says(said, f"stays in {namespace.name}/again ... claim training")
    status = job.reach("Succeeded")
    assert (status["message"], status["workers"], namespace.shell(contents)) == ("finished at step 2", 1, old)
    wait_for(lambda: helpers(namespace) == ["Succeeded"], "the helper to end by itself", 40)

    path = namespace.rerail("status", "again", "--json").json()["path"]
    namespace.kubectl("delete", "trainingjob", "again")
    namespace.rerail("download", "again", cwd=tmp_path)
    assert ((tmp_path / "runs/again/files/word").read_text(), helpers(namespace)) == ("new", [])
    namespace.kubectl("delete", "configmap", "rerail-last-run-again")
    said = namespace.rerail("download", "again", "--claim=training", "-o", tmp_path / "which", expect=1).stderr
    assert f"has {namespace.name}/again, {path}: name one with --path" in said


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
    said = namespace.rerail("submit", "project", cwd=tmp_path).stderr
    assert all(words in said for words in ("updated project", "train.py: changed"))
    namespace.rerail("status", "--watch", "project")
    assert "packed installed hidden 3" in namespace.kubectl("logs", Job(namespace, "project").pod(0))


def test_submitting_again_keeps_a_scale_and_leaves_no_old_code(namespace, tmp_path):
    def submit(text, *options, **more):
        (tmp_path / "idle.py").write_text(text)
        return namespace.rerail("submit", *options, tmp_path / "idle.py", **more).stderr

    def code():
        return len(get("-n", namespace.name, "configmaps", "-l", "rerail.dev/job=idle")["items"])

    with namespace.having(namespace.object("ResourceQuota", "full", spec={"hard": {"pods": 0}})):
        submit("0", "--claim=training", "--keep-best=accuracy:max")
        namespace.kubectl("scale", "trainingjob/idle", "--replicas=3", f"--kubeconfig={namespace.editor.name}")
        assert "nothing has changed in idle" in submit("0")
        wait_for(lambda: code() == 2, "the controller's copy", 30)
        for text in "12":
            assert re.findall("rerail:   (.*)", submit(text)) == ["idle.py: changed"]
        wait_for(lambda: code() == 3, "the code, its copy, and the copy before", 30)
        assert "keeps its run in training" in submit("2", "--claim=another", expect=1)
        spec = get("-n", namespace.name, "trainingjob", "idle")["spec"]
        assert (spec["workers"], spec["checkpoint"]["keepBest"]["mode"]) == (3, "max")
        namespace.kubectl("patch", "trainingjob", "idle", "--type=merge", "-p", '{"spec": {"suspend": true}}')
        assert "stays suspended" in submit("2")
        namespace.kubectl("delete", "trainingjob", "idle")
    question = ("auth", "can-i", "update", "trainingjobs", "--subresource=status")
    namespace.kubectl(*question, f"--kubeconfig={namespace.editor.name}", expect=1)


@pytest.mark.long
def test_a_tfjob_is_converted_and_ends_with_the_same_bits_after_a_killed_pod(namespace, tmp_path):
    converted = rerail("convert", EXAMPLES / "tfjob/tfjob.yaml").stdout.replace("  workers:", "  seed: 0\n  workers:")
    weights = []
    for name in ("calm", "killed"):
        namespace.kubectl("apply", "-f", "-", stdin=converted.replace("multi-worker", name))
        job = Job(namespace, name)
        if name == "killed":
            job.until(lambda status: status.get("checkpoint"), "a checkpoint")
            namespace.kubectl("delete", "pod", job.pod(1), "--force")
        status = job.reach("Succeeded", seconds=240)
        assert (status["step"], status.get("restarts", 0)) == (1800, name == "killed")
        resumed = [session["resumedStep"] for session in status["sessions"][1:] if "resumedStep" in session]
        assert {0 < step < 1800 for step in resumed} == ({True} if name == "killed" else set())
        assert "Training accuracy: 1.000; the model is in /train/model" in namespace.rerail("logs", name).stdout
        namespace.rerail("download", name, cwd=tmp_path)
        weights.append(exported_weights(tmp_path / f"runs/{name}/export/model.keras"))
    assert weights[0] == weights[1]


def test_uninstalling_leaves_the_jobs_and_a_controller_with_rights_in_one_namespace_serves_them(namespace):
    def key():
        return get("-n", "rerail-system", "secret", "rerail-controller-key")["metadata"]["uid"]

    chart = (
        "template",
        "rerail",
        ROOT / "charts/rerail",
        "-n",
        namespace.name,
        f"--set=watchNamespace={namespace.name}",
    )
    objects = subprocess.check_output(["helm", *chart, "--set=replicas=1"], text=True)
    job, key_before = namespace.start("confined", "--hurry", "--epochs=1", workers=1, suspend=True), key()
    try:
        kubectl("delete", "-k", ROOT / "k8s")
        wait_for(
            lambda: not get("-n", "rerail-system", "pods", "-l", "app.kubernetes.io/name=rerail-controller")["items"],
            "it to go",
        )
        namespace.start("unseen", suspend=True)
        said = rerail("status", "-n", namespace.name, "unseen", env={"KUBECONFIG": KUBECONFIG})  # the roles have gone
        assert "no controller" in said.stdout + said.stderr
        kubectl("apply", "-f", "-", stdin=objects)
        job.patch(suspend=False)
        job.reach("Succeeded")
        assert key() == key_before
        account = f"--as=system:serviceaccount:{namespace.name}:rerail-controller"
        kubectl("auth", "can-i", "list", "pods", "-n", "default", account, expect=1)
    finally:
        kubectl("delete", "--ignore-not-found", "-f", "-", stdin=objects)
        kubectl("apply", "-k", ROOT / "k8s")
        kubectl("-n", "rerail-system", "rollout", "status", "deployment/rerail-controller")

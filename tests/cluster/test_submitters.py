"""Whose job a name stands for, and what a deleted job leaves to the next. A quota keeps these jobs from training."""

import json
import socket

import pytest

from tests.cluster.kube import IMAGE, KUBECONFIG, apply, get
from tests.launching import in_process
from tests.wording import says


class Team:
    """People who share one service account. Each has a project folder with a script of the same name."""

    def __init__(self, namespace, folder, monkeypatch, name):
        self.namespace, self.folder, self.name, self._monkeypatch = namespace, folder, name, monkeypatch

    def submit(self, *options, login="ann", project="cats", kubeconfig=None, expect=0):
        (script := self.folder / project / f"{self.name}.py").parent.mkdir(exist_ok=True)
        script.write_text(f"PROJECT = {project!r}")
        self._monkeypatch.setenv("LOGNAME", login)
        cluster = ("-n", self.namespace.name, "--kubeconfig", kubeconfig or self.namespace.editor.name)
        return in_process("submit", *cluster, *options, script, expect=expect).stderr

    def job(self):
        return get("-n", self.namespace.name, "trainingjob", self.name)

    def delete(self, *others):
        self.namespace.kubectl("delete", f"trainingjob/{self.name}", *others)

    def record(self):
        data = get("-n", self.namespace.name, "configmap", f"rerail-last-run-{self.name}")["data"]
        return {key: json.loads(text) for key, text in data.items()}

    @property
    def path(self):
        return f"{self.namespace.name}/{self.name}"


@pytest.fixture
def team(namespace, tmp_path, monkeypatch, request):
    name = request.node.name.replace("_", "-")[5:40].strip("-")
    with namespace.having(namespace.object("ResourceQuota", "full", spec={"hard": {"pods": 0}})):
        yield Team(namespace, tmp_path, monkeypatch, name)
        namespace.kubectl("delete", "trainingjobs", "--all")


def test_nobody_else_edits_replaces_or_resumes_a_job_unless_they_adopt_it(team):
    team.submit("--claim=training", "--secret=anns")
    account = f"system:serviceaccount:{team.namespace.name}:editor"
    ann = f"ann@{socket.gethostname()} from {team.folder}/cats as {account}"
    before = team.job()["spec"], team.record()
    for stranger in ({"login": "bob"}, {"project": "dogs"}, {"kubeconfig": KUBECONFIG}):
        said = team.submit(expect=1, **stranger)
        assert says(said, f"job {team.name} ... by {ann} ... you are")
        assert said.endswith(f"--adopt {team.name}")
    assert ann in team.submit("--fresh", f"--name={team.name}", login="bob", expect=1)
    assert (team.job()["spec"], team.record()) == before

    team.delete()
    for options in ((), ("--claim=training",), ("--fresh",)):
        said = team.submit(*options, login="bob", expect=1)
        assert says(said, f"{team.path} ... claim training ... by {ann}")
    assert team.record() == before[1]

    assert "goes on with the run" in team.submit(f"--adopt={team.name}", login="bob")
    assert "nothing has changed" in team.submit(login="bob")
    assert "was submitted by bob@" in team.submit(expect=1)
    assert f"-> {ann}\n" in team.submit(f"--adopt={team.name}")
    assert "nothing has changed" in team.submit()


def test_a_deleted_job_keeps_its_settings_and_the_places_of_its_runs(team, tmp_path):
    (tmp_path / "pod.yaml").write_text("spec: {nodeSelector: {pool: a}}")
    (tmp_path / "needs.txt").write_text("six")
    files = (f"--template={tmp_path}/pod.yaml", f"--requirements={tmp_path}/needs.txt")
    team.submit("--claim=training", "--secret=keys", "--workers=3", "--seed=0", "--keep=9", "--image=mine:1", *files)
    team.namespace.kubectl("label", "trainingjob", team.name, "team=vision")
    team.submit("--spares=1")
    before = team.job()["spec"]
    team.delete()

    assert "keeps its run in training" in team.submit("--url=s3://bucket", expect=1)
    assert f"left in {team.path} in the claim training" in team.submit()
    before["checkpoint"]["path"] = team.path
    assert (team.job()["spec"], team.job()["metadata"]["labels"]) == (before, {"team": "vision"})
    assert before["seed"] == 0
    assert f"{team.name}-runs" not in team.namespace.kubectl("get", "pvc")

    team.delete()
    assert says(team.submit("--fresh", "--url=s3://bucket"), f"stays in {team.path} ... claim training")
    second = f"{team.path}_{team.job()['metadata']['uid'][:8]}"
    assert f"stays in {second} in s3://bucket" in team.submit("--fresh", "--claim=training")
    runs = [{"claimName": "training", "path": team.path}, {"url": "s3://bucket", "path": second}]
    assert (team.record()["earlierRuns"], team.record()["spec"]["seed"]) == (runs, 0)
    assert team.job()["spec"]["template"] == before["template"]


def test_a_job_from_kubectl_is_adopted_by_name_and_keeps_its_seed_until_it_starts_fresh(team):
    team.namespace.start(team.name, seed=0)  # as an earlier CRD has stored each job
    assert "submitted by somebody unknown" in team.submit(expect=1)
    assert "submitter: unknown -> ann@" in team.submit(f"--adopt={team.name}")
    assert "checkpoint.keep: 3 -> 5" in team.submit("--keep=5")
    assert team.job()["spec"]["seed"] == 0
    assert "seed" not in team.record()["spec"]
    team.submit("--fresh")
    assert "seed" not in team.job()["spec"]


def test_an_earlier_releases_record_is_adopted_by_name(team, tmp_path):
    (tmp_path / "needs.txt").write_text("six")
    team.submit("--claim=training", "--secret=keys", f"--requirements={tmp_path}/needs.txt")
    template = team.job()["spec"]["template"]
    team.delete(f"configmap/rerail-last-run-{team.name}")
    place = {"claimName": "training", "path": f"{team.path}_0123abcd"}
    data = {"spec": json.dumps({"image": IMAGE, "template": template, "checkpoint": place})}
    apply(team.namespace.object("ConfigMap", f"rerail-last-run-{team.name}", data=data))

    assert "submitted by somebody unknown" in team.submit(expect=1)
    assert "give --requirements again" in team.submit(f"--adopt={team.name}", expect=1)
    team.submit(f"--adopt={team.name}", f"--requirements={tmp_path}/needs.txt")
    spec = team.job()["spec"]
    assert spec["template"] == template
    assert spec["checkpoint"].items() >= (place | {"keepHistory": 10}).items()


def test_a_name_is_free_once_its_claim_has_gone(team):
    claim = f"pvc/{team.name}-runs"
    team.submit("--secret=anns")
    team.delete(claim)
    said = team.submit()
    assert says(said, f"has gone ... {team.path} ... claim {team.name}-runs")
    assert ("goes on" in said, "anns" in json.dumps(team.job()["spec"])) == (False, True)

    team.delete(f"configmap/rerail-last-run-{team.name}")
    assert says(team.submit(login="bob", expect=1), "left the claim ... -runs ... by ann@")
    assert "goes on with the run" in team.submit("--secret=anns")
    team.delete(claim)
    team.submit(login="bob")
    assert "template" not in team.job()["spec"]
    team.delete(claim)

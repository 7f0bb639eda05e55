"""The Helm chart installs what k8s/ does."""

import subprocess

import yaml

from tests.launching import ROOT


def objects(*command):
    found = filter(None, yaml.safe_load_all(subprocess.check_output(command)))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in found}


def rendered(program, *options):
    return objects(program("helm"), "template", "rerail", ROOT / "charts/rerail", "--include-crds", *options)


def test_the_defaults_are_the_kustomization(program):
    wanted = objects(program("kubectl"), "kustomize", ROOT / "k8s")
    crd = yaml.safe_load((ROOT / "k8s/crd.yaml").read_text())
    wanted[crd["kind"], crd["metadata"]["name"]] = crd
    assert rendered(program, "--namespace=rerail-system") == wanted


def test_what_an_uninstall_deletes_holds_no_job_no_run_and_no_key(program):
    kustomizations = sorted(path.parent for path in (ROOT / "k8s").rglob("kustomization.yaml"))
    found = [objects(program("kubectl"), "kustomize", folder) for folder in kustomizations]
    found.append(objects(program("helm"), "template", "rerail", ROOT / "charts/rerail"))  # Helm never deletes crds/
    kinds = {kind for each in found for kind, _ in each}
    assert {"Deployment", "TrainingJob"} <= kinds
    assert kinds & {"CustomResourceDefinition", "Namespace", "PersistentVolumeClaim", "Secret"} == set()


def test_for_one_namespace_it_has_no_right_outside_it(program):
    found = rendered(program, "--namespace=team", "--set=watchNamespace=team", "--set=nodeSelector.pool=system")
    del found["CustomResourceDefinition", "trainingjobs.rerail.dev"]
    assert {manifest["metadata"].get("namespace") for manifest in found.values()} == {"team"}
    pod = found["Deployment", "rerail-controller"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"] == ["--own-namespace=team", "--watch-namespace=team"]
    assert pod["nodeSelector"] == {"pool": "system"}


def test_for_one_namespace_queues_add_only_the_reading_of_flavours_and_priorities_outside_it(program):
    found = rendered(program, "--namespace=team", "--set=watchNamespace=team", "--set=queues=true")
    (role,) = [manifest for (kind, _), manifest in found.items() if kind == "ClusterRole"]
    assert [rule["verbs"] for rule in role["rules"]] == [["get"], ["get", "list"]]
    assert ["workloads"] in [rule["resources"] for rule in found["Role", "rerail-controller"]["rules"]]


def test_kueue_gets_its_role_when_its_namespace_is_named(program):
    without, found = rendered(program), rendered(program, "--set=kueueNamespace=kueue-system")
    added = [manifest for key, manifest in found.items() if key not in without]
    assert added == list(yaml.safe_load_all((ROOT / "k8s/kueue.yaml").read_text()))


def test_the_operator_gets_the_monitors_and_the_alerts_with_the_labels_that_it_selects(program):
    values = (
        "podMonitor.enabled=true,podMonitor.labels.release=prom,prometheusRule.enabled=true,prometheusRule.labels.n=1"
    )
    found = rendered(program, "--namespace=rerail-system", f"--set={values}")
    for monitor in yaml.safe_load_all((ROOT / "k8s/monitoring/podmonitors.yaml").read_text()):
        monitor["metadata"]["labels"] = {"release": "prom"}
        assert found["PodMonitor", monitor["metadata"]["name"]] == monitor
    rule = found["PrometheusRule", "rerail"]
    assert rule["metadata"]["labels"] == {"n": "1"}
    assert rule["spec"] == yaml.safe_load((ROOT / "k8s/prometheus/alerts.yml").read_text())

    found = rendered(program, "--namespace=team", "--set=watchNamespace=team,podMonitor.enabled=true")
    assert found["PodMonitor", "rerail-workers"]["spec"]["namespaceSelector"] == {"matchNames": ["team"]}

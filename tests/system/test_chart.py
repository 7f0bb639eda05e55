"""The Helm chart installs what k8s/ does."""

import subprocess

import yaml

from tests.launching import ROOT


def objects(*command):
    found = filter(None, yaml.safe_load_all(subprocess.check_output(command)))
    return {(it["kind"], it["metadata"]["name"]): it for it in found}


def rendered(program, *options):
    return objects(program("helm"), "template", "rerail", ROOT / "charts/rerail", "--include-crds", *options)


def test_the_defaults_are_the_kustomization(program):
    wanted = objects(program("kubectl"), "kustomize", ROOT / "k8s")
    del wanted["Namespace", "rerail-system"]  # Helm's own --create-namespace makes it
    assert rendered(program, "--namespace=rerail-system") == wanted


def test_for_one_namespace_it_has_no_right_outside_it(program):
    found = rendered(program, "--namespace=team", "--set=watchNamespace=team", "--set=nodeSelector.pool=system")
    del found["CustomResourceDefinition", "trainingjobs.rerail.dev"]
    assert {it["metadata"].get("namespace") for it in found.values()} == {"team"}
    pod = found["Deployment", "rerail-controller"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"] == ["--own-namespace=team", "--watch-namespace=team"]
    assert pod["nodeSelector"] == {"pool": "system"}

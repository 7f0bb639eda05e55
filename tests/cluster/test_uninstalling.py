"""A job trains through the controller's removal and return."""

import subprocess

import pytest

from tests.cluster.controllers import CONTROLLERS, rolled_out
from tests.cluster.kube import KUBECONFIG, get, kubectl
from tests.launching import ROOT, wait_for


def helm(*arguments):
    subprocess.run(["helm", f"--kubeconfig={KUBECONFIG}", "--namespace=rerail-system", *arguments], check=True)


@pytest.mark.long
def test_a_job_trains_on_while_kustomize_and_helm_uninstall_and_recovers_afterwards(namespace):
    def trains_without_a_controller():
        wait_for(lambda: not get(*CONTROLLERS)["items"], "the controller to go")
        step = job.steps()[-1][1]
        wait_for(lambda: job.steps()[-1][1] > step + 5, "further steps")

    job = namespace.start("lasting")
    session = job.training()
    try:
        kubectl("delete", "-k", ROOT / "k8s")
        trains_without_a_controller()
        helm("install", "rerail", ROOT / "charts/rerail")
        rolled_out()
        helm("uninstall", "rerail", "--wait")
        trains_without_a_controller()
    finally:
        kubectl("apply", "-k", ROOT / "k8s")
        rolled_out()
    assert job.steps()[-1][0] == session

    namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    job.training(after=session)
    job.finish()
    assert (job.status()["step"], job.status()["restarts"]) == (1000, 1)
    assert max(job.redone()) < 2 * 20

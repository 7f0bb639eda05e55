"""What a pod's request for GPUs means for its worker."""

import pytest

from rerail.errors import RerailError
from rerail.protocol import SETTINGS_VARIABLE, Settings
from rerail_controller.kubernetes import manifests
from rerail_controller.spec import JobSpec

CLAIM = {"claims": [{"name": "card"}]}


def spec(resources=None, pod=None, **more):
    template = {"spec": {"containers": [{"name": "trainer", "resources": resources or {}}], **(pod or {})}}
    return JobSpec(image="i", script="a.py", checkpoint={"claimName": "c"}, template=template, **more)


def pod_of(job):
    return manifests.pod(manifests.Owner("a", "b", "uid", job), "pod")["spec"]


def settings(job):
    variables = {variable["name"]: variable.get("value") for variable in manifests.trainer_of(pod_of(job))["env"]}
    return Settings.from_json(variables[SETTINGS_VARIABLE])


@pytest.mark.parametrize(
    ("name", "amount"),
    [
        ("nvidia.com/gpu", "1"),
        ("nvidia.com/mig-1g.5gb", 1),
        ("nvidia.com/gpu.shared", 2),
        ("nvidia.com/mig-1g.5gb.shared", 2),
        ("amd.com/gpu", 1),
        ("amd.com/cpx_nps4", 1),
        ("gpu.intel.com/i915", 1),
        ("aliyun.com/gpu-mem", 8),
    ],
)
def test_a_worker_must_see_the_gpu_that_it_asks_for(name, amount):
    assert settings(spec({"limits": {name: amount}})).gpu == "required"
    assert settings(spec({"limits": {name: 0}})).gpu is None
    assert settings(spec({"limits": {name: amount}}, gpu=False)).gpu is None


def test_a_claim_counts_unless_it_is_another_containers_or_the_job_says_otherwise():
    pod = {"resourceClaims": [{"name": "card", "resourceClaimTemplateName": "one"}]}
    assert settings(spec(CLAIM, pod)).gpu == settings(spec(None, pod)).gpu == "claimed"
    assert settings(spec(CLAIM, pod, gpu=False)).gpu is None
    assert settings(spec(None, pod | {"initContainers": [{"name": "other", "resources": CLAIM}]})).gpu is None
    assert settings(spec({"limits": {"cpu": 2, "rdma/hca": 1}})).gpu is None
    assert settings(spec(gpu=True)).gpu == "required"


@pytest.mark.parametrize(
    ("limits", "more", "words"),
    [
        ({"nvidia.com/mig-1g.5gb": 2}, {}, "a worker takes one GPU"),
        ({"nvidia.com/mig-1g.5gb": 1, "nvidia.com/gpu": 1}, {}, "a worker takes one GPU"),
        ({"nvidia.com/gpu.shared": 1}, {"understudy": True, "workers": 1}, "cannot share"),
        ({"nvidia.com/gpu.shared": 1}, {"exchange": "nccl"}, "which nvidia.com/gpu.shared is not"),
        ({"nvidia.com/mig-1g.5gb": 1}, {"exchange": "nccl"}, "NCCL needs a whole GPU"),
    ],
)
def test_what_a_worker_cannot_do_is_refused(limits, more, words):
    with pytest.raises(RerailError, match=words):
        pod_of(spec({"limits": limits}, **more))


def test_nccl_gets_shared_memory_unless_the_template_has_its_own():
    def shared_memory(job):
        pod = pod_of(job)
        names = [
            mount["name"] for mount in manifests.trainer_of(pod)["volumeMounts"] if mount["mountPath"] == "/dev/shm"
        ]
        return [volume["emptyDir"] for volume in pod["volumes"] if volume["name"] in names]

    job = spec({"limits": {"nvidia.com/gpu": 1}}, exchange="nccl")
    assert (settings(job).exchange, shared_memory(job), shared_memory(spec())) == ("nccl", [{"medium": "Memory"}], [])
    job.template["spec"]["volumes"] = [{"name": "own", "emptyDir": {"sizeLimit": "1Gi"}}]
    job.template["spec"]["containers"][0]["volumeMounts"] = [{"name": "own", "mountPath": "/dev/shm"}]
    assert shared_memory(job) == [{"sizeLimit": "1Gi"}]


def test_the_default_that_the_api_server_fills_in_gives_a_stored_job_no_new_pods():
    assert spec(exchange="tcp").revision() == spec().revision() != spec(exchange="nccl").revision()


@pytest.mark.parametrize("given", [None, True, False])
def test_deterministic_reaches_the_worker_with_its_three_values(given):
    assert settings(spec(deterministic=given)).deterministic is given


def test_the_true_that_stored_jobs_have_for_deterministic_gives_them_no_new_pods():
    assert spec(deterministic=True).revision() == spec().revision() != spec(deterministic=False).revision()

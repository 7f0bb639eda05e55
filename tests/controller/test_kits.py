"""What a pod gets from the controller's image, and when that gives a job new pods."""

import asyncio
from types import SimpleNamespace

import pytest

from rerail_controller.kubernetes import manifests
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.kubernetes.leader import Leader
from rerail_controller.spec import JobSpec

MODEST = {"cpu": "100m", "memory": "512Mi"}


def owner(release="1", resources=None, **spec):
    template = {"spec": {"containers": [{"name": "trainer", "resources": resources or {}}]}}
    spec = {"image": "own", "script": "s.py", "checkpoint": {"claimName": "runs"}, "template": template, **spec}
    return manifests.Owner("team", "job", "uid", JobSpec.model_validate(spec), Kit(release=release))


def test_a_new_release_or_a_demand_for_determinism_gives_new_pods_and_keeps_the_copy_of_the_code():
    owners = [owner(), owner(release="2"), owner(deterministic=True)]
    assert (len({each.revision for each in owners}), len({each.code_name for each in owners})) == (3, 1)
    assert [owner().has_spec_of(each.revision) for each in (*owners, owner(image="other"))] == [True, True, True, False]


def test_the_kit_is_noted_once_for_as_long_as_a_namespace_has_jobs():
    noted = []

    async def note(_, namespace):
        noted.append(namespace)

    async def lead():
        leader = Leader(None, None, b"key", None, None, "system", SimpleNamespace(note=note))

        async def see(namespace, uid, **more):
            metadata = {"namespace": namespace, "name": uid, "uid": uid, "creationTimestamp": "", **more}
            leader._job_seen({"metadata": metadata | {"resourceVersion": "1", "generation": 1}})
            await asyncio.sleep(0)

        for namespace, uid in (("team", "a"), ("team", "b"), ("other", "c")):
            await see(namespace, uid)
        await see("team", "a", deletionTimestamp="")
        await see("team", "d")
        assert noted == ["team", "other"]
        await see("other", "c", deletionTimestamp="")
        await see("other", "e")

    asyncio.run(lead())
    assert noted == ["team", "other", "other"]


@pytest.mark.parametrize(
    ("given", "sized", "wanted"),
    [
        ({}, False, {"requests": MODEST}),
        ({}, True, {}),
        ({"limits": {"nvidia.com/gpu": 1}}, False, {"limits": {}, "requests": MODEST}),
        ({"limits": {"memory": "8Gi"}}, False, {"limits": {"memory": "8Gi"}}),
    ],
    ids=["nothing", "a LimitRange", "only a GPU", "its own"],
)
def test_only_a_pod_that_would_be_best_effort_gets_requests_and_the_kit_takes_no_device(given, sized, wanted):
    spec = manifests.pod(owner(resources=given), "pod", sized=sized)["spec"]
    assert spec["initContainers"][0]["resources"] == wanted
    assert manifests.trainer_of(spec)["resources"].get("requests") == wanted.get("requests")


def test_only_a_job_on_an_object_store_gets_its_client():
    pods = [manifests.pod(job, "pod") for job in (owner(), owner(checkpoint={"url": "gs://runs"}))]
    assert [pod["spec"]["initContainers"][0]["command"][3:-1] for pod in pods] == [["agent"], ["agent", "gs"]]

"""The pod that reaches a run directory, as an API server receives it. tests/cluster/ runs it."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rerail.errors import RerailError
from rerail_cli.cluster import helper_pod, helper_size
from rerail_cli.cluster.connection import Cluster
from rerail_controller.kubernetes.api import Api
from rerail_controller.kubernetes.manifests import Owner
from rerail_controller.spec import JobSpec
from tests.controller.test_api import kubeconfig
from tests.wording import says

QUOTA = 'pods "x" is forbidden: exceeded quota: team, requested: pods=1'


def helper(tmp_path, pod, *, openshift=False, workers=(), refusals=()):
    """The spec of the pod that is made, for a user who may list nothing but pods."""
    made, refusals = [], list(refusals)

    async def answer(request):
        last = request.path.rpartition("/")[2]
        if request.method == "POST":
            if refusals:
                return web.json_response({"message": refusals.pop(0)}, status=403)
            made.append(await request.json())
            made[0]["metadata"] |= {"uid": "1", "creationTimestamp": "2030-01-01T00:00:00Z"}
            return web.json_response(made[0])
        if "openshift" in request.path:
            return web.json_response({"kind": "APIResourceList"}, status=200 if openshift else 404)
        if last == "pods":
            return web.json_response({"items": workers if "job-uid" in request.query["labelSelector"] else []})
        if last == "runs":
            return web.json_response({"spec": {"accessModes": ["ReadWriteMany"]}})
        if "-helper-" in last:
            state = {"podIP": "127.0.0.1", "containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}
            return web.json_response(made[0] | {"status": state})
        return web.json_response({"message": "forbidden"}, status=403)

    async def start():
        (application := web.Application()).router.add_route("*", "/{path:.*}", answer)
        spec = JobSpec(image="i", script="s", checkpoint={"claimName": "runs"}, template={"spec": pod})
        async with Server(application) as server:
            api = await Api.from_kubeconfig(kubeconfig(tmp_path, "a", f"http://127.0.0.1:{server.port}"))
            try:
                async with helper_pod.running(Cluster(api, "a"), Owner("a", "job", "uid", spec)):
                    return made[0]["spec"]
            finally:
                await api.close()

    return asyncio.run(start())


def test_it_tolerates_what_the_workers_do_and_takes_neither_their_gpu_nor_their_data(tmp_path):
    own, queues = {"key": "team", "operator": "Exists"}, {"key": "spot", "operator": "Exists"}
    trainer = {"name": "trainer", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    trainer["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    pod = {"tolerations": [own], "containers": [trainer], "volumes": volumes}
    spec = helper(tmp_path, pod, workers=[{"spec": {"tolerations": [own, queues]}}])
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["team", "spot", "nvidia.com/gpu"]
    assert spec["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}
    assert [volume["persistentVolumeClaim"] for volume in spec["volumes"] if "emptyDir" not in volume] == [
        {"claimName": "runs"}
    ]


@pytest.mark.parametrize(
    ("openshift", "chosen", "ids"),
    [(False, {}, [1000, 1000]), (True, {}, [None, None]), (True, {"runAsUser": 7}, [7, None])],
)
def test_openshift_assigns_its_user_and_group(tmp_path, openshift, chosen, ids):
    context = helper(tmp_path, {"securityContext": chosen}, openshift=openshift)["securityContext"]
    assert [context.get("runAsUser"), context.get("fsGroup")] == ids


def test_it_waits_aloud_for_a_full_quota_and_for_no_other_refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(helper_pod, "_QUIET_SECONDS", 0)
    assert helper(tmp_path, {}, refusals=[QUOTA])
    assert says(capsys.readouterr().err, "waiting ... exceeded quota: team")
    with pytest.raises(RerailError, match=r"cannot start a pod .*: violates PodSecurity"):
        helper(tmp_path, {}, refusals=["violates PodSecurity"])
    monkeypatch.setattr(helper_pod, "_START_SECONDS", 0)
    with pytest.raises(RerailError, match=r"cannot start a pod .*: exceeded quota"):
        helper(tmp_path, {}, refusals=[QUOTA])


@pytest.mark.parametrize(
    ("rule", "left", "cpu"),
    [
        ({}, {}, ("10m", "1000m")),
        ({"min": {"cpu": "2"}}, {}, ("2000m", "2000m")),
        ({"max": {"cpu": "50m"}}, {}, ("10m", "50m")),
        ({"maxLimitRequestRatio": {"cpu": "3"}}, {}, ("334m", "1000m")),
        ({"maxLimitRequestRatio": {"cpu": "2"}}, {"requests.cpu": "4200m"}, ("200m", "400m")),
        ({}, {"limits.cpu": "4300m"}, ("10m", "300m")),
        ({}, {"limits.cpu": "4"}, ("10m", "100m")),
    ],
)
def test_its_size_fits_the_limit_ranges_and_what_is_left_of_the_quotas(rule, left, cpu):
    ranges = [{"spec": {"limits": [{"type": "Pod", **rule}, {"type": "PersistentVolumeClaim", "min": {"cpu": 9}}]}}]
    fitted = helper_size.fitted(ranges, [{"status": {"hard": left, "used": dict.fromkeys(left, "4")}}, {}])
    assert (fitted["requests"]["cpu"], fitted["limits"]["cpu"]) == cpu

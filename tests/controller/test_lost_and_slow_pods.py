"""Pods that do not answer: on a dead node, or only starved."""

import asyncio
import dataclasses
from datetime import timedelta

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rerail.protocol import AgentState
from rerail_controller import agents
from rerail_controller.kubernetes.pod_events import why_waiting
from rerail_controller.kubernetes.pod_reader import read_pod
from rerail_controller.model import Pod
from tests.controller.world import START, World
from tests.wording import says


def on_one_node():
    world = World(workers=2)
    world.one_node = True
    return world.train_to(15)


def test_pods_that_must_share_a_node_leave_a_dead_one_together():
    world = on_one_node()
    dead = world.pod(0).node
    world.dead = world.tainted = {dead}
    for pod in list(world.pods.values()):
        world.change(pod, silent_since=world.now)
    status = world.run(lambda state: state.status.restarts and state.status.phase == "Running", limit=60).status
    (node,) = {pod.node for pod in world.pods.values()}
    assert (node != dead, status.sessions[-1].resumed_step, status.failures) == (True, 10, 0)


def test_a_node_is_not_shunned_for_one_silent_pod_while_its_neighbour_answers():
    world = on_one_node()
    world.change(world.pod(1), silent_since=world.now - timedelta(seconds=25), ready=False)
    world.run(lambda state: state.status.restarts and state.status.phase == "Running", limit=10)


def test_a_pod_that_answers_gets_its_whole_grace_period_and_none_is_forced_twice():
    world = World(workers=2).train_to(5)
    world.change(pod := world.pod(1), deadline=world.now + timedelta(seconds=600), ready=False)
    assert world.decide().force == ()
    world.change(pod, deadline=world.now - timedelta(seconds=31), forced=True)  # a finalizer keeps it
    assert world.decide().force == ()
    world.change(pod, forced=False)
    assert [forced.uid for forced in world.decide().force] == [pod.uid]


@pytest.mark.parametrize(("seconds", "replaced"), [(25, 0), (110, 0), (200, 1), (900, 3)])
def test_pods_that_need_long_to_answer_get_to_train_and_each_replacement_is_told(seconds, replaced):
    world = World(workers=2)
    world.start_seconds = seconds
    assert says(world.wait(22).status.message, "slow to start ... not answered")
    world.run(lambda state: state.status.phase == "Running", limit=2 * seconds + 120)
    assert (world.made, world.reasons().count("NoAnswer")) == (2 + 2 * replaced, 2 * replaced)
    assert (world.reasons().count("SlowStart"), world.status.failures) == (1 + replaced, 0)


def test_a_slow_spare_is_kept_and_its_limits_are_named():
    world = World(workers=1, steps=1000).train_to(5)
    world.start_seconds = 100
    world.edit(spares=1)
    world.decide()
    (spare,) = (pod for pod in world.pods.values() if not pod.agent)
    world.change(spare, cpu_limit="10m", memory_limit="1Gi")
    assert says(world.wait(90).status.message, "(cpu 10m, memory 1Gi) ... too low")
    assert (world.wait(20).status.message, world.made) == ("", 2)
    world.hear(spare, warm=False, problem="the import ran out of memory")
    assert says(world.decide().status.message, f"short of pods ... {spare.name} ... out of memory")


def test_a_pod_that_is_slow_to_get_its_copy_of_rerail_is_named_with_its_limits():
    world = World(workers=1)
    world.start_seconds = 1000
    world.decide()
    (pod,) = world.pods.values()
    now = world.now.isoformat()
    status = {
        "initContainerStatuses": [{"name": "rerail", "state": {"running": {"startedAt": now}}}],
        "containerStatuses": [{"name": "trainer", "state": {"waiting": {"reason": "PodInitializing"}}}],
    }
    metadata = {"name": pod.name, "uid": pod.uid, "creationTimestamp": now}
    seen = read_pod({"metadata": metadata, "spec": {"containers": []}, "status": status})
    world.change(pod, copying_since=seen.copying_since, waiting=seen.waiting, host=seen.host, cpu_limit="30m")
    assert "PodInitializing" in world.wait(15).status.message
    assert says(world.wait(10).status.message, "being copied ... (cpu 30m)")
    assert world.reasons().count("SlowStart") == 1


def test_pods_that_fall_silent_while_they_import_get_longer_each_time():
    world, silence = World(workers=1), timedelta(seconds=70)
    for _ in range(200):
        world.decide()
        world.now += timedelta(seconds=1)
        for pod in list(world.pods.values()):
            warm = world.now - pod.created > silence
            world.change(pod, agent=AgentState(warm=warm), ready=warm, silent_since=None if warm else pod.created)
    assert (world.made, world.reasons().count("NoAnswer"), world.status.phase) == (3, 2, "Starting")


def test_the_loss_of_pods_that_had_trained_does_not_slow_the_next_verdict():
    world = World(workers=2, steps=1000).train_to(15)
    for _ in range(3):
        world.change(lost := world.pod(1), silent_since=world.now)
        assert lost.uid not in [member.uid for member in world.wait(13).status.members]
        world.wait(15)


def test_an_agent_that_is_late_with_every_answer_is_heard(monkeypatch):
    async def answer(_):
        await asyncio.sleep(0.5)
        return web.json_response(text=AgentState(warm=True).to_json())

    async def listen():
        (application := web.Application()).router.add_get("/state", answer)
        async with Server(application) as server, agents.http_session() as http, asyncio.timeout(10):
            news = asyncio.Event()
            link = agents.AgentLink(http, f"127.0.0.1:{server.port}", "", poll_seconds=0, changed=news.set)
            await news.wait()
            link.close()
            return link.state

    monkeypatch.setattr(agents, "_PATIENCE_SECONDS", 0.1)
    assert asyncio.run(listen()).warm


def test_a_volume_that_cannot_be_attached_is_explained():
    def warning(reason, message, second):
        return {
            "type": "Warning",
            "reason": reason,
            "message": message,
            "lastTimestamp": f"2030-01-01T00:00:0{second}Z",
        }

    pod = Pod("pod", "uid", START, waiting="ContainerCreating")
    events = [warning("FailedScheduling", "no room", 1)]
    assert why_waiting(pod, events) == "ContainerCreating"
    events += [warning("FailedAttachVolume", "Multi-Attach error", 2), warning("FailedMount", "timed out", 3)]
    assert says(why_waiting(pod, events), "volume ... still attached")
    assert why_waiting(dataclasses.replace(pod, waiting="ErrImagePull"), events) == "ErrImagePull"

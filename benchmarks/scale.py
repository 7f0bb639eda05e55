"""The real controller and API server, with hundreds of stand-in agents and no containers.

Pods are bound to no node. This process marks them Running at loopback addresses, and answers there as their agents.
"""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import time

import psutil
from aiohttp import web

from benchmarks.trials import TRIALS, record
from rerail.agent.changes import Changes
from rerail.protocol import AGENT_PORT, AgentState, Assignment, Commit, Exit, Progress
from rerail_controller.kubernetes.api import Api, path
from rerail_controller.kubernetes.follower import Follower
from tests.cluster.kube import KUBECONFIG, kubectl
from tests.launching import ROOT, free_port


class Agent:
    def __init__(self):
        self.state, self.changes, self.assigned = AgentState(warm=True, port=1), Changes(), 0.0

    def change(self, **changes):
        self.changes.note()
        self.state = self.state.but(**changes, revision=self.changes.revision)

    def answer(self):
        step = int(time.monotonic())
        progress = Progress(
            activity="training", calls=1, resumed_step=0, step=step, steps_done=step, logs={"loss": 1 / step}
        )
        commit = Commit(
            name=f"step-{step:09}_session-{self.state.session}", step=step, time=time.time(), seconds=1, size=1
        )
        state = self.state.but(progress=progress, commit=commit) if self.state.session else self.state
        return web.json_response(text=state.to_json())

    async def handle(self, request):
        if request.method == "PUT":
            new = Assignment.from_json(await request.read())
            if new.session != self.state.session:
                self.assigned = time.monotonic()
                self.change(exit=None)
            self.change(session=new.session, rank=new.rank, order=new.order, acknowledged=new.acknowledged)
        else:
            await self.changes.wait(int(request.query["after"]), float(request.query["wait"]))
        return self.answer()


class World:
    def __init__(self, api, namespace):
        self.api, self.namespace = api, namespace
        self.agents, self.jobs, self.phases, self.writes = {}, {}, {}, 0
        self._known, self._tasks, self._numbers = set(), [], itertools.count(2)

    def pod_seen(self, pod):
        if (name := pod["metadata"]["name"]) not in self._known:
            self._known.add(name)
            number = next(self._numbers)
            self.agents[address := f"127.1.{number // 250}.{number % 250 + 1}"] = agent = Agent()
            self.jobs.setdefault(pod["metadata"]["labels"]["rerail.dev/job"], []).append(agent)
            container = {
                "name": "trainer",
                "state": {"running": {}},
                "image": "",
                "imageID": "",
                "ready": True,
                "restartCount": 0,
            }
            status = {
                "podIP": address,
                "containerStatuses": [container],
                "conditions": [{"type": "Ready", "status": "True"}],
            }
            self._tasks.append(
                asyncio.create_task(
                    self.api.call("PATCH", path("pods", self.namespace, name, "status"), {"status": status})
                )
            )

    def job_seen(self, job):
        self.writes += 1
        self.phases[job["metadata"]["name"]] = job.get("status", {}).get("phase")

    async def all_running(self, count):
        async with asyncio.timeout(600):
            while list(self.phases.values()).count("Running") < count:
                await asyncio.sleep(0.5)

    async def fail(self, job):
        agents, started = self.jobs[job], time.monotonic()
        agents[-1].change(exit=Exit(kind="killed"))
        async with asyncio.timeout(60):
            while min(agent.assigned for agent in agents) < started:
                await asyncio.sleep(0.05)
        return max(agent.assigned for agent in agents) - started


async def measure(jobs, workers):
    namespace = f"scale-{jobs}-{os.getpid()}"
    kubectl("create", "namespace", namespace)
    options = [f"--own-namespace={namespace}", f"--watch-namespace={namespace}", f"--port={free_port()}"]
    command = [sys.executable, "-m", "rerail_controller", f"--kubeconfig={KUBECONFIG}", *options]
    controller, api = psutil.Popen(command, stderr=subprocess.DEVNULL), await Api.from_kubeconfig(KUBECONFIG)
    world = World(api, namespace)
    runner = web.ServerRunner(
        web.Server(lambda request: world.agents[request.host.partition(":")[0]].handle(request)), shutdown_timeout=0.1
    )
    await runner.setup()
    await web.TCPSite(runner, "0.0.0.0", AGENT_PORT, backlog=2048).start()
    following = asyncio.gather(
        Follower(api, path("pods", namespace), seen=world.pod_seen, gone=print).run(),
        Follower(api, path("trainingjobs", namespace), seen=world.job_seen, gone=print).run(),
    )
    try:
        spec = {"workers": workers, "image": "none", "script": "none", "checkpoint": {"url": "s3://none"}}
        spec["template"] = {"spec": {"schedulerName": "nobody"}}
        for number in range(jobs):
            job = {
                "apiVersion": "rerail.dev/v1alpha1",
                "kind": "TrainingJob",
                "metadata": {"name": f"job{number}"},
                "spec": spec,
            }
            await api.create(path("trainingjobs", namespace), job)
        await world.all_running(jobs)
        await asyncio.sleep(20)
        writes, _ = world.writes, controller.cpu_percent()
        await asyncio.sleep(30)
        facts = {
            "status_writes_a_job_in_10_s": (world.writes - writes) / jobs / 3,
            "cores": controller.cpu_percent() / 100,
        }
        seconds = []
        for number in range(TRIALS):
            seconds.append(await world.fail(f"job{number * 37 % jobs}"))
            await asyncio.sleep(5)
        record(
            f"{jobs} jobs of {workers}: a failure reaches every agent",
            seconds,
            "s",
            rss_mb=controller.memory_info().rss >> 20,
            **facts,
        )
    finally:
        controller.kill()
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following
        await runner.cleanup()
        await api.close()
        kubectl("delete", "namespace", namespace)


if __name__ == "__main__":
    kubectl("apply", "-f", ROOT / "k8s/crd.yaml")
    kubectl(
        "delete", "--ignore-not-found", "deployment/rerail-controller", "-n", "rerail-system"
    )  # it would be a rival
    for shape in json.loads(os.environ.get("SHAPES", "[[200, 4], [1, 512]]")):
        asyncio.run(measure(*shape))

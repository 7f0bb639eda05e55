"""A loop that is cancelled ends, even if news wakes it in the same moment.

Otherwise Ctrl-C is lost, and a deleted job's reconciler, or that of a replica that has lost the Lease, goes on.
"""

import asyncio
import dataclasses

import pytest

from rerail.agent.changes import Changes
from rerail.protocol import Settings
from rerail_controller.kubernetes.reconciler import Reconciler, Services
from rerail_controller.local import LocalJob
from rerail_controller.metrics import ControllerMetrics
from rerail_controller.spec import Controls


async def nothing(*_):
    pass


def local_job():
    listeners = dict.fromkeys(("on_event", "on_output", "on_prompt", "on_turn"), lambda *_: None)
    job = LocalJob("job", Controls(), Settings(directory="unused"), tick_seconds=60, **listeners)
    job._turn = nothing
    return job.run(), job.suspend


def reconciler():
    unused = dict.fromkeys(field.name for field in dataclasses.fields(Services))
    services = Services(**unused | {"key": b"key", "metrics": ControllerMetrics(tuple)})
    metadata = dict.fromkeys(("namespace", "name", "uid", "creationTimestamp", "resourceVersion"), "1")
    job = Reconciler({"metadata": metadata | {"generation": 1}}, services)
    job._turn = nothing
    return job.run(), job.wake.set


def long_polls():
    async def poll():
        while True:
            await changes.wait(changes.revision, 60)

    changes = Changes()
    return poll(), changes.note


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns_between", range(5))
@pytest.mark.parametrize("make", [local_job, reconciler, long_polls])
def test_a_cancellation_just_after_news_ends_the_loop(make, turns_between):
    async def cancelled():
        loop, wake = make()
        running = asyncio.create_task(loop)
        await pass_turns(20)
        wake()
        await pass_turns(turns_between)
        assert running.cancel()
        await asyncio.wait([running], timeout=5)
        return running.cancelled()

    assert asyncio.run(cancelled())

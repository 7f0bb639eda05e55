"""The controller's metrics of a job."""

from rerail_controller.metrics import ControllerMetrics
from rerail_controller.policies.diagnosis import CAUSES
from tests.controller.world import World


def test_each_cause_is_counted_from_zero_so_that_its_first_restart_is_an_increase():
    world = World().train_to(15)
    registry = ControllerMetrics(lambda: [("team", "job", world.status)]).registry

    def counts():
        (family,) = [metric for metric in registry.collect() if metric.name == "rerail_job_restart_causes"]
        return {sample.labels["cause"]: sample.value for sample in family.samples}

    before = counts()
    assert before == dict.fromkeys(CAUSES, 0)
    world.end(world.pod(1), "oom")
    world.reach("Recovering")
    assert counts() == before | {"OutOfMemory": 1}

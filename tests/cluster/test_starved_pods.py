"""Pods with too little CPU or memory to start as usual."""

import pytest

from tests.launching import wait_for


def limited(**limits):
    return {"spec": {"containers": [{"name": "trainer", "resources": {"limits": limits}}]}}


@pytest.mark.long
def test_a_pod_that_needs_long_to_answer_is_named_kept_and_gets_to_train(namespace):
    job = namespace.start("starved", "--hurry", "--epochs=1", workers=1, template=limited(cpu="10m"))
    (first,) = wait_for(job.pods, "the pod")
    status = job.until(lambda state: "slow to start" in state["message"], "the reason", 60)
    assert "cpu 10m" in status["message"]
    assert "cpu 10m" in wait_for(lambda: dict(job.events()).get("SlowStart"), "the event", 30)
    job.until(lambda state: "has not answered" in state["message"], "the end of rerail's copying", 200)
    job.until(lambda state: "importing TensorFlow" in state["message"], "the agent's first answer", 200)

    # At this pace the import would take many minutes.
    more = '{"spec": {"containers": [{"name": "trainer", "resources": {"limits": {"cpu": "1"}}}]}}'
    namespace.kubectl("patch", "pod", first["metadata"]["name"], "--subresource=resize", "-p", more)
    status = job.reach("Succeeded")
    assert (status["step"], status["members"][0]["uid"]) == (50, first["metadata"]["uid"])


@pytest.mark.long
@pytest.mark.parametrize("limit", ["24Mi", "150Mi"], ids=["for the agent", "for TensorFlow"])
def test_a_pod_with_too_little_memory_to_start_fails_the_job_with_its_limit(namespace, limit):
    job = namespace.start(f"tight-{limit.lower()}", workers=1, backoffLimit=1, template=limited(memory=limit))
    message = job.reach("Failed")["message"]
    assert ("ran out of memory" in message, f"limit is {limit}" in message) == (True, True), message

from datetime import timedelta

import pytest

from rerail import kit
from rerail.protocol import AgentState, Progress
from rerail_controller.model import Ending
from tests.controller.world import START, STEPS, World


@pytest.fixture
def world():
    return World(workers=3).train_to(15)


def uids(world):
    return [member.uid for member in world.status.members]


def progress(world, rank, **fields):
    world.hear(world.pod(rank), progress=world.pod(rank).agent.progress.but(**fields))


def test_a_dead_trainer_gets_a_new_session_on_the_same_pods_in_the_same_turn(world):
    before = uids(world)
    world.end(world.pod(1), "killed")
    actions = world.decide()
    assert (actions.create, actions.delete, uids(world)) == ((), (), before)
    assert [
        (assignment.session[:4], assignment.rank, assignment.acknowledged[:14]) for _, assignment in actions.assign
    ] == [("0002", rank, "step-000000010") for rank in range(3)]
    assert (world.status.phase, world.status.restarts) == ("Recovering", 1)


def test_a_rank_whose_values_differ_is_replaced_and_a_second_difference_fails_the_job(world):
    before = uids(world)
    world.end(world.pod(1), "diverged")
    assert [pod.uid for pod in world.decide().delete] == [before[1]]
    after = uids(world.reach("Running"))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
    assert (world.status.sessions[-1].survivors, world.status.causes) == ([], {"Diverged": 1})
    world.train_to(25).end(world.pod(2), "diverged")
    world.decide()
    assert (world.status.phase, world.status.last_failure.reason) == ("Failed", "Diverged")


def test_only_the_lost_pod_is_replaced_and_that_is_no_failure_of_the_jobs(world):
    before = uids(world)
    del world.pods[before[0]]
    assert len(world.decide().create) == 1
    assert world.status.failures == 0
    assert uids(world.reach("Running"))[1:] == before[1:]
    assert world.status.steps_lost == 5


def test_weights_that_are_not_finite_show_in_the_message_of_a_running_job(world):
    progress(world, 0, spoilt="NaN from step 12")
    world.decide()
    assert (world.status.phase, world.status.message) == ("Running", "NaN from step 12")


def test_a_spare_takes_a_lost_rank_at_once_and_is_replaced_when_training_goes_on():
    world = World(workers=2, spares=1).train_to(5)
    (spare,) = world.pods.keys() - uids(world)
    world.change(world.pod(1), deadline=world.now)  # a forced deletion shows like this for an instant
    assert world.decide().create == ()
    del world.pods[uids(world)[1]]
    actions = world.decide()
    assert (uids(world)[1], len(actions.assign), len(actions.create)) == (spare, 2, 0)
    world.tick()
    assert (len(world.decide().create), world.status.phase) == (1, "Running")


def test_a_pod_that_is_deleted_trains_on_until_its_replacement_is_warm(world):
    world.change(world.pod(2), deadline=world.now + timedelta(seconds=30))
    assert len(world.decide().create) == 1
    assert world.status.order == "handover"
    world.tick()
    world.decide()
    assert world.status.order == "pause"
    world.reach("Succeeded")
    assert (world.status.steps_lost, world.status.causes) == (0, {"PodDeleted": 1})


@pytest.mark.parametrize("why", ["no room", "no time"])
def test_a_handover_that_cannot_work_pauses_at_once(world, why):
    world.obstacle = "exceeded quota" if why == "no room" else None
    world.change(world.pod(2), deadline=world.now + timedelta(seconds=30 if why == "no room" else 2))
    world.decide()
    assert world.status.order == "pause"


def test_the_status_says_once_which_storage_a_worker_waits_for(world):
    world.hear(world.pod(1), storage="s3://runs/a (HTTP 503)")
    assert [event.reason for _ in range(2) for event in world.decide().events] == ["WaitingForStorage"]
    assert (world.status.message, world.status.failures) == ("waiting for storage at s3://runs/a (HTTP 503)", 0)
    world.hear(world.pod(1), storage=None)
    world.decide()
    assert world.status.message == ""


def test_the_first_cause_is_kept_and_not_what_the_peers_saw(world):
    world.end(world.pod(0), "peer", "connection reset", ago=1)
    assert world.decide().status.phase == "Running"
    world.end(world.pod(1), "raised", "later", ago=0.1)
    world.end(world.pod(2), "raised", "Traceback\n  File x\nValueError: first", ago=0.5)
    world.decide()
    assert (world.status.last_failure.rank, world.status.last_failure.node) == (2, world.pod(2).node)
    assert [event.message for event in world.events if event.warning] == ["rank 2: ValueError: first"]


def test_failures_back_off_and_end_the_job_with_the_first_cause():
    world = World(workers=1, backoff_limit=6)
    gaps = []
    for attempt in range(6):
        world.run(lambda state: state.status.order == "train")
        world.end(world.pod(0), "raised", f"attempt {attempt}")
        world.decide()
        gaps.append(((world.status.retry_time or world.now) - world.now).total_seconds())
    assert gaps == [0, 0.25, 0.5, 1, 2, 0]
    assert (world.status.phase, world.status.last_failure.message, world.status.restarts) == ("Failed", "attempt 0", 5)
    assert {condition.type: condition.status for condition in world.status.conditions}["Failed"] == "True"


def test_a_new_checkpoint_forgives_earlier_failures():
    world = World(workers=1, backoff_limit=2)
    for step in (12, 22, 32):
        world.train_to(step).end(world.pod(0), "killed")
        world.decide()
    assert world.reach("Succeeded").status.restarts == 3


@pytest.mark.parametrize(("gain", "phase", "restarts"), [(1, "Running", 6), (0, "Failed", 2)])
def test_a_checkpoint_known_only_by_the_resume_from_it_forgives_too(gain, phase, restarts):
    world = World(workers=1, backoff_limit=3)
    world.saved = 1
    for _ in range(6):
        world.run(lambda state: state.status.phase in ("Running", "Failed"))
        if not world.status.finished:
            world.saved += gain  # the manifest is written, and the report of it is not
            world.end(world.pod(0), "killed")
    world.run(lambda state: state.status.phase in ("Running", "Failed"))
    assert (world.status.phase, world.status.restarts) == (phase, restarts)


def test_what_no_retry_mends_fails_at_once(world):
    world.end(world.pod(0), "refused", "the training data is empty")
    assert (world.decide().status.phase, world.status.message) == ("Failed", "the training data is empty")


def test_an_image_that_cannot_run_the_agent_fails_the_job_at_once():
    world = World(workers=1)
    world.decide()
    world.change(next(iter(world.pods.values())), ended=Ending("Error", "found Python 3.9\n", kit.UNFIT_IMAGE))
    actions = world.decide()
    assert (actions.status.phase, actions.status.last_failure.reason, actions.create) == ("Failed", "Refused", ())
    assert "found Python 3.9" in actions.status.message


def test_a_new_job_numbers_its_sessions_after_those_in_the_directory():
    world = World(workers=1)
    world.decide()
    world.change(next(iter(world.pods.values())), agent=AgentState(warm=True, newest_session=41))
    assert world.decide().status.session.startswith("0042-")


def test_a_rank_that_exits_early_is_no_success_but_one_that_exits_late_is_no_failure(world):
    for rank in (1, 2):
        world.end(world.pod(rank), "finished")
    progress(world, 0, activity="script")
    world.hear(world.pod(0), silent_seconds=100_000)
    assert world.decide().status.phase == "Running"
    progress(world, 0, calls=2)
    assert world.decide().status.last_failure.reason == "ExitedEarly"


def test_success_waits_for_the_export(world):
    world.run(lambda state: state.status.order == "finish")
    world.hear(world.pod(0), tidy=False)
    assert world.decide().status.phase == "Running"
    world.hear(world.pod(0), tidy=True)
    assert (world.decide().status.phase, world.status.checkpoint.step) == ("Succeeded", STEPS)


@pytest.mark.parametrize(
    ("activity", "silent", "longest", "timeout", "hung"),
    [
        ("training", 119, 1, None, False),
        ("training", 121, 1, None, True),
        ("training", 590, 60, None, False),
        ("training", 610, 60, None, True),
        ("training", 6, 60, 5, True),
        *((slow, 3000, 1, 5, False) for slow in ("restoring", "evaluating", "callbacks", "saving")),
        ("callbacks", 3700, 1, 5, True),
    ],
)
def test_a_hang_is_told_from_slowness(world, activity, silent, longest, timeout, hung):
    world.edit(hang_timeout_seconds=timeout)
    progress(world, 1, activity=activity)
    for rank in range(3):
        world.hear(
            world.pod(rank), silent_seconds=silent, longest_silence=longest, waiting=rank != 1, stacks=f"stack {rank}"
        )
    cause = world.decide().status.last_failure
    assert (cause and (cause.reason, cause.rank, cause.message[-7:])) == (("Hung", 1, "stack 1") if hung else None)


def test_silence_that_only_the_controller_hears_tears_nothing_down(world):
    for rank in (1, 2):
        world.change(world.pod(rank), silent_since=world.now - timedelta(hours=1))
    actions = world.decide()
    assert (actions.status.phase, actions.create, actions.delete) == ("Running", (), ())


@pytest.mark.parametrize("witness", ["peer", "kubernetes"])
def test_silence_that_another_confirms_replaces_the_pod_away_from_its_node(world, witness):
    lost = world.pod(2)
    world.change(lost, silent_since=world.now - timedelta(seconds=25), ready=witness == "peer")
    world.hear(world.pod(0), unreachable_ranks=(2,) if witness == "peer" else ())
    actions = world.decide()
    assert (len(actions.create), [pod.uid for pod in actions.delete]) == (1, [lost.uid])
    assert (list(world.status.avoided_nodes), world.status.failures) == ([lost.node], 0)


@pytest.mark.parametrize(
    ("ending", "reason", "failures"),
    [(Ending("OOMKilled"), "OutOfMemory", 1), (Ending("Evicted", disrupted=True), "PodDeleted", 0)],
)
def test_how_a_pod_ended_decides_whether_it_counts(world, ending, reason, failures):
    world.change(world.pod(0), ended=ending)
    assert (world.decide().status.last_failure.reason, world.status.failures) == (reason, failures)


def test_the_rank_that_the_others_wait_for_is_named_once(world):
    for rank, wait in enumerate((0.8, 0.1, 0.8)):
        world.hear(
            world.pod(rank), progress=Progress(steps_done=50, step=50, calls=1, resumed_step=0, peer_wait_share=wait)
        )
    world.decide()
    world.decide()
    assert (world.status.slow_rank, world.reasons().count("SlowRank")) == (1, 1)


def test_a_healthy_job_writes_its_status_once_in_ten_seconds(world):
    before = world.writes
    world.train_to(55)
    assert world.writes - before == 4


def test_each_second_is_counted_once_under_its_use(world):
    del world.pods[uids(world)[0]]
    status = world.reach("Succeeded").status
    assert sum(status.seconds.values()) == (status.completion_time - START).total_seconds()
    assert status.seconds["redone"] == pytest.approx(5, abs=0.5)
    assert status.seconds["training"] == pytest.approx(STEPS, abs=2)
    assert (status.seconds["waiting"], status.seconds["startup"], status.seconds["recovery"]) == (2, 1, 1)


def test_time_suspended_does_not_count_toward_the_deadline_and_the_ttl_deletes():
    world = World(workers=1, active_deadline_seconds=100, ttl_seconds_after_finished=30).train_to(5)
    world.edit(suspend=True)
    world.reach("Suspended").tick(1000)
    world.edit(suspend=False)
    world.reach("Succeeded").tick(29)
    assert not world.decide().delete_job
    world.tick()
    assert world.decide().delete_job


def test_pods_that_die_while_they_import_tensorflow_fail_the_job_and_name_the_limit():
    world = World(workers=1, backoff_limit=2)
    for _ in range(10):
        world.decide()
        for pod in list(world.pods.values()):
            world.change(pod, agent=AgentState(), ended=Ending("OOMKilled", code=137), memory_limit="100Mi")
        world.tick()
    assert (world.status.phase, "100Mi" in world.status.message) == ("Failed", True)


def test_a_pod_that_a_kubelet_turns_away_is_not_made_again_at_once():
    world = World(workers=1)
    world.decide()
    world.change(*world.pods.values(), ended=Ending("OutOfcpu", disrupted=True))
    assert (world.decide().create, world.status.failures) == ((), 0)
    world.run(lambda state: state.status.phase == "Running")


def test_a_group_that_a_quota_leaves_half_made_gives_its_pods_back():
    world = World(workers=3)
    world.decide(crash_after=2)
    world.obstacle = "exceeded quota"
    world.decide(crash_after=0)
    world.tick(61)
    assert len(world.decide(crash_after=0).delete) == 2


def test_a_job_that_trains_on_while_it_finds_no_room_to_grow_says_so(world):
    world.edit(workers=4)
    world.obstacle = "exceeded quota"
    status = world.decide(crash_after=0).status
    assert (status.phase, status.message) == ("Running", "short of pods: exceeded quota")


@pytest.mark.parametrize(
    ("waiting", "seconds", "named"),
    [
        ("ContainerCreating", 5, False),
        ("PodInitializing", 5, False),
        ("ContainerCreating", 90, True),
        ("ErrImagePull", 5, True),
    ],
)
def test_a_spare_that_is_only_starting_is_no_shortage(waiting, seconds, named):
    world = World(workers=2, spares=1).train_to(15)
    (spare,) = (pod for pod in world.pods.values() if pod.uid not in uids(world))
    world.change(spare, waiting=waiting, agent=None, host=None, created=world.now - timedelta(seconds=seconds))
    status = world.decide().status
    assert (status.phase, status.message) == ("Running", f"short of pods: pod {spare.name}: {waiting}" * named)

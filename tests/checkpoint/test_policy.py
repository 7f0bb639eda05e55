import pytest

from rerail.checkpoint.pace import Pace
from rerail.checkpoint.policy import Decision, Policy
from rerail.exchange.ballot import Tally

NOTHING = Decision(checkpoint=False, pause=False, leave=False)


def decide(policy, step, *, writing=False, resizable=True):
    return policy.decide(step, writing=writing, resizable=resizable)


def checkpoints(every, first, last, voted=()):
    policy, taken = Policy(Pace(every, 0).steps, first), []
    for step in range(first, last + 1):
        policy = policy.after_tally(Tally(checkpoint=step in voted))
        if decide(policy, step).checkpoint:
            policy, taken = policy.after_taking(step), [*taken, step]
    return taken


@pytest.mark.parametrize(
    ("every", "first", "voted", "wanted"),
    [
        ("4steps", 0, (), [4, 8, 12]),
        ("4steps", 4, (), [8, 12]),
        ("4steps", 5, (6, 8), [6, 8, 12]),
        ("auto", 0, (), []),
        ("4s", 0, (3, 7), [3, 7]),
        ("auto", 3, (3,), [4]),
    ],
)
def test_checkpoints_follow_the_count_and_the_votes_and_no_step_gets_two(every, first, voted, wanted):
    assert checkpoints(every, first, 12, voted) == wanted


def test_a_vote_holds_through_the_steps_of_a_validation():
    policy = Policy(None, 0).after_tally(Tally(checkpoint=True)).after_tally(Tally())
    assert decide(policy, 5).checkpoint
    assert decide(policy.after_taking(5), 6) == NOTHING


@pytest.mark.parametrize(("failed", "writing", "due"), [(False, True, True), (True, False, True), (True, True, False)])
def test_a_counted_checkpoint_waits_for_the_last_write_unless_storage_is_failing(failed, writing, due):
    policy = Policy(4, 4).after_writing(failed=failed)
    assert decide(policy, 8, writing=writing).checkpoint == due
    assert decide(policy.after_tally(Tally(pause=True)), 8, writing=writing).checkpoint


def test_a_pause_takes_a_checkpoint_unless_its_step_has_one():
    policy = Policy(None, 4).after_tally(Tally(pause=True))
    assert decide(policy, 5, resizable=False) == Decision(checkpoint=True, pause=True, leave=False)
    assert decide(policy, 4) == Decision(checkpoint=False, pause=True, leave=False)


def test_a_resize_waits_for_a_place_from_which_other_workers_can_go_on():
    policy = Policy(None, 0).after_tally(Tally(resize=True))
    assert decide(policy, 5, resizable=False) == NOTHING
    assert decide(policy, 5) == Decision(checkpoint=True, pause=True, leave=False)


def test_a_rank_leaves_once_and_after_a_checkpoint():
    policy = Policy(None, 0).after_tally(Tally(leave=True))
    assert decide(policy, 5) == Decision(checkpoint=True, pause=False, leave=True)
    assert decide(policy.after_taking(5).after_leaving(), 5) == NOTHING


def test_an_urgent_request_stays_urgent_after_its_snapshot():
    policy = Policy(None, 0).after_request().with_urgency(True)
    assert [decide(policy, step).checkpoint for step in (0, 1)] == [False, True]
    assert policy.after_taking(1).urgent


def test_a_survivor_and_a_newcomer_decide_alike():
    survivor = Policy(4, 0).after_taking(8).after_writing(failed=True).with_urgency(True)
    survivor = survivor.after_tally(Tally(checkpoint=True, leave=True))
    assert survivor.after_regrouping() == Policy(4, 9).after_regrouping()
    assert decide(survivor.after_regrouping(), 8).checkpoint  # again, since the one in flight was dropped


def test_only_the_first_checkpoint_of_new_members_waits_for_their_sessions_record():
    regrouped = (first := Policy(4, 0)).after_regrouping()
    assert [policy.unrecorded for policy in (first, regrouped, regrouped.after_taking(4))] == [False, True, False]

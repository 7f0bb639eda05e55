import pytest

from rerail.checkpoint.pace import Pace


@pytest.mark.parametrize(
    ("every", "store_seconds", "interval"),
    [
        ("auto", [0.01, 0.01], 0.5),
        ("auto", [20, 20], 100),
        ("auto", [20, 20, 1], 5),
        ("auto", [1, 600], 5),
        ("auto", [600], 0.5),
        ("30s", [20, 20], 30),
    ],
)
def test_auto_leaves_slow_storage_idle_most_of_the_time_and_forgets_an_outage(every, store_seconds, interval):
    pace = Pace(every, 0)
    for seconds in store_seconds:
        pace.note_cost(0.001)
        pace.note_store_time(seconds)
    assert (pace.due_by_clock(0.99 * interval), pace.due_by_clock(interval)) == (False, True)


def test_auto_slows_the_training_by_a_fiftieth():
    pace = Pace("auto", 0)
    pace.note_cost(1.1)
    assert [pace.due_by_clock(share * 50) for share in (0.99, 1.01)] == [False, True]


def test_a_grace_period_that_is_too_short_is_named_once():
    pace = Pace("auto", 0)
    quick, slow, again = (pace.advise_on_grace(seconds, 30) for seconds in (15, 16, 20))
    assert (quick, again) == (None, None)
    assert "to 53 or more" in slow

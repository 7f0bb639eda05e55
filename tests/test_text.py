"""A job's output and messages on their way to a person."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerail.text import Lines, plain
from rerail_cli import output
from tests.controller.world import World

HOSTILE = "\x1b[1mbold\x1b[0m \x1b]0;title\x07\x1bc\x9b2J\rover\x08"
TAMED = r"bold \x1bc\x9b2J\rover\x08"


@given(st.lists(st.sampled_from([b"a", b"b", b"\r", b"\n"])).map(b"".join), st.integers(1, 5))
def test_lines_do_not_depend_on_how_the_stream_is_cut(stream, size):
    lines = Lines()
    found = [line for start in range(0, len(stream) + size, size) for line in lines.add(stream[start : start + size])]
    wanted = stream.removesuffix(b"\n").split(b"\n") if stream else []
    assert found == [line.rstrip(b"\r").split(b"\r")[-1].decode() for line in wanted]


@pytest.mark.parametrize("chunk", [b"\r 42% [=====>    ]" * 1000, b"." * 20_000])
def test_a_line_that_never_ends_takes_bounded_memory(chunk):
    lines = Lines()
    tracemalloc.start()
    for _ in range(1000):
        lines.add(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20


def test_escapes_are_dropped_or_spelled_out_and_other_text_stays():
    assert plain(HOSTILE) == TAMED
    assert plain("Blüten\t花\r\n\udcff") == "Blüten\t花\n\\udcff"


def test_no_escape_of_a_jobs_reaches_its_status_or_events():
    world = World(backoff_limit=2).train_to(3)
    world.hear(world.pod(0), progress=world.pod(0).agent.progress.but(checkpoint_error=HOSTILE))
    assert TAMED in [condition.message for condition in world.decide().status.conditions]
    world.end(world.pod(1), "raised", HOSTILE)
    status = world.decide().status
    assert (status.last_failure.message, status.message) == (TAMED, f"rank 1: {TAMED}")
    assert [event.message for event in world.events if event.warning] == [f"rank 1: {TAMED}"]


def test_nor_a_table(capsys):
    output.print_table(["metric"], [[HOSTILE]])
    assert capsys.readouterr().out.split("\n")[1].strip() == TAMED

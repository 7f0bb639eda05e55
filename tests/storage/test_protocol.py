"""The checkpoint protocol under power cuts, stale listings and sessions that will not die."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from rerail.protocol import Retention
from rerail.rundir import origins
from rerail.rundir.directory import RunDirectory
from tests.storage.disk import Disk, PowerCut
from tests.storage.writers import Writer

FUSES = st.none() | st.integers(0, 4)


class Protocol(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.disk, self.number, self.alive = Disk(), 0, []
        self.acknowledged = None
        self.told = {}

    @contextlib.contextmanager
    def powered(self, writer, fuse, torn_at=0):
        self.disk.fuse, self.disk.torn_at = fuse, torn_at
        try:
            yield
        except PowerCut:
            if writer:
                self.alive.remove(writer)
        self.disk.fuse = None

    def latest(self):
        directory = RunDirectory(self.disk)
        return origins.choose(
            directory, number=self.number + 1, acknowledged=self.acknowledged, verify=directory.verify
        )

    def is_current(self, writer):
        return int(writer.session[:4]) == self.number

    @rule(fuse=FUSES, torn_at=st.sampled_from([0, 7]))
    def begin_session(self, fuse, torn_at):
        self.number += 1
        with self.powered(None, fuse, torn_at):
            self.alive.append(Writer(RunDirectory(self.disk), self.number, self.acknowledged))

    @precondition(lambda self: self.alive)
    @rule(data=st.data(), fuse=FUSES, torn_at=st.sampled_from([0, 7]), times=st.integers(1, 3))
    def save(self, data, fuse, torn_at, times):
        writer = data.draw(st.sampled_from(self.alive[::-1]))
        before = self.latest().checkpoint
        with self.powered(writer, fuse, torn_at):
            for _ in range(times):
                writer.save()
        if writer in self.alive and self.is_current(writer) and not self.disk.hidden:
            assert self.latest().checkpoint == writer.committed
        elif any(map(self.is_current, self.alive)) and not self.is_current(writer) and not self.disk.hidden:
            assert self.latest().checkpoint == before, "an old session changed the outcome"

    @rule()
    def acknowledge(self):
        for writer in filter(self.is_current, self.alive):
            if writer.committed:
                self.acknowledged = self.told[writer] = writer.committed

    @precondition(lambda self: self.told.keys() & set(self.alive))
    @rule(data=st.data(), fuse=FUSES)
    def prune(self, data, fuse):
        writer = data.draw(st.sampled_from([candidate for candidate in self.alive[::-1] if candidate in self.told]))
        before = self.latest().checkpoint
        with self.powered(writer, fuse):
            writer.directory.prune(self.told[writer], Retention(keep=2))
        assert self.latest().checkpoint == before

    @rule(count=st.integers(0, 3))
    def let_listings_go_stale(self, count):
        newest = list(
            dict.fromkeys(path.removeprefix("sessions/").partition("/")[0] for path in reversed(self.disk.files))
        )
        self.disk.hidden = set(newest[:count])

    @invariant()
    def a_resume_finds_the_acknowledged_commit_or_better(self):
        origin = self.latest()
        if self.acknowledged:
            assert origin.checkpoint.step >= self.acknowledged.step


TestProtocol = Protocol.TestCase
TestProtocol.settings = settings(max_examples=100, stateful_step_count=30)


@pytest.mark.long
def test_many_more_histories():
    run_state_machine_as_test(Protocol, settings=settings(TestProtocol.settings, max_examples=1000))

"""A pretend cluster for the pure decision function: pods, agents and a clock, with no process behind them."""

import dataclasses
import itertools
import math
from datetime import UTC, datetime, timedelta

from rerail.protocol import AgentState, Commit, Exit, Progress, UnderstudyState, session_number
from rerail.rundir.names import CheckpointName
from rerail_controller.decide import decide
from rerail_controller.model import Actions, Ending, Job, Observed, Pod
from rerail_controller.spec import Controls
from rerail_controller.status import Status

START = datetime(2030, 1, 1, tzinfo=UTC)
STEPS, EVERY = 60, 10
QUOTA = "exceeded the quota of pods"


class World:
    def __init__(self, understudies=False, steps=STEPS, heals=False, stands_in=False, **controls):
        self.steps, self.heals, self.stands_in = steps, heals or stands_in, stands_in
        self.understudies, self.promotions = understudies, 0
        self.job = Job(
            "job", "uid", Controls(**controls).with_room_for(understudy=understudies), understudy=understudies
        )
        self.now, self.status = START, Status()
        self.pods, self.events, self.owners = {}, [], {}
        self.saved = self.writes = 0
        self.obstacle = self.refusal = self.queued = None
        self.room = self.quota = math.inf
        """How many pods fit on the nodes, and in the namespace."""
        self.gated = False
        self.one_node = False
        """Whether the pods must share a node, as under a ReadWriteOnce claim."""
        self.only_node = None
        """Where every new pod goes, if no other node has room."""
        self.dead, self.tainted = set(), set()
        """The nodes whose kubelets are gone, and those that the scheduler knows it of."""
        self.start_seconds = 0
        """How long a new pod's agent takes to answer."""
        self.deaf = set()
        """The pods whose agents take no assignment."""
        self.made = self.requests = 0
        self.deleted = False
        self._uids = itertools.count()

    def edit(self, revision=None, **controls):
        changed = self.job.controls.model_copy(update=controls).with_room_for(understudy=self.understudies)
        self.job = dataclasses.replace(
            self.job, controls=changed, generation=self.job.generation + 1, revision=revision or self.job.revision
        )

    def pod(self, rank):
        return self.pods[self.status.members[rank].uid]

    def change(self, pod, **fields):
        self.pods[pod.uid] = dataclasses.replace(self.pods[pod.uid], **fields)

    def hear(self, pod, **fields):
        self.change(pod, agent=self.pods[pod.uid].agent.but(**fields))

    def end(self, pod, kind, message="", ago=0):
        self.hear(pod, exit=Exit(kind=kind, message=message), exit_seconds=ago)

    def decide(self, *, crash_after=None, seen=None, attempts=lambda: 1):
        """`crash_after` is how many actions the controller lives to carry out once the status is stored.

        `seen` are the pods as a watch that lags shows them. `attempts` says how often each write gets through.
        """
        pods = tuple(self.pods.values()) if seen is None else seen
        actions = decide(self.job, Observed(self.status, pods, self.obstacle, self.refusal, self.queued), self.now)
        if actions.status != self.status:
            self.writes, self.requests = self.writes + 1, self.requests + 1
            if not attempts():
                return Actions(self.status)
        self.status = Status.model_validate_json(actions.status.model_dump_json(exclude_none=True))
        self.events += actions.events
        self.deleted |= actions.delete_job
        self.requests += sum(map(len, (actions.events, actions.create, actions.delete, actions.force, actions.label)))
        if self.obstacle == QUOTA and not actions.create:
            self.obstacle = None
        todo = [(self._assign, pair) for pair in actions.assign] + [(self._delete, (pod,)) for pod in actions.delete]
        todo += [(self.pods.pop, (pod.uid, None)) for pod in actions.force]
        todo += [(self._create, (pod,)) for pod in actions.create] + [(self._label, pair) for pair in actions.label]
        for action, arguments in todo[:crash_after]:
            for _ in range(attempts()):
                action(*arguments)
        return actions

    def _create(self, name):
        if name in {pod.name for pod in self.pods.values()}:
            return  # 409
        if sum(not pod.ended for pod in self.pods.values()) >= self.quota:
            self.obstacle = QUOTA
            return
        self.obstacle = None if self.obstacle == QUOTA else self.obstacle
        uid, self.made = f"u{next(self._uids)}", self.made + 1
        follows = self.one_node and bool(self._nodes())
        self.pods[uid] = Pod(name, uid, self.now, self.job.revision, follows=follows)
        self._schedule(self.pods[uid])

    def _nodes(self):
        return [pod.node for pod in self.pods.values() if pod.node and not pod.ended]

    def _schedule(self, pod):
        """As in Kubernetes, the deletion of the pods that one must be beside does not get it another try."""
        nodes = self._nodes()
        if self.gated or (self.one_node and pod.unschedulable and not nodes):
            return
        node = nodes[0] if self.one_node and nodes else self.only_node or f"node{pod.uid[1:]}"
        if len(nodes) >= self.room or node in self.tainted:
            self.change(pod, unschedulable=True)
        elif node in self.dead:
            self.change(pod, unschedulable=False, node=node, ready=False, unclaimed_since=self.now)
        else:
            self.change(pod, unschedulable=False, node=node, host=f"10.0.0.{pod.uid[1:]}")
            if self.start_seconds:
                self.change(pod, ready=False, silent_since=self.now)

    def _delete(self, pod):
        if pod.uid in self.pods and not self.pods[pod.uid].deadline:
            self.change(pod, deadline=self.now + timedelta(seconds=30))

    def _label(self, pod, rank):
        if pod.uid in self.pods:
            self.change(pod, rank_label=rank)

    def _assign(self, pod, assignment):
        if not (pod := self.pods.get(pod.uid)) or pod.ended:
            return
        agent = pod.agent
        if pod.silent_since or pod.uid in self.deaf:
            return
        if assignment.understudy:
            if assignment.order == "exit":
                self.hear(pod, understudy=None)
            elif session_number(assignment.session) > session_number(agent.session or "0"):
                self.hear(pod, understudy=UnderstudyState(group=assignment.group()))
                if assignment.spare:
                    assert all(member.uid != pod.uid for member in self.status.members), "a member's trainer was ended"
                    self.hear(pod, session=None, rank=None, order=None, exit=None, commit=None, progress=Progress())
            return
        assert self.owners.setdefault((assignment.session, assignment.rank), pod.uid) == pod.uid, (
            "a rank has two owners"
        )
        if assignment.order == "exit":
            self.change(pod, ended=Ending("Completed", code=0))
        elif assignment.session != agent.session and assignment.rank in assignment.survivors:
            assert agent.rank == assignment.rank, "a survivor has another rank"
            whole = not agent.progress.no_healing and (not agent.exit or agent.exit.kind == "peer")
            progress = agent.progress.but(resumed_step=None, steps_done=0)
            ending = None if whole else Exit(kind="unhealed", message="its trainer had ended")
            self.hear(pod, progress=progress, exit=ending, exit_seconds=0, unreachable_ranks=())
        elif assignment.session != agent.session:
            assert session_number(assignment.session) > session_number(agent.session or "0")
            own = [assignment.but(ranked=ranked).group() for ranked in (False, True)]
            if (ahead := agent.understudy) and (assignment.survivors or len(assignment.peers) == 1):
                self.promotions += ahead.group in own and not ahead.failure
            self.hear(pod, understudy=None)
            self.hear(pod, progress=Progress(), exit=None, commit=None, exit_seconds=0, unreachable_ranks=())
        self.hear(pod, **{name: getattr(assignment, name) for name in ("session", "rank", "order", "acknowledged")})
        if assignment.order == "go" and agent.leaving and not self.pods[pod.uid].agent.exit:
            self.end(pod, "killed")

    def tick(self, seconds=1):
        self.now += timedelta(seconds=seconds)
        for pod in [claimed for claimed in self.pods.values() if not claimed.unclaimed_since]:
            if self.start_seconds and pod.silent_since and not pod.agent:
                self._start_slowly(pod)
            elif pod.silent_since:
                self.change(pod, ready=self.now - pod.silent_since < timedelta(seconds=50))
            elif pod.deadline and (
                pod.ended or not (pod.agent and pod.agent.session) or pod.agent.exit or self.now > pod.deadline
            ):
                del self.pods[pod.uid]
            elif not pod.node:
                self._schedule(pod)
            elif pod.agent is None and not pod.ended:
                self.change(pod, agent=AgentState(warm=True, port=9000))
            elif pod.agent and pod.agent.exit:
                self.hear(pod, exit_seconds=pod.agent.exit_seconds + seconds)
        self._rehearse()
        self._train()

    def _start_slowly(self, pod):
        if pod.deadline:
            del self.pods[pod.uid]
        elif self.now - pod.created >= timedelta(seconds=self.start_seconds):
            self.change(pod, silent_since=None, ready=True, agent=AgentState(warm=True, port=9000))

    def _rehearse(self):
        for pod in list(self.pods.values()):
            if pod.agent and (state := pod.agent.understudy) and not state.failure:
                self.hear(pod, understudy=state.but(ready=True))

    def _train(self):
        ranks = {rank: self.pods.get(self.status.members[rank].uid) for rank in self.status.present}
        group, silent = list(ranks.values()), tuple(rank for rank, pod in ranks.items() if pod and pod.silent_since)
        for pod in group:
            if pod and not pod.silent_since:
                self.hear(pod, unreachable_ranks=silent)
        running = [
            pod and not pod.ended and pod.agent.session == self.status.session and not pod.agent.exit for pod in group
        ]
        if silent or not group or not all(running):
            return
        old = group[0].agent.progress
        held = [ranks[rank].agent.progress.step for rank in self.status.sessions[-1].survivors]
        resumed = max(held, default=self.saved) if old.resumed_step is None else old.resumed_step
        step = min(self.steps, max(old.step, resumed) + 1)
        pausing = any(pod.agent.order in ("pause", "resize") for pod in group)
        leaving = [pod for pod in group if pod.agent.order == "leave" and pod.agent.leaving]
        for pod in group:
            self.hear(
                pod,
                progress=Progress(
                    activity="training",
                    calls=1,
                    step=step,
                    resumed_step=resumed,
                    steps_done=step - resumed,
                    slices=len(self.status.members),
                    most_slices=len(self.status.members) if self.stands_in else 1,
                    **({"no_healing": ""} if self.heals else {}),
                ),
            )
            if step == self.steps or pausing or pod in leaving:
                self.end(pod, "finished" if step == self.steps else "paused")
        if step % EVERY == 0 or pausing or leaving:
            self.saved = step
            name = str(CheckpointName.of(step, self.status.session))
            self.hear(group[0], commit=Commit(name=name, step=step, time=self.now.timestamp(), seconds=0, size=1))

    def run(self, until, limit=600):
        for _ in range(limit):
            self.decide()
            if until(self):
                return self
            self.tick()
        raise AssertionError(f"stuck in {self.status!r}")

    def reach(self, phase):
        return self.run(lambda world: world.status.phase == phase)

    def train_to(self, step):
        return self.reach("Running").run(lambda world: world.pod(0).agent.progress.step >= step)

    def wait(self, seconds):
        end = self.now + timedelta(seconds=seconds)
        return self.run(lambda world: world.now >= end, limit=seconds + 1)

    def reasons(self):
        return [event.reason for event in self.events]


def phases_of_two_rivals(**pod_facts):
    """After ten minutes in which two jobs of three share room for four pods, of which each has got two at first."""
    worlds = [World(workers=3), World(workers=3)]
    worlds[1].job = type(worlds[1].job)("other", "other-uid", worlds[1].job.controls)
    for world in worlds:
        world.room = 2
        world.decide()
    for _ in range(600):
        for world, other in (worlds, worlds[::-1]):
            world.room = 4 - sum(bool(pod.node) and not pod.ended for pod in other.pods.values())
            for pod in list(world.pods.values()):
                world.change(pod, **pod_facts)
            world.decide()
            world.tick()
    return [world.status.phase for world in worlds]

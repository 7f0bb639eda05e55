"""One job's loop: observe, decide, act. Each job has its own, so that none can hold up another."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp
from pydantic import ValidationError

from rerail.waiting import wait_until_set
from rerail_controller.agents import AgentLink, token_for
from rerail_controller.decide import decide
from rerail_controller.kubernetes.api import Api, ApiError, Object, path
from rerail_controller.kubernetes.gangs import Gang
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.kubernetes.kueue import Queue
from rerail_controller.kubernetes.manifests import FOLLOWS_ANNOTATION, RANK_LABEL, Owner
from rerail_controller.kubernetes.placement import Placement
from rerail_controller.kubernetes.pod_events import PodEvents
from rerail_controller.kubernetes.provisioner import Provisioner
from rerail_controller.metrics import ControllerMetrics
from rerail_controller.model import Actions, Event, Job, Observed, Pod
from rerail_controller.spec import GROUP, KIND, PLURAL, VERSION, Controls
from rerail_controller.status import Status

log = logging.getLogger(__name__)

_POLL_SECONDS = 4.0
_TICK_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 8.0


@dataclass(frozen=True)
class Services:
    """What all jobs' reconcilers share."""

    api: Api
    http: aiohttp.ClientSession
    key: bytes
    metrics: ControllerMetrics
    pods_of: Callable[[str], list[Pod]]
    note_pod: Callable[[Object], None]
    """Takes the API server's answer to a write, which is newer than what the watch has shown."""
    rival_of: Callable[["Reconciler"], str | None]
    follow_workload: Callable[[Object], None]
    own_namespace: str
    kit: Kit


class Reconciler:
    """Runs one job."""

    def __init__(self, item: Object, services: Services) -> None:
        metadata = item["metadata"]
        self.namespace, self.name, self.uid = metadata["namespace"], metadata["name"], metadata["uid"]
        self.created: str = metadata["creationTimestamp"]
        self.status = Status()
        self.owner: Owner | None = None
        self._services, self._api = services, services.api
        self._token = token_for(services.key, self.uid)
        self._provisioner = Provisioner(services.api, self._token, services.own_namespace, self._placements)
        self.queue = Queue(services.api, services.follow_workload, self._tell)
        self._gang = Gang(services.api, self._tell)
        self._pod_events = PodEvents(services.api, self.namespace)
        self._job = Job(self.name, self.uid, Controls(), generation=0)
        self._version = 0
        self._invalid: str | None = None
        self._links: dict[str, AgentLink] = {}
        self._background_writes: set[asyncio.Task[None]] = set()
        self._labelling: set[str] = set()
        self._accepted: set[str] = set()
        """The revisions of which the API server has taken a pod."""
        self.wake = asyncio.Event()
        self.update(item)

    def update(self, item: Object) -> None:
        metadata = item["metadata"]
        if int(metadata["resourceVersion"]) <= self._version:
            return  # the watch is catching up with this controller's own writes
        self._version = int(metadata["resourceVersion"])
        self.wake.set()
        with contextlib.suppress(ValidationError):
            self.status = Status.model_validate(item.get("status") or {})
        self._job = dataclasses.replace(self._job, annotations=metadata.get("annotations", {}))
        if metadata["generation"] != self._job.generation:
            self._take_spec(item)
        if self.owner:
            self.queue.ask(self.owner, metadata.get("labels", {}))

    def _take_spec(self, item: Object) -> None:
        metadata = item["metadata"]
        self._provisioner.forget()
        try:
            owner = Owner.of(item, self._services.kit)
        except ValidationError as error:
            first = error.errors()[0]
            self._invalid = f"spec.{'.'.join(map(str, first['loc']))}: {first['msg']}"
            self._job = dataclasses.replace(self._job, generation=metadata["generation"])
        else:
            self._invalid, self.owner = None, owner
            self._job = Job(
                self.name,
                self.uid,
                owner.spec.controls,
                metadata["generation"],
                owner.revision,
                edition=owner.edition,
                annotations=self._job.annotations,
                export=owner.export,
                understudy=owner.spec.understudy,
            )

    async def run(self) -> None:
        delay = 0.1
        try:
            while True:
                self.wake.clear()
                try:
                    with self._services.metrics.reconcile_seconds.time():
                        await self._turn()
                    delay = 0.1
                except Exception as error:
                    if not (isinstance(error, ApiError) and error.status == 409):  # the watch will bring the newer job
                        self._services.metrics.reconcile_errors.inc()
                        log.error(
                            "%s/%s: %s", self.namespace, self.name, error, exc_info=not isinstance(error, ApiError)
                        )
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
                    continue
                await wait_until_set(self.wake, _TICK_SECONDS * (5 if self.status.finished else 1))
        finally:
            for link in self._links.values():
                link.close()

    def _observe(self) -> Observed:
        pods = self._services.pods_of(self.uid)
        for uid in self._links.keys() - {pod.uid for pod in pods}:
            self._links.pop(uid).close()
        heard = []
        for pod in pods:
            if pod.host and pod.uid not in self._links:
                address = pod.address(pod.agent_port)
                self._links[pod.uid] = AgentLink(
                    self._services.http, address, self._token, poll_seconds=_POLL_SECONDS, changed=self.wake.set
                )
            if link := self._links.get(pod.uid):
                if pod.ended:
                    link.close()
                pod = dataclasses.replace(pod, agent=link.state, silent_since=link.silent_since)
            heard.append(self._pod_events.added_to(pod))
        refusal = self._invalid or self._provisioner.refusal or self.queue.refusal or self._services.rival_of(self)
        obstacle = self._provisioner.obstacle
        if crowded := self._crowded(pods):
            # A lack of room on the node may pass. Any other reason why the pods cannot share it is for good.
            passing = any("Insufficient" in (pod.waiting or "") or "Too many" in (pod.waiting or "") for pod in pods)
            obstacle, refusal = (obstacle or crowded, refusal) if passing else (obstacle, refusal or crowded)
        return Observed(
            self.status, tuple(heard), obstacle=obstacle, refusal=refusal, queued=self.queue.why_queued(pods)
        )

    def _crowded(self, pods: list[Pod]) -> str | None:
        pods = [pod for pod in pods if not (pod.leaving or pod.ended)]
        stuck = self._provisioner.one_node and not self.status.session and any(pod.unschedulable for pod in pods)
        running, placed = sum(bool(pod.host) for pod in pods), sum(bool(pod.node) for pod in pods)
        if self.owner and stuck and 0 < running == placed < self.owner.spec.fewest_workers:
            claim = self.owner.spec.checkpoint.claim_name
            return f"the claim {claim} is ReadWriteOnce and the workers do not fit on one node: use ReadWriteMany"
        return None

    async def _placements(self, owner: Owner) -> list[Placement]:
        pods = self._services.pods_of(self.uid)
        follows = self._provisioner.one_node and any(pod.holds_node for pod in pods)
        own = Placement(annotations={FOLLOWS_ANNOTATION: "true"} if follows else {})
        return [own, *await self.queue.placements(pods), *await self._gang.placements(owner, pods)]

    async def _turn(self) -> None:
        await self.queue.read()
        if self.status.between_sessions:
            await self._pod_events.refresh(self._services.pods_of(self.uid))
        observed, version, owner = self._observe(), self._version, self.owner
        actions = decide(self._job, observed, datetime.now(UTC))
        if actions.status != observed.status:
            await self._store(actions.status, version)
        for pod, assignment in actions.assign:
            self._links[pod.uid].assign(assignment)
        self._start_background_writes(actions)

        deleted = await asyncio.gather(
            *(
                self._api.delete(path("pods", self.namespace, unwanted.name), unwanted.uid)
                for unwanted in actions.delete
            ),
            *(
                self._api.delete(path("pods", self.namespace, abandoned.name), abandoned.uid, force=True)
                for abandoned in actions.force
            ),
        )
        self._accepted |= {pod.revision for pod in observed.pods}
        avoid = actions.status.avoided_nodes
        made = await self._provisioner.create(owner, actions.create, avoid, self._accepted) if owner else []
        if owner is not self.owner:  # what stood in the way of the old spec may not apply to the new
            self._provisioner.forget()
        for item in filter(None, (*deleted, *made)):
            self._services.note_pod(item)
        if actions.delete_job:
            await self._api.delete(path(PLURAL, self.namespace, self.name), self.uid)
        elif owner is self.owner:  # or the status is not yet that of the newest spec
            await self.queue.write(actions.status, self._services.pods_of(self.uid))
        if owner and any(pod.grouped and not pod.leaving for pod in observed.pods) and not actions.status.finished:
            await self._gang.follow_edit(owner)

    async def _store(self, status: Status, version: int) -> None:
        metadata = {"name": self.name, "namespace": self.namespace, "uid": self.uid, "resourceVersion": str(version)}
        body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata}
        body["status"] = status.model_dump(mode="json", exclude_none=True)
        self.update(await self._api.call("PUT", path(PLURAL, self.namespace, self.name, "status"), body))

    def _start_background_writes(self, actions: Actions) -> None:
        """Writes the events and the pods' labels in the background, since no decision depends on them."""
        if actions.events:
            self._tell(*actions.events)
        if labels := [(pod, rank) for pod, rank in actions.label if pod.uid not in self._labelling]:
            self._labelling.update(pod.uid for pod, _ in labels)
            self._in_background(self._label(labels))

    def _tell(self, *events: Event) -> None:
        for event in events:
            log.info("%s/%s: %s: %s", self.namespace, self.name, event.reason, event.message)
        self._in_background(self._record(events))

    def _in_background(self, write: Coroutine[Any, Any, None]) -> None:
        self._background_writes.add(task := asyncio.create_task(write))
        task.add_done_callback(self._background_writes.discard)

    async def _label(self, labels: list[tuple[Pod, int | None]]) -> None:
        for pod, rank in labels:
            patch = {"metadata": {"uid": pod.uid, "labels": {RANK_LABEL: None if rank is None else str(rank)}}}
            try:
                self._services.note_pod(await self._api.call("PATCH", path("pods", self.namespace, pod.name), patch))
            except ApiError:
                await asyncio.sleep(_TICK_SECONDS)
            self._labelling.discard(pod.uid)

    async def _record(self, events: tuple[Event, ...]) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "namespace": self.namespace,
            "name": self.name,
            "uid": self.uid,
        }
        for event in events:
            body = {
                "metadata": {"generateName": f"{self.name}-"},
                "involvedObject": about,
                "type": "Warning" if event.warning else "Normal",
                "reason": event.reason,
                "message": event.message[:1000],
                "source": {"component": "rerail-controller"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
            with contextlib.suppress(ApiError):
                await self._api.create(path("events", self.namespace), body)

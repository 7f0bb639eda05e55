"""What the leader does: follow jobs and pods, and keep a reconciler running for each job."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

import aiohttp

from rerail_controller.kubernetes.api import Api, Object, path
from rerail_controller.kubernetes.follower import Follower
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.kubernetes.manifests import UID_LABEL
from rerail_controller.kubernetes.pod_reader import read_pod
from rerail_controller.kubernetes.reconciler import Reconciler, Services
from rerail_controller.metrics import ControllerMetrics
from rerail_controller.model import Pod
from rerail_controller.spec import PLURAL
from rerail_controller.status import Status

_REMEMBERED_DELETIONS = 10_000


class Leader:
    """The replica that holds the lease, and so runs the jobs."""

    def __init__(
        self,
        api: Api,
        http: aiohttp.ClientSession,
        key: bytes,
        metrics: ControllerMetrics,
        namespace: str | None,
        own_namespace: str,
        kit: Kit,
    ) -> None:
        self._services = Services(
            api,
            http,
            key,
            metrics,
            self._pods_of,
            self._note_pod,
            self._rival_of,
            self._follow_workload,
            own_namespace,
            kit,
        )
        self._jobs: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._kit_notes: dict[str, asyncio.Task[None]] = {}
        """For each namespace that has jobs. One without any may be deleted, and the note with it."""
        self._pods: defaultdict[str, dict[str, tuple[int, Pod]]] = defaultdict(dict)
        self._owners: dict[str, str] = {}
        self._deleted: dict[str, None] = {}
        self._job_follower = Follower(api, path(PLURAL, namespace), seen=self._job_seen, gone=self._job_gone)
        self._pod_follower = Follower(
            api, path("pods", namespace), seen=self._pod_seen, gone=self._pod_gone, labelSelector=UID_LABEL
        )
        self._workload_follower = Follower(
            api,
            path("workloads", namespace),
            seen=self._workload_seen,
            gone=self._workload_gone,
            labelSelector=UID_LABEL,
        )
        self._has_kueue = asyncio.Event()

    def statuses(self) -> Iterator[tuple[str, str, Status]]:
        return ((job.namespace, job.name, job.status) for job, _ in self._jobs.values())

    async def run(self) -> None:
        try:
            await asyncio.gather(self._job_follower.run(), self._pod_follower.run(), self._follow_workloads())
        finally:
            for uid in list(self._jobs):
                self._job_gone(uid)

    async def _reconcile(self, job: Reconciler) -> None:
        # A pod that has not been listed yet would look lost, and a rival job absent.
        await self._pod_follower.listed.wait()
        await self._job_follower.listed.wait()
        await job.run()

    def _job_seen(self, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if "deletionTimestamp" in item["metadata"]:
            self._job_gone(uid)
        elif uid in self._jobs:
            self._jobs[uid][0].update(item)
        else:
            job = Reconciler(item, self._services)
            self._jobs[uid] = job, asyncio.create_task(self._reconcile(job))
            if job.namespace not in self._kit_notes:
                noting = self._services.kit.note(self._services.api, job.namespace)
                self._kit_notes[job.namespace] = asyncio.create_task(noting)

    def _job_gone(self, uid: str) -> None:
        if uid in self._jobs:
            job, task = self._jobs.pop(uid)
            task.cancel()
            if all(other.namespace != job.namespace for other, _ in self._jobs.values()):
                self._kit_notes.pop(job.namespace).cancel()

    async def _follow_workloads(self) -> None:
        await self._has_kueue.wait()
        await self._workload_follower.run()

    def _follow_workload(self, item: Object) -> None:
        self._workload_follower.remember(item["metadata"]["uid"])
        self._has_kueue.set()

    def _workload_seen(self, item: Object) -> None:
        metadata = item["metadata"]
        job, _ = self._jobs.get(metadata["labels"][UID_LABEL], (None, None))
        if job and job.owner and (job.namespace, job.owner.group_name) == (metadata["namespace"], metadata["name"]):
            job.queue.seen(item)
            job.wake.set()

    def _workload_gone(self, uid: str) -> None:
        for job, _ in self._jobs.values():
            job.queue.gone(uid)

    def _pods_of(self, job: str) -> list[Pod]:
        return [pod for _, pod in self._pods.get(job, {}).values()]

    def _note_pod(self, item: Object) -> None:
        if item.get("kind") == "Pod" and item["metadata"]["uid"] not in self._deleted:
            self._pod_follower.remember(item["metadata"]["uid"])
            self._pod_seen(item)

    def _pod_seen(self, item: Object) -> None:
        """Files a pod under the job whose UID owns it, unless that job is in another namespace."""
        metadata = item["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        owner = next(
            (reference["uid"] for reference in metadata.get("ownerReferences", []) if reference.get("controller")), None
        )
        if not owner or (owner in self._jobs and self._jobs[owner][0].namespace != metadata["namespace"]):
            self._pod_gone(uid)
        elif version > self._pods[owner].get(uid, (0, None))[0]:
            self._pods[owner][uid], self._owners[uid] = (version, read_pod(item)), owner
            self._wake(owner)

    def _pod_gone(self, uid: str) -> None:
        self._deleted[uid] = None
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            del self._deleted[next(iter(self._deleted))]
        if owner := self._owners.pop(uid, None):
            del self._pods[owner][uid]
            if not self._pods[owner]:
                del self._pods[owner]
            self._wake(owner)

    def _wake(self, job: str) -> None:
        if job in self._jobs:
            self._jobs[job][0].wake.set()

    def _rival_of(self, job: Reconciler) -> str | None:
        """A refusal if another unfinished job holds this job's run directory: the one that
        trains, or else the oldest."""
        if not job.status.between_sessions or not job.owner:
            return None
        rivals = [
            rival
            for rival, _ in self._jobs.values()
            if rival is job or (not rival.status.finished and _location(rival) == _location(job))
        ]
        holder = min(
            rivals, key=lambda rival: (rival.status.finished or not rival.status.members, rival.created, rival.uid)
        )
        if holder is job:
            return None
        other = f"{holder.namespace}/{holder.name}"
        return f"the run directory {job.owner.run_path} belongs to the job {other}: choose another checkpoint.path"


def _location(job: Reconciler) -> tuple[str | None, ...] | None:
    if not job.owner:
        return None
    claim = job.owner.spec.checkpoint.claim_name
    return claim and job.namespace, claim, job.owner.run_directory

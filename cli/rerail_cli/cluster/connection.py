"""Reaching the user's cluster, as kubectl would."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

import tenacity
import typer

from rerail.errors import RerailError
from rerail_controller.kubernetes.api import Api, ApiError, Object, path
from rerail_controller.kubernetes.manifests import Owner
from rerail_controller.spec import PLURAL
from rerail_controller.status import Status

T = TypeVar("T")
_LONGEST_SILENCE, _LONGEST_OUTAGE = timedelta(minutes=2), timedelta(minutes=15)

JobName = Annotated[str, typer.Argument(metavar="JOB", help="A TrainingJob's name.", show_default=False)]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", show_default="the context's")]
Context = Annotated[str | None, typer.Option(help="A context of the kubeconfig.", show_default="the current one")]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", show_default="$KUBECONFIG, or ~/.kube/config")]


@dataclass(frozen=True)
class StoredJob:
    """A TrainingJob as the API server has it."""

    owner: Owner
    status: Status
    item: Object

    @property
    def settled(self) -> bool:
        """Whether the job has ended, and no edit is about to reopen it."""
        edited = self.item["metadata"]["generation"] != self.status.observed_generation
        return self.status.phase == "Succeeded" or (self.status.phase == "Failed" and not edited)

    @property
    def neglect(self) -> str | None:
        """A warning if no controller looks after the job. One that does writes its status several times a minute."""
        if not (written := self.status.update_time):
            return "no controller has seen this job yet"
        if not self.settled and (silence := datetime.now(UTC) - written) > _LONGEST_SILENCE:
            return f"no controller has looked after this job for {silence.total_seconds() / 60:.0f} min"
        return None


@dataclass(frozen=True)
class Cluster:
    """One namespace of the user's cluster."""

    api: Api
    namespace: str

    def path(self, resource: str, name: str | None = None) -> str:
        return path(resource, self.namespace, name)

    async def job_names(self) -> list[str]:
        try:
            return [job["metadata"]["name"] for job in await self.items(PLURAL)]
        except ApiError as error:
            if error.status == 404:
                raise RerailError(
                    "this cluster has no TrainingJobs: install rerail, as by "
                    "`kubectl apply -f k8s/namespace.yaml -f k8s/crd.yaml && kubectl apply -k k8s`"
                ) from None
            raise

    async def job(self, name: str) -> StoredJob:
        if not (job := await self.find_job(name)):
            raise RerailError(await self.no_such_job(name))
        return job

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.may_pass),
        stop=tenacity.stop_after_delay(_LONGEST_OUTAGE),
        wait=tenacity.wait_exponential(0.25, max=10),
        reraise=True,
    )
    async def job_again(self, name: str) -> StoredJob:
        """For a wait that has seen the job, and that a passing outage of the API server must not end."""
        return await self.job(name)

    async def no_such_job(self, name: str) -> str:
        others = ", ".join((await self.job_names())[:20]) or "none"
        return f"there is no job {name} in the namespace {self.namespace}; it has {others}"

    async def find_job(self, name: str) -> StoredJob | None:
        item = await self.api.find(self.path(PLURAL, name))
        if not item or "spec" not in item:
            return None
        owner = Owner.of(item)
        return StoredJob(owner, Status.model_validate(item.get("status", {})), item)

    async def items(self, resource: str, label: str | None = None) -> list[Object]:
        query = {"labelSelector": label} if label else {}
        return list((await self.api.call("GET", self.path(resource), **query))["items"])

    async def put(self, resource: str, item: Object) -> None:
        """Creates the object, or merges it into the one of its name."""
        while not await self.api.create(self.path(resource), item):
            try:
                await self.api.call("PATCH", self.path(resource, item["metadata"]["name"]), item)
                return
            except ApiError as error:
                if error.status != 404:  # as when it went with a job that has just been deleted
                    raise

    async def until(self, name: str, condition: Callable[[StoredJob], object], interval: float = 0.25) -> StoredJob:
        job = await self.job(name)
        while not condition(job):
            await asyncio.sleep(interval)
            job = await self.job_again(name)
        return job


def on_cluster(
    work: Callable[[Cluster], Awaitable[T]], namespace: str | None, context: str | None, kubeconfig: str | None
) -> T:
    """Connects, and runs `work`. SIGTERM and SIGHUP cancel it as Ctrl-C does, so that it can clean up."""

    async def main() -> T:
        task = asyncio.current_task()
        assert task

        def stop(number: int) -> None:
            signals.append(number)
            task.cancel()

        for number in (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        file = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or context or os.path.exists(file))
        api = Api.in_cluster() if in_a_pod else await Api.from_kubeconfig(file, context)
        try:
            return await work(Cluster(api, namespace or api.default_namespace))
        finally:
            await api.close()

    signals: list[int] = []
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + signals[0]) from None
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:  # the caller may be a pipeline's worker, which has its own
                signal.signal(number, handler)

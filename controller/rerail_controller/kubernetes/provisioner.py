"""Making a job's pods, and what they need first."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass

from rerail.errors import RerailError
from rerail_controller.kubernetes import gangs, manifests, openshift
from rerail_controller.kubernetes.api import Api, ApiError, Object, path
from rerail_controller.kubernetes.manifests import FOLDER_SEPARATOR, Owner
from rerail_controller.kubernetes.placement import Placement

_RETRY_SECONDS = 3.0
_BATCH = 32


@dataclass(frozen=True)
class _Ground:
    """What was learned while making a job's Secret, NetworkPolicy and copy of the code."""

    edition: str
    code_keys: tuple[str, ...]
    access_modes: frozenset[str]
    assigned_ids: bool
    sized: bool
    """Whether a LimitRange gives the namespace's containers their resources."""


class Provisioner:
    """Creates one job's pods, and notes what stands in the way."""

    def __init__(
        self, api: Api, token: str, controller_namespace: str, placements: Callable[[Owner], Awaitable[list[Placement]]]
    ) -> None:
        self._api, self._token, self._placements = api, token, placements
        self._controller_namespace = controller_namespace
        self._ground: _Ground | None = None
        self._retry_time = 0.0
        self.obstacle: str | None = None
        self.refusal: str | None = None

    def forget(self) -> None:
        """Forgets what stood in the way, after an edit that may have mended it."""
        self._retry_time, self.obstacle, self.refusal = 0.0, None, None

    @property
    def one_node(self) -> bool:
        return bool(self._ground and self._ground.access_modes == {"ReadWriteOnce"})

    async def create(
        self, owner: Owner, names: Sequence[str], avoid: Collection[str], accepted: Collection[str]
    ) -> list[Object]:
        """Makes a batch of the pods, so that a large job delays no decision. Sets `obstacle` or `refusal` if it fails.

        `accepted` has the revisions of earlier pods. If one is of this spec, a refusal is a policy's, which may change.
        """
        if not names:
            self.obstacle = None
        if not names or time.monotonic() < self._retry_time:
            return []
        made: list[Object] = []
        try:
            if not self._ground or self._ground.edition != owner.edition:
                self._ground = await self._prepare(owner)
            if self._ground.access_modes == {"ReadWriteOncePod"} and owner.spec.pods > 1:
                raise RerailError(
                    f"the claim {owner.spec.checkpoint.claim_name} is ReadWriteOncePod: use a ReadWriteMany one"
                )
            placements = await self._placements(owner)
            pods = [self._pod(owner, name, avoid, placements) for name in names[:_BATCH]]
            url = path("pods", owner.namespace)
            results = await asyncio.gather(*(self._api.create(url, pod) for pod in pods), return_exceptions=True)
            made = [result for result in results if isinstance(result, dict)]
            for failure in (result for result in results if isinstance(result, BaseException)):
                raise failure
            self.obstacle = self.refusal = None
        except ApiError as error:
            if gangs.is_closed_queue(error):
                self.obstacle = f"waiting for its Volcano queue to open: {error}"
            elif error.status in (400, 422) and not any(map(owner.has_spec_of, accepted)):
                self.refusal = f"the template does not make a valid pod: {error}"
            else:
                self.obstacle = str(error)
        except RerailError as error:
            self.refusal = str(error)
        if self.obstacle or self.refusal:
            self._retry_time = time.monotonic() + _RETRY_SECONDS
        return made

    def _pod(self, owner: Owner, name: str, avoid: Collection[str], placements: list[Placement]) -> Object:
        assert self._ground
        keys, assigned = self._ground.code_keys, self._ground.assigned_ids
        with manifests.shape_errors():
            pod = manifests.pod(
                owner,
                name,
                code_keys=keys,
                avoid=avoid,
                one_node=self.one_node,
                assigned_ids=assigned,
                sized=self._ground.sized,
            )
            for placement in placements:
                placement.add_to(pod)
        return pod

    async def _prepare(self, owner: Owner) -> _Ground:
        api, namespace, spec = self._api, owner.namespace, owner.spec
        modes, keys = [], []
        if spec.checkpoint.claim_name:
            claim = await api.call("GET", path("persistentvolumeclaims", namespace, spec.checkpoint.claim_name))
            modes = claim["spec"]["accessModes"]
        if spec.code:
            copy = await api.find(path("configmaps", namespace, owner.code_name))
            source = copy or await api.call("GET", path("configmaps", namespace, spec.code.config_map))
            keys = sorted({*source.get("data", {}), *source.get("binaryData", {})})
            if spec.script and spec.script.replace("/", FOLDER_SEPARATOR) not in keys:
                raise RerailError(
                    f"the ConfigMap {spec.code.config_map} has no key {spec.script}; it has {', '.join(keys[:20])}"
                )
            if not copy:
                await api.create(path("configmaps", namespace), manifests.code_copy(owner, source))
        await api.create(path("secrets", namespace), manifests.secret(owner, self._token))
        await api.create(
            path("networkpolicies", namespace), manifests.network_policy(owner, self._controller_namespace)
        )
        ranges = (await api.call("GET", path("limitranges", namespace)))["items"]
        sized = any(
            rule["type"] in ("Container", "Pod")
            for limit_range in ranges
            for rule in limit_range["spec"].get("limits") or []
        )
        return _Ground(owner.edition, tuple(keys), frozenset(modes), await openshift.assigns_ids(api), sized)

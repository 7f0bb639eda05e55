"""Following a kind of object: list, watch, and list again when the watch cannot go on.

The Kubernetes client's `Watch` does not do this. It never lists again, so it cannot get past an expired version (410)
or learn what was deleted meanwhile, and it reconnects without a back-off. One object that is nested too deep for
`json.loads` ends it (see `limits.parse_answer`). It also calls the client's generated methods, which neither renew
expired credentials nor heed `Retry-After`, as `Api` does.
"""

import asyncio
import logging
import random
from collections.abc import Callable

from rerail_controller.kubernetes.api import Api, ApiError, Object

log = logging.getLogger(__name__)

_PAGE = 200
_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8.0


class Follower:
    """Keeps its callers up to date with one kind of object."""

    def __init__(
        self, api: Api, url: str, *, seen: Callable[[Object], None], gone: Callable[[str], None], **query: str
    ) -> None:
        """`seen` is given each new or changed object, and `gone` the UID of each deleted one."""
        self._api, self._url, self._seen, self._gone, self._query = api, url, seen, gone, query
        self._known: set[str] = set()
        self.listed = asyncio.Event()

    def remember(self, uid: str) -> None:
        """Notes an object that was just made, so that the next list notices if it was deleted before a watch saw it."""
        self._known.add(uid)

    async def run(self) -> None:
        delay, clock = _FIRST_DELAY, asyncio.get_running_loop().time
        while True:
            try:
                version = await self._list()
                while True:
                    started = clock()
                    version = await self._watch(version)
                    if clock() - started < _LONGEST_DELAY:
                        raise ApiError(0, "the watch was closed at once")
                    delay = _FIRST_DELAY
            except (ApiError, ValueError) as error:
                log.warning("watching %s: %s; listing again in %.1f s", self._url, error, delay)
            await asyncio.sleep(delay * random.uniform(1, 1.25))
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _list(self) -> str:
        missing = set(self._known)
        more: Object = {}
        while True:
            page = await self._api.call("GET", self._url, limit=_PAGE, **more, **self._query)
            for item in page["items"]:
                missing.discard(item["metadata"]["uid"])
                self._take("ADDED", item)
            if not (token := page["metadata"].get("continue")):
                break
            more = {"continue": token}
        for uid in missing:
            self._take("DELETED", {"metadata": {"uid": uid}})
        self.listed.set()
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        async for kind, item in self._api.watch(self._url, version, **self._query):
            version = item["metadata"]["resourceVersion"]
            if kind != "BOOKMARK":
                self._take(kind, item)
        return version

    def _take(self, kind: str, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if kind == "DELETED":
            self._known.discard(uid)
            self._gone(uid)
        else:
            self._known.add(uid)
            self._seen(item)

"""The one adapter to the Kubernetes client. Objects are plain dicts.

The client is imported on first use, so that commands which need no cluster start sooner.

The client supplies the configuration, the credentials and the connections, but not `watch` (see `follower`) or
`execute`. Its `WsApiClient` holds a command's whole output in memory as UTF-8, mixes stderr into it and drops the exit
status, so it cannot carry an archive. The bare socket that it offers instead ignores the kubeconfig's `proxy-url` and
`tls-server-name`.
"""

import asyncio
import contextlib
import functools
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Self

import aiohttp
import yaml

from rerail.errors import RerailError
from rerail_controller.kubernetes import limits
from rerail_controller.spec import GROUP, PLURAL, VERSION

Object = dict[str, Any]

_GROUPS = {
    PLURAL: f"/apis/{GROUP}/{VERSION}",
    "leases": "/apis/coordination.k8s.io/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "priorityclasses": "/apis/scheduling.k8s.io/v1",
    **dict.fromkeys(("workloads", "resourceflavors", "workloadpriorityclasses"), "/apis/kueue.x-k8s.io/v1beta2"),
}
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_REQUEST_SECONDS = 15
_LONGEST_HOLD_SECONDS = 60
_HEARTBEAT_SECONDS = 30
"""How often a stream is pinged, since load balancers cut one that has been silent for a minute."""
WATCH_SECONDS = 50


class ApiError(RerailError):
    """The API server has refused a request, or has not answered."""

    def __init__(self, status: int, message: str) -> None:
        """`status` is 0 where the server did not answer."""
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


def path(resource: str, namespace: str | None = None, name: str | None = None, part: str | None = None) -> str:
    steps = [_GROUPS.get(resource, "/api/v1"), namespace and f"namespaces/{namespace}", resource, name, part]
    return "/".join(filter(None, steps))


class Api:
    """A connection to one API server."""

    def __init__(self, configuration: Any, reload: Callable[[], Awaitable[tuple[Any, str, str]]] | None = None) -> None:
        """`reload` reads the kubeconfig again, for credentials in place of those that have expired."""
        self._clients = [_client_for(configuration)]
        """The last client is in use. Those with expired credentials are kept, since they may still carry a stream."""
        self._reload, self._renewing = reload, asyncio.Lock()
        self._not_before: dict[tuple[str, str], float] = {}
        self.default_namespace = "default"

    @classmethod
    def in_cluster(cls) -> Self:
        from kubernetes.aio import client, config

        configuration = client.Configuration()
        config.load_incluster_config(client_configuration=configuration)
        api = cls(configuration)
        api.default_namespace = Path(_OWN_NAMESPACE).read_text()
        return api

    @classmethod
    async def from_kubeconfig(cls, file: str, context: str | None = None) -> Self:
        configuration, context, namespace = await _read_kubeconfig(file, context)
        api = cls(configuration, functools.partial(_read_kubeconfig, file, context))
        api.default_namespace = namespace
        return api

    async def close(self) -> None:
        for client in self._clients:
            await client.close()

    async def _renew(self, refused: Any) -> None:
        """Runs the kubeconfig's exec plugin again, once for all the requests that were refused together."""
        assert self._reload
        async with self._renewing:
            if self._clients[-1] is refused:
                configuration, _, _ = await self._reload()
                self._clients.append(_client_for(configuration))

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, url: str, body: object, query: Object, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        request = method, url
        await asyncio.sleep(self._not_before.get(request, 0) - time.monotonic())
        try:
            response = await _send(client := self._clients[-1], method, url, body, query, seconds)
            if response.status == 401 and self._reload:
                response.release()
                await self._renew(client)
                response = await _send(self._clients[-1], method, url, body, query, seconds)
            async with response:
                if response.status >= 300:
                    self._hold_back(request, response.headers.get("Retry-After", ""))
                    raise ApiError(response.status, _explanation(await response.text()))
                yield response
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise ApiError(0, f"the API server does not answer: {error!r}") from None

    def _hold_back(self, request: tuple[str, str], seconds: str) -> None:
        """Notes a `Retry-After`, so that the same request waits that long, whoever makes it again."""
        if seconds.isdecimal():
            now = time.monotonic()
            self._not_before = {other: until for other, until in self._not_before.items() if until > now}
            self._not_before[request] = now + min(int(seconds), _LONGEST_HOLD_SECONDS)

    async def call(self, method: str, url: str, body: object = None, **query: str | int) -> Object:
        async with self._open(method, url, body, query, _REQUEST_SECONDS) as response:
            answer: Object = limits.parse_answer(await response.read())
            return answer

    async def find(self, url: str) -> Object | None:
        try:
            return await self.call("GET", url)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, url: str, body: Object) -> Object | None:
        """Creates the object and returns it, or None if it exists already."""
        try:
            return await self.call("POST", url, body, fieldValidation="Strict")
        except ApiError as error:
            if error.status == 409:
                return None
            raise

    async def delete(self, url: str, uid: str, *, force: bool = False) -> Object | None:
        """Deletes the object with that UID, or returns None if it is gone.
        `force` does not wait for a pod's kubelet."""
        options: Object = {"preconditions": {"uid": uid}} | ({"gracePeriodSeconds": 0} if force else {})
        try:
            return await self.call("DELETE", url, options)
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise

    async def watch(self, url: str, version: str, **query: str | int) -> AsyncIterator[tuple[str, Object]]:
        """Yields each change until the server closes the watch.
        One that stays open too long has stalled, and raises."""
        query |= {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_SECONDS,
        }
        async with self._open("GET", url, None, query, WATCH_SECONDS + 10) as response:
            async for line in response.content:
                event = limits.parse_answer(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                yield event["type"], event["object"]

    async def execute(self, url: str, container: str, command: list[str]) -> AsyncIterator[bytes]:
        """Runs a command in the pod at `url`, and yields its output. If it fails, its stderr is the error.

        Its stdin gets nothing, and is closed with the connection.
        """
        await self.call("GET", url)  # renews credentials that have expired
        client = self._clients[-1]
        _, address, headers, _, _ = await client.param_serialize(
            "GET", f"{url}/exec", header_params={}, auth_settings=["BearerToken"]
        )
        query = [
            ("container", container),
            *((stream, "true") for stream in ("stdin", "stdout", "stderr")),
            *(("command", word) for word in command),
        ]
        rest, channels = client.rest_client, {2: b"", 3: b""}
        options: Object = {"params": query, "headers": headers, "proxy": rest.proxy, "max_msg_size": 0}
        options["heartbeat"] = _HEARTBEAT_SECONDS
        options["server_hostname"] = rest.configuration.tls_server_name
        try:
            async with rest.pool_manager.ws_connect(address, protocols=["v4.channel.k8s.io"], **options) as stream:
                async for message in stream:
                    if message.type == aiohttp.WSMsgType.BINARY and message.data[1:]:
                        if message.data[0] == 1:
                            yield message.data[1:]
                        else:
                            channels[message.data[0]] += message.data[1:]
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise ApiError(0, f"cannot run a command in a pod, which takes the right to pods/exec: {error}") from None
        outcome = json.loads(channels[3] or b'{"message": "the connection to the pod was cut"}')
        if outcome.get("status") != "Success":
            raise RerailError(channels[2].decode(errors="replace").strip()[-2000:] or outcome.get("message"))


async def _read_kubeconfig(file: str, context: str | None) -> tuple[Any, str, str]:
    """Returns the client's configuration, the context's name and its namespace."""
    from kubernetes.aio import client, config

    configuration = client.Configuration()
    try:
        for part in filter(os.path.isfile, map(os.path.expanduser, file.split(os.pathsep))):
            with open(part, "rb") as stream:
                content = yaml.load(limits.read_yaml(stream, "it"), yaml.CSafeLoader) or {}
            # For kubectl the first file that names a context wins, and for the client the last.
            context = context or content.get("current-context") or None
        chosen = (await config.load_kube_config(file, context, configuration)).current_context
    except Exception as error:  # the client has no one kind for a file that it cannot use
        raise RerailError(f"cannot use the kubeconfig {file}: {error}") from None
    return configuration, chosen["name"], chosen["context"].get("namespace", "default")


def _client_for(configuration: Any) -> Any:
    from kubernetes.aio import client

    configuration.connection_pool_maxsize = 64
    # Python 3.13 demands key identifiers, which older clusters' certificates lack. The chain and the name are checked.
    configuration.disable_strict_ssl_verification = True
    return client.ApiClient(configuration)


async def _send(
    client: Any, method: str, url: str, body: object, query: Object, seconds: float
) -> aiohttp.ClientResponse:
    patch = "json-patch" if isinstance(body, list) else "merge-patch"
    kind = f"application/{patch}+json" if method == "PATCH" else "application/json"
    method, url, headers, _, _ = await client.param_serialize(
        method,
        url,
        query_params=list(query.items()),
        header_params={"Content-Type": kind},
        auth_settings=["BearerToken"],
    )
    answer = await client.call_api(method, url, headers, body, _request_timeout=aiohttp.ClientTimeout(total=seconds))
    response: aiohttp.ClientResponse = answer.response
    return response


def _explanation(text: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["message"])
    return text[:500]

"""The controller's follower against the real API server, over a line that can go dead."""

import asyncio
import contextlib
import urllib.parse

from kubernetes.aio import client, config

from rerail_controller.kubernetes import api as apis
from rerail_controller.kubernetes.follower import Follower
from tests.cluster.kube import KUBECONFIG, apply


class Line:
    """Passes TCP on. A stalled connection stays open and carries nothing, as behind a balancer that has lost it."""

    def __init__(self, host, port):
        self._far, self._open, self._stalled = (host, port), set(), set()

    def stall(self):
        self._stalled |= self._open

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self._far)
        self._open.add(writer)

        async def copy(source, target):
            while data := await source.read(1 << 16):
                if writer not in self._stalled:
                    target.write(data)
            if writer not in self._stalled:
                target.close()

        with contextlib.closing(writer), contextlib.closing(far_writer):
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)


class Counted(apis.Api):
    lists = outdated = 0
    """How many lists were made, and how many of them are to give a version from before the server knew the kind."""

    async def call(self, *arguments, **query):
        page = await super().call(*arguments, **query)
        self.lists += 1
        if self.lists <= self.outdated:
            page["metadata"]["resourceVersion"] = "1"
        return page


@contextlib.asynccontextmanager
async def following(namespace, label, outdated=0):
    """Yields the adapter, the line, and the names of the labelled jobs as the follower knows them."""
    settings = client.Configuration()
    await config.load_kube_config(KUBECONFIG, client_configuration=settings)
    real = urllib.parse.urlsplit(settings.host)
    line = Line(real.hostname, real.port or 443)
    server = await asyncio.start_server(line.serve, "127.0.0.1")
    settings.host, settings.tls_server_name = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", real.hostname
    api, names = Counted(settings), {}
    api.outdated = outdated

    def seen(item):
        names[item["metadata"]["uid"]] = item["metadata"]["name"]

    url = apis.path("trainingjobs", namespace.name)
    task = asyncio.create_task(Follower(api, url, seen=seen, gone=names.pop, labelSelector=label).run())
    try:
        yield api, line, names
    finally:
        task.cancel()
        await api.close()
        server.close()


async def make(namespace, name, label):
    item = namespace.manifest(name, suspend=True)
    item["metadata"]["labels"] = {label: ""}
    await asyncio.to_thread(apply, item)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


def test_a_stalled_watch_is_given_up_and_what_it_missed_is_caught_up(namespace, monkeypatch):
    monkeypatch.setattr(apis, "WATCH_SECONDS", 9)

    async def story():
        async with following(namespace, "stalled") as (api, line, names):
            await until(lambda: api.lists)
            await make(namespace, "before", "stalled")
            await until(lambda: names)
            line.stall()
            await make(namespace, "after", "stalled")
            await asyncio.to_thread(namespace.kubectl, "delete", "trainingjob", "before")
            assert (list(names.values()), api.lists) == (["before"], 1)
            await until(lambda: list(names.values()) == ["after"])
            assert api.lists == 2

    asyncio.run(story())


def test_after_each_410_it_waits_longer_and_lists_again(namespace, caplog):
    async def story():
        async with following(namespace, "expired", outdated=3) as (api, _, names):
            clock = asyncio.get_running_loop().time
            started = clock()
            await until(lambda: api.lists == 4)
            assert clock() - started >= 0.5 + 1 + 2
            await make(namespace, "later", "expired")
            await until(lambda: names)
            assert api.lists == 4

    asyncio.run(story())
    assert caplog.text.count("too old resource version") == 3

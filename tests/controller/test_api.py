"""The adapter to the Kubernetes client, against a server that says what a real one cannot be made to."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rerail_controller.kubernetes import api as adapter
from rerail_controller.kubernetes.api import Api, ApiError


def kubeconfig(folder, name, server="http://127.0.0.1:1", current=True, user=None, **cluster):
    content = {
        "clusters": [{"name": name, "cluster": {"server": server, **cluster}}],
        "users": [{"name": name, "user": user or {"token": name}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": name}}],
        "current-context": name if current else "",
    }
    (folder / name).write_text(json.dumps(content))
    return str(folder / name)


@pytest.mark.parametrize(
    ("first_has_one", "asked", "wanted"), [(True, None, "a"), (False, None, "b"), (True, "c", "c")]
)
def test_of_several_kubeconfigs_the_context_is_the_one_that_kubectl_takes(tmp_path, first_has_one, asked, wanted):
    files = kubeconfig(tmp_path, "a", current=first_has_one), kubeconfig(tmp_path, "b"), kubeconfig(tmp_path, "c")

    async def namespace():
        api = await Api.from_kubeconfig(os.pathsep.join(files), asked)
        await api.close()
        return api.default_namespace

    assert asyncio.run(namespace()) == wanted


def test_a_request_is_not_made_again_before_the_server_has_allowed_it(tmp_path):
    times = []

    async def busy(request):
        times.append(time.monotonic())
        return web.json_response({"message": "too many requests"}, status=429, headers={"Retry-After": "1"})

    async def ask_twice():
        (application := web.Application()).router.add_get("/api/v1/pods", busy)
        async with Server(application) as server:
            api = await Api.from_kubeconfig(kubeconfig(tmp_path, "a", f"http://127.0.0.1:{server.port}"))
            for _ in range(2):
                with pytest.raises(ApiError, match="too many requests"):
                    await api.call("GET", "/api/v1/pods")
            await api.close()

    asyncio.run(ask_twice())
    assert times[1] - times[0] >= 1


PLUGIN = """
import json, pathlib, sys
with open(sys.argv[1], "a") as calls:
    calls.write("x")
status = {"token": pathlib.Path(sys.argv[1]).read_text()}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


def test_an_expired_token_is_renewed_once_by_its_plugin_and_in_the_same_context(tmp_path):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    user = {"exec": plugin | {"args": ["-Sc", PLUGIN, str(tmp_path / "calls")]}}
    valid = ["Bearer x"]

    async def pods(request):
        known = request.headers["Authorization"] in valid
        return web.json_response({"message": "welcome" if known else "Unauthorized"}, status=200 if known else 401)

    async def outlive_the_token():
        (application := web.Application()).router.add_get("/api/v1/pods", pods)
        async with Server(application) as server:
            file = Path(kubeconfig(tmp_path, "a", f"http://127.0.0.1:{server.port}", user=user))
            api = await Api.from_kubeconfig(str(file))
            await api.call("GET", "/api/v1/pods")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"current-context": "another"}))
            valid[:] = ["Bearer xx"]
            answers = await asyncio.gather(*(api.call("GET", "/api/v1/pods") for _ in range(3)))
            assert (answers, (tmp_path / "calls").read_text()) == ([{"message": "welcome"}] * 3, "xx")
            valid.clear()
            with pytest.raises(ApiError, match="Unauthorized"):
                await api.call("GET", "/api/v1/pods")
            await api.close()

    asyncio.run(outlive_the_token())
    assert (tmp_path / "calls").read_text() == "xxx"


def test_a_silent_command_keeps_its_stream_alive_with_pings(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "_HEARTBEAT_SECONDS", 0.5)

    async def pod(request):
        return web.json_response({})

    async def answer_once_pinged(request):
        await (stream := web.WebSocketResponse(autoping=False, protocols=["v4.channel.k8s.io"])).prepare(request)
        message = await stream.receive(timeout=20)
        await stream.pong()
        await stream.send_bytes(b"\x01" + message.type.name.encode())
        await stream.send_bytes(b'\x03{"status": "Success"}')
        await stream.close()
        return stream

    async def output():
        (application := web.Application()).add_routes([web.get("/pod", pod), web.get("/pod/exec", answer_once_pinged)])
        async with Server(application) as server:
            api = await Api.from_kubeconfig(kubeconfig(tmp_path, "a", f"http://127.0.0.1:{server.port}"))
            chunks = [chunk async for chunk in api.execute("/pod", "trainer", ["sleep"])]
            await api.close()
            return chunks

    assert asyncio.run(output()) == [b"PING"]

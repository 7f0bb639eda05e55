"""Waiting for a job, while the API server has an outage."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rerail_cli.client import Client
from rerail_cli.cluster import status
from rerail_controller.kubernetes.api import ApiError
from tests.controller.test_api import kubeconfig

SPEC = {"image": "i", "script": "s", "checkpoint": {"claimName": "runs"}}
WAITS = {
    "client": lambda file: Client(kubeconfig=file).wait("job"),
    "watch": lambda file: status.status("job", watch=True, as_json=True, kubeconfig=file),
}


def wait(tmp_path, how, answers):
    """Each answer is a phase, an HTTP status, or None for a broken connection. It is taken from the list when given."""

    async def answer(request):
        if (given := answers.pop(0)) is None:
            request.transport.abort()
        if not isinstance(given, str):
            return web.json_response({"message": "not now"}, status=given or 500)
        metadata = {"name": "job", "namespace": "a", "uid": "1", "generation": 1}
        return web.json_response({"metadata": metadata, "spec": SPEC, "status": {"phase": given}})

    async def serve():
        (application := web.Application()).router.add_get("/{path:.*}", answer)
        async with Server(application) as server:
            await asyncio.to_thread(WAITS[how], kubeconfig(tmp_path, "a", f"http://127.0.0.1:{server.port}"))

    asyncio.run(serve())


@pytest.mark.parametrize("how", WAITS)
def test_a_passing_outage_ends_no_wait(tmp_path, how):
    wait(tmp_path, how, answers := ["Running", 503, None, 429, "Succeeded"])
    assert answers == []


@pytest.mark.parametrize("answers", [[503], ["Running", 403]], ids=["never seen", "refused"])
def test_any_other_error_ends_it_at_once(tmp_path, answers):
    with pytest.raises(ApiError, match="not now"):
        wait(tmp_path, "client", list(answers))

"""`/health` and `/ready` on a worker, for an orchestrator."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from slotwise.agent.readiness import Readiness
from slotwise.errors import Unavailable


@contextlib.asynccontextmanager
async def serving_probes(port: int, readiness: Readiness) -> AsyncIterator[None]:
    async def answer(request: web.BaseRequest) -> web.Response:
        if (good := {"/health": True, "/ready": readiness.is_joined}.get(request.path)) is None:
            return web.Response(status=404)
        return web.json_response({"status": "ok" if good else "not_joined"}, status=200 if good else 503)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, port=port).start()
        except OSError as error:
            raise Unavailable(
                f"cannot listen on port {port}: {error.strerror}", code="cannot_listen"
            ) from None
        yield
    finally:
        await runner.cleanup()

"""Runners, their logs, the machine and GPU reservations."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Final

import msgspec
from aiohttp import web

from slotwise import limits
from slotwise.config.settings import Config
from slotwise.errors import InvalidInput, NotFound, SlotwiseError
from slotwise.runners import journal
from slotwise.runners.plan import RUNNERS
from slotwise.runners.pool import Loaded, ModelPool
from slotwise.runners.progress import show_progress
from slotwise.server.parts import PARTS, Parts
from slotwise.server.replies import json_reply, query_int, read_struct
from slotwise.units import parse_duration

LOG_PAGE: Final = 1_000
LARGEST_INTEGER: Final = 2**62

routes = web.RouteTableDef()


class LoadRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    keep_alive: float | str | None = None


@contextlib.asynccontextmanager
async def lifespan(parts: Parts) -> AsyncIterator[None]:
    parts.models = pool = ModelPool(parts.scheduler, parts.config.data_dir)
    journal.Journal(parts.telemetry, pool.manager, await parts.telemetry.logged_ops(journal.SCOPE))
    try:
        await reload(parts, parts.config)
        yield
    finally:
        await pool.close()


async def reload(parts: Parts, config: Config) -> None:
    with show_progress() as progress:
        await parts.models.configure(config.runners, config.models, progress, reserved_names=config.resources)


@routes.get("/v1/runners")
async def list_runners(request: web.Request) -> web.Response:
    return json_reply({"runners": [_to_wire(loaded) for loaded in request.app[PARTS].models.loaded()]})


@routes.post("/v1/runners")
async def load_runner(request: web.Request) -> web.Response:
    pool, asked = request.app[PARTS].models, await read_struct(request, LoadRequest)
    instance = await pool.load(
        asked.model, None if asked.keep_alive is None else parse_duration(asked.keep_alive)
    )
    if instance is None:
        raise InvalidInput(f"model {asked.model!r} is served by another server, so it has no runner to load")
    return json_reply(_to_wire(_find(pool, instance.id)))


@routes.get("/v1/runners/{id:.+}/logs")
async def runner_logs(request: web.Request) -> web.Response:
    """Also for a runner that has ended, and for all the runners of a model by its name."""
    parts, name = request.app[PARTS], request.match_info["id"]
    is_runner = parts.models.manager.get(name) or name in await parts.telemetry.logged_ops(journal.SCOPE)
    page = await parts.telemetry.read_logs(
        journal.SCOPE,
        op_id=name if is_runner else None,
        group=None if is_runner else _model_name(parts.models, name),
        after=query_int(request, "after", 0, highest=LARGEST_INTEGER),
        tail=query_int(request, "tail", 0, highest=LARGEST_INTEGER) if "tail" in request.query else None,
        limit=query_int(request, "limit", LOG_PAGE, lowest=1, highest=limits.RUNNER_LOG_PAGE),
    )
    return json_reply(page.to_wire())


@routes.get("/v1/runners/{id:.+}")
async def get_runner(request: web.Request) -> web.Response:
    return json_reply(_to_wire(_find(request.app[PARTS].models, request.match_info["id"])))


@routes.delete("/v1/runners/{id:.+}")
async def stop_runner(request: web.Request) -> web.Response:
    pool = request.app[PARTS].models
    loaded = _find(pool, request.match_info["id"])
    await pool.unload(loaded.model.name, force=request.query.get("force", "").lower() in ("1", "true"))
    return json_reply(loaded.instance.to_wire())


@routes.get("/v1/system")
async def system(request: web.Request) -> web.Response:
    pool = request.app[PARTS].models
    info = await asyncio.to_thread(pool.manager.get_system_info)
    used = pool.planner.used()
    budgets = [
        {"device": device, "budget_bytes": size_bytes, "planned_bytes": used[device]}
        for device, size_bytes in pool.planner.machine.items()
        if device != RUNNERS
    ]
    granted = [each.reservation() for each in pool.planner.reservations.values() if each.placement]
    return json_reply(msgspec.to_builtins(info) | {"budgets": budgets, "reservations": granted})


@routes.get("/v1/system/reserve")
async def reserve(request: web.Request) -> web.StreamResponse:
    """Sends `{"devices", "env"}` once the memory is free, or an error, and holds it while connected."""
    parts = request.app[PARTS]
    size_bytes = query_int(request, "size_bytes", 0, highest=LARGEST_INTEGER) or None
    # No heartbeat: a holder that is paused still has its memory.
    socket = web.WebSocketResponse()
    if not socket.can_prepare(request):
        raise InvalidInput("a reservation lasts as long as its connection: open this route as a WebSocket")
    await socket.prepare(request)

    async def hold() -> None:
        try:
            async with parts.models.reserve_gpu(size_bytes) as reservation:
                await socket.send_json({"devices": reservation.devices, "env": reservation.env})
                await parts.stopping.wait()
        except SlotwiseError as error:
            await socket.send_json(error.to_wire())
        await socket.close()

    holding = asyncio.create_task(hold())
    try:
        async for _ in socket:
            pass
    finally:
        holding.cancel()
        await asyncio.gather(holding, return_exceptions=True)
    return socket


def _model_name(pool: ModelPool, name: str) -> str:
    try:
        return pool.resolve(name)[0].name
    except NotFound:
        raise NotFound(f"there is no runner or model {name[:200]!r}", code="runner_not_found") from None


def _find(pool: ModelPool, name: str) -> Loaded:
    """By the runner's id, or by its model's name."""
    runners = {key: loaded for loaded in pool.loaded() for key in (loaded.model.name, loaded.instance.id)}
    if found := runners.get(name) or runners.get(_model_name(pool, name)):
        return found
    raise NotFound(f"model {name[:200]!r} has no runner: it is not loaded", code="runner_not_found")


def _to_wire(loaded: Loaded) -> dict[str, Any]:
    return loaded.instance.to_wire() | {
        "pinned": loaded.model.settings.pinned,
        "memory_bytes": loaded.memory_bytes,
        "prompt_cache_bytes": int(loaded.model.settings.prompt_cache or 0),
        "gpu_bytes": loaded.gpu_bytes,
        "devices": loaded.devices,
        "expires_at_ms": loaded.expires_at_ms,
    }

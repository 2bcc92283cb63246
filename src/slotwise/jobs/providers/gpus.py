"""Sets a device aside for an op that asks for one, on a server or on a worker."""

from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from slotwise.errors import Unavailable
from slotwise.jobs.format.arguments import ProcessArgs, RunArgs
from slotwise.jobs.providers.base import Launch

if TYPE_CHECKING:
    from slotwise.runners.pool import ModelPool


async def with_gpu(launch: Launch, models: "ModelPool | None", held: AsyncExitStack) -> Launch:
    """Waits for room in the memory plan of `models`. The reservation lasts as long as `held`."""
    args = launch.args
    if not (isinstance(args, RunArgs) and args.gpu):
        return launch
    if models is None:
        raise Unavailable("an op with `gpu` needs a server's memory plan: use `slotwise job run`")
    reservation = await held.enter_async_context(models.reserve_gpu(args.vram_bytes))
    # A container is given only its own device, so the host's numbering would be wrong inside it.
    env = {**launch.env, **reservation.env} if isinstance(args, ProcessArgs) else launch.env
    return replace(launch, env=env, gpus=[str(device) for device in reservation.devices])

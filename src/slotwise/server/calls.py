"""The calls in progress, so that a revocation or a stop can end them with a reason."""

import asyncio
from typing import Any, Final

from slotwise.errors import SlotwiseError, Unavailable

# Long enough for a call that is only waiting for its commit to get its real answer.
SETTLE_S: Final = 0.25
UNWIND_S: Final = 5.0


class Call:
    __slots__ = ("lingers", "reason", "task")

    def __init__(self, lingers: bool) -> None:
        self.task: asyncio.Task[Any] = asyncio.current_task()  # type: ignore[assignment]
        self.lingers = lingers
        """Whether it gets the grace period at a stop. Waiting for a slot or following a log does not."""
        self.reason: SlotwiseError | None = None

    def interrupt(self, reason: SlotwiseError) -> None:
        if self.reason is None:
            self.reason = reason
            self.task.cancel()


def stopping_error() -> Unavailable:
    return Unavailable("the server is stopping; try again when it is back", code="stopping")


async def drain(calls: set[Call], grace_s: float) -> None:
    """Returns when `calls`, from which each call removes itself, has ended one way or another."""
    reason = stopping_error()
    await _wait(calls, SETTLE_S)
    for call in calls:
        if not call.lingers:
            call.interrupt(reason)
    await _wait(calls, grace_s)
    for call in calls:
        call.interrupt(reason)
    await _wait(calls, UNWIND_S)


async def _wait(calls: set[Call], timeout_s: float) -> None:
    if calls:
        await asyncio.wait([call.task for call in calls], timeout=timeout_s)

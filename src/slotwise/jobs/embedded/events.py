"""A job's lifecycle events, for the program that runs it."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Final

from slotwise.errors import InvalidInput
from slotwise.jobs.format.problems import show
from slotwise.jobs.running.driver import Driver
from slotwise.jobs.store import Event

KINDS: Final = ("job", "group", "op", "*")

Listener = Callable[[Event], object]


class EventEmitter:
    """`async for event in emitter` gives every event from the first to the job's end."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._listeners: list[tuple[str, Listener]] = []
        driver.listeners.append(self._emit)

    def on(self, kind: str, listener: Listener) -> None:
        """`kind` is `job`, `group`, `op`, or `*` for all."""
        if kind not in KINDS:
            raise InvalidInput(f"kind must be one of {', '.join(map(show, KINDS))}, not {show(kind)}")
        self._listeners.append((kind, listener))

    def off(self, kind: str, listener: Listener) -> None:
        self._listeners = [entry for entry in self._listeners if entry != (kind, listener)]

    async def __aiter__(self) -> AsyncIterator[Event]:
        async with aclosing(self._driver.events()) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    def _emit(self, event: Event) -> None:
        for kind, listener in self._listeners:
            if kind in ("*", event["type"]):
                listener(event)

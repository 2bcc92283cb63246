"""The HTTP calls that have no slot yet. A stopping server turns them away, and lets the rest finish."""

import asyncio
from types import TracebackType
from typing import Self

from slotwise.errors import SlotwiseError


class Lobby:
    def __init__(self) -> None:
        self._seats: set[Seat] = set()

    def seat(self) -> "Seat":
        return Seat(self._seats)

    def turn_away(self, error: SlotwiseError) -> None:
        while self._seats:
            self._seats.pop().refuse(error)


class Seat:
    """Until `leave`, the block may be ended by the lobby's error."""

    __slots__ = ("_error", "_seats", "_task")

    def __init__(self, seats: "set[Seat]") -> None:
        task = asyncio.current_task()
        assert task is not None
        self._seats, self._task = seats, task
        self._error: SlotwiseError | None = None

    def __enter__(self) -> Self:
        self._seats.add(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.leave()
        if self._error is not None and kind is asyncio.CancelledError and self._task.uncancel() == 0:
            raise type(self._error)(self._error.message, code=self._error.code) from None

    def leave(self) -> None:
        self._seats.discard(self)

    def refuse(self, error: SlotwiseError) -> None:
        self._error = error
        self._task.cancel()

"""How long work reports on itself, and how that looks in a terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import msgspec

from slotwise.printable import printable
from slotwise.units import format_size

REPORT_EVERY_S = 0.1
PLAIN_LINE_EVERY_S = 5


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """`status` names the step, and stays the same while its count rises."""

    status: str
    completed_bytes: int | None = None
    total_bytes: int | None = None


OnProgress = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    pass


def counter(report: OnProgress, status: str, total_bytes: int) -> Callable[[int], None]:
    """Reports a rising count of bytes, at a rate fit for a progress bar."""
    due = 0.0

    def count(completed_bytes: int) -> None:
        nonlocal due
        if completed_bytes >= total_bytes or time.monotonic() >= due:
            due = time.monotonic() + REPORT_EVERY_S
            report(Progress(status, completed_bytes, total_bytes))

    return count


@contextlib.contextmanager
def show_progress() -> Iterator[OnProgress]:
    """Writes to standard error: bars on a terminal, and a line now and then anywhere else."""
    with contextlib.ExitStack() as stack:
        show = _bars(stack) if sys.stderr.isatty() else _lines()
        yield lambda step: show(msgspec.structs.replace(step, status=printable(step.status)))


def _lines() -> OnProgress:
    due: dict[str, float] = {}

    def show(step: Progress) -> None:
        if step.completed_bytes == step.total_bytes or time.monotonic() >= due.get(step.status, 0):
            due[step.status] = time.monotonic() + PLAIN_LINE_EVERY_S
            count = ""
            if step.total_bytes:
                count = f": {format_size(step.completed_bytes or 0)} of {format_size(step.total_bytes)}"
            print(step.status + count, file=sys.stderr, flush=True)

    return show


def _bars(stack: contextlib.ExitStack) -> OnProgress:
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.DownloadColumn(binary_units=True),
        rich.TransferSpeedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
    )
    tasks: dict[str, rich.TaskID] = {}

    def show(step: Progress) -> None:
        if step.total_bytes is None:
            bars.console.print(step.status, markup=False, highlight=False, emoji=False)
            return
        if not tasks:
            stack.enter_context(bars)
        if step.status not in tasks:
            tasks[step.status] = bars.add_task(
                step.status, total=step.total_bytes, completed=step.completed_bytes or 0
            )
        bars.update(tasks[step.status], completed=step.completed_bytes, total=step.total_bytes)

    return show

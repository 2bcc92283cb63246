"""`slotwise serve` as a process: its event loop, its signals and its limits."""

import asyncio
import functools
import gc
import logging
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import uvloop

from slotwise.config import Config, Sources, load
from slotwise.errors import SlotwiseError
from slotwise.server import workers
from slotwise.server.banner import banner
from slotwise.server.claim import claimed, publish_address
from slotwise.server.frame import EVERY_WORKER, LEADER_ONLY, Frame, route_modules
from slotwise.server.parts import Parts
from slotwise.server.sockets import Sockets, bind_all

# Children inherit the limit, and some of them close every possible descriptor as they start.
OPEN_FILES: Final = 1 << 20

logger = logging.getLogger(__name__)


def serve(sources: Sources, announce: Callable[[str], None]) -> int:
    """Serves until SIGTERM or SIGINT, and returns the exit code. `announce` gets the banner."""
    config = load(sources)
    _raise_open_file_limit()
    # The order matters: nothing is written until the configuration and the port have proved good.
    with bind_all(config.server) as sockets, claimed(config.data_dir):
        publish = functools.partial(publish_address, config.data_dir, sockets)

        def work(config: Config, own: Sockets, on_ready: Callable[[], None], first: bool = True) -> None:
            def ready(parts: Parts) -> None:
                if first and own.leads:
                    announce(banner(parts, own))
                on_ready()

            uvloop.run(_run(config, sources, own, ready))

        if config.server.workers == 1:
            work(config, sockets, publish)
            return 0
        route_modules(EVERY_WORKER + LEADER_ONLY)  # Imported once, before the forks.
        return workers.Supervisor(config, sources, sockets, work).run(publish)


async def _run(config: Config, sources: Sources, sockets: Sockets, ready: Callable[[Parts], None]) -> None:
    loop, hangup = asyncio.get_running_loop(), asyncio.Event()
    serving = asyncio.current_task()
    assert serving is not None
    stopped = False

    def stop(number: signal.Signals) -> None:
        nonlocal stopped
        if not stopped:
            stopped = True
            serving.cancel()
        elif number == signal.SIGINT:
            # A second Ctrl-C. Dying is safe at any moment, and takes the children along.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    loop.add_signal_handler(signal.SIGTERM, stop, signal.SIGTERM)
    loop.add_signal_handler(signal.SIGHUP, hangup.set)
    if config.server.workers > 1:  # A terminal sends Ctrl-C to the whole group; the parent acts on it.
        loop.add_signal_handler(signal.SIGINT, lambda: None)
    else:
        loop.add_signal_handler(signal.SIGINT, stop, signal.SIGINT)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, workers.SIGNALS)

    with suppress(asyncio.CancelledError):
        async with Frame(config, sockets) as frame:
            gc.freeze()  # What start-up made lives for ever, and need not be walked by every collection.
            ready(frame.parts)
            try:
                while await hangup.wait():
                    hangup.clear()
                    await _reload(frame, sources, quiet=not sockets.leads)
            finally:
                stopped = True
                serving.uncancel()
                if sockets.leads:
                    logger.info("Stopping.")


async def _reload(frame: Frame, sources: Sources, *, quiet: bool) -> None:
    try:
        await frame.reload(await asyncio.to_thread(load, sources))
    except SlotwiseError as error:
        if not quiet:
            logger.error("Keeping the last good configuration: %s", error)
    except Exception:
        logger.exception("Keeping the last good configuration: the reload failed")
    else:
        if not quiet:
            logger.info("Reloaded the configuration.")


def _raise_open_file_limit() -> None:
    """Every waiter holds a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

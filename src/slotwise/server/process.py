"""`slotwise serve` as a process: its event loop, its signals and its limits."""

import asyncio
import functools
import gc
import logging
import resource
import signal
from contextlib import suppress
from typing import Final, Protocol

import uvloop

from slotwise.config.loading import Sources, load
from slotwise.config.settings import ServerSettings
from slotwise.errors import SlotwiseError
from slotwise.server.banner import banner
from slotwise.server.claim import claimed, leader_socket, publish_address
from slotwise.server.frame import EVERY_WORKER, LEADER_ONLY, Frame, route_modules
from slotwise.server.metrics.commit_times import CommitTimes
from slotwise.server.sockets import bind_all
from slotwise.server.supervisor import SIGNALS, ServerProcess, Supervisor

# Children inherit the limit, and some of them close every possible descriptor as they start.
OPEN_FILES: Final = 1 << 20
# Python's own threshold makes young collections cost several percent under load.
GC_THRESHOLD: Final = 20_000

logger = logging.getLogger(__name__)


class Log(Protocol):
    def configure(self, settings: ServerSettings) -> None: ...

    def announce(self, banner: str) -> None: ...


def serve(sources: Sources, log: Log) -> int:
    """Serves until SIGTERM or SIGINT, and returns the exit code."""
    config = load(sources)
    log.configure(config.server)
    _raise_open_file_limit()
    # The order matters: nothing is written until the configuration and the port have proved good.
    with bind_all(config.server) as sockets, claimed(config.data_dir):
        publish = functools.partial(publish_address, config.data_dir, sockets)
        commit_times = CommitTimes(config.server.workers)

        def work(worker: ServerProcess) -> None:
            uvloop.run(_run(worker, sources, log, commit_times))

        if config.server.workers == 1:
            work(ServerProcess(config=config, sockets=sockets, on_ready=publish))
            return 0
        route_modules(EVERY_WORKER + LEADER_ONLY)  # Imported once, before the forks.
        with leader_socket(config.data_dir) as sock:
            return Supervisor(config, sources, sockets.with_leader(sock), work).run(publish)


async def _run(worker: ServerProcess, sources: Sources, log: Log, commit_times: CommitTimes) -> None:
    config, sockets = worker.config, worker.sockets
    log.configure(config.server)  # A replacement's may be newer than the parent's.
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
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    with suppress(asyncio.CancelledError):
        async with Frame(config, sockets, commit_times, worker.index) as frame:
            gc.freeze()  # What start-up made lives for ever, and need not be walked by every collection.
            gc.set_threshold(GC_THRESHOLD)
            if sockets.leads and not worker.is_replacement:
                log.announce(await asyncio.to_thread(banner, frame.parts, sockets))
            worker.on_ready()
            try:
                while await hangup.wait():
                    hangup.clear()
                    await _reload(frame, sources, worker, log)
            finally:
                stopped = True
                serving.uncancel()
                if sockets.leads:
                    logger.info("Stopping.")


async def _reload(frame: Frame, sources: Sources, worker: ServerProcess, log: Log) -> None:
    try:
        await frame.reload(await asyncio.to_thread(load, sources))
    except SlotwiseError as error:
        if worker.sockets.leads:
            logger.error("Keeping the last good configuration: %s", error)
    except Exception:
        logger.exception("Keeping the last good configuration: the reload failed")
    else:
        log.configure(frame.parts.config.server)
        if worker.sockets.leads:
            worker.on_reloaded()
            logger.info("Reloaded the configuration.")


def _raise_open_file_limit() -> None:
    """Every waiter holds a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

"""The thread that moves the backlog to LMDB, and tells readers when it has."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Final

from slotwise.errors import StorageError
from slotwise.telemetry.writer import Backlog, Batch

# The pause between commits that nobody is waiting for. A noisy op costs the disk one ring per pause at most.
COMMIT_INTERVAL_S: Final = 0.05
RETRY_INTERVAL_S: Final = 1.0

logger = logging.getLogger(__name__)


class Committer:
    """A batch that fails is kept and tried again; meanwhile the writers' rings go on keeping the newest."""

    def __init__(self, commit: Callable[[Batch], None]) -> None:
        self.backlog = Backlog(self._wake)
        self.closed = False
        self._commit = commit
        self._failed: Batch | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._flushes: list[Future[None]] = []
        self._work, self._hurry = threading.Event(), threading.Event()

    def flush(self) -> Future[None]:
        """Done once all that was written before the call is stored, or has failed to be."""
        done: Future[None] = Future()
        with self._lock:
            if self._thread is None or self.closed:
                done.set_result(None)
            else:
                self._flushes.append(done)
                self._hurry.set()
                self._work.set()
        return done

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._hurry.set()
            self._work.set()
        if self._thread is not None:
            self._thread.join()

    def _wake(self) -> None:
        with self._lock:
            if self._thread is None and not self.closed:
                self._thread = threading.Thread(target=self._run, name="slotwise-telemetry", daemon=True)
                self._thread.start()
            self._work.set()

    def _run(self) -> None:
        last = False
        while not last:
            self._work.wait()
            with self._lock:
                self._work.clear()
                self._hurry.clear()
                last, flushes, self._flushes = self.closed, self._flushes, []
            error = self._store_backlog()
            for done in flushes:
                if done.set_running_or_notify_cancel():
                    done.set_exception(error) if error else done.set_result(None)
            if error:
                self._work.set()
            if not last:
                self._hurry.wait(RETRY_INTERVAL_S if error else COMMIT_INTERVAL_S)

    def _store_backlog(self) -> StorageError | None:
        batch = self._failed
        try:
            if batch is not None:
                self._commit(batch)
            batch = self.backlog.take()
            self._commit(batch)
        except StorageError as error:
            if self._failed is None:
                logger.error("logs and stats are not being stored: %s", error)
            self._failed = batch
            return error
        except Exception as error:
            # Trying again cannot help, and the thread must outlive it: flushes wait on it.
            logger.exception("a batch of logs and stats is lost")
            self._failed = None
            return StorageError(f"a batch of logs and stats is lost: {error}")
        self._failed = None
        return None

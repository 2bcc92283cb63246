"""A server, its clients and embedded schedulers on one data directory, and the ways to kill them."""

import itertools
import os
import signal

import psutil

from tests.soak.history import RecordedClient, RecordedScheduler, Recorder
from tests.soak.isolation import start
from tests.soak.workload import ADMISSION, BRIEF_LEASE_MS, CAPACITIES, PAPERWORK, Pace, be_client
from tests.support.processes import alive
from tests.support.server import Server, eventually

EMBEDDED_PROCESSES = 2
PATIENCE_S = 60
# The audit asks after every request, so none may be forgotten.
CONFIG = f"[policy]\nhistory = 1000000\nclaim_window_ms = {BRIEF_LEASE_MS // 2}\n" + "".join(
    f"[resources.{name}]\ncapacity = {capacity}\n" for name, capacity in CAPACITIES.items()
)


class Cluster:
    def __init__(self, folder, seed):
        self.server, self.pace = Server(folder, CONFIG), Pace()
        self.histories = folder / "histories"
        self.histories.mkdir()
        self._recorder, self._seed, self._numbers = (
            Recorder(self.histories / "referee"),
            seed,
            itertools.count(),
        )
        self.embedded, self.remote = [], []

    def start(self, durability, workers):
        self.server.args = ["--durability", durability, "--workers", str(workers)]
        self._workers = workers
        self.server.start()
        self.referee = self._connect(self._recorder)
        self.embedded = [self._start_embedded() for _ in range(EMBEDDED_PROCESSES)]
        self.remote = [
            self._start_client("http", self._connect, [ADMISSION, ADMISSION]),
            self._start_client("http", self._connect, [ADMISSION, PAPERWORK]),
        ]

    def kill_server(self, _):
        self._kill(self.server.pid)
        assert self.server.process.wait() == -signal.SIGKILL, "the server had exited by itself"
        self.pace.rushing.value = False
        self.server.start()

    def kill_worker(self, random):
        worker = random.choice(eventually(self._all_workers, PATIENCE_S))
        self._kill(worker.pid)
        eventually(lambda: not worker.is_running(), PATIENCE_S)

    def kill_embedded(self, random):
        self._kill_client(self.embedded.pop(random.randrange(EMBEDDED_PROCESSES)))
        self.embedded.append(self._start_embedded())

    def kill_everything(self):
        """Durability can change only while nobody has the ledger open."""
        workers = eventually(self._all_workers, PATIENCE_S) if self._workers > 1 else []
        self.server.kill()
        for client in self.embedded + self.remote:
            self._kill_client(client)
        eventually(lambda: not any(alive(each.pid) for each in workers), PATIENCE_S)
        self.referee.close()

    def finish_clients(self):
        """Nobody calls meanwhile, so a waiter that is not woken stays stranded."""
        self.pace.finished.value = True
        for client in self.embedded + self.remote:
            client.join(PATIENCE_S)
            assert client.exitcode is not None, f"client {client.pid} is stranded"
            assert client.exitcode == 0, f"client {client.pid} failed"

    def _kill(self, pid):
        self._recorder.record("kill", {"pid": pid}, lambda: os.kill(pid, signal.SIGKILL))

    def _kill_client(self, client):
        assert client.is_alive(), f"client {client.pid} had exited by itself"
        self._kill(client.pid)
        client.join()

    def _all_workers(self):
        assert self.server.process.poll() is None, "the server has exited by itself"
        workers = [each for each in psutil.Process(self.server.pid).children() if alive(each.pid)]
        return len(workers) == self._workers and sorted(workers, key=psutil.Process.create_time)

    def _connect(self, recorder):
        return RecordedClient(recorder, self.server.url, token=self.server.token)

    def _start_embedded(self):
        def connect(recorder):
            return RecordedScheduler(recorder, self.server.data_dir)

        return self._start_client("embedded", connect, [ADMISSION, ADMISSION])

    def _start_client(self, kind, connect, repertoires):
        name = f"{kind}{next(self._numbers)}"
        path = self.histories / name
        return start(be_client, lambda: connect(Recorder(path)), name, repertoires, self._seed, self.pace)

"""Holders increment a counter under a lease, and some are stopped past it between their read and their write.

The store that checks fencing tokens must lose no update. The control, which ignores them, must lose some.
"""

import os
import random
import signal
import time
from collections import Counter
from multiprocessing.connection import wait

from slotwise import Client, LeaseLost, Scheduler
from tests.soak.isolation import FORK, start
from tests.soak.report import Report
from tests.support.server import Server

HOLDERS = 4
LEASE_MS = 300
WORK_S = 0.02
PAUSED_SHARE = 0.15
# A holder that was stopped with the ledger's write lock is never overtaken.
LONGEST_PAUSE_S = 5


class Store:
    """Once it has seen a token, a guarded store refuses every lower one, for reads too."""

    def __init__(self, guarded):
        self.value, self._guarded, self._highest = 0, guarded, 0

    def read(self, token):
        return self.value if self._accepts(token) else None

    def write(self, token, value):
        if accepted := self._accepts(token):
            self.value = value
        return accepted

    def _accepts(self, token):
        self._highest = max(self._highest, token)
        return token == self._highest or not self._guarded


def run(folder, arguments):
    with Server(folder, "[resources.counter]\ncapacity = 1\n") as server:
        value, guarded = contend(server, Store(guarded=True), arguments)
        control_value, control = contend(server, Store(guarded=False), arguments)
    lost, control_lost = guarded["acknowledged"] - value, control["acknowledged"] - control_value
    report = Report(
        {
            "Holders paused past their lease": arguments.pauses,
            "Increments acknowledged / the counter": f"{guarded['acknowledged']} / {value}",
            "Stale writes refused": guarded["refused"],
            "Without the guard: acknowledged / the counter": f"{control['acknowledged']} / {control_value}",
            "Without the guard: updates lost": control_lost,
        }
    )
    report.require(lost == 0, f"{lost} updates were lost")
    report.require(not guarded["untold"], f"{guarded['untold']} holders were fenced, and kept their lease")
    report.require(guarded["refused"], "no write was stale, so the guard was not put to the test")
    report.require(control_lost > 0, "the control lost no update, so the guard was not needed")
    report.require_clean_log(server.log_path)
    return report


def contend(server, store, arguments):
    """The counter's last value, and the sum of what the holders counted."""
    ways = (lambda: Scheduler(server.data_dir), lambda: Client(server.url, token=server.token))
    holders = {}
    for index in range(HOLDERS):
        ours, theirs = FORK.Pipe()
        holders[ours] = start(be_holder, ways[index % len(ways)], theirs)
        theirs.close()
    tally = serve(store, holders, arguments.pauses, random.Random(arguments.seed))
    return store.value, tally


def serve(store, holders, pauses_left, chance):
    """Answers the holders for the store, and stops one at a time until another has written."""
    tally, paused, paused_at, overtaken = Counter(), None, 0, False
    while holders:
        if paused and time.monotonic() - paused_at > (LEASE_MS / 1000 if overtaken else LONGEST_PAUSE_S):
            os.kill(paused.pid, signal.SIGCONT)
            paused = None
        for pipe in wait(holders, timeout=0.05):
            match pipe.recv():
                case ["next turn?"]:
                    pipe.send(bool(pauses_left or paused))
                case ["read", token]:
                    if pauses_left and not paused and chance.random() < PAUSED_SHARE:
                        paused, paused_at, overtaken = holders[pipe], time.monotonic(), False
                        pauses_left -= 1
                        os.kill(paused.pid, signal.SIGSTOP)  # Before the answer, so before its write.
                    pipe.send(store.read(token))
                case ["write", token, value]:
                    pipe.send(store.write(token, value))
                    overtaken = True
                case ["counted", counts]:
                    tally += counts
                    holders.pop(pipe).join()
    return tally


def be_holder(connect, pipe):
    """It never looks at `lease.lost`: no such look could rule out a pause just after it."""

    def ask(*question):
        pipe.send(question)
        return pipe.recv()

    counts = Counter()
    with connect() as api:
        while ask("next turn?"):
            accepted = False
            try:
                with api.lease("counter", agent="holder", lease_duration_ms=LEASE_MS) as lease:
                    if (value := ask("read", lease.fencing_token)) is not None:
                        time.sleep(WORK_S)
                        accepted = ask("write", lease.fencing_token, value + 1)
                        counts["acknowledged" if accepted else "refused"] += 1
            except LeaseLost:
                continue
            counts["untold"] += not accepted
    pipe.send(("counted", counts))

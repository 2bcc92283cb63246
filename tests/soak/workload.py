"""What the clients of `kills` do. They judge nothing: their histories are checked afterwards."""

import contextlib
import ctypes
import itertools
import logging
import os
import random
import threading
import time
import traceback

from slotwise import LeaseLost, NotAdmitted, Unavailable, Usage
from tests.soak.isolation import FORK
from tests.support.jobs import job, op

CAPACITIES = {"single": 1, "shared": 6, "kept": 200}
# A dead client's slot is out of use for so long.
BRIEF_LEASE_MS = 500
# Long enough to outlast the restart of a server.
KEPT_LEASE_MS = 10_000
CALM_PAUSE_S = 0.5
RETRY_S = 0.1


class Pace:
    """Shared by all clients. They go flat out only around a kill, so that it finds them in mid-call."""

    def __init__(self):
        # Without locks, which a killed client would take with it.
        self.rushing, self.finished = FORK.RawValue(ctypes.c_bool), FORK.RawValue(ctypes.c_bool)

    def next_turn(self, pause_s):
        """Waits for it, and says whether there is one."""
        due = time.monotonic() + pause_s
        while not self.rushing.value and time.monotonic() < due:
            time.sleep(0.02)
        return not self.finished.value


class Actor:
    def __init__(self, api, name, seed):
        self.api, self.name, self.random = api, name, random.Random(f"{seed} {name}")
        self.numbers = itertools.count()
        self.kept = []

    def run(self, pace, acts):
        while pace.next_turn(self.random.uniform(0, CALM_PAUSE_S)):
            [act] = self.random.choices(list(acts), list(acts.values()))
            try:
                act(self)
            except Unavailable:
                time.sleep(RETRY_S)
        for admitted in self.kept:
            self.release(admitted)

    def terms(self, resource_id=None):
        resource_id = resource_id or self.random.choice(["single", *["shared"] * 5])
        return {
            "inference_request_id": f"{self.name}-{next(self.numbers)}",
            "resource_id": resource_id,
            "logical_agent_id": self.name,
            "priority": {"base": self.random.randrange(3)},
            "slots": self.random.choice([1, 1, 1, 2]) if resource_id == "shared" else 1,
            "lease_duration_ms": KEPT_LEASE_MS if resource_id == "kept" else BRIEF_LEASE_MS,
        }

    def ending(self):
        """The usage tells one release from another."""
        return self.random.choice(["COMPLETED", "FAILED", "CANCELLED"]), self.random.randrange(1, 10**6)

    def release(self, admitted):
        state, tokens = self.ending()
        self.api.release(admitted, state, usage=Usage(input=tokens))

    def acquire(self):
        timeout_ms = self.random.choice([None, None, None, 5])
        if admitted := self.api.acquire(**self.terms(), queue_wait_timeout_ms=timeout_ms).admitted:
            self.api.renew(admitted)
            self.release(admitted)

    def enqueue(self):
        terms = self.terms()
        try:
            outcome = self.api.enqueue(**terms)
        except Unavailable:
            time.sleep(RETRY_S)
            outcome = self.api.enqueue(**terms)
        self.see_through(outcome)

    def requeue(self):
        if admitted := self.api.acquire(**self.terms()).admitted:
            self.see_through(self.api.requeue(admitted))

    def see_through(self, outcome):
        if outcome.status == "queued":
            outcome = self.api.admission_status(outcome.inference_request_id, wait_ms=3_600_000)
        if outcome.admitted:
            self.release(outcome.admitted)

    def cancel(self):
        self.api.cancel(self.api.enqueue(**self.terms()).inference_request_id)

    def batch(self):
        outcomes = self.api.batch(
            [{"op": "enqueue", **self.terms()} for _ in range(self.random.randint(2, 8))]
        )
        self.api.batch([self.parting(outcome) for outcome in outcomes])

    def parting(self, outcome):
        about = {"inference_request_id": outcome["inference_request_id"]}
        if outcome["status"] != "admitted":
            return about | {"op": "cancel"}
        lease_id, (state, tokens) = outcome["admitted"]["lease"]["lease_id"], self.ending()
        return about | {"op": "release", "lease_id": lease_id, "state": state, "usage": {"input": tokens}}

    def lease(self):
        terms = self.terms(self.random.choice(list(CAPACITIES)))
        with contextlib.suppress(NotAdmitted, LeaseLost), self.api.lease(**terms) as lease:
            lease.usage = Usage(input=self.ending()[1])
            time.sleep(self.random.choice([0, 0, 0, 0.2]))

    def keep(self):
        """Holds a lease from turn to turn, and so across kills."""
        if not self.kept:
            if admitted := self.api.acquire(**self.terms("kept")).admitted:
                self.kept.append(admitted)
        elif self.random.random() < 0.1:
            self.release(self.kept.pop())
        elif self.api.renew(self.kept[0]).status != "renewed":
            self.kept.pop()

    def submit_job(self):
        self.api.route("submit_job", job(op("only", ["true"])), "POST", "/v1/jobs")
        time.sleep(0.2)  # Its op is a process, which costs far more than any call.

    def issue_grant(self):
        terms = {"subject": {"kind": "agent", "id": self.name}, "capabilities": ["admission"]}
        grant_id = self.api.route("issue_grant", terms, "POST", "/v1/grants")["grant_id"]
        if self.random.random() < 0.5:
            self.api.route("revoke_grant", {"grant_id": grant_id}, "POST", f"/v1/grants/{grant_id}/revoke")


# Each act, with its share of an actor's turns.
ADMISSION = {
    Actor.acquire: 3,
    Actor.enqueue: 3,
    Actor.requeue: 1,
    Actor.cancel: 2,
    Actor.batch: 2,
    Actor.lease: 2,
    Actor.keep: 3,
}
PAPERWORK = {Actor.submit_job: 1, Actor.issue_grant: 4}


def be_client(connect, name, repertoires, seed, pace):
    """A process with one thread for each of `repertoires`."""
    logging.disable(logging.WARNING)  # `lease()` warns of each release that finds no server.
    threading.excepthook = _fail_at_once
    with connect() as api:
        threads = [
            threading.Thread(target=Actor(api, f"{name}.{index}", seed).run, args=(pace, acts))
            for index, acts in enumerate(repertoires)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        api.recorder.record("exit", {"pid": os.getpid()}, dict)


def _fail_at_once(failure):
    """A thread's error that waited for the process to end would be hidden by the kill."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)

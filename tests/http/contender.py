"""A process that takes slots of `gpu`, and prints each as a line of JSON.

    python contender.py hold|churn URL|DATA_DIR

`hold` keeps one `lease()` until it is lost. `churn` goes on taking and releasing short leases, and stops
itself in the middle of the next one after SIGUSR1.
"""

import json
import os
import signal
import sys
import time

import slotwise

SHORT_LEASE_MS = 400


def report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def hold(scheduler, duration_ms="600000"):
    try:
        with scheduler.lease("gpu", agent="holder", lease_duration_ms=int(duration_ms)) as lease:
            report(id=lease.inference_request_id)
            lease.lost.wait()
    except slotwise.LeaseLost:
        report(lost=lease.lost_reason)


def churn(scheduler):
    orders = []
    signal.signal(signal.SIGUSR1, lambda *_: orders.append("pause"))
    report(event="ready")
    while True:
        held = scheduler.acquire("gpu", agent=str(os.getpid()), lease_duration_ms=SHORT_LEASE_MS).admitted
        if held is None:
            continue
        lease = held.lease
        about = {"token": lease.fencing_token, "slot": lease.slot}
        report(
            event="admitted", **about, acquired_at_ms=lease.acquired_at_ms, expires_at_ms=lease.expires_at_ms
        )
        if orders:
            orders.clear()
            report(event="pausing", **about)
            signal.raise_signal(signal.SIGSTOP)
            report(
                event="woke",
                **about,
                renew=scheduler.renew(held).status,
                release=scheduler.release(held).status,
            )
            continue
        time.sleep(0.003)
        status = scheduler.status()
        running = [[each.slot, each.fencing_token] for each in status.queue if each.state == "RUNNING"]
        until_ms = status.observed_at_ms
        report(
            event="left", **about, running=running, until_ms=until_ms, release=scheduler.release(held).status
        )


if __name__ == "__main__":
    role, where, *arguments = sys.argv[1:]
    with slotwise.Client(where, token="") if "://" in where else slotwise.Scheduler(where) as opened:
        {"hold": hold, "churn": churn}[role](opened, *arguments)

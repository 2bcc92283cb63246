"""SIGKILLs of servers and embedded schedulers under load, and then a check of everyone's history."""

import contextlib
import itertools
import random
import time
from collections import Counter

from slotwise import Unavailable
from tests.soak import checker, history
from tests.soak.cluster import PATIENCE_S, Cluster
from tests.soak.evidence import Evidence
from tests.soak.report import Report
from tests.soak.workload import CAPACITIES

# Each is a durability and a number of workers. They follow one another on the same data directory.
PHASES = (("disk", 1), ("process", 2), ("disk", 2), ("process", 1))
CALM_S = (0.1, 0.8)
RUSH_S = (0.03, 0.3)
AUDIT_BATCH = 1_000


def run(folder, arguments):
    cluster, victims = Cluster(folder, arguments.seed), Counter()
    chance = random.Random(arguments.seed)
    for index, (durability, workers) in enumerate(PHASES):
        if index:
            cluster.kill_everything()
        cluster.start(durability, workers)
        kinds = ["server", "embedded", "worker"] if workers > 1 else ["server", "embedded"]
        planned = list(
            itertools.islice(itertools.cycle(kinds), len(range(index, arguments.kills, len(PHASES))))
        )
        chance.shuffle(planned)
        for victim in planned:
            kill_under_load(cluster, victim, chance)
        victims.update(planned)
    cluster.finish_clients()
    audit(cluster)
    exit_code = cluster.server.stop()

    evidence = Evidence(history.load(cluster.histories), CAPACITIES)
    report = Report(figures(evidence, victims), checker.violations(evidence))
    report.require(evidence.leases, "no client was ever admitted")
    report.require(exit_code == 0, f"the last server exited with {exit_code}")
    report.require_clean_log(cluster.server.log_path)
    return report


def kill_under_load(cluster, victim, chance):
    time.sleep(chance.uniform(*CALM_S))
    cluster.pace.rushing.value = True
    time.sleep(chance.uniform(*RUSH_S))
    getattr(cluster, f"kill_{victim}")(chance)
    cluster.pace.rushing.value = False
    # This puts in the history who holds what just after the kill. A dying worker may drop the call.
    with contextlib.suppress(Unavailable):
        cluster.referee.status(limit=1)


def is_idle(server):
    totals = server.request("GET", "/v1/status?limit=0").json["aggregate"]
    running = server.request("GET", "/v1/jobs?status=running&limit=1").json["jobs"]
    return not (totals["busy_slots"] or totals["queue_depth"] or running)


def audit(cluster):
    """Lets the leases of the dead run out and the jobs end, and then records what became of everything."""
    referee, deadline = cluster.referee, time.monotonic() + PATIENCE_S
    while not is_idle(cluster.server) and time.monotonic() < deadline:  # The checker names what is left.
        time.sleep(0.2)
    # A slot that has leaked would leave one of these waiting.
    for resource_id, capacity in CAPACITIES.items():
        terms = {"inference_request_id": f"all-of-{resource_id}", "agent": "referee", "slots": capacity}
        if admitted := referee.enqueue(resource_id, **terms).admitted:
            referee.release(admitted)
    referee.status()

    requests = Evidence(history.load(cluster.histories), CAPACITIES).requests
    for first in range(0, len(requests), AUDIT_BATCH):
        chosen = requests[first : first + AUDIT_BATCH]
        referee.batch([{"op": "get", "inference_request_id": request.id} for request in chosen])
    for things in ("jobs", "grants"):
        after = ""
        while after is not None:
            after = referee.route(f"list_{things}", {}, "GET", f"/v1/{things}?after={after}")["next"]


def figures(evidence, victims):
    asked = [request.calls for request in evidence.requests]
    found_anyway = sum(not calls[0].reply and calls[-1].status == "terminal" for calls in asked)
    never_found = sum(calls[-1].status == "unknown" for calls in asked)
    kill_times = [call.sent_ms for call in evidence.sent("kill")]
    spans = [(lease.heard_ms, lease.held_until_ms) for lease in evidence.leases]
    acknowledged = [len(evidence.answered(op)) for op in ("submit_job", "issue_grant", "revoke_grant")]
    return {
        "SIGKILLs": victims.total(),
        "  of a server / a worker / an embedded scheduler": "{server} / {worker} / {embedded}".format_map(
            victims
        ),
        "Calls": len(evidence.calls),
        "Requests": len(evidence.requests),
        "  unanswered, that took effect / that did not": f"{found_anyway} / {never_found}",
        "Leases": len(evidence.leases),
        "  held across a kill": sum(any(start < at < end for at in kill_times) for start, end in spans),
        "Jobs accepted / grants issued / revoked": " / ".join(map(str, acknowledged)),
    }

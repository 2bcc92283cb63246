"""Gives a server something to show."""

from contextlib import contextmanager
from urllib.parse import quote

HOSTILE = "<img src=x onerror=alert(1)>[red]&amp;\"'/?#%"


def call(server, method, path, body=None, **options):
    reply = server.request(method, path, body, **options)
    assert reply.status < 300, reply.body
    return reply.json


def resource(server, name, capacity=1, **settings):
    policy = {"preempt_grace_ms": 600_000, "claim_window_ms": 600_000, "aging_weight": 0}
    call(
        server,
        "PUT",
        f"/v1/resources/{quote(name, safe='')}",
        {"capacity": capacity, "policy": policy, **settings},
    )


def enqueue(server, resource_id, request_id, agent, *, options=None, **fields):
    body = {
        "resource_id": resource_id,
        "inference_request_id": request_id,
        "logical_agent_id": agent,
        **fields,
    }
    return call(server, "POST", "/v1/admission/enqueue", body, **(options or {}))


@contextmanager
def running(server, definition):
    job_id = call(server, "POST", "/v1/jobs", definition)["job_id"]
    try:
        yield job_id
    finally:
        call(server, "POST", f"/v1/jobs/{job_id}/stop", {})


def worker(server, name, **fields):
    registration = {"name": name, "capacity": {"concurrency": 4}, **fields}
    worker_id = call(server, "POST", "/v1/workers/register", registration)["worker_id"]
    call(server, "POST", f"/v1/workers/{worker_id}/heartbeat", {"heartbeat": {"health": "HEALTHY"}})
    return worker_id

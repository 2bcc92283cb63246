"""A server with a little of everything under way, for tests that take its storage from it."""

import contextlib
import http.client
import itertools
import json

from tests.gateway.rig import CHAT, asking, parse_sse
from tests.support.fake_runner import FakeRunner, text
from tests.support.jobs import job, op
from tests.support.models import tiny_gguf
from tests.support.server import Server, eventually

_numbers = itertools.count()


def server_with_model(folder):
    fake = FakeRunner(folder)
    model = f'[models.smol]\nsource = "{tiny_gguf(folder / "smol.gguf")}"\nparallel = 2\n'
    return Server(folder, fake.config() + model + "[resources.gpu]\ncapacity = 1\n"), fake


def _name():
    return f"n{next(_numbers)}"


# For each store: a call that adds one thing, and how the things are listed.
WRITES = {
    "ledger": lambda: ("/v1/admission/enqueue", {"resource_id": "gpu", "logical_agent_id": _name()}),
    "jobs": lambda: ("/v1/jobs", job(op("say", ["echo", "said"]))),
    "grants": lambda: (
        "/v1/grants",
        {"subject": {"kind": "human", "id": _name()}, "capabilities": ["admission"]},
    ),
    "mesh": lambda: ("/v1/workers/register", {"name": _name(), "capacity": {"concurrency": 1}}),
}


def write(server, store):
    return server.request("POST", *WRITES[store]())


def read(server, path):
    reply = server.request("GET", path)
    assert reply.status == 200, (path, reply.body)
    return reply.json


def totals(server, resource_id):
    return next(
        each for each in read(server, "/v1/status")["resources"] if each["resource_id"] == resource_id
    )


def census(server):
    gpu = totals(server, "gpu")
    return {
        "ledger": gpu["busy_slots"] + gpu["queue_depth"],
        "jobs": len(read(server, "/v1/jobs?limit=1000")["jobs"]),
        "grants": len(read(server, "/v1/grants?limit=1000")["grants"]),
        "mesh": len(read(server, "/v1/workers?limit=1000")["workers"]),
    }


def slots_are_free(server):
    return eventually(lambda: totals(server, "smol")["busy_slots"] == 0)


@contextlib.contextmanager
def held_stream(server, fake):
    """Has sent two tokens. Yields a function that lets it go on, and asserts that all of it comes."""
    fake.hold()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", CHAT, json.dumps(asking("smol", stream=True, fake={"hold_after": 2})))
        response, heard = connection.getresponse(), b""
        while b" w1" not in heard:
            heard += (line := response.readline())
            assert line, heard

        def finish():
            fake.release()
            rest = response.read()
            chunks = parse_sse(heard + rest)
            assert "".join(
                c["delta"].get("content") or "" for each in chunks for c in each["choices"]
            ) == text(8)
            assert rest.endswith(b"data: [DONE]\n\n")

        yield finish

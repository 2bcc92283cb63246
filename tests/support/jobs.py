"""Short ways to write job definitions, and a client for the job routes."""

import socket
import sys
from urllib.parse import quote

import psutil

from tests.support.server import ADMIN, eventually

EXECUTION_KEYS = {
    "group",
    "depends_on",
    "timeout",
    "retries",
    "lease",
    "placement",
    "stop_if_dependent_stops",
    "stop_after_dependents",
}
FOREVER = ["sleep", "600"]


def op(id, cmd="true", *, type="process/run", results=None, group="main", **rest):
    """Each keyword goes to `execution` or `args`, wherever it belongs."""
    execution = {key: rest.pop(key) for key in EXECUTION_KEYS & rest.keys()} | (
        {"group": group} if group else {}
    )
    args = {"cmd": cmd, **rest} if type.endswith("/run") else rest
    return {"id": id, "type": type, "args": args, "execution": execution, "results": results or {}}


def container(id, cmd="true", **rest):
    return op(id, cmd, type="container/run", **{"image": "busybox", **rest})


def chat(id, **rest):
    return op(id, type="inference/chat", **rest)


def job(*ops, **top):
    return {"ops": list(ops), **top}


def python(code, *arguments):
    return [sys.executable, "-I", "-S", "-c", code, *map(str, arguments)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def processes_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(f"{folder}/")]


def by_id(view):
    return {each["id"]: each for each in view["ops"]}


def statuses(view):
    return {each["id"]: each["status"] for each in view["ops"]}


class Remote:
    """One job on a `Server`."""

    def __init__(self, server, definition, token=ADMIN):
        self.server, self.token = server, token
        reply = server.request("POST", "/v1/jobs", definition, token=token)
        assert reply.status == 201, reply.body
        self.id = reply.json["job_id"]
        self.path = f"/v1/jobs/{self.id}"

    def get(self, path=""):
        reply = self.server.request("GET", self.path + path, token=self.token)
        assert reply.status == 200, reply.body
        return reply.json

    def post(self, path, body=None):
        return self.server.request("POST", self.path + path, body, token=self.token)

    def until(self, op_id, status):
        return eventually(
            lambda: (each := self.get(f"/ops/{quote(op_id, safe='')}"))["status"] == status and each
        )

    def ended(self, timeout_s=60):
        return eventually(lambda: (view := self.get())["status"] in ("success", "failed") and view, timeout_s)

    def output(self, op_id):
        return [entry["message"] for entry in self.get(f"/logs?type=container&op={quote(op_id)}")["logs"]]

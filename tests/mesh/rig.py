"""A registry in this process under a clock that the test moves, and a tenant on a real server."""

import asyncio
import itertools
import secrets

import msgspec

from slotwise.auth.grant import Subject, Terms
from slotwise.mesh.records import Heartbeat, PoolDefinition, Registration, Workload
from slotwise.mesh.registry import Registry
from slotwise.mesh.settings import MeshSettings
from slotwise.units import Seconds

SECRET = "correct horse battery staple"
CONFIG = f"""
[server]
require_auth = true
[mesh]
heartbeat_timeout = "10m"
join_secret = "{SECRET}"
join_tenant = "joiners"
join_application = "render"
join_capabilities = ["gpu"]
[resources.gpu0]
capacity = 1
[models.big]
backend = "openai"
base_url = "http://127.0.0.1:9/v1"
aliases = ["large"]
"""
WORKER = ("worker:register", "worker:heartbeat")
TIMEOUT_S = 1 / 64
"""Short, since the timer looks at the stopped clock this often."""
FORGET_S = 2 * TIMEOUT_S


def registration(name="a", concurrency=2, **fields):
    return {
        "name": name,
        "runtime": "process",
        "version": "1",
        "capacity": {"concurrency": concurrency},
        **fields,
    }


def workload(**fields):
    return Workload(**{"tenant_id": "default", "application_id": "default", **fields})


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


class Mesh:
    def __init__(self, data_dir, authority):
        self.data_dir, self.authority = data_dir, authority
        self.now_s, self.fences, self._tokens = 0.0, [], itertools.count(1)
        self.grant = self.issue(*WORKER, "worker:capability:gpu")

    async def __aenter__(self):
        settings = MeshSettings(
            heartbeat_interval=Seconds(TIMEOUT_S / 3),
            heartbeat_timeout=Seconds(TIMEOUT_S),
            forget_after=Seconds(FORGET_S),
        )
        self.registry = await Registry(self.data_dir, settings, clock=lambda: self.now_s).__aenter__()
        return self

    async def __aexit__(self, *_):
        await self.registry.__aexit__()

    async def restart(self):
        await self.__aexit__()
        await self.__aenter__()

    def pass_time(self, seconds):
        self.now_s += seconds

    def issue(self, *capabilities, subject="w", **terms):
        return self.authority.issue(
            Terms(subject=Subject("worker", subject), capabilities=capabilities, **terms)
        ).grant

    async def register(self, name="a", concurrency=2, grant=None, **fields):
        written = msgspec.convert(registration(name, concurrency, **fields), Registration)
        return await self.registry.register(written, grant or self.grant)

    async def ready(self, *arguments, **fields):
        return self.beat(await self.register(*arguments, **fields))

    def beat(self, worker, **fields):
        return self.registry.heartbeat(worker.worker_id, msgspec.convert(fields, Heartbeat))

    def claim(self, worker, request_id="r", **fields):
        return self.registry.claim(
            worker.worker_id, request_id, next(self._tokens), workload(**fields), self.fences.append
        )

    async def pool(self, name="p", **fields):
        return await self.registry.pools.create("default", PoolDefinition(name=name, **fields))


class Tenant:
    def __init__(self, server):
        self.server, self.id = server, f"t{secrets.token_hex(4)}"
        self.manager = self.grant("worker:manage", kind="human", subject="boss")
        self.worker = self.grant(*WORKER, "worker:capability:gpu")

    def grant(self, *capabilities, kind="worker", subject="w", **fields):
        who = {"kind": kind, "id": subject}
        return self.server.grant(*capabilities, subject=who, tenant_id=self.id, **fields)["token"]

    def call(self, method, path, body=None, token=None):
        return self.server.request(method, path, body, token=token or self.manager)

    def get(self, path):
        reply = self.call("GET", path)
        assert reply.status == 200, reply.body
        return reply.json

    def register(self, *arguments, token=None, **fields):
        return self.call(
            "POST", "/v1/workers/register", registration(*arguments, **fields), token or self.worker
        )

    def post(self, worker, action, body=None, token=None):
        return self.call("POST", f"/v1/workers/{worker['worker_id']}/{action}", body, token or self.worker)

    def beat(self, worker, token=None, **fields):
        return self.post(worker, "heartbeat", {"heartbeat": fields}, token)

    def ready(self, *arguments, token=None, **fields):
        return self.beat(self.register(*arguments, token=token, **fields).json, token).json


def refusal(reply):
    return reply.status, reply.json["error"]["code"]

"""Workers, pools and the state of the mesh over HTTP. Arguments and replies are the routes' JSON objects."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import msgspec

from slotwise.client.address import Folder
from slotwise.client.transport import AsyncTransport, Headers, Query, Transport, segment
from slotwise.errors import InvalidInput
from slotwise.mesh.records import Actor

Json = dict[str, Any]
Fields = Mapping[str, Any] | msgspec.Struct
SignedGrant = str | Mapping[str, Any] | None
"""A token, or a grant as it was issued. None stands for the client's own."""


class _Call(NamedTuple):
    method: str
    path: str
    json: object = None
    params: Query = None
    headers: Headers = None


def _under(grant: SignedGrant, method: str, path: str, body: object = None) -> _Call:
    token = grant.get("token") if isinstance(grant, Mapping) else grant
    if grant is not None and not (isinstance(token, str) and token.strip().isprintable() and token.isascii()):
        raise InvalidInput("a grant is a token, or the object that holds one under `token`")
    headers = None if token is None else {"Authorization": f"Bearer {token.strip()}"}
    return _Call(method, path, msgspec.to_builtins(body), None, headers)


def _registering(registration: Fields) -> _Call:
    fields = dict(msgspec.to_builtins(registration))
    return _under(fields.pop("authorization_grant", None), "POST", "/v1/workers/register", fields)


def _worker(worker_id: str, action: str = "") -> str:
    return f"/v1/workers/{segment(worker_id)}{action}"


def _pool(pool_id: str) -> str:
    return f"/v1/worker-pools/{segment(pool_id)}"


def _eligibility(workload_id: str, application_id: str | None) -> _Call:
    path = f"/v1/workloads/{segment(workload_id)}/eligible-workers"
    return _Call("GET", path, params={"application_id": application_id})


class _Connected:
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        data_dir: Folder | None = None,
        ca_file: Folder | None = None,
        transport: Transport | None = None,
    ) -> None:
        """What is not given comes from `SLOTWISE_URL`, `SLOTWISE_TOKEN` and the data directory."""
        self.transport = transport or Transport(url, token=token, data_dir=data_dir, ca_file=ca_file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.transport.close()

    def _send(self, call: _Call) -> Json:
        reply: Json = self.transport.request(*call)
        return reply

    def _every_page(self, path: str, field: str, application_id: str | None) -> Json:
        whole = self._send(_Call("GET", path, params={"application_id": application_id}))
        while after := whole.pop("next"):
            page = self._send(_Call("GET", path, params={"application_id": application_id, "after": after}))
            whole = page | {field: whole[field] + page[field]}
        return whole


class _AsyncConnected:
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        data_dir: Folder | None = None,
        ca_file: Folder | None = None,
        transport: AsyncTransport | None = None,
    ) -> None:
        self.transport = transport or AsyncTransport(url, token=token, data_dir=data_dir, ca_file=ca_file)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.transport.close()

    async def _send(self, call: _Call) -> Json:
        reply: Json = await self.transport.request(*call)
        return reply

    async def _every_page(self, path: str, field: str, application_id: str | None) -> Json:
        whole = await self._send(_Call("GET", path, params={"application_id": application_id}))
        while after := whole.pop("next"):
            page = await self._send(
                _Call("GET", path, params={"application_id": application_id, "after": after})
            )
            whole = page | {field: whole[field] + page[field]}
        return whole


class WorkerClient(_Connected):
    """`grant`, where a call takes one, is sent in place of the client's own."""

    def join(self, name: str, join_secret: str) -> Json:
        """Exchanges the server's join secret for a grant, with which to register under `name`."""
        return self._send(_Call("POST", "/v1/workers/join", {"name": name, "join_secret": join_secret}))

    def register(self, registration: Fields) -> Json:
        return self._send(_registering(registration))

    def list(self, application_id: str | None = None) -> Json:
        return self._every_page("/v1/workers", "workers", application_id)

    def inspect(self, worker_id: str) -> Json:
        return self._send(_Call("GET", _worker(worker_id)))

    def heartbeat(self, worker_id: str, heartbeat: Fields, grant: SignedGrant = None) -> Json:
        """If the reply's `grant` is set, it is the one to use from now on."""
        return self._send(_under(grant, "POST", _worker(worker_id, "/heartbeat"), {"heartbeat": heartbeat}))

    def drain(self, worker_id: str, grant: SignedGrant = None, *, by: Actor | None = None) -> Json:
        return self._send(_under(grant, "POST", _worker(worker_id, "/drain"), {"by": by}))

    def recover(self, worker_id: str, grant: SignedGrant = None, *, by: Actor | None = None) -> Json:
        return self._send(_under(grant, "POST", _worker(worker_id, "/recover"), {"by": by}))

    def reconcile(self, worker_id: str, reconciliation: Fields, grant: SignedGrant = None) -> Json:
        body = {"reconciliation": reconciliation}
        return self._send(_under(grant, "POST", _worker(worker_id, "/reconcile"), body))

    def delete(self, worker_id: str, grant: SignedGrant = None) -> Json:
        return self._send(_under(grant, "DELETE", _worker(worker_id)))


class WorkerPoolClient(_Connected):
    """A pool's name serves wherever its id does."""

    def list(self, application_id: str | None = None) -> Json:
        return self._every_page("/v1/worker-pools", "pools", application_id)

    def create(self, pool: Fields, grant: SignedGrant = None) -> Json:
        return self._send(_under(grant, "POST", "/v1/worker-pools", pool))

    def inspect(self, pool_id: str) -> Json:
        return self._send(_Call("GET", _pool(pool_id)))

    def replace(self, pool_id: str, pool: Fields, grant: SignedGrant = None) -> Json:
        return self._send(_under(grant, "PUT", _pool(pool_id), pool))

    def delete(self, pool_id: str, grant: SignedGrant = None) -> Json:
        return self._send(_under(grant, "DELETE", _pool(pool_id)))


class MeshClient(_Connected):
    def status(self, application_id: str | None = None) -> Json:
        return self._every_page("/v1/mesh/status", "workers", application_id)

    def eligible_workers(self, workload_id: str, application_id: str | None = None) -> Json:
        """`workload_id` is a model's name or `JOB:OP`."""
        return self._send(_eligibility(workload_id, application_id))


class AsyncWorkerClient(_AsyncConnected):
    """`WorkerClient` for asyncio."""

    async def join(self, name: str, join_secret: str) -> Json:
        return await self._send(_Call("POST", "/v1/workers/join", {"name": name, "join_secret": join_secret}))

    async def register(self, registration: Fields) -> Json:
        return await self._send(_registering(registration))

    async def list(self, application_id: str | None = None) -> Json:
        return await self._every_page("/v1/workers", "workers", application_id)

    async def inspect(self, worker_id: str) -> Json:
        return await self._send(_Call("GET", _worker(worker_id)))

    async def heartbeat(self, worker_id: str, heartbeat: Fields, grant: SignedGrant = None) -> Json:
        return await self._send(
            _under(grant, "POST", _worker(worker_id, "/heartbeat"), {"heartbeat": heartbeat})
        )

    async def drain(self, worker_id: str, grant: SignedGrant = None, *, by: Actor | None = None) -> Json:
        return await self._send(_under(grant, "POST", _worker(worker_id, "/drain"), {"by": by}))

    async def recover(self, worker_id: str, grant: SignedGrant = None, *, by: Actor | None = None) -> Json:
        return await self._send(_under(grant, "POST", _worker(worker_id, "/recover"), {"by": by}))

    async def reconcile(self, worker_id: str, reconciliation: Fields, grant: SignedGrant = None) -> Json:
        body = {"reconciliation": reconciliation}
        return await self._send(_under(grant, "POST", _worker(worker_id, "/reconcile"), body))

    async def delete(self, worker_id: str, grant: SignedGrant = None) -> Json:
        return await self._send(_under(grant, "DELETE", _worker(worker_id)))


class AsyncWorkerPoolClient(_AsyncConnected):
    """`WorkerPoolClient` for asyncio."""

    async def list(self, application_id: str | None = None) -> Json:
        return await self._every_page("/v1/worker-pools", "pools", application_id)

    async def create(self, pool: Fields, grant: SignedGrant = None) -> Json:
        return await self._send(_under(grant, "POST", "/v1/worker-pools", pool))

    async def inspect(self, pool_id: str) -> Json:
        return await self._send(_Call("GET", _pool(pool_id)))

    async def replace(self, pool_id: str, pool: Fields, grant: SignedGrant = None) -> Json:
        return await self._send(_under(grant, "PUT", _pool(pool_id), pool))

    async def delete(self, pool_id: str, grant: SignedGrant = None) -> Json:
        return await self._send(_under(grant, "DELETE", _pool(pool_id)))


class AsyncMeshClient(_AsyncConnected):
    """`MeshClient` for asyncio."""

    async def status(self, application_id: str | None = None) -> Json:
        return await self._every_page("/v1/mesh/status", "workers", application_id)

    async def eligible_workers(self, workload_id: str, application_id: str | None = None) -> Json:
        return await self._send(_eligibility(workload_id, application_id))

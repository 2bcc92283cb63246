"""The in-process peer: a straightforward Python scheduler that keeps its queue in LMDB B-trees.

It takes and answers the same batches of `enqueue` and `release`, each in one unflushed transaction. It does
not validate, and its aging is not floored, so that one key keeps the order.
"""

import secrets
import struct
import time
from pathlib import Path
from typing import Any

import lmdb
import orjson

LEASE_MS = 600_000
HISTORY = 1_000

Record = dict[str, Any]


class BTreeScheduler:
    def __init__(self, path: Path) -> None:
        self._env = lmdb.open(str(path), map_size=1 << 34, max_dbs=5, sync=False, lib_version=0)
        self._resources, self._requests, self._queue, self._leases, self._history = (
            self._env.open_db(name) for name in (b"resources", b"requests", b"queue", b"leases", b"history")
        )

    def register_resource(self, resource_id: str, capacity: int) -> None:
        resource = {"id": resource_id, "free": list(range(capacity)), "serial": 0, "token": 0, "ended": 0}
        with self._env.begin(write=True) as txn:
            self._put(txn, self._resources, resource)

    def batch(self, commands: list[Record]) -> list[Record]:
        now_ms = time.time_ns() // 1_000_000
        with self._env.begin(write=True) as txn:
            self._expire(txn, now_ms)
            return [
                (self._enqueue if command["op"] == "enqueue" else self._release)(txn, command, now_ms)
                for command in commands
            ]

    def close(self) -> None:
        self._env.close()

    def _get(self, txn: Any, table: Any, key: str) -> Any:
        return orjson.loads(txn.get(key.encode(), b"null", db=table))

    def _put(self, txn: Any, table: Any, record: Record) -> None:
        txn.put(record["id"].encode(), orjson.dumps(record), db=table)

    def _enqueue(self, txn: Any, command: Record, now_ms: int) -> Record:
        resource = self._get(txn, self._resources, command["resource_id"])
        resource["serial"] += 1
        request_id, base = f"r{resource['serial']:014x}", command.get("priority", {}).get("base", 0)
        request = {"id": request_id, "resource": resource["id"], "agent": command["logical_agent_id"]}
        self._put(txn, self._requests, request | {"base": base, "enqueued_ms": now_ms, "state": "QUEUED"})
        key = resource["id"].encode() + struct.pack(">xQ", now_ms - base * 1000) + request_id.encode()
        txn.put(key, request_id.encode(), db=self._queue)
        admitted = self._admit(txn, resource, now_ms).get(request_id)
        self._put(txn, self._resources, resource)
        if admitted is None:
            return {"status": "queued", "inference_request_id": request_id}
        return {"status": "admitted", "inference_request_id": request_id, "admitted": admitted}

    def _admit(self, txn: Any, resource: Record, now_ms: int) -> dict[str, Record]:
        admitted, cursor, prefix = {}, txn.cursor(self._queue), resource["id"].encode() + b"\0"
        while resource["free"] and cursor.set_range(prefix) and cursor.key().startswith(prefix):
            request = admitted[cursor.value().decode()] = self._get(
                txn, self._requests, cursor.value().decode()
            )
            cursor.delete()
            resource["token"] += 1
            request["state"] = "RUNNING"
            request["lease"] = {
                "lease_id": secrets.token_hex(16),
                "fencing_token": resource["token"],
                "slot": resource["free"].pop(),
                "acquired_at_ms": now_ms,
                "expires_at_ms": now_ms + LEASE_MS,
            }
            self._put(txn, self._requests, request)
            txn.put(self._lease_key(request), request["id"].encode(), db=self._leases)
        return admitted

    def _lease_key(self, request: Record) -> bytes:
        return struct.pack(">Q", request["lease"]["expires_at_ms"]) + str(request["id"]).encode()

    def _release(self, txn: Any, command: Record, now_ms: int) -> Record:
        request = self._get(txn, self._requests, command["inference_request_id"])
        if request is None or request.get("lease", {}).get("lease_id") != command["lease_id"]:
            return {"status": "not_found", "inference_request_id": command["inference_request_id"]}
        self._finish(txn, request, "COMPLETED", now_ms)
        return {"status": "released", "inference_request_id": request["id"]}

    def _expire(self, txn: Any, now_ms: int) -> None:
        cursor = txn.cursor(self._leases)
        while cursor.first() and struct.unpack_from(">Q", cursor.key())[0] <= now_ms:
            self._finish(txn, self._get(txn, self._requests, cursor.value().decode()), "INTERRUPTED", now_ms)

    def _finish(self, txn: Any, request: Record, state: str, now_ms: int) -> None:
        resource = self._get(txn, self._resources, request["resource"])
        txn.delete(self._lease_key(request), db=self._leases)
        resource["free"].append(request.pop("lease")["slot"])
        self._put(txn, self._requests, request | {"state": state})
        place = resource["id"].encode() + struct.pack(">xQ", resource["ended"] % HISTORY)
        if forgotten := txn.replace(place, request["id"].encode(), db=self._history):
            txn.delete(forgotten, db=self._requests)
        resource["ended"] += 1
        self._admit(txn, resource, now_ms)
        self._put(txn, self._resources, resource)

"""Made `format-1/`: `python -m tests.compatibility.make_format_1`.

Once format 1 is released it is never run again. A later format gets a script and a folder of its own.
"""

import asyncio
import contextlib
import io
import itertools
import json
import os
import shutil
import socket
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from slotwise import AsyncScheduler, Usage, limits
from slotwise.auth.authority import Authority
from slotwise.auth.grant import Subject, Terms
from slotwise.auth.tokens import Key
from slotwise.jobs.store import JobStore
from slotwise.ledger import identity
from slotwise.telemetry.service import Telemetry
from slotwise.telemetry.types import Sample
from tests.compatibility import stored
from tests.compatibility.stored import FIXTURE, KEEP_EVERYTHING, NOW_MS, OWNER
from tests.support import server as support
from tests.support.jobs import Remote, chat, container, job, op
from tests.support.scheduling import Clock, put
from tests.support.server import Server, eventually, run_cli

BOOT = "test-boot"
CENTURIES_S = 500 * 365 * 86_400
REAL_BOOT = identity.boot_id()
# Every field that an op's state has, whether or not one op could have them all at once.
EVERY_FIELD = {
    "status": "failed",
    "attempt": 3,
    "started": True,
    "ready": True,
    "exit_code": 7,
    "error": "it failed",
    "stop_reason": "quit",
    "started_at_ms": NOW_MS - 9,
    "ended_at_ms": NOW_MS - 1,
    "results": {"word": ["é"]},
    "address": {"host": "box", "ip": "192.0.2.1", "ports": {"80": ["192.0.2.2", 8080]}, "proxied": True},
    "handle": {"container": "c0ffee"},
    "worker_id": "w-1",
    "outcome": "failed",
    "may_retry": False,
    "cleared": True,
    "deadline_ms": NOW_MS + 1,
    "resume_at_ms": NOW_MS + 2,
    "policy": {"policy": "on-failure", "restart_tries": 2},
    "policy_restarts": 2,
    "health_restarts": 1,
    "retries": 1,
    "quick_restarts": 1,
}

_key_numbers = itertools.count(1)


def known_key():
    number = next(_key_numbers)
    private = b"a test key and no secret: no. %02d" % number
    public = Ed25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()
    return Key(key_id=f"test-key-{number}", public=public, private=private)


def terms(kind, name, *capabilities, **more):
    return Terms(subject=Subject(kind, name), capabilities=capabilities, **more)


def make_admin(data_dir):
    """It owns the unfinished job, which can go on only while its owner's grant is in force."""
    with (
        mock.patch.object(limits, "GRANT_TTL_S", CENTURIES_S),
        Authority(data_dir, clock=lambda: NOW_MS / 1000 - 3_600) as authority,
    ):
        token = authority.issue(terms("human", "admin", "admin", ttl_seconds=CENTURIES_S), root=True).token
    (data_dir / "admin.token").write_text(f"{token}\n")
    return token


def make_grants(data_dir):
    clock = Clock(NOW_MS - 600_000)
    with Authority(data_dir, clock=lambda: clock() / 1000) as authority:
        bounds = {"resources": ("fair", "gpu"), "default_priority": -5, "max_priority": "verification"}
        tenant = terms("service", "acme", "admin", tenant_id="acme", application_id="shop", **bounds)
        issued = {"parent": authority.issue(tenant, context={"note": ["any", 1]})}
        for name in ("delegated", "revoked"):
            issued[name] = authority.issue(terms("agent", name, "admission"), parent=issued["parent"].grant)
        issued["orphan"] = authority.issue(
            terms("agent", "orphan", "admission"), parent=issued["revoked"].grant
        )
        authority.revoke(issued["revoked"].grant.grant_id)
        authority.rotate()
        issued["before renewal"] = authority.issue(terms("worker", "w", "worker:register", ttl_seconds=1_000))
        issued["expired"] = authority.issue(terms("workload", "brief", "inference", ttl_seconds=599))
        issued["pending"] = authority.issue(terms("human", "later", "job:read", not_before_ms=NOW_MS + 1))
        clock.advance(550_000)
        authority.rotate(grace_s=CENTURIES_S)
        issued["renewed"] = authority.renew(issued["before renewal"].grant)
    return issued


def make_jobs_and_mesh(folder):
    start = (
        f"from slotwise.ledger import identity; identity.boot_id = lambda: {BOOT!r}; import slotwise.__main__"
    )
    with (
        mock.patch.object(support, "SLOTWISE", [sys.executable, "-c", start]),
        Server(folder, KEEP_EVERYTHING) as server,
    ):
        make_mesh(server)
        pick = op("pick", "echo name=wörld; echo oh >&2", results={"name": "(?<=name=).*"}, group="first")
        greet = op("greet", "echo $WORD %%ops.pick.results.name%%", timeout=60)
        definition = job(
            pick, greet, meta={"any": [1]}, priority=3, max_parallel=2, **{"global": {"env": {"WORD": "hi"}}}
        )
        server.request("POST", "/v1/jobs", definition, headers={"Idempotency-Key": "once"})
        eventually(lambda: server.request("GET", "/v1/jobs").json["jobs"][0]["status"] == "success")
        after = {"depends_on": ["fail"]}
        failed = Remote(
            server,
            job(
                op("fail", "exit 7", retries=1),
                container(
                    "box",
                    ["sh", "-c", "true"],
                    entrypoint=["env"],
                    env={"A": "1"},
                    aliases=["crate"],
                    gpu=True,
                    **after,
                    volumes=[{"name": "shelf", "dest": "/shelf"}],
                    expose=[
                        {"port": 80, "health_checks": [{"type": "http", "path": "/up", "continuous": True}]}
                    ],
                    restart_policy={"policy": "on-failure", "restart_tries": 2},
                    placement={"pool": "fast", "labels": {"zone": "a"}, "resources": {"vram": "8GiB"}},
                ),
                op("shelf", type="container/create-volume", name="shelf", **after),
                op("held", lease="gpu", **after),
                chat("ask", model="smol", prompt="Say %%item%%", for_each=["a", "b"], temperature=0, **after),
                fail_fast=True,
            ),
        )
        failed.ended()
        waits = 'echo started; [ "$RESUMED" ] || sleep 600'
        unfinished = Remote(
            server,
            job(
                op("done", "echo 42", results={"n": "[0-9]+"}),
                op("waits", waits, depends_on=["done"]),
                op("last", "echo %%ops.done.results.n%%", depends_on=["waits"]),
            ),
        )
        eventually(lambda: unfinished.output("waits") == ["started"])
        unfinished.until("waits", "running")
        server.kill()
    asyncio.run(add_every_field(server.data_dir, failed.id))
    return unfinished.id


def make_mesh(server):
    def post(path, body=None):
        reply = server.request("POST", path, body)
        assert reply.status in (200, 201), reply.body
        return reply.json

    full = {
        "name": "full",
        "runtime": "container",
        "version": "1.2",
        "capabilities": ["gpu"],
        "workload_kinds": ["inference", "container/run"],
        "resource_profile": {"vram": 8e9},
        "labels": {"zone": "a"},
        "capacity": {"concurrency": 4, "active": 1},
        "models": [{"name": "smol", "slots": 2, "loaded": True, "details": {"family": "llama"}}],
        "max_ops": 3,
    }
    post("/v1/workers/register", full)
    drained = post("/v1/workers/register", {"name": "drained", "capacity": {"concurrency": 1}})["worker_id"]
    post(f"/v1/workers/{drained}/drain")
    post("/v1/worker-pools", {"name": "fast", "capabilities": ["gpu"], "required_labels": {"zone": "a"}})
    listed = {"pool_id": "few", "application_id": "default", "worker_ids": [drained], "max_concurrency": 2}
    post("/v1/worker-pools", {"name": "listed", **listed})


async def add_every_field(data_dir, job_id):
    store = JobStore(data_dir)
    record, _, ops = store.load(job_id)
    record.base_dir = "/srv/jobs"
    state = msgspec.json.decode(json.dumps({"id": "box", **EVERY_FIELD}), type=type(ops["box"]))
    assert {*state.__struct_fields__} - {*EVERY_FIELD} == {"id", "live"}
    store.save(record, [(1, state)], [])
    await store.close()
    async with Telemetry(data_dir, log_bytes=1024) as telemetry:
        writer = telemetry.writer(job_id, "box", group="main")
        for number in range(14):  # Enough to evict some logs, and to fill a block of stats.
            writer.sample(Sample(12.5, number << 20, 1 << 30, 1, 2, 3, None), timestamp_ms=NOW_MS + number)
            writer.feed("stdout", b"line %d \xff\n" % number)
            await telemetry.flush()
        writer.error("an error")


async def make_queues(data_dir, issued, back_up):
    clock, serials = Clock(NOW_MS - 5_000), itertools.count(1)
    options = {"now": clock, "owner_id": OWNER, "lease_id_factory": lambda: f"lease-{next(serials)}"}
    async with (
        AsyncScheduler(data_dir, aging_weight=2, **options) as scheduler,
        contextlib.AsyncExitStack() as stack,
    ):
        ids = []

        async def add(id, resource, by=scheduler, **request):
            clock.advance(10)
            ids.append(id)
            return (await put(by, id, resource, **request)).admitted

        await scheduler.register_resource("gone", capacity=1)
        await scheduler.delete_resource("gone")
        policy = {
            "interactive_boost": 1_000,
            "verification_boost": 500,
            "dependency_weight": 7,
            "dependency_cap": 20,
            "aging_interval_ms": 250,
            "aging_weight": 3,
            "lease_duration_ms": 900_000,
            "claim_window_ms": 20_000,
            "queue_wait_timeout_ms": 800_000,
            "history": 50,
            "preempt_grace_ms": 30_000,
            "max_preemptions": 4,
        }
        described = {
            "backend": "llama-server",
            "model": "smol",
            "location": {"rack": 3},
            "context_window": 4_096,
        }
        bounds = {"max_output_tokens": 512, "max_queue": 99, "max_per_agent": 9, "max_per_grant": 8}
        await scheduler.register_resource("gpu", capacity=3, policy=policy, **described, **bounds)
        await scheduler.register_resource(
            "off", capacity=2, state="unavailable", reserved_slots=1, tenant_id="acme"
        )
        await scheduler.register_resource("fair", capacity=1, fairness="tokens", weights={"light": 0.5})
        await scheduler.register_resource("yield", capacity=2)
        await scheduler.register_resource("held", capacity=1)

        await scheduler.release(await add("completed", "gpu"), usage=Usage(11, 22))
        await scheduler.release(await add("failed", "gpu"), state="FAILED", error_message="it bröke")
        await add("expired", "gpu", lease_duration_ms=5)
        await add("wide", "gpu", slots=2, mission_id="m", assignment_id="a", execution_id="e")
        await add("running", "gpu", estimated_input_tokens=30, max_output_tokens=40, lease_duration_ms=70_000)
        await add("timed out", "gpu", queue_wait_timeout_ms=5)
        await add("cancelled", "gpu")
        await scheduler.cancel("cancelled")
        await add("urgent", "gpu", interactive=True, verification=True, unblocks_count=2, slots=3)
        await add("lowly", "gpu", base=-9, lease_duration_ms=60_000)
        await add("about to time out", "gpu", base=-99, queue_wait_timeout_ms=5_100)
        await add("capped", "gpu", scheduler.on_behalf_of(issued["delegated"].grant.caller), base=9_000)
        named = {"inference_request_id": "own lease id", "lease_id": "chosen", "owner_id": OWNER}
        await scheduler.batch([{"op": "enqueue", "resource_id": "gpu", "logical_agent_id": "a", **named}])
        ids.append("own lease id")

        spent = await add("spent", "fair", agent="heavy")
        for id in ("heavy 1", "heavy 2", "light 1", "light 2", "other 1"):
            await add(id, "fair", agent=id.split()[0], estimated_input_tokens=100)
        await scheduler.release(spent, usage=Usage(5_000, 5_000))

        batch = {"base": -86_400, "preemptible": True}
        requeued, protected = (
            await add("requeued", "yield", **batch),
            await add("protected", "yield", **batch),
        )
        lease = {"inference_request_id": "protected", "lease_id": protected.lease.lease_id}
        await scheduler.batch([{"op": "renew", "preemptible": False, "preempt_cost": 17, **lease}])
        await add("usurper", "yield", interactive=True, preemptible=True)
        await scheduler.requeue(requeued)
        await scheduler.preempt("yield")

        ids += ["of a process", "waited for"]
        await stack.enter_async_context(
            scheduler.lease("held", agent="a", inference_request_id="of a process")
        )
        waiter = asyncio.create_task(scheduler.acquire("held", agent="a", inference_request_id="waited for"))
        stack.callback(waiter.cancel)
        await asyncio.sleep(0)
        await add("next in line", "held")
        back_up()
    return ids


def pack(backup, scratch):
    mine = [socket.gethostname(), REAL_BOOT, str(scratch), str(Path.cwd()), f"{Path.home()}/", sys.prefix]
    mine = [word for word in mine if len(word) > 4]  # A shorter one turns up in random bytes.
    with tarfile.open(FIXTURE / "backup.tar.xz", "w:xz") as archive:
        for path in sorted(filter(Path.is_file, backup.rglob("*"))):
            content = path.read_bytes()
            assert not [word for word in mine if os.fsencode(word) in content], path
            member = tarfile.TarInfo(str(path.relative_to(backup)))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def make(scratch):
    data_dir, backup = scratch / "data", scratch / "backup"
    tokens = {"admin": make_admin(data_dir)}
    unfinished = make_jobs_and_mesh(scratch)
    issued = make_grants(data_dir)
    tokens |= {name: each.token for name, each in issued.items()}
    shutil.rmtree(data_dir / "ledger")  # The server's had the real time.
    (data_dir / "models.json").write_text('{"version": 1, "pulled": [], "resources": []}\n')
    ids = asyncio.run(
        make_queues(
            data_dir, issued, lambda: run_cli("ledger", "backup", backup, "--data-dir", data_dir, check=True)
        )
    )
    pack(backup, scratch)
    return unfinished, tokens, ids


def expect(scratch, unfinished, tokens, ids):
    expected = {
        "unfinished_job": unfinished,
        "tokens": tokens,
        "queues": stored.queues(stored.as_data_dir(scratch / "copy"), ids),
        "grants": stored.grants(scratch / "copy", tokens),
        "job_states": stored.job_states(scratch / "copy"),
        "served": stored.served(stored.as_data_dir(scratch / "served/data").parent),
    }
    (FIXTURE / "expected.json").write_text(f"{laid_out(expected, 3)}\n")


def laid_out(value, depth):
    """JSON with one record on each line."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(laid_out(each, depth - 1) for each in value) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(k)}: {laid_out(v, depth - 1)}" for k, v in value.items()) + "\n}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with (
            mock.patch.object(Key, "generate", known_key),
            mock.patch.object(identity, "boot_id", lambda: BOOT),
        ):
            made = make(Path(folder))
        identity._process.cache_clear()  # The process that held leases is now one of another boot.
        expect(Path(folder), *made)

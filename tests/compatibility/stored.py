"""All that can be learnt from a stored data directory, as JSON. Nothing here depends on today's date."""

import json
import tarfile
from pathlib import Path

import msgspec

from slotwise import Scheduler, Unauthenticated
from slotwise.auth.authority import Authority
from slotwise.jobs.store import JobStore
from tests.support.scheduling import Clock, running
from tests.support.server import Server

FIXTURE = Path(__file__).with_name("format-1")
NOW_MS = 1_700_000_000_000
"""When the fixture's queues and grants were left, by their own clock."""
OWNER = "fixture"
KEEP_EVERYTHING = '[jobs]\nretention = "365000d"\n'


def as_data_dir(folder):
    """A backup without its manifest is a data directory."""
    (unpack(folder) / "manifest.json").unlink()
    return folder


def unpack(folder):
    with tarfile.open(FIXTURE / "backup.tar.xz") as archive:
        for member in archive:
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def queues(data_dir, request_ids):
    """The order in which the queues then empty shows what no view does: accounts, deadlines and durations."""
    with Scheduler(
        data_dir, now=(clock := Clock(NOW_MS)), owner_id=OWNER, lease_id_factory=lambda: "new"
    ) as s:
        found = {
            "resources": s.list_resources(),
            "status": s.status(limit=1_000),
            "outcomes": {id: s.admission_status(id) for id in request_ids},
            "requests": {id: s.explain(id).request for id in request_ids},
            "spans": sorted(s.timeline().spans, key=msgspec.json.encode),
            "can_be_asked_to_yield": s.preempt("yield"),
            "turns": [],
        }
        while holders := sorted(running(s)):
            clock.advance(500)
            for id in holders:
                request, told = s.explain(id).request, s.admission_status(id).admitted
                lease_id = told and told.lease.lease_id
                found["turns"].append([id, request.fencing_token, request.expires_at_ms, lease_id])
            s.recover(now=clock() + 86_400_000)
        found["endings"] = {id: s.admission_status(id).reason for id in request_ids}
        found["next_id"] = s.enqueue("gpu", agent="a").inference_request_id
        return plain(found)


def grants(data_dir, tokens):
    with Authority(data_dir, clock=lambda: NOW_MS / 1000) as authority:

        def verdict(token):
            try:
                return authority.verify(token).edition
            except Unauthenticated as refusal:
                return refusal.code

        return plain(
            {
                "grants": authority.list()["grants"],
                "verdicts": {name: verdict(token) for name, token in tokens.items()},
                "key_id": authority.current_key_id(),
            }
        )


def job_states(data_dir):
    """The part of a job that only its engine sees."""
    store = JobStore(data_dir)
    try:
        jobs = store.records(lambda _: True)
        keys = [job.idempotency_key for job in jobs if job.idempotency_key]
        by_key = {key: store.record_with_key(key).job_id for key in keys}
        return plain({job.job_id: store.load(job.job_id) for job in jobs} | by_key)
    finally:
        store.release()


def served(folder):
    """What a server shows of the jobs and the mesh in `folder/data`."""
    with Server(folder, KEEP_EVERYTHING + 'resume = false\n[mesh]\nheartbeat_timeout = "1h"\n') as server:

        def get(path):
            reply = server.request("GET", path)
            assert reply.status == 200, (path, reply.body)
            return reply

        found = {path: get(path).json for path in ("/v1/jobs", "/v1/workers", "/v1/worker-pools")}
        for job in found["/v1/jobs"]["jobs"]:
            path = f"/v1/jobs/{job['job_id']}"
            found |= {each: get(each).json for each in (path, f"{path}/logs", f"{path}/stats")}
            if job["ended_at_ms"]:
                lines = get(f"{path}/events").body.decode().splitlines()
                found[f"{path}/events"] = [
                    json.loads(line[6:]) for line in lines if line.startswith("data: ")
                ]
        return found

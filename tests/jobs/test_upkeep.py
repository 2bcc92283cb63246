"""Looking at jobs that have ended, and slips in starting one."""

import pytest

from slotwise.errors import InvalidInput, NotFound
from slotwise.jobs import InvalidDefinition, Job, JobService, JobSettings, service
from slotwise.jobs.facilities import Facilities
from slotwise.jobs.providers.choice import Providers
from slotwise.jobs.store import JobStore
from slotwise.jobs.validation import validate
from slotwise.telemetry import Telemetry
from tests.support.jobs import Remote, job, op


async def test_an_ended_job_is_rebuilt_once_and_only_a_few_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "VIEWED_JOBS", 1)
    monkeypatch.setattr(service, "VIEWED_S", 3_600)
    for name in ("first", "second"):
        async with Job(job(op("a")), data_dir=tmp_path, job_id=name) as each:
            await each.start()
    settings, telemetry = JobSettings(), Telemetry(tmp_path)
    providers = Providers(settings, None)
    jobs = JobService(
        Facilities(settings=settings, store=JobStore(tmp_path), telemetry=telemetry, providers=providers)
    )
    try:
        first = jobs.find("first")
        assert jobs.find("first") is first and jobs.take("first") is not first
        jobs.find("second")
        assert jobs.find("first") is not first
        await jobs.delete("first")
        with pytest.raises(NotFound):
            jobs.find("first")
    finally:
        await jobs.close()
        telemetry.close()


def test_an_ended_job_shows_its_restart(job_server):
    remote = Remote(job_server, job(op("a")))
    remote.ended()
    for attempt in (2, 3):
        assert remote.post("/ops/a/restart").status == 200
        assert remote.ended()["ops"][0]["attempt"] == attempt


async def test_an_ended_job_shows_what_another_process_did_to_it(job_server):
    async def run(*op_ids, restart=False):
        async with Job(job(*map(op, op_ids)), data_dir=job_server.data_dir, job_id="embedded") as each:
            if restart:
                await each.restart_operation(op_ids[0])
            await each.start()

    def attempts():
        return {
            each["id"]: each["attempt"] for each in job_server.request("GET", "/v1/jobs/embedded").json["ops"]
        }

    await run("a")
    assert attempts() == {"a": 1}
    await run("a", restart=True)
    assert attempts() == {"a": 2}
    assert job_server.request("DELETE", "/v1/jobs/embedded").status == 200
    await run("b")
    assert attempts() == {"b": 1}


def test_a_work_dir_can_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    assert Job(job(op("a", "touch here", work_dir="~/work"))).run()["status"] == "success"
    assert (tmp_path / "work/here").exists()


@pytest.mark.parametrize(
    ("slip", "cause"),
    [(op("a", timeout="30s"), "in seconds and without a unit"), (op(".."), 'other than "." and ".."')],
)
def test_a_refusal_names_the_rule_that_was_broken(slip, cause):
    with pytest.raises(InvalidDefinition) as refusal:
        validate(job(slip))
    assert cause in str(refusal.value)


async def test_listening_for_an_unknown_event_is_refused():
    async with Job(job(op("a"))) as each:
        with pytest.raises(InvalidInput, match=r'"job", "group", "op", .*, not "ops"'):
            each.get_events_emitter().on("ops", print)

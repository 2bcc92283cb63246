"""`Job` with the values that Python programs have at hand."""

from ipaddress import ip_address

import pytest

from slotwise import Job
from slotwise.errors import Conflict, InvalidInput
from tests.support.jobs import job, op


def test_a_path_is_text(tmp_path):
    each = op("a", ["sh", "-c", 'echo "$PWD $0 $X"', tmp_path], work_dir=tmp_path, env={"X": tmp_path})
    (ended,) = Job(job(each | {"results": {"said": ".+"}})).run()["ops"]
    assert ended["results"] == {"said": [f"{tmp_path} {tmp_path} {tmp_path}"]}


@pytest.mark.parametrize("text", ['{"ops": []}', "ops:\n- id: a"])
def test_the_text_of_a_definition_is_not_taken_for_a_file_name(text):
    with pytest.raises(InvalidInput, match="pass the mapping"):
        Job(text)


async def test_run_inside_an_event_loop_says_what_to_call():
    with pytest.raises(RuntimeError, match=r"await job\.start"):
        Job(job(op("a"))).run()


async def test_any_value_can_be_logged_or_set(tmp_path):
    definition = job(op("a", "true"))
    async with Job(definition, data_dir=tmp_path, job_id="j") as each:
        await each.start()
        each.add_log("a", {"step": 1})
        each.add_log("a", ValueError("no"), "error")
        assert [entry.message for entry in await each.get_all_logs()] == ['{"step": 1}', "no"]
        each.set_result("a", "rows", [[1, 2], "x"])
        each.set_container_ip("a", ip_address("10.0.0.2"))
    async with Job(definition, data_dir=tmp_path, job_id="j") as each:
        assert each.get_by_path("a", "results") == {"rows": ["[1, 2]", "x"]}


async def test_a_path_gives_a_copy_and_may_name_all_results_or_endpoints():
    async with Job(job(op("a", expose=[80, 81]))) as each:
        each.set_result("a", "r", "1")
        each.get_by_path("a", "results.r").append("2")
        assert each.get_by_path("a", "results") == {"r": ["1"]}
        assert each.get_by_path("a", "endpoint") == {"80": "127.0.0.1:80", "81": "127.0.0.1:81"}


async def test_a_closed_job_says_so():
    async with Job(job(op("a"))) as each:
        await each.start()
    for use in (
        each.get_all_logs(),
        each.get_all_stats(),
        each.restart_operation("a"),
        each.run_operation("a"),
    ):
        with pytest.raises(Conflict, match="the job is closed"):
            await use
    assert each.describe()["status"] == "success"

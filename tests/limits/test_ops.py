"""Limits that an op meets only once its job runs."""

import shlex

import pytest

from slotwise import limits
from tests.limits.rig import get, names, tries, tries_each
from tests.support.jobs import Remote, by_id, chat, job, op, python
from tests.support.server import eventually

pytestmark = pytest.mark.slow

RESULT = "%%ops.first.results.r%%"
LINE_BYTES = 4_096


def reading(script):
    return job(op("first", "echo 7", results={"r": "7"}), op("tried", script))


def shells(depth):
    return f"sh -c {shlex.quote(shells(depth - 1))}" if depth else f"echo {RESULT}"


def nested_script(chars):
    """Its four results have p, p + 1, p + 2 and p + 3 + q characters before them."""
    p, q = divmod(chars - 6, 4)
    return f"sh -c '{'echo'.ljust(p)}{RESULT * 3}{' ' * q}{RESULT}'"


def results_of(size_bytes):
    lines, rest = divmod(size_bytes, 1 << 19)
    code = f"for n in [{(1 << 19) - 8}] * {lines - 1} + [{(1 << 19) - 8 + rest}]: print('x' * n)"
    return job(op("tried", python(code), results={"r": "x+"}))


def printing(op_id, size_bytes):
    return op(op_id, python(f"for _ in range({size_bytes // LINE_BYTES}): print('x' * {LINE_BYTES})"))


def tried(server, definition):
    return by_id(Remote(server, definition).ended())["tried"]


@tries_each(
    "definition",
    [
        ("RESULTS_PER_SCRIPT", lambda n: reading("echo" + f" {RESULT}" * n)),
        ("NESTED_SHELLS", lambda n: reading(shells(n))),
        ("NESTED_SCRIPT_CHARS", lambda n: reading(nested_script(n))),
        ("RESULT_BYTES", results_of),
    ],
)
def test_an_op_fails_past_it(server, limit, definition):
    refused = tried(server, definition(limit + 1))
    assert refused["status"] == "failed" and names(limit, refused["error"]), refused["error"]
    taken = tried(server, definition(limit))
    assert taken["status"] == "success", taken["error"]


@tries("MATCHED_LINE_BYTES")
def test_a_pattern_sees_only_the_start_of_a_long_line(server, limit):
    for length, found in [(limit, ["y"]), (limit + 1, [])]:
        definition = job(op("tried", python(f"print('y'.rjust({length}))"), results={"r": "y"}))
        assert tried(server, definition)["results"]["r"] == found


@tries("MATCH_CPU_S")
def test_a_pattern_that_backtracks_for_ever_fails_its_op(server, limit):
    def matching(length):
        return tried(server, job(op("tried", f"echo {'a' * length}!", results={"r": "(a|aa)+$"})))

    assert matching(15)["status"] == "success"
    assert names(limit, matching(80)["error"])


@tries("CHAT_CALLS")
def test_a_for_each_is_bounded(server, limit):
    refused = tried(server, asking(limit + 1))
    assert refused["status"] == "failed" and names(limit, refused["error"])
    assert calls_in_flight(server, limit) == limits.CHAT_CALLS_IN_FLIGHT


@tries("CHAT_CALLS_IN_FLIGHT")
def test_further_calls_wait_in_the_op(server, limit):
    assert calls_in_flight(server, limit) == calls_in_flight(server, limit + 1) == limit


def asking(count):
    return job(chat("tried", model="m", prompt="%%item%%", for_each=["a"] * count, fake={"hold_after": 0}))


def calls_in_flight(server, count):
    def calls():
        totals = get(server, "/v1/status?limit=0")["aggregate"]
        return totals["busy_slots"] + totals["queue_depth"]

    remote = Remote(server, asking(count))
    eventually(lambda: calls() >= limits.CHAT_CALLS_IN_FLIGHT, 100)
    reached = calls()
    remote.post("/stop")
    eventually(lambda: not calls())
    return reached


@tries("OP_LOG_BYTES")
def test_the_start_of_a_long_log_goes(server, limit):
    """Each entry also takes some bytes of its own."""
    for share, is_whole in [(0.95, True), (1.01, False)]:
        remote = Remote(server, job(printing("tried", int(share * limit))))
        remote.ended()
        page = remote.get("/logs")
        assert (page["missed"] == 0) == is_whole
        assert 0.9 * limit < sum(len(entry["message"]) for entry in page["logs"]) <= limit


@tries("LOG_PAGE_CHARS")
def test_a_page_of_logs_ends_once_it_has_so_much(server, limit):
    for count, has_more in [(7, False), (9, True)]:
        remote = Remote(server, job(*(printing(f"op{n}", limit // 8) for n in range(count))))
        remote.ended()
        page = remote.get("/logs?limit=100000")
        assert page["has_more"] == has_more
        assert (sum(len(entry["message"]) for entry in page["logs"]) >= limit) == has_more

import json
import logging
import signal
import sys

import pytest

from slotwise.cli.server_log import JsonFormat, PlainFormat
from tests.support.server import eventually

FORGERY = "x\r\n2026-01-01 00:00:00 ERROR forged\x1b[2J\u2028{}\udcff"


@pytest.fixture(scope="module")
def logged(start_server):
    server = start_server("--log-format", "json", "--workers", "2")
    server.env["SLOTWISE_ACCESS_LOG"] = "true"
    with server:
        yield server


def records(server, **wanted):
    lines = map(json.loads, server.log.split("\n")[:-1])
    return [line for line in lines if wanted.items() <= line.items()]


def test_every_line_is_json_and_ties_a_call_to_its_reply_without_secrets(logged):
    body = {"model": "chatty", "messages": [{"role": "user", "content": "a private prompt"}]}
    reply = logged.request(
        "POST", "/v1/chat/completions?key=private", body, headers={"X-Request-Id": "trace-1"}
    )
    assert reply.headers.get_all("X-Request-Id") == ["trace-1"]
    line = eventually(lambda: records(logged, request_id="trace-1", logger="slotwise.access"))[0]
    assert (line["level"], line["path"], line["status"]) == ("info", "/v1/chat/completions", 200)
    assert line["inference_request_id"] == reply.headers["X-Slotwise-Request-Id"]
    assert logged.url in records(logged, logger="slotwise.server")[0]["message"]
    assert "private" not in logged.log and "eyJ" not in logged.log


@pytest.mark.parametrize("given", ['a" status="500', "a] forged", "x" * 129, "é", ""])
def test_an_unsafe_id_is_replaced(logged, given):
    made = logged.request("GET", "/nowhere", headers={"X-Request-Id": given}).headers["X-Request-Id"]
    assert len(bytes.fromhex(made)) == 8
    eventually(lambda: records(logged, request_id=made, status=404))


def test_a_forwarded_call_has_one_id_in_both_workers(logged):
    ids = []

    def logged_by_both():
        ids.append(logged.request("GET", "/v1/models").headers["X-Request-Id"])
        return any(len({line["pid"] for line in records(logged, request_id=each)}) == 2 for each in ids)

    eventually(logged_by_both)
    assert len(set(ids)) == len(ids)


def test_a_reload_changes_the_level_and_the_format(start_server):
    with start_server() as server:
        config = server.config_path.read_text()
        assert server.reload(config.replace("[server]", '[server]\nlog_format = "json"'))
        assert json.loads(server.log.splitlines()[-1])["message"] == "Reloaded the configuration."
        server.config_path.write_text(
            config.replace("[server]", '[server]\nlog_level = "error"\nrequire_auth = true')
        )
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.request("GET", "/v1/status", token=None).status == 401)
    assert server.log.count("Reloaded the") == 1 and "Stopping" not in server.log


def test_users_text_cannot_forge_a_line():
    try:
        raise KeyError(FORGERY) from ValueError(FORGERY)
    except KeyError:
        record = logging.LogRecord(
            "slotwise", logging.ERROR, "", 0, "no model %s", (FORGERY,), sys.exc_info()
        )
    first, *rest = PlainFormat().format(record).splitlines()
    assert all(line.startswith("    ") and line.isprintable() for line in rest) and first.isprintable()
    line = JsonFormat().format(record)
    assert line.isascii() and line.isprintable()
    assert (
        json.loads(line)["message"] == f"no model {FORGERY}" and "KeyError" in json.loads(line)["exception"]
    )

"""The record of every call and its reply, in files that outlive the processes that write them.

A call is written down before it is sent, and its reply before the caller sees it. Times are the wall clock's
milliseconds, as the ledger's are, so the clock must not be stepped during a run.
"""

import itertools
import math
import os
import time
from dataclasses import dataclass, field

import orjson

from slotwise import Client, Scheduler, SlotwiseError, StorageError, Unavailable


@dataclass(eq=False)
class Call:
    """One without a reply may have taken effect at any time after it was sent, or never."""

    op: str
    body: dict
    sent_ms: float
    reply: dict = field(default_factory=dict)
    answered_ms: float = math.inf

    @property
    def status(self):
        return self.reply.get("status")

    def __str__(self):
        return f"{self.op} at {self.sent_ms:.0f} gave {self.reply or 'no reply'}"


class Recorder:
    def __init__(self, path):
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND)
        self._numbers = itertools.count()

    def record(self, op, body, send):
        number = next(self._numbers)
        self._write(number, op, body)
        try:
            reply = send()
        except SlotwiseError as error:
            if isinstance(error, StorageError) or not isinstance(error, Unavailable):
                self._write(number, None, {"status": "error"} | error.to_wire())
            raise
        self._write(number, None, reply or {})
        return reply

    def _write(self, number, op, content):
        os.write(self._file, orjson.dumps([number, time.time() * 1000, op, content]) + b"\n")


class _Recorded:
    """Records below the public methods, so as to see the calls that `lease()` makes in the background."""

    def __init__(self, recorder, *arguments, **options):
        self.recorder = recorder
        super().__init__(*arguments, owner_id="soak", **options)

    def _call(self, op, body, timeout_s=None):
        send = super()._call
        return self.recorder.record(op, body, lambda: send(op, body, timeout_s))


class RecordedScheduler(_Recorded, Scheduler):
    pass


class RecordedClient(_Recorded, Client):
    def route(self, op, body, method, path):
        """A call beyond admission, which the history knows as `op`."""
        sent = body if method == "POST" else None
        return self.recorder.record(op, body, lambda: self.transport.request(method, path, sent))


def load(folder):
    """The calls of every file in `folder`, in the order in which they were sent, with batches taken apart."""
    calls = (each for path in folder.iterdir() for call in _read(path) for each in _commands(call))
    return sorted(calls, key=lambda call: call.sent_ms)


def _read(path):
    calls = {}
    # What follows the last newline is a write that a kill cut short.
    for line in path.read_bytes().split(b"\n")[:-1]:
        number, at_ms, op, content = orjson.loads(line)
        if op:
            calls[number] = Call(op, content, at_ms)
        else:
            calls[number].reply, calls[number].answered_ms = content, at_ms
    return calls.values()


def _commands(call):
    if call.op != "batch":
        return [call]
    commands = call.body["commands"]
    replies = call.reply.get("results", [call.reply] * len(commands))
    return [
        Call(command["op"], command, call.sent_ms, reply, call.answered_ms)
        for command, reply in zip(commands, replies, strict=True)
    ]

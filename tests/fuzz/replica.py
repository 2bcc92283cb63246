"""A real `Machine` on a clock of its own, with a list for a ledger."""

import itertools

from slotwise.admission.bodies import policy_body, resource_body
from slotwise.core.call import Call
from slotwise.core.caller import EMBEDDED
from slotwise.core.machine import Machine
from tests.support.scheduling import START_MS

HOST = "here"


class Replica:
    """It loads `entries`. With no slack, nearly every commit also writes old records again."""

    def __init__(self, entries=(), key=1 << 62):
        lease_ids = (f"L{number}" for number in itertools.count())
        self.machine = Machine(key, HOST, 1, 1, lease_ids.__next__, 0)
        self.now_ms, self.entries = START_MS, []
        self.follow(entries)
        self.machine.finish_loading()

    def follow(self, entries):
        for entry in entries:
            self.machine.replay(self.machine.position, entry)
            self.entries.append(entry)

    def decide(self, *calls, dead=()):
        if entry := self.machine.decide(self.now_ms, 0, list(calls), list(dead)):
            self.entries.append(entry)
        self.machine.confirm()

    def ask(self, op, body, caller=EMBEDDED):
        """The reply, the refusal, or None for a call that waits. It is built as the server builds it."""
        if op == "put_resource":
            body = resource_body(body.get("resource_id"), body)
        elif op == "set_policy":
            body = policy_body(body, replace=False)
        self.decide(call := Call.of(op, caller, body))
        return call.result

    def picture(self):
        return [self.ask(op, {}) for op in ("status", "timeline", "list_resources")]

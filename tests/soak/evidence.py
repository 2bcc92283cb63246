"""A history sorted by what it is about: each request's calls, and the leases that callers were told of."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

GIVES_UP_A_SLOT = ("release", "requeue", "cancel")


@dataclass(eq=False)
class Request:
    id: str
    calls: list
    """In the order in which they were sent. The first is the one that asked for a slot."""
    holder_gone_ms: float = math.inf
    leases: list = field(default_factory=list)
    """In the order of their tokens."""

    @property
    def terms(self):
        return self.calls[0].body

    def attempts_to(self, *ops):
        """The calls of these kinds that took effect, or may have."""
        return [call for call in self.calls if call.op in ops and call.status not in ("not_found", "error")]


@dataclass(eq=False)
class Lease:
    request: Request
    id: str
    token: int
    slots: tuple
    acquired_ms: int
    expires_ms: int
    """The latest expiry that was acknowledged."""
    heard_ms: float
    """When a caller first heard of it."""

    @classmethod
    def told_by(cls, call, request):
        lease = call.reply["admitted"]["lease"]
        slots = tuple(lease.get("slots", [lease["slot"]]))
        times = lease["acquired_at_ms"], lease["expires_at_ms"], call.answered_ms
        return cls(request, lease["lease_id"], lease["fencing_token"], slots, *times)

    @property
    def resource_id(self):
        return self.request.terms["resource_id"]

    def is_meant_by(self, call):
        return call.body.get("lease_id", self.id) == self.id

    @property
    def held_until_ms(self):
        """Until then it is certainly held: it has not expired, and nobody has begun to end it."""
        enders = [
            call.sent_ms for call in self.request.attempts_to(*GIVES_UP_A_SLOT) if self.is_meant_by(call)
        ]
        return min(self.expires_ms, self.request.holder_gone_ms, *enders)

    def __str__(self):
        return f"lease {self.token} of {self.request.id}"


class Evidence:
    def __init__(self, calls, capacities):
        self.calls, self.capacities = calls, capacities
        self._by_op, by_request = defaultdict(list), defaultdict(list)
        for call in calls:
            self._by_op[call.op].append(call)
            if request_id := call.body.get("inference_request_id"):
                by_request[request_id].append(call)
        self.requests = [self._request(*each) for each in by_request.items()]
        self.leases = [lease for request in self.requests for lease in request.leases]

    def sent(self, op):
        return self._by_op[op]

    def answered(self, op):
        return [call for call in self.sent(op) if call.reply and call.status != "error"]

    def _request(self, request_id, calls):
        request = Request(request_id, calls)
        if holder := request.terms.get("holder"):
            ends = [
                each for each in self.sent("kill") + self.sent("exit") if each.body["pid"] == holder["pid"]
            ]
            # One that was over before the request came was that of an earlier process with this pid.
            times = (each.sent_ms for each in ends if each.answered_ms > calls[0].sent_ms)
            request.holder_gone_ms = min(times, default=math.inf)
        leases = {}
        for call in calls:
            if call.status == "admitted":
                told = Lease.told_by(call, request)
                lease = leases.setdefault((told.token, told.id, told.slots), told)
                lease.expires_ms = max(lease.expires_ms, told.expires_ms)
                lease.heard_ms = min(lease.heard_ms, told.heard_ms)
        request.leases = sorted(leases.values(), key=lambda lease: lease.token)
        for lease in request.leases:
            renewals = [call for call in calls if call.status == "renewed" and lease.is_meant_by(call)]
            lease.expires_ms = max([lease.expires_ms, *(call.reply["expires_at_ms"] for call in renewals)])
        return request

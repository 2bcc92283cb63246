"""What the literals of one job stand for at this moment."""

import socket
from collections.abc import Mapping
from typing import Any

import msgspec

from slotwise import __version__
from slotwise.jobs.engine.states import OpState
from slotwise.jobs.format.arguments import ProcessArgs
from slotwise.jobs.format.literals import OpReference, Unresolved, parse_reference, split_index
from slotwise.jobs.format.plan import Plan, has_fixed_address
from slotwise.jobs.format.problems import show
from slotwise.jobs.providers.base import Address, host_port
from slotwise.jobs.providers.process import address_of
from slotwise.jobs.settings import JobSettings


class Values:
    def __init__(
        self, plan: Plan, ops: Mapping[str, OpState], settings: JobSettings, job_id: str, project: str
    ) -> None:
        self._plan, self._ops, self._public_address = plan, ops, settings.public_address
        self.globals = {
            "job": job_id,
            "host": socket.gethostname(),
            "project": project,
            "version": __version__,
            "frps_address": settings.public_address or settings.publish_host,
            **{f"variables.{name}": value for name, value in plan.definition.defaults.variables.items()},
        }

    def lookup(self, literal: str, this_machine: str | None = None) -> Any:
        """`this_machine` is how the reader reaches the host, if it is on a network of the job's own."""
        scope, _, name = literal.partition(".")
        if scope == "global" and name in self.globals:
            return self.globals[name]
        if scope != "ops" or not (reference := parse_reference(literal, self._ops)):
            raise Unresolved(literal, "the job has no such value")
        if reference.field == "results":
            return self._result(literal, reference)
        return self._address_part(literal, reference, this_machine)

    def address(self, op_id: str) -> Address | None:
        op, address = self._plan.ops[op_id], self._ops[op_id].address
        if address is None and has_fixed_address(op):
            return address_of(msgspec.convert({"expose": op.args.get("expose", [])}, ProcessArgs))
        return address

    def _result(self, literal: str, reference: OpReference) -> Any:
        results = self._ops[reference.op_id].results
        name, index = split_index(reference.key, results)
        if name not in results:
            raise Unresolved(literal, f"{show(reference.op_id)} has no result {show(name)}")
        if index is not None and index >= len(results[name]):
            raise Unresolved(literal, f"the result has {len(results[name])} values")
        return results[name] if index is None else results[name][index]

    def _address_part(self, literal: str, reference: OpReference, this_machine: str | None) -> str:
        if (address := self.address(reference.op_id)) is None:
            raise Unresolved(literal, f"{show(reference.op_id)} has not started")
        on_host = self._plan.ops[reference.op_id].type == "process/run"
        host = this_machine if on_host and this_machine else address.host
        if reference.field == "host":
            return host
        if reference.field == "container_ip":
            return host if on_host else address.ip
        ports = {str(port): reached_at for port, reached_at in address.ports.items()}
        if (port := reference.key or next(iter(ports), "")) not in ports:
            raise Unresolved(literal, f"{show(reference.op_id)} does not expose that port")
        if reference.field == "deployment_endpoint":
            return host_port(self._public_address or ports[port][0], ports[port][1])
        return host_port(host, port) if this_machine else host_port(*ports[port])

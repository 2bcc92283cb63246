"""The values that the literals of a `Job` stand for."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

import msgspec

from slotwise.jobs.engine.states import OpState
from slotwise.jobs.format.expansion import expand_args, launch_args, with_defaults
from slotwise.jobs.format.literals import Expander, Unresolved
from slotwise.jobs.providers.base import Address
from slotwise.jobs.running.driver import Driver


class JobValues(ABC):
    """What is set for an op lasts until its next attempt begins."""

    @property
    @abstractmethod
    def _driver(self) -> Driver: ...

    @abstractmethod
    def _check_open(self) -> None: ...

    def set_result(self, op_id: str, key: str, value: Any) -> None:
        self.set_results(op_id, {key: value})

    def set_results(self, op_id: str, values: Mapping[str, Any]) -> None:
        """A result is a list of strings. Any other value becomes a list of one, in JSON unless it is text."""
        results = self._claim_op(op_id).results
        for key, value in values.items():
            items: Iterable[Any] = value if isinstance(value, list | tuple) else [value]
            texts = [
                item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in items
            ]
            results.setdefault(key, [])[:] = (text.encode(errors="replace").decode() for text in texts)
        self._save(op_id)

    def set_host(self, op_id: str, host: str) -> None:
        self._change_address(op_id, host=str(host))

    def set_container_ip(self, op_id: str, ip: str) -> None:
        self._change_address(op_id, ip=str(ip))

    def set_defaults(self, *, project: str | None = None, variables: Mapping[str, str] | None = None) -> None:
        """Overrides `%%global.project%%` and `%%global.variables.NAME%%` for the ops yet to be launched."""
        values = self._driver.values.globals
        values |= {f"variables.{name}": value for name, value in (variables or {}).items()}
        if project is not None:
            values["project"] = project

    def rehydrate_endpoints_for_operation(self, op_id: str) -> dict[str, str]:
        """Works out the op's endpoints from its `expose` as it expands now, and returns them by port."""
        driver = self._driver
        args = launch_args(driver.plan, driver.plan.ops[driver.op(op_id).id], driver.values.lookup)
        address = driver.values.address(op_id) or Address()
        published = address.ports if address.proxied else {}
        ports = {port: published.get(port, (address.host, port)) for port in getattr(args, "ports", ())}
        self._change_address(op_id, ports=ports)
        return {str(port): self.get_by_path(op_id, f"endpoint.{port}") for port in ports}

    def get_by_path(self, op_id: str, path: str) -> Any:
        """The value of `%%ops.ID.PATH%%`, or None while it has none. `results` and `endpoint` give dicts."""
        driver = self._driver
        if path in ("results", "endpoint") and op_id in driver.plan.ops:
            address = driver.values.address(op_id) or Address()
            keys = driver.op(op_id).results if path == "results" else map(str, address.ports)
            return {key: self.get_by_path(op_id, f"{path}.{key}") for key in keys}
        try:
            return copy(driver.values.lookup(f"ops.{op_id}.{path}"))
        except Unresolved:
            return None

    def resolve_literals_in_string(self, text: str) -> str:
        return Expander(self._driver.values.lookup).text(text)

    def interpolate(self, value: Any) -> Any:
        """Expands the literals and collection markers in any JSON value."""
        return Expander(self._driver.values.lookup).value(value)

    def interpolate_operation(self, op: str | Mapping[str, Any]) -> dict[str, Any]:
        """An op of the job's, by id, or of the caller's, with the `args` that it would be launched with."""
        driver = self._driver
        if isinstance(op, str):
            own = driver.plan.ops[driver.op(op).id]
            op = msgspec.to_builtins(own) | {"args": with_defaults(driver.plan, own)}
        lookup = driver.values.lookup
        expander = Expander(
            lambda literal: f"%%{literal}%%" if literal.startswith("item") else lookup(literal)
        )
        return {**op, "args": expand_args(dict(op.get("args", {})), expander)}

    transform_collections = interpolate_operation
    """Markers and literals are expanded in one pass, so that a result is never scanned for either."""

    def _change_address(self, op_id: str, **changes: Any) -> None:
        op = self._claim_op(op_id)
        op.address = msgspec.structs.replace(self._driver.values.address(op_id) or Address(), **changes)
        self._save(op_id)

    def _claim_op(self, op_id: str) -> OpState:
        self._check_open()
        op = self._driver.op(op_id)
        if self._driver.record.state.status != "init":
            self._driver.claim()
        return op

    def _save(self, op_id: str) -> None:
        if self._driver.record.state.status != "init":  # Starting the job stores every op.
            self._driver.save([op_id])

"""Embeddings and reranking. Each input takes a slot, so a long array goes to the runner a round at a time."""

import re
from typing import Final

from slotwise.admission.types import Usage
from slotwise.errors import InvalidInput, RunnerError
from slotwise.gateway import events
from slotwise.gateway.dialects.exchange import RERANK, Exchange
from slotwise.gateway.events import Json
from slotwise.gateway.work import Holder, Work, as_count, estimate_tokens, refusal, serialise
from slotwise.runners.client import RunnerClient

# llama-server gives this the status 500, at which SDKs try again.
_TOO_LONG: Final = re.compile(rb"input \((\d+) tokens\) is too large to process.*batch size: (\d+)")


class Vectors(Work):
    interruptible = True  # At the cost of one round.

    def __init__(self, exchange: Exchange, width: int) -> None:
        self._path = exchange.path
        self._given, self._found = ("documents", "results") if self._path == RERANK else ("input", "data")
        self._body = dict(exchange.body)
        self._top_n = self._body.pop("top_n", None) if self._path == RERANK else None
        inputs = self._body[self._given]
        # A list that holds a number is one input, given as tokens.
        self._several = isinstance(inputs, list) and not any(isinstance(each, int) for each in inputs)
        self._inputs = inputs if self._several else [inputs]
        self.slots = min(len(self._inputs), width)
        self.estimated_input_tokens = estimate_tokens(inputs)
        self._next = 0
        self._reply: Json = {}
        self._items: list[Json] = []
        self._tokens = 0

    async def attempt(self, client: RunnerClient, holder: Holder) -> None:
        while inputs := self._inputs[self._next : self._next + self.slots]:
            holder.set_cost(estimate_tokens(inputs))
            body = self._body | {self._given: inputs if self._several else inputs[0]}
            async with client.post(self._path, serialise(body)) as reply:
                data = await reply.read()
            if reply.status != 200:
                if lengths := _TOO_LONG.search(data):
                    raise InvalidInput(
                        f"an input of {int(lengths[1])} tokens does not fit the model's {int(lengths[2])}: "
                        "split it, or raise num_ctx and batch_size in the model's configuration",
                        code="context_length_exceeded",
                    )
                raise refusal(reply.status, data)
            self._add(events.decode(data))
            self._next += len(inputs)

    def _add(self, reply: Json) -> None:
        items = reply.get(self._found)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise RunnerError(f"the runner's reply has no {self._found}", code="runner_garbled")
        self._items += [item | {"index": self._next + item.get("index", at)} for at, item in enumerate(items)]
        usage = reply.get("usage") or {}
        self._tokens += as_count(usage.get("prompt_tokens") or usage.get("total_tokens"))
        self._reply = reply

    def usage(self) -> Usage:
        return Usage(as_count(self._tokens), 0)

    def result(self) -> Json:
        if self._path == RERANK:
            items = sorted(self._items, key=lambda item: -item.get("relevance_score", 0))[: self._top_n]
        else:
            items = sorted(self._items, key=lambda item: item["index"])
        usage = {"prompt_tokens": self._tokens, "total_tokens": self._tokens}
        return self._reply | {self._found: items, "usage": usage}

"""One unbroken reply from several requests to the runner.

There are several when a batch request is preempted and takes up its work again, and when a call has more
prompts than slots and so runs in rounds. Every chunk is parsed here, so `Relay` takes whatever it can.
"""

from dataclasses import dataclass, field
from typing import Final

from slotwise.admission.types import Usage
from slotwise.errors import InvalidInput
from slotwise.gateway import events
from slotwise.gateway.assembly import Assembler, as_chunk
from slotwise.gateway.continuation import can_continue, continued, prefill_of
from slotwise.gateway.dialects.exchange import COMPLETIONS, Exchange
from slotwise.gateway.events import Json
from slotwise.gateway.relay import Relay, Write
from slotwise.gateway.stops import Stops
from slotwise.gateway.ticket import Ticket
from slotwise.gateway.work import Holder, as_count, failure
from slotwise.runners.client import Features, RunnerClient

REGENERATION_COST: Final = 10
"""A token that must be generated again costs about this many that need only be read again as a prompt."""
_STRANGER: Final = b'{"prompt":[13],"n_predict":0,"stream":true}'
"""One token that begins no real prompt."""


def generation(ticket: Ticket, exchange: Exchange, write: Write | None, width: int) -> Relay:
    """The cheapest kind of work that can serve this call."""
    body = exchange.body
    plain = (
        not ticket.preemptible
        and _choices_per_prompt(body) == 1
        and len(_prompts(exchange)) == 1
        and not (exchange.names_stop and body.get("stop"))
        and ((exchange.native and write is not None) or not prefill_of(body))
    )
    return Relay(exchange, write) if plain else Stitched(ticket, exchange, write, width)


@dataclass(slots=True)
class _Round:
    """The progress of the prompts that the runner has at one time."""

    stops: Stops
    assembler: Assembler = field(default_factory=Assembler)
    text: list[str] = field(default_factory=list)
    """All that the runner has produced, with what `stops` holds back."""
    tokens: int = 0
    tokens_before: int = 0
    """How many of `tokens` earlier attempts produced."""
    generating_ms: float = 0
    generating_before_ms: float = 0
    prompt_tokens: int | None = None
    usages: list[Json] = field(default_factory=list)
    has_output: bool = False
    only_text: bool = True


class Stitched(Relay):
    def __init__(self, ticket: Ticket, exchange: Exchange, write: Write | None, width: int) -> None:
        super().__init__(exchange, write)
        self._n = _choices_per_prompt(self._body)
        if self._n > width:
            raise InvalidInput(
                f"n is {self._n}, and each choice takes a slot, but this request can have only {width} of "
                f"model {ticket.model.name!r}: ask for fewer, or raise the model's parallel"
            )
        self._prompts = _prompts(exchange)
        # Ollama's runner takes no list of prompts.
        per_round = 1 if ticket.model.backend == "ollama" else width // self._n
        self._prompts_per_round = min(per_round, len(self._prompts))
        self._prompts_done = 0
        self.slots = self._prompts_per_round * self._n
        self.interruptible = True

        self._single = self._n == len(self._prompts) == 1
        self._continuable = self._single and can_continue(self._body, ticket.model)
        self._repeats_prefill = exchange.native and write is None
        self._names_stop = exchange.names_stop
        self._features = Features()
        self._round = self._new_round()
        self._identity: Json = {}
        self._introduced: set[int] = set()
        self._usage_chunk: Json = {}
        self._total: Json = {}
        self._echo = ""

    async def attempt(self, client: RunnerClient, holder: Holder) -> None:
        was_read = self._round.prompt_tokens is not None
        if self.ending or not self._can_resume():
            self._round, self.ending = self._new_round(), False
        self._features, self._holder = client.features, holder
        if was_read and client.features.saves_prompts:
            await _vacate_slot(client)
        while self._prompts_done < len(self._prompts):
            await self._pump(client, self._next_request())
            self._close_round()
        closing = self._usage_chunk | {"usage": self._total}
        if self._write is None:
            self._assembler.add(closing)
        elif self._wants_usage and self._total:
            self.last_events = events.encode(closing)

    def usage(self) -> Usage:
        current = self._round
        prompt = current.prompt_tokens or (self.estimated_input_tokens if current.tokens else 0)
        return Usage(
            as_count(self._total.get("prompt_tokens", 0) + prompt),
            as_count(self._total.get("completion_tokens", 0) + current.tokens),
        )

    def result(self) -> Json:
        reply = super().result()
        if self._repeats_prefill and self._features.prefill and (prefill := prefill_of(self._body)):
            for choice in reply["choices"]:
                choice["message"]["content"] = prefill + choice["message"]["content"]
        return reply

    def _new_round(self) -> _Round:
        return _Round(Stops(self._body.get("stop") if self._single else None))

    def _can_resume(self) -> bool:
        return self._continuable and self._features.prefill and self._round.only_text

    def _next_request(self) -> Json:
        current, body = self._round, dict(self._body)
        current.tokens_before, current.usages = current.tokens, []
        current.generating_before_ms = current.generating_ms
        if len(self._prompts) > 1:
            prompts = self._prompts[self._prompts_done :][: self._prompts_per_round]
            body["prompt"] = prompts if len(prompts) > 1 else prompts[0]
        elif current.text:
            body = continued(body, "".join(current.text), current.tokens)
        self._echo = prefill_of(body) if self._features.prefill and self._single else ""
        if self._features.llama_fields:
            # Both give exact counts at any moment. Progress also lets the runner see an early hang-up.
            body |= {"timings_per_token": True, "return_progress": True}
        if self._names_stop and self._features.tokenize:
            body.pop("stop", None)  # llama-server would not say which one it had met.
        return body

    async def _take(self, run: bytes) -> None:
        edited: list[Json] = []
        for event in events.split(run):
            data = events.payload(event)
            if data == b"[DONE]":
                self._done = True
            elif data and not self._done:
                chunk = events.decode(data)
                if chunk.get("error"):
                    self._failure = failure(chunk["error"])
                    break
                if self._edit(chunk):
                    edited.append(chunk)
        self._review()
        if self._write is None:
            for chunk in edited:
                self._round.assembler.add(chunk)
        elif edited:
            await self._write(b"".join(map(events.encode, edited)))
        if self._failure is not None:
            raise self._failure

    def _review(self) -> None:
        """Runs before the client is written to, so that no interruption comes between the two."""
        current = self._round
        if current.has_output:
            self._first_token()
        self.sent = self.sent or (self._write is not None and current.has_output)
        if self._single and current.tokens >= (self.max_output_tokens or float("inf")):
            self.ending = True
        resumable = self._can_resume()
        if self.sent and not resumable and self.interruptible:
            self.interruptible = False
            self._holder.protect()
        prompt = current.prompt_tokens or self.estimated_input_tokens
        self._holder.set_cost(as_count(prompt + current.tokens * (1 if resumable else REGENERATION_COST)))

    def _edit(self, chunk: Json) -> bool:
        """Makes a chunk part of the one reply. False if the client is not to see it."""
        current = self._round
        self._identity = self._identity or {key: chunk[key] for key in ("id", "created") if key in chunk}
        chunk |= self._identity
        timings = chunk.get("timings") or {}
        if self._single and timings.get("predicted_n"):
            _count_from_the_start(timings, current)
        if isinstance(usage := chunk.pop("usage", None), dict):
            current.usages.append(usage)
            self._usage_chunk = chunk | {"choices": []}
        if progress := chunk.get("prompt_progress"):
            if not current.tokens and self._single:
                current.prompt_tokens = progress.get("total")
            return bool(self._body.get("return_progress")) and not current.has_output
        if not self._body.get("timings_per_token"):
            chunk.pop("timings", None)
        wanted = any([self._edit_choice(choice, timings) for choice in chunk.get("choices") or ()])  # noqa: C419
        if current.stops.matched is not None:
            self._done, self._hang_up = True, True
            self._usage_chunk = chunk | {"choices": []}
        return wanted

    def _edit_choice(self, choice: Json, timings: Json) -> bool:
        current = self._round
        choice["index"] = (choice.get("index") or 0) + self._prompts_done * self._n
        delta = choice.get("delta") or {}
        text = self._without_echo(choice.get("text") or delta.get("content") or "")
        other = any(value for key, value in delta.items() if key not in ("role", "content"))
        if text or other:
            current.only_text &= not other
            counted = timings.get("predicted_n") if self._single else None
            current.tokens = counted or current.tokens + 1
            current.text.append(text)

        text = current.stops.feed(text)
        if current.stops.matched is not None:
            choice["finish_reason"] = "stop"
            if self._names_stop:
                choice["stop_reason"] = current.stops.matched
        if choice.get("finish_reason"):
            text += current.stops.flush()
            self.ending = self._single
        if "text" in choice:
            choice["text"] = text
        elif text or delta.get("content"):
            choice["delta"] = delta = delta | {"content": text}

        first = choice["index"] not in self._introduced
        self._introduced.add(choice["index"])
        if not first:
            delta.pop("role", None)
        output = bool(text or other or choice.get("finish_reason") or choice.get("logprobs"))
        current.has_output |= output
        return first or output

    def _without_echo(self, text: str) -> str:
        """Some builds open a continuation with the text that it continues, all in their first piece."""
        if not (text and self._echo):
            return text
        echo, self._echo = self._echo, ""
        same_token_again = text == echo and self._round.tokens == 1
        return text if same_token_again else text.removeprefix(echo)

    def _close_round(self) -> None:
        current = self._round
        usage = self._usage_of(current)
        self._total = _sum(self._total, usage)
        if self._write is None:
            self._assembler.add(as_chunk(current.assembler.reply()))
        self._prompts_done += self._prompts_per_round
        self._round = self._new_round()

    def _usage_of(self, current: _Round) -> Json:
        """As if the round had run in one go: what earlier attempts produced is output, and not prompt."""
        if not current.usages:
            usage: Json = {}
            prompt, completion = current.prompt_tokens or self.estimated_input_tokens, current.tokens
        else:
            # llama-server reports each choice apart, and with it the prompt that the choices share.
            apart = current.usages if self._features.llama_fields else current.usages[-1:]
            usage = apart[0]
            for each in apart[1:]:
                usage = _sum(usage, each)
            read = as_count(usage.get("prompt_tokens")) // min(self._n, len(apart))
            before = current.tokens_before
            prompt = (current.prompt_tokens if before else None) or max(read - before, 0)
            completion = before + as_count(usage.get("completion_tokens"))
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            usage["prompt_tokens_details"]["cached_tokens"] = min(cached, prompt)
        return usage | {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


async def _vacate_slot(client: RunnerClient) -> None:
    """Makes llama-server look for the next prompt among those that it has saved.

    It does not look if the prompt shares half of what a free slot holds, and after a short question the
    template's opening is enough for that. All that a preempted request had produced would be read again.
    """
    async with client.post(COMPLETIONS, _STRANGER) as reply:
        await reply.read()


def _count_from_the_start(timings: Json, current: _Round) -> None:
    """Clients work out the speed from these, so they cover the earlier attempts too."""
    current.generating_ms = current.generating_before_ms + (timings.get("predicted_ms") or 0)
    if current.tokens_before:
        timings["predicted_n"] += current.tokens_before
        timings["predicted_ms"] = current.generating_ms


def _sum(left: Json, right: Json) -> Json:
    total = left | right
    for key in left.keys() & right.keys():
        if isinstance(left[key], int) and isinstance(right[key], int):
            total[key] = left[key] + right[key]
        elif isinstance(left[key], dict) and isinstance(right[key], dict):
            total[key] = _sum(left[key], right[key])
    return total


def _choices_per_prompt(body: Json) -> int:
    n = body.get("n_cmpl", body.get("n"))
    if n is not None and (type(n) is not int or n < 1):
        raise InvalidInput("n must be an integer of at least 1")
    return n or 1


def _prompts(exchange: Exchange) -> list[object]:
    """A list that holds a number is one prompt, given as tokens."""
    prompt = exchange.body.get("prompt") if exchange.path == COMPLETIONS else None
    if isinstance(prompt, list) and not any(isinstance(each, int) for each in prompt):
        return prompt
    return [prompt]

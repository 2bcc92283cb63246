"""The models, as each dialect lists and describes them."""

import hashlib
from collections.abc import Iterator
from typing import Final

from slotwise.core.caller import Caller
from slotwise.gateway.dialects.ollama import timestamp
from slotwise.gateway.events import Json
from slotwise.runners.catalogue import Model
from slotwise.runners.pool import Loaded, ModelPool

_NEVER_S: Final = 9_000_000_000
"""Ollama's clients need a date, so a model that is kept for ever expires centuries from now."""


def offered(pool: ModelPool, caller: Caller) -> Iterator[tuple[str, Model]]:
    """Every name that the caller can choose from: the models that its grant covers, and their aliases."""
    for model in pool.list():
        if caller.covers(model.name):
            yield from ((name, model) for name in dict.fromkeys([model.name, *model.aliases]))


def model_card(name: str, model: Model) -> Json:
    """OpenAI and Anthropic use the same route, so a card has the members that either client reads."""
    return {
        "id": name,
        "object": "model",
        "created": model.modified_at_ms // 1000,
        "owned_by": "slotwise",
        "type": "model",
        "display_name": name,
        "created_at": timestamp(model.modified_at_ms // 1000),
        "context_length": model.num_ctx,
    }


def model_list(pool: ModelPool, caller: Caller) -> Json:
    cards = [model_card(name, model) for name, model in offered(pool, caller)]
    ends = (
        {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        if cards
        else {"first_id": None, "last_id": None}
    )
    return {"object": "list", "data": cards, "has_more": False, **ends}


def ollama_tag(name: str, model: Model) -> Json:
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(model.modified_at_ms / 1000),
        "size": model.size_bytes,
        "digest": model.digest or hashlib.sha256(model.name.encode()).hexdigest(),
        "details": _details(model),
    }


def ollama_process(loaded: Loaded) -> Json:
    model = loaded.model
    return ollama_tag(model.name, model) | {
        "size": loaded.memory_bytes,
        "size_vram": loaded.gpu_bytes,
        "context_length": model.num_ctx,
        "expires_at": timestamp(_NEVER_S if loaded.expires_at_ms is None else loaded.expires_at_ms / 1000),
    }


def ollama_show(model: Model) -> Json:
    weights, info = model.weights, {}
    if weights is not None:
        info = {
            key: value if isinstance(value, str | int | float) else None
            for key, value in weights.metadata.items()
            if key != "tokenizer.chat_template"
        }
        # Clients size their prompts by this, so it is what a slot really holds.
        info[f"{weights.architecture}.context_length"] = model.num_ctx
        info["general.parameter_count"] = weights.parameter_count
    return {
        "modelfile": "",
        "parameters": f"num_ctx {model.num_ctx}" if model.num_ctx else "",
        "template": (weights.chat_template if weights else None) or "",
        "details": _details(model),
        "model_info": info,
        "capabilities": _capabilities(model),
        "modified_at": timestamp(model.modified_at_ms / 1000),
    }


def _details(model: Model) -> Json:
    weights = model.weights
    return {
        "parent_model": "",
        "format": "gguf" if weights else "",
        "family": weights.architecture if weights else "",
        "families": [weights.architecture] if weights else [],
        "parameter_size": _in_words(weights.parameter_count) if weights else "",
        "quantization_level": weights.quantization if weights else "",
    }


def _in_words(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(model: Model) -> list[str]:
    weights = model.weights
    template = (weights.chat_template if weights else None) or ""
    able = {
        "completion": not (model.settings.embeddings or model.settings.reranking) or bool(template),
        "embedding": bool(model.settings.embeddings),
        "tools": weights is None or (model.backend == "llama-server" and "tool" in template),
        "vision": bool(weights and weights.projector and model.backend == "llama-server"),
        "thinking": "enable_thinking" in template or "<think>" in template,
    }
    return [name for name, has in able.items() if has]

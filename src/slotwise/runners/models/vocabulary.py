"""Turns a Hugging Face BPE tokenizer into the vocabulary that llama.cpp reads from a GGUF file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from gguf import GGUFWriter, TokenType

from slotwise.documents import decode_text

# llama.cpp has its word splitters built in, by name. Each is known by how it treats case and digits.
_SPLITTERS = (
    (r"\p{Lu}\p{Lt}", r"\p{N}{1,3}", "gpt-4o"),
    (r"\p{Lu}\p{Lt}", r"|\p{N}|", "tekken"),
    ("(?i:'s|'t|", r"\p{N}{1,3}", "llama-bpe"),
    ("(?i:'s|'t|", r"|\p{N}|", "qwen2"),
)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


class Unsupported(Exception):
    """Its text completes the sentence "Slotwise cannot convert REPOSITORY: ..."."""


def read_json(path: Path) -> Any:
    return orjson.loads(decode_text(path.read_bytes(), path.name)) if path.exists() else {}


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[TokenType]
    merges: list[tuple[str, str]]
    splitter: str | None
    """None for a SentencePiece model, which works from scores instead."""
    special_ids: dict[str, int]
    add_bos: bool
    add_space_prefix: bool
    chat_template: str | None

    def write(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_tokenizer_pre(self.splitter or "default")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        if self.splitter:
            writer.add_token_merges([f"{left} {right}" for left, right in self.merges])
        else:
            ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks[t]) if t in ranks else _NEVER_MERGED for t in self.tokens])
        for role, index in self.special_ids.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_space_prefix(self.add_space_prefix)
        if self.chat_template:
            writer.add_chat_template(self.chat_template)


def read_vocabulary(folder: Path, config: dict[str, Any]) -> Vocabulary:
    tokenizer, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    model = tokenizer.get("model", {})
    if not isinstance(model.get("merges"), list):
        raise Unsupported("it has no BPE tokenizer in a tokenizer.json")
    added = tokenizer.get("added_tokens") or []
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    size = config["vocab_size"]
    if max(ids.values()) >= size:
        raise Unsupported(f"its tokenizer has more tokens than the model's {size}")

    splitter = None if model.get("byte_fallback") else _splitter(tokenizer.get("pre_tokenizer"))
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in ids.items():
        tokens[index] = text
        kinds[index] = TokenType.BYTE if not splitter and _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL
    for token in added:
        kinds[token["id"]] = TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED

    special_ids = {}
    for role, short in (("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")):
        named = settings.get(f"{short}_token")
        index = ids.get(
            named["content"] if isinstance(named, dict) else named, config.get(f"{short}_token_id")
        )
        index = index[0] if isinstance(index, list) else index
        if isinstance(index, int) and 0 <= index < size:
            special_ids[role] = index

    leads = [step["single"][0] for step in _steps(tokenizer.get("post_processor")) if step.get("single")]
    preparation = [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]
    return Vocabulary(
        tokens,
        kinds,
        merges=[(m[0], m[1]) if isinstance(m, list) else m.partition(" ")[::2] for m in model["merges"]],
        splitter=splitter,
        special_ids=special_ids,
        add_bos=any("SpecialToken" in lead for lead in leads) or bool(settings.get("add_bos_token")),
        add_space_prefix=any(map(_prepends_space, preparation)),
        chat_template=_chat_template(folder, settings),
    )


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage is not None and stage["type"] == "Sequence":
        for step in stage.get("pretokenizers") or stage.get("processors") or stage.get("normalizers") or ():
            yield from _steps(step)
    elif stage is not None:
        yield stage


def _prepends_space(step: dict[str, Any]) -> bool:
    return bool(
        step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
    )


def _splitter(stage: dict[str, Any] | None) -> str:
    steps = list(_steps(stage))
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and steps[0].get("individual_digits"):
        return "smollm"
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        for letters, digits, name in _SPLITTERS:
            if letters in pattern and digits in pattern:
                return name
    raise Unsupported("its tokenizer splits words in a way that Slotwise does not know")


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return decode_text(path.read_bytes(), path.name)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((named["template"] for named in template if named["name"] == "default"), None)
    return template if isinstance(template, str) else None

"""Finds the GGUF models in Ollama's store, which is only ever read."""

import logging
import os
import re
from pathlib import Path

import msgspec

from slotwise.errors import InvalidInput
from slotwise.runners.models.weights import Weights, open_weights

_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_PREFIX = "application/vnd.ollama.image."

logger = logging.getLogger(__name__)


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


def scan_store(store: Path) -> dict[str, Weights]:
    """The models under the names that `ollama list` shows."""
    store = next(
        (root for root in (store, store / "models") if os.access(root / "manifests", os.R_OK)), store
    )
    if not os.access(store / "manifests", os.R_OK):
        raise InvalidInput(f"{store} is not an Ollama store: it has no readable manifests folder")
    found = {}
    for manifest in sorted(store.glob("manifests/*/*/*/[!.]*")):
        host, owner, model, tag = manifest.parts[-4:]
        name = f"{host}/{owner}/{model}:{tag}".removeprefix("registry.ollama.ai/").removeprefix("library/")
        try:
            found[name] = _open(store, manifest)
        except (InvalidInput, OSError, msgspec.DecodeError) as error:
            logger.warning("Skipped Ollama's model %r: %r", name, str(error))
    return found


def _open(store: Path, manifest: Path) -> Weights:
    blobs = {
        layer.media_type.removeprefix(_LAYER_PREFIX): store / "blobs" / f"sha256-{digest[1]}"
        for layer in msgspec.json.decode(manifest.read_bytes(), type=_Manifest).layers or ()
        if (digest := _DIGEST.fullmatch(layer.digest))
    }
    if "model" not in blobs:
        raise InvalidInput("it has no GGUF weights on this machine")
    if "adapter" in blobs:
        raise InvalidInput("it needs a LoRA adapter; configure it as a model with extra_args")
    return open_weights(blobs["model"], blobs.get("projector"))

"""Converts a Llama-architecture model from safetensors to a Q8_0 GGUF file, a few rows at a time."""

import contextlib
import math
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from slotwise.errors import InvalidInput
from slotwise.files import publish
from slotwise.runners.models.safetensors import StoredTensor, list_tensors
from slotwise.runners.models.vocabulary import Unsupported, read_json, read_vocabulary

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM")
CHUNK_VALUES = 1 << 20

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_STORED_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)")
_TENSORS_PER_LAYER = 9


class Conversion:
    """Reads the description of a model, and raises InvalidInput unless it can be converted."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        with self._refusing():
            self._config = config = read_json(folder / "config.json")
            architecture = (config.get("architectures") or [config.get("model_type")])[0]
            if architecture not in (*ARCHITECTURES, "llama"):
                raise Unsupported(f"its architecture is {architecture}, and only Llama's is converted")
            if config.get("quantization_config"):
                raise Unsupported("its weights are already quantised for another runtime")
            self._head_length = (
                config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            )
            self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
            self._rope_base = float(self._rope.get("rope_theta") or config.get("rope_theta") or 10_000)
            self._rope_kind = self._rope.get("rope_type") or self._rope.get("type") or "default"
            if self._rope_kind not in ("default", "linear", "llama3"):
                raise Unsupported(f"it scales its positions by {self._rope_kind}")
            self._vocabulary = read_vocabulary(folder, config)

    def write(self, shards: list[Path], target: Path, report: Callable[[float], None]) -> None:
        """`report` gets the share that is done, and may raise to stop. `target` is never half there."""
        for stale in target.parent.glob("*.partial"):
            stale.unlink(missing_ok=True)
        draft = target.with_name(f"{secrets.token_hex(4)}.partial")
        try:
            with self._refusing(), contextlib.closing(gguf.GGUFWriter(draft, "llama")) as writer:
                self._describe(writer)
                self._write_tensors(writer, self._renamed(shards), report)
            publish(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        report(1)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InvalidInput:
            raise
        except (Unsupported, LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            reason = str(error) if isinstance(error, Unsupported) else f"its files are malformed ({error!r})"
            raise InvalidInput(
                f"Slotwise cannot convert {self._name}: {reason}. Name a GGUF repository of this model, "
                "or convert it with llama.cpp's convert_hf_to_gguf.py and serve the file",
                code="unsupported_model",
            ) from None

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        config = self._config
        writer.add_name(self._name.partition("/")[2])
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config.get("max_position_embeddings", 2048))
        writer.add_embedding_length(config["hidden_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
        writer.add_key_length(self._head_length)
        writer.add_value_length(self._head_length)
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self._head_length)
        writer.add_rope_freq_base(self._rope_base)
        if self._rope_kind == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope["factor"])
        self._vocabulary.write(writer)

    def _renamed(self, shards: list[Path]) -> dict[str, StoredTensor]:
        tensors = {}
        for name, tensor in (item for shard in shards for item in list_tensors(shard).items()):
            if name.endswith("rotary_emb.inv_freq"):
                continue
            if (match := _STORED_NAME.fullmatch(name)) is None or match[2] not in _NAMES:
                raise Unsupported(f"Llama has no tensor {name}")
            block = f"blk.{match[1]}." if match[1] else ""
            tensors[f"{block}{_NAMES[match[2]]}.{match[3]}"] = tensor
        if len(tensors) < _TENSORS_PER_LAYER * self._config["num_hidden_layers"] + 2:
            raise Unsupported("some of its tensors are missing")
        return tensors

    def _write_tensors(
        self, writer: gguf.GGUFWriter, tensors: dict[str, StoredTensor], report: Callable[[float], None]
    ) -> None:
        for name, tensor in tensors.items():
            kind = _kind_for(tensor)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), raw_dtype=kind)
        stretches = self._llama3_stretches() if self._rope_kind == "llama3" else None
        if stretches is not None:
            writer.add_tensor_info("rope_freqs.weight", stretches.shape, stretches.dtype, stretches.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(math.prod(tensor.shape) for tensor in tensors.values())
        for name, tensor in tensors.items():
            report(done / total)
            writer.write_tensor_data(np.concatenate(list(self._quantised(name, tensor))))
            done += math.prod(tensor.shape)
        if stretches is not None:
            writer.write_tensor_data(stretches)

    def _quantised(self, name: str, tensor: StoredTensor) -> Iterator[NDArray[Any]]:
        head = self._head_length
        rows = max(CHUNK_VALUES // math.prod(tensor.shape[1:]) // head, 1) * head
        for first_row in range(0, tensor.shape[0], rows):
            values = tensor.read(first_row, rows)
            if ".attn_q." in name or ".attn_k." in name:
                # Transformers rotates row i of a head with row i + head/2; llama.cpp rotates neighbours.
                halves = values.reshape(-1, 2, head // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            yield gguf.quantize(values, _kind_for(tensor))

    def _llama3_stretches(self) -> NDArray[np.float32]:
        """What each rotary frequency is divided by: from 1 for the fast to `factor` for the slow."""
        frequencies = self._rope_base ** -(np.arange(0, self._head_length, 2) / self._head_length)
        turns = frequencies * self._rope.get("original_max_position_embeddings", 8192) / (2 * math.pi)
        low, high = self._rope.get("low_freq_factor", 1), self._rope.get("high_freq_factor", 4)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / self._rope.get("factor", 8)), np.float32)


def _kind_for(tensor: StoredTensor) -> Kind:
    if len(tensor.shape) == 1:
        return Kind.F32
    return Kind.Q8_0 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Kind.Q8_0][0] == 0 else Kind.F16

"""Estimates a runner's memory from the GGUF header, and picks the options that memory decides."""

import re
from dataclasses import dataclass

import msgspec

from slotwise.limits import GIB, MIB
from slotwise.runners.models.header import LongArray
from slotwise.runners.models.weights import Weights
from slotwise.runners.plan import RAM, RUNNERS, Need, Placement, gpus_of, place
from slotwise.runners.settings import ModelSettings, RunnerSettings
from slotwise.runners.system import SystemInfo
from slotwise.units import Bytes

RAM_SHARE = 0.9
GPU_MARGIN_BYTES = 512 * MIB
PROCESS_BYTES = 40 * MIB
VOCABULARY_BYTES_PER_TOKEN = 500
GPU_CONTEXT_BYTES = 550 * MIB  # The CUDA context and the libraries' workspaces, on each device
GPU_HOST_BYTES = 400 * MIB

DEFAULT_CONTEXT = 4096
LARGEST_DEFAULT_CONTEXT = 32768
DEFAULT_CONTEXT_SHARE = 0.5  # More context is taken only while the model stays within this share of memory.
MICRO_BATCH = 512
PROMPT_CACHE_SHARE = 0.1
LARGEST_PROMPT_CACHE_BYTES = 8 * GIB
MAX_LAYERS = 4096

_BYTES_PER_32_VALUES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}
# Of so many layers all but the last see a sliding window only. These files do not say so themselves.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
_LAYER = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True, slots=True)
class Estimate:
    weights_bytes: int
    kv_cache_bytes: int
    overhead_bytes: int
    need: Need
    """With the prompt cache, a ceiling that fills with use but is set aside from the start."""

    @property
    def loaded_bytes(self) -> int:
        """What the runner holds once it has loaded and answered, on all devices together."""
        return self.weights_bytes + self.kv_cache_bytes + self.overhead_bytes


def describe_machine(system: SystemInfo, settings: RunnerSettings) -> Placement:
    """`memory_budget` bounds the GPUs together where there are any, and otherwise RAM."""
    gpus = {gpu.uuid: max(gpu.free_memory_bytes - GPU_MARGIN_BYTES, 0) for gpu in system.gpus}
    ram_bytes = int(system.total_memory * RAM_SHARE)
    if (budget := settings.memory_budget) is not None:
        if not gpus:
            ram_bytes = budget
        elif budget < (total := sum(gpus.values())):
            gpus = {uuid: size * budget // total for uuid, size in gpus.items()}
    return {RAM: ram_bytes, **gpus} | ({RUNNERS: settings.max_loaded} if settings.max_loaded else {})


def fit(weights: Weights, settings: ModelSettings, machine: Placement) -> tuple[ModelSettings, Estimate]:
    """Fills in the context, the prompt cache and the GPU layers, for a machine that is otherwise empty."""
    replace = msgspec.structs.replace
    gpu_room = sum(machine[gpu] for gpu in gpus_of(machine)) if settings.gpu_layers != 0 else 0
    if settings.num_ctx is None:
        trained = max(weights.trained_context or DEFAULT_CONTEXT, 16)
        context = min(DEFAULT_CONTEXT, trained)
        while context < min(trained, LARGEST_DEFAULT_CONTEXT) and not _pools(settings):
            larger = replace(settings, num_ctx=min(2 * context, trained))
            if estimate(weights, larger).loaded_bytes > DEFAULT_CONTEXT_SHARE * (gpu_room or machine[RAM]):
                break
            context = min(2 * context, trained)
        settings = replace(settings, num_ctx=context)
    if settings.prompt_cache is None:
        bare = estimate(weights, settings)
        spare_bytes = machine[RAM] - (0 if gpu_room else bare.loaded_bytes)
        cache_bytes = min(
            2 * bare.kv_cache_bytes, PROMPT_CACHE_SHARE * spare_bytes, LARGEST_PROMPT_CACHE_BYTES
        )
        unused = _pools(settings) or settings.backend == "ollama"
        settings = replace(settings, prompt_cache=Bytes(0 if unused else max(cache_bytes, 0) // MIB * MIB))
    if not gpu_room:
        return settings, estimate(weights, settings)
    everything = layer_count(weights) + 1
    if settings.gpu_layers is None:
        gpus_alone = {**machine, RAM: 1 << 62}
        fitting = (
            n for n in range(everything, 0, -1) if place(estimate(weights, settings, n).need, gpus_alone, {})
        )
        settings = replace(settings, gpu_layers=next(fitting, 0))
    elif not 0 <= settings.gpu_layers <= everything:
        settings = replace(settings, gpu_layers=everything)
    return settings, estimate(weights, settings, settings.gpu_layers or 0)


def layer_count(weights: Weights) -> int:
    return min(weights.number("block_count"), MAX_LAYERS)


def estimate(weights: Weights, settings: ModelSettings, gpu_layers: int = 0) -> Estimate:
    """llama.cpp offloads the output layer first, then blocks from the last. Embeddings stay in RAM."""
    layers = layer_count(weights)
    kv_cache = _kv_cache_by_layer(weights, settings, layers)
    projector_bytes = weights.projector.size_bytes if weights.projector else 0
    weights_bytes = weights.size_bytes + projector_bytes
    tokens = weights.metadata.get("tokenizer.ggml.tokens")
    vocabulary = tokens.length if isinstance(tokens, LongArray) else weights.number("vocab_size")
    activations, logits = _compute_buffers(weights, settings, vocabulary)
    # Logits have room for a whole batch, but the host only pays for the few rows that are written.
    overhead_bytes = PROCESS_BYTES + vocabulary * VOCABULARY_BYTES_PER_TOKEN + activations
    gpu_bytes = per_gpu_bytes = 0
    if gpu_layers:
        first = layers - (gpu_layers - 1)
        sizes = {tensor.name: tensor.size_bytes for tensor in weights.tensors}
        offloaded = sum(
            size for name, size in sizes.items() if (m := _LAYER.match(name)) and int(m[1]) >= first
        )
        tied_bytes = 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)
        output_bytes = sizes.get("output.weight", tied_bytes)
        gpu_bytes = offloaded + output_bytes + sum(kv_cache[first:]) + projector_bytes + logits
        per_gpu_bytes = GPU_CONTEXT_BYTES + activations
        weights_bytes += tied_bytes
        overhead_bytes += GPU_HOST_BYTES + logits + per_gpu_bytes
    ram_bytes = weights_bytes + sum(kv_cache) + overhead_bytes - gpu_bytes - per_gpu_bytes
    cache_bytes = settings.prompt_cache or 0
    if settings.memory is None:
        need = Need(ram_bytes=ram_bytes + cache_bytes, gpu_bytes=gpu_bytes, per_gpu_bytes=per_gpu_bytes)
    else:
        need = Need(gpu_bytes=settings.memory) if gpu_layers else Need(ram_bytes=settings.memory)
    return Estimate(weights_bytes, sum(kv_cache), overhead_bytes, need)


def _pools(settings: ModelSettings) -> bool:
    return bool(settings.embeddings or settings.reranking)


def _kv_cache_by_layer(weights: Weights, settings: ModelSettings, layers: int) -> list[int]:
    if weights.metadata.get(f"{weights.architecture}.attention.causal") is False:
        return [0] * layers
    heads = weights.number("attention.head_count")
    head_length = weights.number("embedding_length") // max(heads, 1)
    width = weights.number("attention.key_length", head_length)
    if not weights.number("attention.kv_lora_rank"):  # Latent attention keeps one vector for both.
        width += weights.number("attention.value_length", head_length)

    context = _padded(settings.num_ctx or DEFAULT_CONTEXT)
    window = min(_padded(weights.number("attention.sliding_window", context) + MICRO_BATCH), context)
    pattern = weights.per_layer(
        "attention.sliding_window_pattern", 1, _WINDOW_PERIODS.get(weights.architecture, 1)
    )
    attention_every = weights.number("full_attention_interval", 1)
    state_bytes = 4 * weights.number("ssm.inner_size") * weights.number("ssm.state_size")

    sizes = []
    for layer, kv_heads in enumerate(weights.per_layer("attention.head_count_kv", layers, heads)[:layers]):
        windowed = pattern[layer] if len(pattern) == layers > 1 else (layer + 1) % max(pattern[0], 1)
        if kv_heads and (layer + 1) % attention_every == 0:
            values = (window if windowed else context) * kv_heads * width
            sizes.append(settings.parallel * values * _BYTES_PER_32_VALUES[settings.kv_cache_type] // 32)
        else:
            sizes.append(settings.parallel * state_bytes)
    return sizes


def _compute_buffers(weights: Weights, settings: ModelSettings, vocabulary: int) -> tuple[int, int]:
    """Bytes for the activations of one micro-batch, and for its logits."""
    context = settings.num_ctx or DEFAULT_CONTEXT
    tokens = (
        (settings.batch_size or context)
        if _pools(settings)
        else min(settings.batch_size or MICRO_BATCH, MICRO_BATCH)
    )
    values = 4 * weights.number("embedding_length") + 3 * weights.number("feed_forward_length") + context
    if settings.flash_attention is False:
        values += context * weights.number("attention.head_count")
    return 4 * tokens * values, 0 if _pools(settings) else 4 * tokens * vocabulary


def _padded(tokens: int) -> int:
    return tokens + -tokens % 256

"""A run's memory on each GPU, part by part."""

import sys
from bisect import bisect
from dataclasses import dataclass
from typing import Any

from fp8lora.grpo.config import GRPOConfig
from fp8lora.memory.layers import Layer, drafter_like, layers_of, streams_of
from fp8lora.memory.outline import Outline
from fp8lora.memory.resident import resident
from fp8lora.memory.update import Rows, Update
from fp8lora.rollout.vllm.engine import cache as kv
from fp8lora.rollout.vllm.planned.exactness import why_never_exact
from fp8lora.training.model import context_length, language_model

ASSUMED_PROMPT = 512  # tokens
USABLE_SHARE = 0.95  # of a GPU. The driver and the allocator's gaps take the rest.
_BLOCK = 16  # tokens, as vLLM chooses


@dataclass(frozen=True)
class Forecast:
    """Bytes on one GPU, which has `capacity`."""

    capacity: int
    rows: Rows
    weights: int
    adapter: int  # with the sampler's copy
    optimizer: int
    drafter: int
    cache: int
    cached_rows: int  # of a step's, at their longest
    update: int  # at the least
    needed: int  # the least that the run can do with
    peak: int  # `auto` takes more where there is room, to recompute less

    @property
    def shortfall(self) -> float:
        """vLLM does not start with a cache that holds no whole sequence."""
        excess = max(0, self.needed - USABLE_SHARE * self.capacity)
        return excess + (0 if self.cached_rows else self.cache)

    @property
    def fits(self) -> bool:
        return self.shortfall == 0


def forecast(outline: Outline, args: Any, gpus: int, capacity: int) -> Forecast:
    """`args` is a trainer's config."""
    rows = _rows(outline, args)
    layers = layers_of(outline, rows.length)
    weights, adapter, optimizer, gradients = resident(outline, args, gpus)
    slices = gpus if getattr(args, "fsdp", False) else 1
    drafter, cache, cached_rows, sampling = 0, 0, rows.sequences, 0
    kinds, model = [layer.cache for layer in layers if layer.cache], language_model(outline.model)
    uses_vllm = isinstance(args, GRPOConfig) and args.use_vllm is not False
    if uses_vllm:
        adapter += sum(layer.packed_adapter for layer in layers) // outline.ranks
        can_draft = outline.ranks == streams_of(model) == 1 and not why_never_exact(model)
        if args.speculation == "auto" and can_draft:
            drafter, keys = drafter_like(
                layers, model, kv.batched_tokens(rows.length, rows.sequences)
            )
            kinds.append(keys)
    if isinstance(args, GRPOConfig):
        cache, cached_rows = _cache(kinds, args, rows, capacity - weights - adapter, capacity)
        widest = max(layer.passing for layer in layers)
        sampling = cache + 2 * widest * kv.batched_tokens(rows.length, rows.sequences)
    lasting = weights + adapter + optimizer + drafter

    passes = Update(outline, layers, args, rows, capacity - weights)
    # Ranks add up a second copy of the gradients, and sliced weights have no fused AdamW.
    stepping = gradients * (2 if gpus > outline.ranks else 1)
    update = passes.with_checkpointing(bool(args.gradient_checkpointing), slices)
    update = max(stepping, update + (_gathered(outline, layers) if slices > 1 else 0))
    needed = peak = lasting + max(sampling, update)
    if args.gradient_checkpointing == "auto" and slices == outline.ranks == 1:
        counted = cache if uses_vllm else 0  # torch counts it even while it is unmapped.
        taken, keeps_cache = passes.in_room(capacity - lasting - counted)
        peak = max(needed, lasting + taken + (counted if keeps_cache else 0))
    parts = weights, adapter, optimizer, drafter, cache, cached_rows, update
    return Forecast(capacity, rows, *parts, needed, peak)


def _rows(outline: Outline, args: Any) -> Rows:
    context = context_length(language_model(outline.model))
    is_grpo = isinstance(args, GRPOConfig)
    name = "max_completion_length" if is_grpo else "max_length"
    if not (wanted := getattr(args, name) or context):
        raise ValueError(f"the model states no context length, so set {name}")
    context = context or sys.maxsize
    if not is_grpo:
        return Rows(args.sequences_per_rank, 1, 0, min(wanted, context))
    prompt = min(args.max_prompt_length or min(ASSUMED_PROMPT, context // 2), context - 1)
    return Rows(
        args.sequences_per_rank, args.num_generations, prompt, min(wanted, context - prompt)
    )


def _cache(
    kinds: list[kv.Keys | kv.State], args: GRPOConfig, rows: Rows, free: int, capacity: int
) -> tuple[int, int]:
    """Its bytes, which are those of one row at least, and the rows that fit in the sampler's."""
    if not kinds:
        return 0, rows.sequences

    def bytes_for(count: int) -> int:
        step_tokens = 2 * kv.batched_tokens(rows.length, count)
        return kv.cache_bytes(kinds, rows.length, count, step_tokens, _BLOCK)

    size = bytes_for(rows.sequences)
    if args.use_vllm is not False:
        size = min(size, kv.cache_budget(free, capacity, args.vllm_gpu_memory_utilization))
        size = (args.vllm_engine_kwargs or {}).get("kv_cache_memory_bytes") or size
    return max(size, bytes_for(1)), bisect(range(1, rows.sequences + 1), size, key=bytes_for)


def _gathered(outline: Outline, layers: list[Layer]) -> int:
    """FSDP holds the embeddings and the head whole, and two layers, each with any gradients."""

    def whole(module: Any) -> int:
        return sum(outline.bytes_of(w) * (1 + w.requires_grad) for w in module.parameters())

    each = [whole(layer.module) for layer in layers]
    return whole(outline.model) - sum(each) + 2 * max(each)

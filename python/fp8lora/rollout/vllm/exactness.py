"""When the sampler can be the trainer's own forward. Nothing here imports vLLM."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8lora.interop.lora import active_adapters
from fp8lora.interop.modules import ReplacedForward, hooks, is_observed
from fp8lora.models import FAMILIES
from fp8lora.nn.decoder import FusedLayer
from fp8lora.nn.norm import is_frozen_norm
from fp8lora.ops import attention, backend, flash, gemm
from fp8lora.runtime.head import is_plain_frozen
from fp8lora.runtime.plan import Plan
from fp8lora.tensor import FP8Tensor

# These change every position's angles once a sequence passes some length.
_ROPE_BY_LENGTH = ("dynamic", "longrope")


def plans_of(model: Any) -> list[Any]:
    """Of a transformers model: each layer's plan, or why it has none."""
    return [
        layer.plan()
        if isinstance(layer, FusedLayer) and not is_observed(layer)
        else "it is not FP8, or has a hook"
        for layer in model.base_model.layers
    ]


def activations_of(model: nn.Module) -> set[str]:
    return {weight.activations for weight in model.parameters() if isinstance(weight, FP8Tensor)}


def why_not_planned(model: Any) -> str | None:
    """Why vLLM has to run its own model class. `model` is one that it can sample from."""
    family = FAMILIES.get(model.config.model_type)
    if family is None or family.layer is None:
        return f"the decoder layers of {model.config.model_type} models are not fused"
    plans = plans_of(model)
    if reason := next((plan for plan in plans if not isinstance(plan, Plan)), None):
        return f"a decoder layer is unfused, because {reason}"
    if any(plan.window and plan.window(plan.attention) for plan in plans):
        return "it has a sliding window, whose result depends on how a sequence is cut into steps"
    if (rope := model.base_model.rotary_emb.rope_type) in _ROPE_BY_LENGTH:
        return f"its {rope} rotary embedding depends on the longest sequence in a batch"
    embeddings, norm = (
        model.get_input_embeddings(),
        FAMILIES[model.config.model_type].stock_final_norm(model),
    )
    is_plain = {
        "embedding": type(embeddings) is nn.Embedding and not is_observed(embeddings),
        "last norm": norm is not None and _is_fused_norm(norm),
        "head": is_plain_frozen(model.get_output_embeddings()),
    }
    if part := next((name for name, plain in is_plain.items() if not plain), None):
        return f"its {part} has an adapter or a hook, or is not the stock module"
    return None


def why_inexact(model: Any) -> str | None:
    """Why vLLM's logits cannot be the trainer's, bit for bit."""
    return why_not_planned(model) or next(_batch_dependent_parts(model), None)


def _is_fused_norm(norm: Any) -> bool:
    return isinstance(norm.forward, ReplacedForward) and not hooks(norm) and is_frozen_norm(norm)


def _batch_dependent_parts(model: Any) -> Iterator[str]:
    plans = plans_of(model)
    adapters = [
        a for plan in plans for gemm in plan.gemms for layer in gemm for a in active_adapters(layer)
    ]
    if model.config.attention_dropout or any(getattr(a.dropout, "p", 0) for a in adapters):
        yield "training uses dropout, and sampling does not"
    if not backend.has_kernels(model.device):
        yield "the portable path was chosen" if backend.is_portable() else "it needs a Hopper GPU"
    head_dim, sizes = plans[0].attention.head_dim, flash.FLASH3_FEWEST_QUERIES
    if head_dim not in sizes:
        yield f"its heads have {head_dim} dimensions, not {' or '.join(map(str, sizes))}"
    if not attention.is_batch_invariant(
        torch.empty(0, dtype=model.dtype, device=model.device), head_dim
    ):
        yield "vLLM's FlashAttention 3 does not load"
    for w in model.parameters():
        if isinstance(w, FP8Tensor) and not gemm.has_kernel(
            w.qdata, w.block_size, w.activations == "fp8", backward=False
        ):
            yield f"no kernel takes its blocks of {w.block_size[0]} x {w.block_size[1]}"

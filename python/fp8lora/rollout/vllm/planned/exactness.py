"""When the sampler can be the trainer's own forward. Nothing here imports vLLM."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8lora.interop.attention import rotary_by_length
from fp8lora.interop.lora import active_adapters
from fp8lora.interop.modules import ReplacedForward, hooks, is_observed
from fp8lora.models import Family, text_family
from fp8lora.models.family import modules_of
from fp8lora.nn.decoder import FusedLayer, last_gate_of, layer_inputs_of
from fp8lora.nn.norm import is_frozen_norm
from fp8lora.ops import backend
from fp8lora.ops.elementwise.rotary import WIDEST_HEAD
from fp8lora.ops.gemm import dense
from fp8lora.runtime.mixers.attention import AttentionMixer
from fp8lora.runtime.mixers.delta_net import DeltaNetMixer
from fp8lora.runtime.scoring.head import is_plain_frozen
from fp8lora.tensor import FP8Stack, FP8Tensor


def plans_of(model: Any) -> list[Any]:
    """Of a transformers model: each layer's plan, or why it has none."""
    return [
        layer.plan()
        if isinstance(layer, FusedLayer) and not is_observed(layer)
        else "it is not FP8, or has a hook"
        for layer in model.get_decoder().layers
    ]


def activations_of(model: nn.Module) -> set[str]:
    return {weight.activations for weight in model.parameters() if isinstance(weight, FP8Tensor)}


def why_not_planned(model: Any) -> str | None:
    """Why vLLM has to run its own model class. `model` is one that it can sample from."""
    family, decoder = text_family(model), model.get_decoder()
    if family is None or not family.defines(type(decoder), family.decoder):
        return f"the layers of a {type(decoder).__name__} are not fused"
    if reason := family.obstacle(decoder.config):
        return reason
    plans = plans_of(model)
    if reason := next((plan for plan in plans if isinstance(plan, str)), None):
        return f"a decoder layer is unfused, because {reason}"
    nets = [plan.mixer for plan in plans if isinstance(plan.mixer, DeltaNetMixer)]
    if reason := next(filter(None, (net.why_no_pages() for net in nets)), None):
        return reason
    if len(nets) == len(plans):
        return "it has no attention, from which vLLM takes the size of its pages"
    indexed = modules_of(family.indexed_attention, decoder)
    if any(own.indexer.index_head_dim not in range(8, own.head_dim + 1, 8) for own in indexed):
        return "its indexer's heads are wider than its attention's, or no multiple of 8"
    if isinstance(inputs := layer_inputs_of(decoder, family), str):
        return f"its inputs for each layer are unfused, because {inputs}"
    if kind := rotary_by_length(model):
        return f"its {kind} rotary embedding depends on the longest sequence in a batch"
    embeddings = model.get_input_embeddings()
    is_stock = type(embeddings) is nn.Embedding or family.defines(
        type(embeddings), family.embedding
    )
    is_plain = {
        "embedding": is_stock and not is_observed(embeddings),
        "last norm": _has_fused_end(decoder, family),
        "head": is_plain_frozen(model.get_output_embeddings()),
    }
    if part := next((name for name, plain in is_plain.items() if not plain), None):
        return f"its {part} has an adapter or a hook, or is not the stock module"
    return None


def why_never_exact(model: Any) -> str | None:
    """Why vLLM's logits cannot be the trainer's, bit for bit, on any device."""
    return why_not_planned(model) or next(_inexact_parts(model), None)


def why_inexact(model: Any, device: torch.device | None = None) -> str | None:
    """The same, or why they cannot be on `device`, by default the model's."""
    return why_never_exact(model) or next(_missing_kernels(model, device or model.device), None)


def _has_fused_end(decoder: Any, family: Family) -> bool:
    if last := family.stock_last_gate(decoder):
        fits = not isinstance(last_gate_of(last, family), str)
    else:
        fits = family.stock_final_norm(decoder) is not None and is_frozen_norm(last := decoder.norm)
    return fits and isinstance(last.forward, ReplacedForward) and not hooks(last)


def _inexact_parts(model: Any) -> Iterator[str]:
    plans = plans_of(model)
    adapters = [
        a for plan in plans for gemm in plan.gemms for layer in gemm for a in active_adapters(layer)
    ]
    dropouts = [a.dropout for a in adapters] + [*model.get_decoder().layers[0].children()]
    mixers = [plan.mixer for plan in plans if isinstance(plan.mixer, AttentionMixer)]
    if mixers[0].module.attention_dropout or any(getattr(module, "p", 0) for module in dropouts):
        yield "training uses dropout, and sampling does not"
    for dim in (mixer.head_dim for mixer in mixers):
        if dim % 8 or dim > WIDEST_HEAD:
            yield f"its heads have {dim} dimensions, not a multiple of 8 up to {WIDEST_HEAD}"


def _missing_kernels(model: Any, device: torch.device) -> Iterator[str]:
    if not backend.has_kernels(device):
        yield "it needs the kernels for a Hopper GPU"
    if model.dtype != torch.bfloat16:
        yield f"the kernels need bfloat16, and it is {model.dtype}"
    for weight in model.parameters():
        w = weight.expert(0) if isinstance(weight, FP8Stack) else weight
        if isinstance(w, FP8Tensor) and not dense.fits_kernel(
            w.qdata, w.block_size, w.activations == "fp8", backward=False
        ):
            yield f"no kernel takes its blocks of {w.block_size[0]} x {w.block_size[1]}"

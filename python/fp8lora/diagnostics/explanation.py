"""`explain`: whether a model is on the fast path, and why not."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fp8lora.guards.device import host_tables
from fp8lora.interop.delta_rule import fla_rule, why_borrowed
from fp8lora.interop.experts import has_fp8_experts, why_not_fused
from fp8lora.models import text_family
from fp8lora.models.selection import layers_in, unquantized_experts
from fp8lora.nn.decoder import FusedLayer
from fp8lora.ops import backend
from fp8lora.ops.attention import causal
from fp8lora.ops.gemm import dense
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.rollout.vllm.planned.exactness import why_inexact
from fp8lora.rollout.vllm.support import why_not_mirrored, why_unusable
from fp8lora.runtime.scoring.packing import why_not_packable
from fp8lora.tensor import FP8Stack, FP8Tensor
from fp8lora.training.model import language_model


@dataclass(frozen=True)
class Report:
    """What `explain` found.

    Attributes:
        fp8_share: of the parameters that go to its device, from 0 to 1.
        fused: whether every decoder layer runs fused, in the model's present mode.
        packed: whether fp8lora's trainers put its sequences in one row, with no padding.
        exact: whether the sampler's log-probs are the trainer's, bit for bit.
        sampler: what `GRPOTrainer` would choose, "vllm" or "transformers".
        reasons: why anything is slower or less exact than it could be.
    """

    fp8_share: float
    fused: bool
    packed: bool
    exact: bool
    sampler: str
    reasons: list[str]

    def __str__(self) -> str:
        flags = {"fused": self.fused, "packed": self.packed, "exact": self.exact}
        answers = ", ".join(f"{name}: {'yes' if flag else 'no'}" for name, flag in flags.items())
        summary = f"FP8: {self.fp8_share:.0%} of the parameters, {answers}, sampler: {self.sampler}"
        return "\n".join([summary, *(f"- {reason}" for reason in self.reasons)])


def explain(model: Any, device: torch.device | None = None) -> Report:
    """Inspects a transformers model, and runs nothing. A bare FP8 base is judged as frozen.

    `device` is where it will run, if it is not there yet.
    """
    inner = language_model(model)
    if not hasattr(getattr(inner, "config", None), "model_type"):
        raise TypeError(f"explain takes a transformers or PEFT model, got {type(model).__name__}")
    device = device or inner.device
    weights = [weight for weight in inner.parameters() if isinstance(weight, FP8Tensor)]
    if not weights or any(isinstance(module, BaseTunerLayer) for module in inner.modules()):
        return _report(model, weights, device)
    trainable = [weight for weight in inner.parameters() if weight.requires_grad]
    try:
        report = _report(model.requires_grad_(False), weights, device)
    finally:
        for weight in trainable:
            weight.requires_grad_()
    report.reasons.append(
        "With no adapter yet, the layers are judged as frozen, as one leaves them."
    )
    return report


def _report(model: Any, weights: list[FP8Tensor], device: torch.device) -> Report:
    inner = language_model(model)
    on_host = sum(table.weight.numel() for table in host_tables(inner))
    share = sum(w.numel() for w in weights) / (sum(p.numel() for p in inner.parameters()) - on_host)
    unfused = _why_unfused(inner, has_fp8=bool(weights))
    if weights:
        unfused += _why_experts_are_unfused(inner)
    unpacked, no_vllm = why_not_packable(inner), _why_not_vllm(model, device)

    reasons = [*_why_slow_kernels(inner, weights, device), *unfused]
    if unpacked:
        reasons.append(f"Training pads its batches: {unpacked}.")
    if no_vllm:
        reasons.append(f"GRPO samples with transformers, which is slower than vLLM: {no_vllm}.")
    inexact = "only vLLM can be" if no_vllm else why_inexact(inner, device)
    if inexact:
        reasons.append(
            f"The sampler is not exact: {inexact}. GRPO measures the gap and corrects for it; "
            "activations='bf16' narrows it. speculation='auto' then makes no drafts."
        )
    sampler = "transformers" if no_vllm else "vllm"
    return Report(share, not unfused, not unpacked, not inexact, sampler, reasons)


def _why_unfused(model: Any, *, has_fp8: bool) -> list[str]:
    if not has_fp8:
        return ["No layer is FP8, so none is fused: load the model with fp8lora.from_pretrained."]
    family, layers = text_family(model), layers_in(model.get_decoder()).values()
    # An undeclared family may be made of a declared one's layers, as InternLM3 is of Llama's.
    if not ((family and family.layer) or any(isinstance(each, FusedLayer) for each in layers)):
        kind = model.config.get_text_config().model_type
        return [f"Decoder layers are fused for the families in docs/models.md, and not for {kind}."]
    if model.config.output_attentions:
        return ["The decoder layers run unfused because the config sets output_attentions."]
    shortfalls = Counter(filter(None, (_shortfall(layer, model) for layer in layers)))
    return [f"In {n} of {len(layers)} decoder layers, {what}." for what, n in shortfalls.items()]


def _why_experts_are_unfused(model: Any) -> list[str]:
    changes = {why_not_fused(module) for module in model.modules() if has_fp8_experts(module)}
    reasons = [f"Experts are dequantized at every call, because {c}." for c in changes if c]
    return [*sorted(reasons), *filter(None, [unquantized_experts(model)])]


def _shortfall(layer: Any, model: Any) -> str | None:
    if obstacle := _obstacle(layer, model):
        return f"the layer runs unfused because {obstacle}"
    return layer.plan().mixer.shortfall


def _obstacle(layer: Any, model: Any) -> str | None:
    if not isinstance(layer, FusedLayer):
        return (
            f"it is not transformers' own {type(layer).__name__}, or did not go through "
            "fp8lora.from_pretrained or quantize_model"
        )
    if "forward" in vars(layer):
        return "its forward has been replaced"
    plan = layer.plan()
    if isinstance(plan, str):
        return plan
    embeddings = model.get_input_embeddings().weight
    if embeddings.is_meta:  # torch has no autocast there to ask.
        return None
    return plan.why_not(embeddings.new_empty(1, 1, len(plan.like)))


def _why_slow_kernels(model: Any, weights: list[FP8Tensor], device: torch.device) -> list[str]:
    if backend.is_portable(device):
        return ["The portable path runs torch's kernels, which are slower than ours for Hopper."]
    if not backend.has_kernels(device):
        return [f"The kernels need a Hopper GPU, so on {device} plain PyTorch runs instead."]
    reasons = []
    matrices = [w.expert(0) if isinstance(w, FP8Stack) else w for w in weights]
    general = {
        f"{w.shape[0]} x {w.shape[1]} in blocks of {w.block_size[0]} x {w.block_size[1]}"
        for w in matrices
        if not dense.fits_kernel(w.qdata, w.block_size, w.activations == "fp8", backward=False)
        or not dense.fits_kernel(w.qdata, w.block_size, w.backward == "fp8", backward=True)
    }
    if general:
        reasons.append(f"No kernel takes these weights: {', '.join(sorted(general))}.")
    family = text_family(model)
    if family and any(map(why_borrowed, family.delta_nets(model))) and fla_rule() is None:
        reasons.append("Delta nets are far faster with their kernels: pip install 'fp8lora[fla]'.")
    layers = model.get_decoder().modules()
    sizes = {causal.padded_dim(m.head_dim) for m in layers if hasattr(m, "head_dim")}
    if model.dtype != torch.bfloat16 or sizes.difference(causal.KERNEL_HEAD_DIMS):
        reasons.append("Attention takes torch's slower kernels: ours need bf16 heads up to 512.")
    elif max(sizes, default=0) > causal.WIDEST_SUMS:
        reasons.append("Attention's backward takes torch's slower kernel for heads past 256.")
    return reasons


def _why_not_vllm(model: Any, device: torch.device) -> str | None:
    if (getattr(model, "fp8lora_rollout_options", None) or {}).get("fast_inference") is False:
        return "the model was loaded with fast_inference=False"
    return why_unusable(model, device) or _why_no_class(language_model(model))


def _why_no_class(base: Any) -> str | None:
    """What the sampler's start would refuse as `CannotServe`."""
    family = text_family(base)
    if (family and family.layer) or not (reason := why_not_mirrored(base)):
        return None
    if family or any(map(has_fp8_experts, base.modules())):
        return f"its family is not fused, and {reason}"
    with isolated(torch.device("cpu")):
        from vllm import ModelRegistry

    kind = base.config.get_text_config().model_type
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) in ModelRegistry.get_supported_archs():
        return None
    return f"vLLM has no class of its own for this {kind} model, and {reason}"

"""Copies, casts and moves between devices, none of which changes the FP8 bytes or the scales."""

from typing import Any, NoReturn

import torch

from fp8lora.tensor.core import LOGICAL_DTYPES, FP8Tensor, handles, unsupported

aten = torch.ops.aten


@handles(aten.clone.default)
def _clone(weight: FP8Tensor, **options: Any) -> FP8Tensor:
    return weight._with(weight.qdata.clone(**options), weight.scale.clone(**options))


@handles(aten._to_copy.default)
def _to_copy(weight: FP8Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> FP8Tensor:
    if dtype is not None and dtype not in LOGICAL_DTYPES:
        raise unsupported(f".to({dtype})", " (its bytes are in .qdata)")
    recast = dtype not in (None, weight.dtype)
    if recast and options.get("device") in (None, weight.device) and weight.is_contiguous():
        # Sharing the bytes keeps packed projections packed, and a sampler's aliases alive.
        return weight._with(weight.qdata.detach(), weight.scale.detach(), dtype)
    qdata, scale = (aten._to_copy(part, **options) for part in (weight.qdata, weight.scale))
    return weight._with(qdata, scale, dtype)


@handles(aten.empty_like.default)
def _empty_like(weight: FP8Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Serves `Module.to_empty`."""
    if dtype not in (None, weight.dtype):
        return torch.empty_like(weight.qdata, dtype=dtype, **options)
    qdata, scale = (torch.empty_like(part, **options) for part in (weight.qdata, weight.scale))
    return weight._with(qdata, scale)


@handles(aten.copy_.default)
def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Serves `load_state_dict`, between any mix of FP8 and ordinary weights."""
    if not isinstance(target, FP8Tensor):
        assert isinstance(source, FP8Tensor)
        return target.copy_(source.dequantize(target.dtype), non_blocking)
    if source.shape != target.shape:
        raise ValueError(f"cannot copy shape {tuple(source.shape)} to {tuple(target.shape)}")
    target._assign(source, non_blocking)
    return target


@handles(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(weight: FP8Tensor, value: torch.Tensor) -> None:
    if not isinstance(value, FP8Tensor):
        raise TypeError(
            f"an FP8Tensor's .data must be an FP8Tensor, got a {value.dtype} tensor: call "
            "fp8lora.quantize() on it, or fp8lora.save_merged() to merge an adapter"
        )
    weight.data = value
    weight.__dict__.update(value._settings(), qdata=value.qdata, scale=value.scale)


@handles(torch.Tensor.numpy)
def _numpy(weight: FP8Tensor, **options: Any) -> Any:
    """A copy of the values. TRL hashes a model this way to cache its reference log-probs."""
    return weight.dequantize().numpy(**options)


@handles(torch.Tensor.storage)
def _storage(weight: FP8Tensor) -> NoReturn:
    """safetensors asks for it, and would take a `NotImplementedError` to mean a meta tensor."""
    raise TypeError(
        "an FP8Tensor has no single storage, so safetensors cannot save it. Write a model with "
        "fp8lora.save_merged(model, path), or its adapter with save_pretrained"
    )


@handles(aten.is_pinned.default)
def _is_pinned(weight: FP8Tensor, device: Any = None) -> bool:
    return weight.qdata.is_pinned()


@handles(aten._pin_memory.default)
def _pin_memory(weight: FP8Tensor, device: Any = None) -> FP8Tensor:
    return weight._with(weight.qdata.pin_memory(), weight.scale.pin_memory())

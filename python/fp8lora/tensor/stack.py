"""`FP8Stack`: one frozen matrix for each expert, as a single parameter."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fp8lora.ops import checks
from fp8lora.tensor.core import FP8Tensor, unsupported
from fp8lora.tensor.quantization import quantize

aten = torch.ops.aten

_AS_FOR_A_MATRIX = {
    *(aten.detach.default, aten.alias.default, aten.as_strided.default, aten.clone.default),
    *(aten._to_copy.default, aten.copy_.default, aten.empty_like.default),
    *(aten.is_pinned.default, aten._pin_memory.default),
    *(aten.slice.Tensor, aten.split.Tensor, aten.transpose.int, aten.view.default),
    *(aten.new_zeros.default, aten.new_empty.default),
}


class FP8Stack(FP8Tensor):
    """`qdata [E, N, K]`, with a grid of scales for each expert. `stack[e]` is an `FP8Tensor`.

    It can be copied, moved and cut, and has no arithmetic: `nn/experts.py` multiplies by it.
    """

    @staticmethod
    def _checked_scale(qdata: Tensor, scale: Tensor, block_size: Sequence[int]) -> Tensor:
        checks.check_stack(qdata, scale, block_size)
        return scale

    @classmethod
    def join(cls, experts: Iterable[Sequence[FP8Tensor]], count: int) -> Self:
        """Each expert is one or more matrices, one below another. No FP8 byte changes."""
        for index, parts in enumerate(experts):
            if index == 0:
                first, rows = parts[0], sum(part.shape[0] for part in parts)
                (n, k), (bn, bk) = first.shape, first.block_size
                block = bn if len(parts) == 1 else math.gcd(n, bn), bk
                qdata = first.qdata.new_empty(count, rows, k)
                scale = first.scale.new_empty(count, *checks.scale_grid((rows, k), block))
                grid_rows = torch.arange(0, n, block[0], device=scale.device) // bn
            if any(part.block_size != first.block_size for part in parts):
                raise ValueError(
                    f"expert {index} is not in blocks of {first.block_size} throughout"
                )
            torch.cat([part.qdata for part in parts], out=qdata[index])
            torch.cat([part.scale[grid_rows] for part in parts], out=scale[index])
        return cls._wrap(qdata, scale, first.dtype, **(first._settings() | {"block_size": block}))

    def expert(self, index: int) -> FP8Tensor:
        settings = FP8Tensor._settings(self)
        with torch.inference_mode(self.is_inference()):
            return FP8Tensor._wrap(self.qdata[index], self.scale[index], self.dtype, **settings)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values = self.qdata.new_empty(self.shape, dtype=dtype or self.dtype)
        for index, matrix in enumerate(values):
            matrix.copy_(self.expert(index).dequantize(values.dtype))
        return values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.data.__set__, Tensor.numpy, Tensor.storage):  # type: ignore[attr-defined]
            return super().__torch_function__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _AS_FOR_A_MATRIX:
            return super().__torch_dispatch__(func, types, args, kwargs)
        result = _BY_EXPERT.get(func, func.decompose)(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise unsupported(func, " on stacked experts")
        return result


def quantize_stack(
    experts: Iterable[Sequence[Tensor]], count: int, scaling: str, **options: Any
) -> FP8Stack:
    """One matrix at a time, as `quantize` would. A gate and an up thus share no scale."""
    quantized = ([quantize(part, scaling, **options) for part in parts] for parts in experts)
    return FP8Stack.join(quantized, count)


def _select(stack: FP8Stack, dim: int, index: int) -> Any:
    return stack.expert(index) if dim == 0 else NotImplemented


def _squeeze(stack: FP8Stack, dim: int = 0) -> Any:
    return stack.expert(0) if dim == 0 and len(stack) == 1 else NotImplemented


def _unbind(stack: FP8Stack, dim: int = 0) -> Any:
    return list(map(stack.expert, range(len(stack)))) if dim == 0 else NotImplemented


_BY_EXPERT: dict[Any, Callable[..., Any]] = {
    aten.select.int: _select,
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.unbind.int: _unbind,
}
torch.serialization.add_safe_globals([FP8Stack])

"""The strongest bf16 peer for experts: each adapter is two grouped products, and no delta."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fp8lora.interop.experts import DOWN, GATE_UP, unwrap
from fp8lora.runtime.adapters import PackedAdapters


def forward(wrapped: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    experts, wrappers = unwrap(wrapped)
    owners, order = chosen.flatten().sort()
    numbers = torch.arange(len(experts.down_proj), device=x.device)
    ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        stack = getattr(experts, name)
        adapter: Any = PackedAdapters([[wrappers[name]]]).pack_differentiably(stack.dtype)[0]
        # The compiler would keep PEFT's strides, which a grouped product refuses.
        a, b = (m.as_strided(m.shape, m.stride()) for m in (adapter.a.contiguous(), adapter.b))
        update = torch._grouped_mm(torch._grouped_mm(rows, a.mT, ends), b.mT, ends)
        return torch._grouped_mm(rows, stack.mT, ends) + update

    rows = project(experts._apply_gate(project(x[order // chosen.shape[1]], GATE_UP)), DOWN)
    rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, chosen.shape)
    return (rows * weights[..., None]).sum(1).to(x.dtype)


def with_grouped_adapters(base: Any) -> None:
    for layer in base.model.layers:
        if wrapped := getattr(layer.mlp, "experts", None):
            wrapped.forward = MethodType(forward, wrapped)  # a partial compiles for each layer

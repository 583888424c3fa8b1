"""From the Q/K/V projection to queries and keys: their norms and their rotary, in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.ops.attention.paged import store_rows
from fp8lora.ops.backend import packed
from fp8lora.ops.elementwise import fused_reference as reference
from fp8lora.ops.elementwise.stages import packed_if_any, use_row_kernel
from fp8lora.ops.gemm.quantize import Operand, Quantization
from fp8lora.ops.general import write

WARP_VALUES = 256  # with a vector in each lane
WIDEST_HEAD = 2 * WARP_VALUES


def aligned_heads(heads: Tensor) -> Tensor:
    """The kernels follow any order of the dimensions before the last."""
    *outer, inner = heads.stride()
    usable = inner == 1 and heads.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in outer)
    return heads if usable else heads.clone(memory_format=torch.contiguous_format)


class Rotary(NamedTuple):
    """It acts on `qkv [batch, length, heads, dim]`, as `fused_reference.norm_rotary` says.

    `qkv` may hold queries alone, for a layer that reads another's keys and values.
    """

    q_heads: int
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0
    query_scale: Tensor | None = None  # for each of the tables' positions
    has_gates: bool = False  # in `qkv`, each query is followed by its head's output gate

    def k_heads(self, qkv: Tensor) -> int:
        return (qkv.shape[2] - (1 + self.has_gates) * self.q_heads) // 2

    def forward(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        batch, length, _, dim = qkv.shape
        q = qkv.new_empty(batch, length, self.q_heads, dim)
        k = qkv.new_empty(batch, length, self.k_heads(qkv), dim)
        if self._use_kernel(qkv, qkv, Quantization()):
            torch.ops._fp8lora.norm_rotary.default(*self._launch_arguments(qkv), q, k)
        else:
            (raw_q, raw_k), shared = self._raw(qkv), (self.cos, self.sin, self.eps, self.offset)
            write(q, reference.norm_rotary, raw_q, self.q_weight, *shared, self.query_scale)
            write(k, reference.norm_rotary, raw_k, self.k_weight, *shared)
        return q, k

    def to_cache(self, qkv: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
        """Returns the queries. `keys` and `values` are `[pages, page_size, heads, dim]`, and take
        each token's at its slot, counted through the pages. A negative slot marks padding.

        Their heads may be as wide as `attention.padded_dim` says, and are then filled with zeros.
        """
        if self.k_heads(qkv) and self._use_kernel(qkv, qkv, Quantization()):
            q = qkv.new_empty(*qkv.shape[:2], self.q_heads, qkv.shape[3])
            outputs = q, keys, values, slots
            torch.ops._fp8lora.norm_rotary_to_cache.default(*self._launch_arguments(qkv), *outputs)
            return q
        q, k = self.forward(qkv)
        if k.shape[2]:
            store_rows(keys, k, slots)
            store_rows(values, qkv[:, :, -k.shape[2] :], slots)
        return q

    def backward(
        self, gradients: Sequence[Tensor], qkv: Tensor, quantization: Quantization
    ) -> Operand:
        """From those of the queries, keys, values and any gates, to that of `qkv`, as a matrix."""
        batch, length, heads, dim = qkv.shape
        dx = quantization.allocate(qkv.new_empty(batch * length, heads * dim))
        if self._use_kernel(qkv, dx.value, quantization):
            inputs = [*map(aligned_heads, gradients), None][:4]
            outputs = dx.value, *quantization.launch_arguments(dx)
            launch = torch.ops._fp8lora.norm_rotary_backward.default
            launch(*inputs, *self._launch_arguments(qkv), *outputs)
        else:
            quantization.write(dx, _qkv_gradient, *self._raw(qkv), *self[1:-1], *gradients)
        return dx

    def _raw(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        step = 1 + self.has_gates
        end = step * self.q_heads
        return qkv[:, :, :end:step], qkv[:, :, end : end + self.k_heads(qkv)]

    def _use_kernel(self, qkv: Tensor, result: Tensor, quantization: Quantization) -> bool:
        dim, turned = qkv.shape[3], self.cos.shape[2]
        step = 32 if dim > WARP_VALUES else 16
        fits = dim % 8 == 0 and dim <= WIDEST_HEAD and turned % step == 0
        return use_row_kernel(result, quantization, fits)

    def _launch_arguments(self, qkv: Tensor) -> tuple:
        weights = packed_if_any(self.q_weight), packed_if_any(self.k_weight)
        tables, scale = (packed(self.cos), packed(self.sin)), packed_if_any(self.query_scale)
        return packed(qkv), *weights, *tables, self.eps, self.offset, scale, self.has_gates


def _qkv_gradient(raw_q: Tensor, raw_k: Tensor, *arguments: Any) -> Tensor:
    cos, sin, q_weight, k_weight, eps, offset, scale, dq, dk, dv, *d_gates = arguments
    dq = reference.norm_rotary_backward(dq, raw_q, q_weight, cos, sin, eps, offset, scale)
    dk = reference.norm_rotary_backward(dk, raw_k, k_weight, cos, sin, eps, offset)
    dq = torch.stack([dq, *(d.float() for d in d_gates)], dim=3).flatten(2, 3)
    return torch.cat([dq, dk, dv.float()], dim=2).flatten(2).flatten(0, 1)

"""The two GEMMs over a stack of experts' weights, for rows that are sorted by expert.

`ends [E]` holds one past each expert's last row. The kernel reads it on the device. Without the
kernel it is brought to the host, and each expert gets a GEMM of its own: that defines the result.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gemm, reference
from .backend import aligned, cast, matches_reference, packed, say_once
from .checks import check_stack, check_tensor
from .projection import Stored
from .registry import op
from .tiles import NARROW_TOKENS, Tile, choose_grouped_tile

LowAndUp = tuple[Tensor, Tensor]  # an adapter's `low [M, R]` and `up [E, features, R]`


def spans(ends: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and those rows. It waits for the device."""
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] != rows:
        raise ValueError(f"ends must rise from 0 to the {rows} rows, got {bounds[1:]}")
    own = map(slice, bounds, bounds[1:])
    return ((expert, span) for expert, span in enumerate(own) if span.start < span.stop)


def by_expert(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    qdata, scale, block_size = stack
    out = x.new_empty(len(x), qdata.shape[2 if backward else 1], dtype=dtype)
    for expert, rows in spans(ends, len(x)):
        own_scale = None if x_scale is None else x_scale[rows]
        low, up = (adapter[0][rows], adapter[1][expert]) if adapter else (None, None)
        weight = qdata[expert], scale[expert], block_size
        out[rows] = gemm.multiply(x[rows], own_scale, *weight, None, low, up, backward)
    return out


def launch(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    tile: Tile | None = None,
) -> Tensor:
    """Runs the kernel on checked arguments, and returns bf16."""
    qdata, scale, (bn, bk) = stack
    rows, (count, n, k) = x.shape[0], qdata.shape
    out = x.new_empty(rows, k if backward else n, dtype=torch.bfloat16)
    low, up = (adapter[0], adapter[1].flatten(0, 1)) if adapter else (None, None)
    if rows > 0:
        torch.ops._fp8lora.grouped_gemm.default(
            out,
            aligned(cast(x, torch.bfloat16) if x_scale is None else x),
            x_scale,
            qdata.flatten(0, 1),
            scale.flatten(0, 1),
            min(bn, n),
            min(bk, k),
            backward,
            ends.contiguous(),
            gemm.adapter_operand(low),
            gemm.adapter_operand(up),
            *(tile or choose_grouped_tile(rows, count, out.shape[1], backward))[:2],
        )
    return out


def has_kernel(stack: Stored, fp8_input: bool, backward: bool) -> bool:
    qdata, scale, block_size = stack
    if qdata.is_contiguous() and gemm.has_kernel(qdata[0], block_size, fp8_input, backward):
        return _kernel_is_right(qdata.device, scale.shape[2] == 1, fp8_input, backward)
    if qdata.is_cuda:
        say_once("these experts are multiplied one by one, which is slower than in a grouped GEMM.")
    return False


@functools.cache
@torch.no_grad()
def _kernel_is_right(device: torch.device, is_row_scaled: bool, fp8: bool, backward: bool) -> bool:
    """Each of its tiles, on ragged and empty experts, against the dense kernel."""
    n, k, ends = 384, 256, torch.tensor([0, 301, 302, 302, 440], dtype=torch.int32, device=device)
    features, depth = (k, n) if backward else (n, k)
    block = (1, k) if is_row_scaled else (128, 128)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

    qdata, scale = reference.quantize(random(len(ends) * n, k), block)
    stack = Stored(qdata.unflatten(0, (len(ends), n)), scale.unflatten(0, (len(ends), -1)), block)
    x, adapter = random(440, depth), (random(440, 8), random(len(ends), features, 8))
    x, x_scale = reference.quantize(x, (1, depth if backward else block[1])) if fp8 else (x, None)
    arguments = x, x_scale, stack, ends, adapter, backward
    wanted = by_expert(*arguments, torch.bfloat16)
    sizes = (128, 256) if backward else (*NARROW_TOKENS, 128, 256)
    tiles = [Tile(size, 1) for size in sizes] + [Tile(128, 2), Tile(256, 2)]
    return matches_reference("grouped GEMM", [(launch(*arguments, tile), wanted) for tile in tiles])


def multiply(
    x: Tensor,
    x_scale: Tensor | None,
    stack: Stored,
    ends: Tensor,
    adapter: LowAndUp | None,
    backward: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Either GEMM, on checked arguments."""
    if has_kernel(stack, x_scale is not None, backward):
        return cast(launch(x, x_scale, stack, ends, adapter, backward), dtype)
    return by_expert(x, x_scale, stack, ends, adapter, backward, dtype)


def _whole_vectors(matrix: Tensor) -> Tensor:
    """torch's grouped product wants rows of whole 16-byte vectors."""
    padding = -matrix.shape[-1] % gemm.RANK_MULTIPLE
    return packed(F.pad(matrix, (0, padding)) if padding else matrix)


def to_ranks(x: Tensor, factors: Tensor, ends: Tensor) -> Tensor:
    """`x [M, K] @ factors [E, K, R]`, each row with its expert's. `R` is a multiple of 8."""
    x = _whole_vectors(x)
    if padding := x.shape[1] - factors.shape[1]:
        factors = F.pad(factors, (0, 0, 0, padding)).contiguous()
    return torch._grouped_mm(x, factors, ends)


def over_tokens(x: Tensor, low: Tensor, ends: Tensor) -> Tensor:
    """`[E, K, R]`: each expert's `x [M, K].T @ low [M, R]`. `R` is a multiple of 8."""
    sums = torch._grouped_mm(_whole_vectors(x).t(), low, ends)[:, : x.shape[1]]
    # An empty sum is zero, whether or not torch's kernel for this device writes it.
    return sums.masked_fill_((ends == F.pad(ends[:-1], (1, 0)))[:, None, None], 0)


def _checked_output(
    backward: bool,
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    ends: Tensor,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[tuple[int, int], torch.dtype]:
    check_stack(qdata, scale, block_size)
    check_tensor("ends", ends, (torch.int32,), (qdata.shape[0],), qdata.device)
    if up is not None:
        check_tensor("up", up, (up.dtype,), (qdata.shape[0], None, None))
        up = up[0]
    name, groups, first = ("dy", 1, qdata[0].t()) if backward else ("x", scale.shape[2], qdata[0])
    dtype = gemm.check_operands(name, x, x_scale, groups, first, low, up, out_dtype)
    return (x.shape[0], first.shape[0]), dtype


def _fake(backward: bool, x: Tensor, *others: Tensor) -> Tensor:
    shape, dtype = _checked_output(backward, x, *others)  # type: ignore[arg-type]
    return x.new_empty(shape, dtype=dtype)


@op(fake=functools.partial(_fake, False))
def grouped_gemm(
    x: Tensor,
    x_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    ends: Tensor,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm`, where each expert's rows take its own `qdata [E, N, K]` and `up [E, N, R]`."""
    weight = qdata, scale, block_size
    _, dtype = _checked_output(False, x, x_scale, *weight, ends, low, up, out_dtype)
    adapter = None if low is None or up is None else (low, up)
    return multiply(x, x_scale, Stored(*weight), ends, adapter, False, dtype)


@op(fake=functools.partial(_fake, True))
def grouped_gemm_backward(
    dy: Tensor,
    dy_scale: Tensor | None,
    qdata: Tensor,
    scale: Tensor,
    block_size: Sequence[int],
    ends: Tensor,
    low: Tensor | None = None,
    up: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`gemm_backward`, where each expert's rows take its own `qdata` and `up [E, K, R]`."""
    weight = qdata, scale, block_size
    _, dtype = _checked_output(True, dy, dy_scale, *weight, ends, low, up, out_dtype)
    adapter = None if low is None or up is None else (low, up)
    return multiply(dy, dy_scale, Stored(*weight), ends, adapter, True, dtype)

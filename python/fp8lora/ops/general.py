"""Runs an elementwise reference where no kernel of ours does: compiled on the portable path.

Triton has no e4m3 type before SM89, so a compiled pass sees FP8 as bytes. A meta tensor, on which
the compiler traces an op, has nothing to write.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fp8lora.ops.backend import is_portable, say_once, without_autocast
from fp8lora.ops.gemm import reference

_serials = itertools.count()


def write(out: Tensor, function: Callable[..., Tensor], *arguments: Any) -> None:
    """`out.copy_(function(*arguments))`, with no autograd."""
    if not out.is_meta:
        _run(_write, out, function, *arguments)


def quantize(q: Tensor, scale: Tensor, x: Tensor, *how: Any) -> None:
    """Writes `reference.quantize_activations(x, *how)`."""
    if _is_compiled(x, how[0]):
        _run(_quantize, q.view(torch.int8), scale, x, *how, encode_e4m3)
    elif not x.is_meta:
        _quantize(q, scale, x, *how)


def write_quantized(q: Tensor, scale: Tensor, out: Tensor, how: Sequence[Any], *call: Any) -> None:
    """`write(out, *call)`, and then `quantize`, as one call: each costs the host a lot."""
    if _is_compiled(out, how[0]):
        _run(_write_quantized, q.view(torch.int8), scale, out, *how, *call)
    else:
        write(out, *call)
        quantize(q, scale, out, *how)


def dequantized(qdata: Tensor, scale: Tensor, block_size: Sequence[int]) -> Tensor:
    if not _has_whole_blocks(qdata, block_size):
        return reference.dequantize(qdata, scale, block_size, torch.bfloat16)
    out = qdata.new_empty(qdata.shape, dtype=torch.bfloat16)
    write(out, reference.dequantize, qdata.view(torch.int8), scale, tuple(block_size))
    return out


def encode_e4m3(values: Tensor) -> Tensor:
    """The bytes of `values.to(FP8)`, as int8, for values within 448."""
    values = values.float()
    bits, size = values.view(torch.int32), values.abs()
    # Drop 20 bits of mantissa, to nearest even, and move the exponent's bias from 127 to 7.
    normal = (((bits & 0x7FFFFFFF) + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size * 2**9).round().to(torch.int32)
    code = torch.where(size.isnan(), 0x7F, torch.where(size < 2**-6, subnormal, normal))
    return torch.where(bits < 0, code - 0x80, code).to(torch.int8)


def _is_compiled(x: Tensor, group: int) -> bool:
    return is_portable(x.device) and not x.is_meta and _has_whole_blocks(x, (1, group))


def _has_whole_blocks(matrix: Tensor, block_size: Sequence[int]) -> bool:
    """torch 2.14 compiles a loop over blocks into C++ that leaves a ragged one unwritten."""
    sides = zip(matrix.shape, block_size, strict=True)
    is_whole = all(size <= block or size % block == 0 for size, block in sides)
    if not is_whole:
        say_once("the portable path scales ragged blocks with their slower, uncompiled reference.")
    return is_whole


def _write(out: Tensor, function: Callable[..., Tensor], *arguments: Any) -> None:
    out.copy_(function(*arguments))


def _quantize(
    q: Tensor, scale: Tensor, x: Tensor, group: int, column_scale: Tensor | None, *options: Any
) -> None:
    if column_scale is not None:
        x = _rounded(x.float() * column_scale)
    found_q, found_scale = reference.quantize_activations(x, group, None, *options)
    q.copy_(found_q)
    scale.copy_(found_scale)


def _write_quantized(
    q: Tensor,
    scale: Tensor,
    out: Tensor,
    group: int,
    column_scale: Tensor | None,
    amax_bound: float | None,
    *call: Any,
) -> None:
    _write(out, *call)
    x = _rounded(out) if out.dtype == torch.bfloat16 else out
    _quantize(q, scale, x, group, column_scale, amax_bound, encode_e4m3)


def _rounded(x: Tensor) -> Tensor:
    """To bf16 and back, through the bits: torch 2.11 compiles the two casts into nothing."""
    return (x.bfloat16().view(torch.int16).int() << 16).view(torch.float32)


def _run(writer: Callable[..., None], out: Tensor, *arguments: Any) -> None:
    if torch.compiler.is_compiling() or not is_portable(out.device) or out.numel() == 0:
        return writer(out, *arguments)
    arguments = tuple([a.detach() if isinstance(a, Tensor) else a for a in (out, *arguments)])
    with torch.no_grad(), without_autocast(out.device):
        _compiled(writer, tuple(map(_constants, arguments)))(*arguments)


def _constants(argument: Any) -> Hashable:
    """What a model never varies in one call: all but the number of tokens."""
    return (argument.dtype, argument.shape[1:][-1:]) if isinstance(argument, Tensor) else argument


@functools.cache
def _compiled(writer: Callable[..., None], constants: Hashable) -> Callable[..., None]:
    """A copy of `writer` for each set of constants.

    The compiler counts recompilations, and learns which sizes vary, by a function's code and name.
    One shared function would make widths dynamic, and soon reach the limit on recompiling.
    """
    code = writer.__code__.replace(co_name=f"{writer.__name__}_{next(_serials)}")
    # The option keeps the references' own roundings to bf16.
    return torch.compile(FunctionType(code, globals()), options={"emulate_precision_casts": True})

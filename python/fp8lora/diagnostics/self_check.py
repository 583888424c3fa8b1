"""Compares every op, on a device, with its fp32 reference on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8lora.ops import backend
from fp8lora.ops.adapter import grouped_low_rank
from fp8lora.ops.adapter.dropout import LEVELS, Dropout
from fp8lora.ops.adapter.grouped_low_rank import Term
from fp8lora.ops.adapter.low_rank import over_tokens, to_ranks
from fp8lora.ops.attention.causal import Attention
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.delta import rule
from fp8lora.ops.delta.reference import Inputs
from fp8lora.ops.elementwise import draw, fused_reference
from fp8lora.ops.experts.choose import choose
from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm import reference
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.ops.projection import backward_quantization

ops = torch.ops.fp8lora


def _attend(d_out: Tensor, *qkv: Tensor) -> tuple[Tensor, ...]:
    attention = Attention(Segments([150, 70, 90], [None, 0, 0], d_out.device), 0.1, None)
    saved = attention.forward(*qkv)
    return saved.out, *attention.backward(d_out, saved)


@torch.enable_grad()
def _mix(d_out: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    x = Inputs._make(each.detach().requires_grad_() for each in inputs)
    out = rule.mix(x, Segments([150, 70, 90], [None, 0, 0], d_out.device))
    return out.detach(), *torch.autograd.grad(out, x[:5], d_out.flatten(1))


def _drop_out(seeds: Tensor, x: Tensor, a: Tensor, d_low: Tensor) -> tuple[Tensor, ...]:
    dropout, dx = Dropout([len(a)], [LEVELS // 4], seeds), torch.zeros_like(x)
    dropout.add_x_gradient(dx, d_low, a.t().contiguous())
    return dropout.down(x, a), dropout.a_gradient(x, d_low), dx


def _route(logits: Tensor, x: Tensor, factors: Tensor) -> tuple[Tensor, ...]:
    chosen, weights = choose(logits, 2, True)
    routing = Routing.of(chosen, len(factors))
    rows = routing.gather(x, Quantization()).values
    low = grouped_low_rank.to_ranks(x, routing.tokens, factors, routing.ends)
    narrow = rows[:, :8].contiguous()
    terms = Term(x, routing.tokens, narrow), Term(rows, None, narrow)
    sums = grouped_low_rank.over_tokens(*terms, routing.ends)
    return weights, routing.combine(rows, weights.square()), low, *sums


def _cases() -> Iterator[tuple[str, Any, tuple, Any]]:
    """A name, an op, its arguments on the CPU, and its leading results by the fp32 reference."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16()

    n, k = 576, 1536
    for scaling, block in (("row", (1, k)), ("block", (128, 128))):
        values = random(n, k) / 32
        w = (*reference.quantize(values, block), block)
        yield f"quantize, {scaling}", ops.quantize, (values, block), w[:2]
        for size, tokens in (("decode", 8), ("train", 300)):
            x, dy, low = random(tokens, k), random(tokens, n), random(tokens, 8)
            x8 = reference.quantize_activations(x, block[1])
            dy8 = reference.quantize_activations(dy, *backward_quantization(w[1], block, n))
            for mode, forward, backward in (("fp8", x8, dy8), ("bf16", (x, None), (dy, None))):
                name = f"{scaling} {mode} {size}"
                inputs: tuple = (*forward, *w, random(n), low, random(n, 8))
                yield f"gemm, {name}", ops.gemm, inputs, reference.gemm(*inputs)
                inputs = (*backward, *w, low, random(k, 8))
                dx = reference.gemm_backward(*inputs)
                yield f"backward, {name}", ops.gemm_backward, inputs, dx
        yield f"quantize_activations, {scaling}", ops.quantize_activations, (x, block[1]), x8

        stack = w[0].repeat(2, 1, 1), w[1].repeat(2, 1, 1), block
        ends, up = torch.tensor([130, 300], dtype=torch.int32), random(n, 8)
        dense: tuple = (*x8, *w, None, low, up)
        inputs = (*x8, *stack, ends, low, up.repeat(2, 1, 1))
        yield f"grouped gemm, {scaling}", ops.grouped_gemm, inputs, reference.gemm(*dense)
        dense = (*dy8, *w)
        inputs, dx = (*dy8, *stack, ends), reference.gemm_backward(*dense)
        yield f"grouped backward, {scaling}", ops.grouped_gemm_backward, inputs, dx

    x, dy, a, b = random(8, k), random(8, k), random(8, k) / 32, random(n, 8)
    adapted = reference.gemm(x, None, *w, None, x @ a.t(), b)
    yield "linear, with an adapter", ops.linear, (x, *w, None, a, b, "bf16"), adapted
    norm = (random(k), 1e-6)
    normed = fused_reference.rms_norm(x + dy, *norm)
    yield "rms_norm", ops.rms_norm, (x, dy, *norm), (x + dy, normed)
    dx = fused_reference.rms_norm_backward(dy, x, *norm) + x
    yield "rms_norm_backward", ops.rms_norm_backward, (dy, x, x, *norm), dx
    yield "swiglu", ops.swiglu, (x,), fused_reference.swiglu(x)
    inputs = (random(8, k // 2), x)
    yield "swiglu_backward", ops.swiglu_backward, inputs, fused_reference.swiglu_backward(*inputs)

    qkv, head, weight = random(1, 8, 3, 64), random(1, 8, 1, 64), random(64)
    tables = (random(1, 8, 64), random(1, 8, 64))
    rotary = (qkv, weight, weight, *tables)
    rotated = fused_reference.norm_rotary(qkv[:, :, :2], weight, *tables, 1e-6)
    yield "norm_rotary", ops.norm_rotary, (*rotary, 1, 1e-6), rotated.chunk(2, dim=2)
    dx = fused_reference.norm_rotary_backward(
        head.expand(-1, -1, 2, -1), qkv[:, :, :2], weight, *tables, 1e-6
    )
    dx = torch.cat([dx, head], dim=2).view(8, -1)
    yield "norm_rotary_backward", ops.norm_rotary_backward, (head, head, head, *rotary, 1e-6), dx

    for dim in (64, 128):
        inputs = tuple(random(310, heads, dim) for heads in (2, 2, 1, 1))
        yield f"attention, heads of {dim}", _attend, inputs, _attend(*map(Tensor.float, inputs))
    inputs = tuple(random(310, heads, rule.KERNEL_DIM) for heads in (2, 1, 1, 2))
    inputs += random(310, 2), random(310, 2), random(2) - 3, random(2)
    yield "delta rule", _mix, inputs, _mix(*map(Tensor.float, inputs))
    for size, tokens in (("decode", 8), ("train", 300)):
        inputs = random(tokens, k), random(k, 8)
        yield f"to_ranks, {size}", to_ranks, inputs, to_ranks(*map(Tensor.float, inputs))
    inputs = random(300, k), random(300, 8)
    yield "over_tokens", over_tokens, inputs, over_tokens(inputs[0].float(), inputs[1].float())
    inputs = random(300, 5), random(300, k), random(5, k, 8)
    yield "routing, and experts' adapters", _route, inputs, _route(*map(Tensor.float, inputs))
    seeds, inputs = torch.tensor([7]), (x, a, random(8, 8))
    yield "LoRA dropout", _drop_out, (seeds, *inputs), _drop_out(seeds, *map(Tensor.float, inputs))

    logits = (x, torch.arange(8), 0.7)
    expected = fused_reference.chosen_logprobs(*logits), fused_reference.logprobs_gradient(*logits)
    entropy = fused_reference.entropy(x, 0.7)
    yield "logprobs", ops.logprobs, (*logits, True), expected
    yield "entropy", ops.logprobs_and_entropy, (*logits, True), (*expected, entropy)
    inputs = x, torch.arange(8), torch.arange(8), 0.7
    yield "draw", draw.draw, inputs, draw.reference(*inputs)


def errors(device: torch.device) -> Iterator[tuple[str, float]]:
    """Each case's name, and its results' largest relative L2 error."""
    was_disabled, backend.logger.disabled = backend.logger.disabled, True
    try:
        cases = list(_cases())  # which would warn that the CPU has no kernels
    finally:
        backend.logger.disabled = was_disabled
    for name, op, arguments, expected in cases:
        found = op(*tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments))
        pairs = zip(tree_leaves(found), tree_leaves(expected), strict=False)
        distances = [(a.cpu().float() - b.float()).norm() / b.float().norm() for a, b in pairs]
        yield name, torch.stack(distances).max().item()

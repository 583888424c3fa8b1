"""The quantizers and fused kernels, as a share of the bandwidth that a plain copy reaches."""

import argparse
from collections.abc import Callable

import torch
from kernel_timing import copy_bandwidth, microseconds, print_table
from shapes import MODELS, Model
from torch import Tensor

import fp8lora.ops  # noqa: F401

ops = torch.ops.fp8lora
COPIES = 3


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def cases(m: Model, tokens: int, grouped: bool) -> dict[str, tuple[Callable, Callable[[], tuple]]]:
    """Each op, and a maker of its arguments as a training step passes them."""
    heads = m.heads + 2 * m.kv_heads

    def forward(width: int) -> tuple:
        return (128 if grouped else width,)

    def backward(width: int) -> tuple:
        return width, None if grouped else torch.rand(width, device="cuda")

    def hidden(count: int) -> list[Tensor]:
        return [random(tokens, m.hidden) for _ in range(count)]

    def rotary() -> tuple:
        norms = [random(m.head_dim) for _ in range(2)]
        tables = [random(1, tokens, m.head_dim) for _ in range(2)]
        return random(1, tokens, heads, m.head_dim), *norms, *tables

    def head_gradients() -> list[Tensor]:
        return [random(1, tokens, n, m.head_dim) for n in (m.heads, m.kv_heads, m.kv_heads)]

    gates, block = 2 * m.intermediate, [128, 128] if grouped else [1, m.hidden]
    targets = torch.randint(m.vocabulary, (1024,), device="cuda")
    makers = {
        "quantize": lambda: (random(gates, m.hidden), block),
        "quantize_activations": lambda: (*hidden(1), *forward(m.hidden)),
        "rms_norm": lambda: (*hidden(2), random(m.hidden), 1e-6, *forward(m.hidden)),
        "rms_norm_backward": lambda: (*hidden(3), random(m.hidden), 1e-6, *backward(m.hidden)),
        "swiglu": lambda: (random(tokens, gates), *forward(m.intermediate)),
        "swiglu_backward": lambda: (
            random(tokens, m.intermediate),
            random(tokens, gates),
            *backward(gates),
        ),
        "norm_rotary": lambda: (*rotary(), m.heads, 1e-6),
        "norm_rotary_backward": lambda: (
            *head_gradients(),
            *rotary(),
            1e-6,
            *backward(heads * m.head_dim),
        ),
        "logprobs": lambda: (random(len(targets), m.vocabulary), targets, 1.0, True),
    }
    return {name: (getattr(ops, name), make) for name, make in makers.items()}


def measure(op: Callable, make: Callable[[], tuple], unread_bytes: int) -> tuple[float, int]:
    """Microseconds, and the bytes of each input read once and each output written once."""
    inputs = [make() for _ in range(COPIES)]
    moved = sum(t.nbytes for t in (*inputs[0], *op(*inputs[0])) if isinstance(t, Tensor))
    return microseconds({"op": lambda i: op(*inputs[i])}, COPIES)["op"], moved - unread_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    model, ceiling = MODELS[args.model], copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: a copy moves {ceiling / 1e6:.2f} TB/s")
    values = 2 * args.tokens * model.kv_heads * model.head_dim  # the rotary ops skip V's columns
    rows: dict[str, dict[str, float]] = {}
    for scaling in ("row", "block"):
        for name, (op, make) in cases(model, args.tokens, scaling == "block").items():
            time, moved = measure(op, make, values if "rotary" in name else 0)
            share = 100 * moved / time / ceiling
            rows.setdefault(name, {}).update({f"{scaling}, us": time, f"{scaling}, %": share})
    print_table(f"{args.tokens} tokens", rows, digits=0)


if __name__ == "__main__":
    main()

"""Our GEMMs beside bf16 cuBLAS, `torch._scaled_mm` and dequantize + `mm`, on random operands."""

import argparse
import statistics
from collections.abc import Callable

import torch
from kernel_timing import copies_to_outgrow_l2, copy_bandwidth, microseconds, print_table
from shapes import MODELS
from torch import Tensor

import fp8lora
from fp8lora.ops.projection import backward_quantization

ops = torch.ops.fp8lora
Contenders = dict[str, Callable[[int], object]]
RANK = 32


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Problem:
    """One GEMM's operands. Weights come in enough copies that none is read from L2."""

    def __init__(self, tokens: int, n: int, k: int, adapters: int) -> None:
        self.copies = copies_to_outgrow_l2(n * k)
        self.bf16 = [random(n, k) for _ in range(self.copies)]
        self.row, self.block = (
            [(w.qdata, w.scale, w.block_size) for w in (fp8lora.quantize(w, s) for w in self.bf16)]
            for s in ("row", "block")
        )
        self.x, self.dy = random(tokens, k), random(tokens, n)
        rank = adapters * RANK
        self.low = random(tokens, rank)
        self.a, self.b = ([random(*shape) for _ in self.bf16] for shape in ((rank, k), (n, rank)))


def forward(p: Problem) -> Contenders:
    row, block = (ops.quantize_activations(p.x, group) for group in (p.x.shape[1], 128))

    def scaled_mm(x: tuple[Tensor, Tensor], w: tuple, **options: bool) -> Tensor:
        return torch._scaled_mm(x[0], w[0].t(), x[1], w[1].t(), out_dtype=torch.bfloat16, **options)

    return {
        "bf16": lambda i: p.x @ p.bf16[i].t(),
        "_scaled_mm row": lambda i: scaled_mm(row, p.row[i]),
        "_scaled_mm row, fast accum": lambda i: scaled_mm(row, p.row[i], use_fast_accum=True),
        "row": lambda i: ops.gemm(*row, *p.row[i]),
        "row + adapter": lambda i: ops.gemm(*row, *p.row[i], None, p.low, p.b[i]),
        "_scaled_mm block": lambda i: scaled_mm(block, p.block[i]),
        "block": lambda i: ops.gemm(*block, *p.block[i]),
        "block + adapter": lambda i: ops.gemm(*block, *p.block[i], None, p.low, p.b[i]),
        "weight-only": lambda i: ops.gemm(p.x, None, *p.row[i]),
    }


def backward(p: Problem) -> Contenders:
    def quantized(weights: list[tuple]) -> tuple[Tensor, Tensor]:
        qdata, scale, block_size = weights[0]
        return ops.quantize_activations(p.dy, *backward_quantization(scale, block_size, len(qdata)))

    row, block = quantized(p.row), quantized(p.block)
    return {
        "bf16": lambda i: p.dy @ p.bf16[i],
        "dequantize + mm": lambda i: p.dy @ dequantize_rows(*p.row[i][:2]),
        "exact row": lambda i: ops.gemm_backward(p.dy, None, *p.row[i]),
        "exact block": lambda i: ops.gemm_backward(p.dy, None, *p.block[i]),
        "fp8 row": lambda i: ops.gemm_backward(*row, *p.row[i]),
        "fp8 block": lambda i: ops.gemm_backward(*block, *p.block[i]),
    }


@torch.compile(dynamic=False)
def dequantize_rows(qdata: Tensor, scale: Tensor) -> Tensor:
    """Compiled, so that the baseline makes one pass over the weight."""
    return (qdata.float() * scale).bfloat16()


def decode(p: Problem) -> Contenders:
    """The whole linear op, with its quantizer and both of the adapter's projections."""

    def linear(weights: list[tuple], activations: str, adapter: bool) -> Callable[[int], Tensor]:
        return lambda i: ops.linear(
            p.x, *weights[i], None, *((p.a[i], p.b[i]) if adapter else (None, None)), activations
        )

    contenders: Contenders = {"bf16": lambda i: p.x @ p.bf16[i].t()}
    for name, weights, activations in (
        ("weight-only", p.row, "bf16"),
        ("row", p.row, "fp8"),
        ("block", p.block, "fp8"),
    ):
        contenders[name] = linear(weights, activations, False)
        contenders[f"{name} + adapter"] = linear(weights, activations, True)
    return contenders


SUITES = {
    "forward": (forward, (512, 1024, 2048, 4096, 8192, 16384)),
    "backward": (backward, (512, 4096)),
    "decode": (decode, (1, 16, 64, 256)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--tokens", type=int, nargs="+", help="default: each suite's own list")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, microseconds")
    print(f"A device-to-device copy moves {copy_bandwidth() / 1e6:.2f} TB/s")
    for suite in args.suites:
        contenders, token_counts = SUITES[suite]
        rows = {}
        for tokens in args.tokens or token_counts:
            for n, k, adapters in MODELS[args.model].gemms.values():
                problem = Problem(tokens, n, k, adapters)
                rows[f"{tokens} x {n} x {k}"] = microseconds(contenders(problem), problem.copies)
        rows["geometric mean"] = {
            name: statistics.geometric_mean(row[name] for row in rows.values())
            for name in next(iter(rows.values()))
        }
        print_table(f"{suite}, M x N x K", rows)


if __name__ == "__main__":
    main()

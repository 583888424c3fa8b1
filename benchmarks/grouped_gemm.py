"""Our grouped GEMMs beside torch's, on a model's experts. Operands and routing are random."""

import argparse

import torch
from gemm import RANK, Contenders, random
from kernel_timing import microseconds, print_table
from routing import make_uneven
from shapes import MODELS

from fp8lora.ops.experts.routing import Routing
from fp8lora.ops.gemm.quantize import Quantization
from fp8lora.tensor import quantize_stack

ops = torch.ops.fp8lora
COPIES = 2  # One stack is larger than L2 already.


def contenders(tokens: int, count: int, choices: int, n: int, k: int) -> dict[str, Contenders]:
    logits = make_uneven(random(count, tokens)).t()
    routing = Routing.of(logits.topk(choices).indices, count)
    ends, bf16 = routing.ends, [random(count, n, k) for _ in range(COPIES)]
    row, block = (
        [
            (stack.qdata, stack.scale, stack.block_size)
            for stack in (quantize_stack(([e] for e in w), count, scaling) for w in bf16)
        ]
        for scaling in ("row", "block")
    )
    x, dy, low, up = (
        random(tokens, k),
        random(tokens, n),
        random(tokens * choices, RANK),
        random(count, n, RANK),
    )
    x_row, x_block = (routing.gather(x, Quantization(group))[:2] for group in (k, 128))
    dy_row = routing.gather(dy, Quantization(n, row[0][1][:, :, 0]))[:2]
    dy_block = routing.gather(dy, Quantization(n))[:2]
    x, dy = x[routing.tokens], dy[routing.tokens]

    def scaled(i: int) -> torch.Tensor:
        (qdata, scale, _), (q, x_scale) = row[i], x_row
        scales = x_scale.flatten(), scale[:, :, 0]
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        return torch._scaled_grouped_mm(q, qdata.mT, *scales, ends, **options)

    forward: Contenders = {
        "bf16 _grouped_mm": lambda i: torch._grouped_mm(x, bf16[i].mT, ends),
        "_scaled_grouped_mm": scaled,
        "row": lambda i: ops.grouped_gemm(*x_row, *row[i], ends),
        "row + adapter": lambda i: ops.grouped_gemm(*x_row, *row[i], ends, low, up),
        "block": lambda i: ops.grouped_gemm(*x_block, *block[i], ends),
        "weight-only": lambda i: ops.grouped_gemm(x, None, *row[i], ends),
    }
    backward: Contenders = {
        "bf16 _grouped_mm": lambda i: torch._grouped_mm(dy, bf16[i], ends),
        "exact row": lambda i: ops.grouped_gemm_backward(dy, None, *row[i], ends),
        "fp8 row": lambda i: ops.grouped_gemm_backward(*dy_row, *row[i], ends),
        "fp8 block": lambda i: ops.grouped_gemm_backward(*dy_block, *block[i], ends),
    }
    return {"forward": forward, "backward": backward}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mixtures = [name for name, model in MODELS.items() if model.has_experts]
    parser.add_argument("--model", choices=mixtures, default="qwen3-30b-a3b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 8192])
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, microseconds")
    config = MODELS[args.model].config()
    hidden, width = config.hidden_size, config.moe_intermediate_size
    tables: dict[str, dict[str, dict[str, float]]] = {}
    for tokens in args.tokens:
        for n, k in ((2 * width, hidden), (hidden, width)):
            suites = contenders(tokens, config.num_experts, config.num_experts_per_tok, n, k)
            for name, suite in suites.items():
                tables.setdefault(name, {})[f"{tokens} x {n} x {k}"] = microseconds(suite, COPIES)
    for name, rows in tables.items():
        print_table(f"{name}, tokens x N x K", rows)


if __name__ == "__main__":
    main()

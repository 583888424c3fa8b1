"""Full fine-tuning with `apply_fp8_to_model` beside bf16, on random weights.

Times the forward and backward of a few decoder layers, each under `torch.compile` on both sides.
"""

import argparse
import json
import statistics
import time

import torch
from shapes import MODELS
from train_step import random_model

import fp8lora
from fp8lora.float8 import RECIPES


def milliseconds(recipe: str, args: argparse.Namespace, device: str) -> float:
    torch.manual_seed(0)
    torch.compiler.reset()
    shape = MODELS[args.model]._replace(layers=args.layers, vocabulary=16)
    decoder = random_model(shape, device).model.train()
    if recipe != "bf16":
        fp8lora.apply_fp8_to_model(decoder, recipe_name=recipe, emulate=device == "cpu")
    for layer in () if args.eager else decoder.layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)
    size = (args.batch, args.length, shape.hidden)
    hidden = torch.randn(size, dtype=torch.bfloat16, device=device, requires_grad=True)
    gradient = torch.randn_like(hidden)

    times, warm_up = [], 3
    for _ in range(warm_up + args.steps):
        decoder.zero_grad()
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        decoder(inputs_embeds=hidden).last_hidden_state.backward(gradient)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[warm_up:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="qwen3-8b")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU, FP8 emulated", vars(args))
    times = {}
    for recipe in ("bf16", *args.recipes):
        times[recipe] = milliseconds(recipe, args, device)
        result = {"ms": round(times[recipe], 2), "speedup": round(times["bf16"] / times[recipe], 2)}
        print(json.dumps({"recipe": recipe} | result), flush=True)


if __name__ == "__main__":
    main()

"""Time and GPU memory of `from_pretrained`, on a bf16 checkpoint of random weights.

The files have just been written, so they are read from the page cache.
"""

import argparse
import functools
import gc
import itertools
import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import MODELS, Model
from train_step import random_model

import fp8lora

GIB = 2**30


def write_checkpoint(shape: Model, directory: Path, device: str) -> None:
    """One shard a layer. Every layer holds the same numbers, which makes it quick."""

    @functools.cache
    def values(kind: str, size: torch.Size) -> torch.Tensor:
        if kind.endswith("norm"):
            return torch.ones(size, dtype=torch.bfloat16)
        return torch.randn(size, dtype=torch.bfloat16, device=device).mul_(0.02).cpu()

    model, weight_map = random_model(shape, "meta"), {}
    model.config.save_pretrained(directory)
    layers = itertools.groupby(model.named_parameters(), lambda item: item[0].split(".")[:3])
    for index, (_, parameters) in enumerate(layers):
        shard = {name: values(name.split(".")[-2], p.shape) for name, p in parameters}
        save_file(shard, directory / f"{index}.safetensors")
        weight_map |= dict.fromkeys(shard, f"{index}.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def measure(directory: Path, scaling: str, device: str) -> dict:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    model = fp8lora.from_pretrained(directory, scaling, device_map=device)
    torch.get_device_module(device).synchronize()
    result = {"seconds": time.perf_counter() - start}
    if device == "cuda":
        result["resident_gib"] = torch.cuda.memory_allocated() / GIB
        result["reserved_gib"] = torch.cuda.memory_reserved() / GIB
        result["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
    result["fp8_layers"] = fp8lora.verify_fp8_conversion(model)["fp8_count"]
    return {name: round(value, 3) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="qwen3-8b")
    parser.add_argument("--scalings", nargs="+", default=["row", "block"])
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    facts = {
        "model": args.model,
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
    }
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(MODELS[args.model], Path(name), device)
        for scaling in args.scalings:
            result = measure(Path(name), scaling, device)
            print(json.dumps(facts | {"scaling": scaling} | result), flush=True)


if __name__ == "__main__":
    main()

"""One LoRA forward + backward on random weights: fp8lora beside bf16 PEFT and its fastest peer."""

import argparse
import gc
import inspect
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
from grouped_peer import with_grouped_adapters
from routing import make_uneven, spread_of
from shapes import MODELS, Model, lora_targets

import fp8lora


class Ours(NamedTuple):
    scaling: str = "row"
    activations: str = "fp8"
    backward: str = "fp8"
    dropout: float = 0.0
    route: Any = fp8lora  # whose `get_peft_model` adds the adapters
    kernels: str = "auto"


OURS = {
    "row": Ours(),
    "row-stock-peft": Ours(route=peft),
    "row-dropout": Ours(dropout=0.05),
    "block": Ours("block"),
    "row-exact": Ours(backward="exact"),
    "weight-only": Ours(activations="bf16", backward="exact"),
    "row-portable": Ours(kernels="portable"),
}
PEERS = ("peft", "peft-compiled-liger")


def random_model(m: Model, device: str) -> Any:
    config = m.config(use_cache=False, max_position_embeddings=2**17)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if m.has_experts:  # Or attention's average drowns the tokens, and most choose the same experts.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        for layer in model.model.layers:
            is_net = hasattr(layer, "linear_attn")
            output = layer.linear_attn.out_proj if is_net else layer.self_attn.o_proj
            torch.nn.init.normal_(output.weight, std=0.002)
            make_uneven(layer.mlp.gate.weight)
    return model


def build(contender: str, shape: Model, rank: int, device: str) -> Any:
    torch.manual_seed(0)
    base = random_model(shape, device)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, **lora_targets(base))
    route = peft
    if contender in OURS:
        scaling, activations, backward, config.lora_dropout, route, kernels = OURS[contender]
        fp8lora.set_kernels(kernels)
        fp8lora.quantize_model(base, scaling, activations=activations, backward=backward)
    with torch.device(device):
        model = route.get_peft_model(base, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # zeros would draw less power, and so run faster, than trained values
            torch.nn.init.normal_(parameter, std=0.01)
    if contender == "peft-compiled-liger":
        with_grouped_adapters(base)
        compile_layers(base)
    return model.train()


def compile_layers(base: Any) -> None:
    # torch 2.11's compiler claims to be exporting, at which transformers would drop
    # flash-linear-attention and causal-conv1d for its slow references.
    modeling: Any = inspect.getmodule(base)
    for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        if kernel := getattr(modeling, name, None):
            setattr(modeling, name, torch.compiler.disable(kernel))
    # Layers of each kind compile apart, and past the limit would run uncompiled.
    torch._dynamo.config.recompile_limit = 4 * len(base.model.layers)
    for layer in base.model.layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)


def with_liger(model: Any) -> Any:
    """The peer for lengths that vary, and so would compile again and again."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    base = model.get_base_model()
    _apply_liger_kernel_to_instance(base, fused_linear_cross_entropy=False)
    # Or PEFT would multiply its fp32 adapters in fp32, a handicap that no trainer gives it.
    base.model.forward = torch.autocast("cuda", torch.bfloat16)(base.model.forward)
    return model


def loss_function(contender: str, model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if contender != "peft-compiled-liger":
        return lambda ids: model(input_ids=ids, labels=ids).loss
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    base, fused_loss = model.get_base_model(), LigerFusedLinearCrossEntropyLoss()
    return lambda ids: fused_loss(
        base.lm_head.weight,
        base.model(input_ids=ids).last_hidden_state[:, :-1].flatten(0, 1),
        ids[:, 1:].flatten(),
    )


def kernel_ms(step: Callable[[], object], *, listed: bool) -> float:
    """The time that the GPU is busy in one more step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    for event in kernels[:36] if listed else ():
        name = event.key.replace("fp8lora::", "").replace("gemm::", "").replace("at::native::", "")
        print(f"{event.device_time_total / 1000:8.1f} ms {event.count:5} x {name[:130]}")
    return busy_ms(profile)


def busy_ms(profile: Any) -> float:
    """A kernel starts before the last has ended, so their durations add up to too much."""
    spans = (event.time_range for event in profile.events() if event.device_type.name == "CUDA")
    busy = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in spans):
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return round(busy / 1000, 1)


def measure(contender: str, model: Any, ids: torch.Tensor, steps: int, profile: bool) -> dict:
    compute_loss = loss_function(contender, model)

    def step() -> torch.Tensor:
        model.zero_grad()
        # Without autocast PEFT would multiply its fp32 adapters in fp32, which no trainer does.
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = compute_loss(ids)
        loss.backward()
        return loss.detach()

    step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    times, host_times = [], []
    for _ in range(steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = step()
        host_times.append(1000 * (time.perf_counter() - start))
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    peak = torch.cuda.max_memory_allocated()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    back_to_back = 1000 * (time.perf_counter() - start) / steps
    busy = kernel_ms(step, listed=profile)
    model.zero_grad()
    return {
        "ms": round(statistics.median(times), 1),
        "host_ms": round(statistics.median(host_times), 1),  # until the last kernel is queued
        "back_to_back_ms": round(back_to_back, 1),  # with no wait for the GPU between steps
        "kernel_ms": busy,
        "model_gib": round(torch.cuda.memory_allocated() / 2**30, 2),
        "peak_gib": round(peak / 2**30, 2),
        "loss": round(loss.item(), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    names = [*OURS, *PEERS]
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--batches", type=int, nargs="+", default=[4])
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--checkpointing", nargs="+", choices=["on", "off"], default=["on"])
    parser.add_argument("--profile", action="store_true", help="list each step's kernels")
    parser.add_argument("--output", type=Path, help="a JSON Lines file to append the results to")
    args = parser.parse_args()
    shape = MODELS[args.model]
    for contender in args.contenders:
        model = build(contender, shape, args.rank, "cuda")
        for checkpointing in args.checkpointing:
            model.gradient_checkpointing_disable()
            if checkpointing == "on":
                model.gradient_checkpointing_enable({"use_reentrant": False})
            for batch in args.batches:
                torch.manual_seed(1)
                ids = torch.randint(shape.vocabulary, (batch, args.length), device="cuda")
                record = {"gpu": torch.cuda.get_device_name(), "model": args.model}
                record |= {"contender": contender, "checkpointing": checkpointing}
                record |= {"batch": batch, "length": args.length}
                try:
                    record |= measure(contender, model, ids, args.steps, args.profile)
                    record |= spread_of(model.get_base_model(), ids) if shape.has_experts else {}
                except torch.OutOfMemoryError:
                    record |= {"ms": None}
                print(json.dumps(record), flush=True)
                if args.output:
                    with args.output.open("a") as file:
                        print(json.dumps(record), file=file)
        del model
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

"""The arguments of vLLM's engine."""

import hashlib
import json
import logging
import os
import tempfile
from bisect import bisect
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel
from vllm import envs

import fp8lora.ops
from fp8lora.ops.attention import flash
from fp8lora.ops.delta.reference import CHUNK
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rollout.vllm.engine.cache import (
    LARGEST_BLOCK,
    Keys,
    State,
    batched_tokens,
    cache_budget,
    cache_bytes,
)
from fp8lora.rollout.vllm.engine.limits import FIXED
from fp8lora.rollout.vllm.engine.plugin import FIT_CACHE, vllms_class
from fp8lora.rollout.vllm.mirror import mirrored_model
from fp8lora.rollout.vllm.mirror.decoder import MirroredWeights
from fp8lora.rollout.vllm.mirror.mixture import MixtureWeights
from fp8lora.rollout.vllm.mirror.weights import SharedWeights
from fp8lora.rollout.vllm.planned import hybrid
from fp8lora.rollout.vllm.planned.model import ARCHITECTURE
from fp8lora.rollout.vllm.planned.weights import PlannedWeights

logger = logging.getLogger(__name__)


def engine_arguments(
    model: PreTrainedModel,
    weights: SharedWeights | PlannedWeights,
    max_model_len: int,
    max_num_seqs: int,
    gpu_memory_utilization: float | None,
    overrides: dict[str, Any],
) -> dict[str, Any]:
    budget = memory_budget(weights.device, gpu_memory_utilization)
    if ranks := ranks_of(model):  # With other numbers of pages, they would schedule other tokens.
        budget = min(ranks.gather(budget))
    defaults: dict[str, Any] = {
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": batched_tokens(max_model_len, max_num_seqs),
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": budget,
        "model_loader_extra_config": {FIT_CACHE: "kv_cache_memory_bytes" not in overrides},
        # With the cache's size given, vLLM only checks that this share of the device is free.
        "gpu_memory_utilization": 0.001,
    }
    if weights.device.type == "cuda":
        defaults["enable_sleep_mode"] = True
        defaults["worker_cls"] = "fp8lora.rollout.vllm.engine.worker.GuestWorker"
    else:
        # vLLM's rotary kernel for CPUs misreads queries that are already split into heads.
        kernels = {"custom_ops": ["all", "-rotary_embedding"]}
        defaults |= {"enforce_eager": True, "compilation_config": kernels}
    if weights.waits_for_device:
        defaults["enforce_eager"] = True
    arguments = defaults | _for_layers(model, weights, max_model_len) | overrides | FIXED
    if isinstance(weights, PlannedWeights):
        # vLLM would compile kernels in advance that our class never launches.
        arguments.setdefault("kernel_config", {"enable_jit_warmup": False})
        arguments |= _uncompiled(overrides)
        if weights.delta_nets:  # vLLM makes no graphs for more sequences than it has pages.
            arguments["max_num_seqs"] = _most_running(weights, arguments)
        if weights.drafter is not None:
            from fp8lora.rollout.vllm.planned.speculator import drafting_arguments  # with Triton

            arguments |= drafting_arguments(arguments)

    # vLLM keys its compile cache on its own configuration, and reuses a graph without checking it.
    config = sampler_config(model, weights)
    key = fingerprint(config, weights)
    arguments["additional_config"] = {**overrides.get("additional_config", {}), "fp8lora": key}
    folder = Path(envs.VLLM_CACHE_ROOT, "fp8lora", key)
    write_atomically(folder / "config.json", config)
    return arguments | {"model": str(folder), "dtype": weights.dtype}


def _most_running(weights: PlannedWeights, arguments: dict[str, Any]) -> int:
    """Of the sequences asked for, as many as the cache could hold with one token each."""
    cells = (2 * own.kv_heads * own.head_dim * weights.dtype.itemsize for own in weights.attentions)
    states = (State(layout.nbytes) for layout in weights.page_layouts().values())
    layers: list[Keys | State] = [*map(Keys, cells), *states]
    asked, room = arguments["max_num_seqs"], arguments["kv_cache_memory_bytes"]
    most = 1 + bisect(range(2, asked + 1), room, key=lambda n: cache_bytes(layers, 1, n, 0, CHUNK))
    if most < asked:
        logger.warning(
            "The sampler's cache has room for the states of %d sequences, so %d run in waves. "
            "A higher gpu_memory_utilization gives it more.",
            most,
            asked,
        )
    return most


def _uncompiled(overrides: dict[str, Any]) -> dict[str, Any]:
    """Our own model class leaves the compiler nothing to fuse. Each decode step is one graph."""
    given = overrides.get("compilation_config") or {}
    if not isinstance(given, dict):  # a `CompilationConfig` is its owner's whole choice
        return {}
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {"compilation_config": graphs | given}


def _for_layers(
    model: PreTrainedModel, weights: SharedWeights | PlannedWeights, max_model_len: int
) -> dict[str, Any]:
    """Triton's kernels are chosen where vLLM's own choice could need a CUDA compiler."""
    if any(getattr(vllms_class(weights), f"is_{k}", False) for k in ("hybrid", "attention_free")):
        state = getattr(model.config.get_text_config(), "mamba_ssm_dtype", None)
        return {
            # Only prompts longer than a page, of many hundred tokens, could share their states.
            "enable_prefix_caching": False,
            "mamba_ssm_cache_dtype": state or "auto",
            "gdn_prefill_backend": "triton",
            # Below this, vLLM pads its table of states, and its CPU kernel refuses the table.
            "max_model_len": max(max_model_len, LARGEST_BLOCK),
        }
    if isinstance(weights, PlannedWeights) and weights.delta_nets:
        return {"prefix_match_unit": CHUNK}  # or siblings could share only whole pages of a prompt
    shapes = weights.attentions if isinstance(weights, MirroredWeights | PlannedWeights) else []
    if weights.device.type == "cuda" and any(own.head_dim > flash.WIDEST_HEAD for own in shapes):
        return {"attention_backend": "TRITON_ATTN"}
    return {}


def memory_budget(device: torch.device, share_of_total: float | None) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
    else:
        memory = psutil.virtual_memory()
        free, total = memory.available, memory.total
    return cache_budget(free, total, share_of_total)


def sampler_config(model: PreTrainedModel, weights: SharedWeights | PlannedWeights) -> str:
    if isinstance(weights, PlannedWeights):
        architecture = hybrid.ARCHITECTURE if weights.delta_nets else ARCHITECTURE
        return json.dumps(_outline(weights, architecture), indent=2)
    config = json.loads(model.config.get_text_config().to_json_string(use_diff=False))
    for name in ("quantization_config", "compression_config", "auto_map", "_name_or_path"):
        config.pop(name, None)
    if isinstance(weights, MirroredWeights):
        config = _outline(weights, mirrored_model.ARCHITECTURE) | {"mirrored": config}
    else:
        config["architectures"] = [weights.model_class.__name__]
    if isinstance(weights, MixtureWeights):
        config = weights.dense_config(config) | {"mixture": config}
    if "mrope_section" in (rope := config.get("rope_parameters") or {}):
        # On text, the axes of a multimodal rotary embedding all have the same position.
        config["rope_parameters"] = {k: v for k, v in rope.items() if "mrope" not in k}
    return json.dumps(config, indent=2, sort_keys=True)


def _outline(weights: MirroredWeights | PlannedWeights, architecture: str) -> dict[str, Any]:
    """The sizes alone: vLLM would act on a family's name, its towers or its rotary's axes."""
    widest = max(weights.attentions, key=lambda shape: shape.head_dim)
    vocab_size, hidden_size = weights.head.shape
    return {
        "model_type": "mistral",
        "architectures": [architecture],
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": len(weights.attentions),
        "num_attention_heads": widest.heads,
        "num_key_value_heads": widest.kv_heads,
        "head_dim": widest.head_dim,
        "sliding_window": None,
        "bos_token_id": None,
        "eos_token_id": None,
        "max_position_embeddings": 2**24,  # transformers computes its angles for any position
    }


def fingerprint(config: str, weights: SharedWeights | PlannedWeights) -> str:
    """Changes with the ranks, the scaling, the activations and the code of the op itself."""
    baked_in = (
        (weights.projections, weights.experts) if isinstance(weights, SharedWeights) else None
    )
    blocks = weights.blocks if isinstance(weights, MixtureWeights) else None
    digest = hashlib.sha256(f"{config} {baked_in} {blocks}".encode())
    for source in sorted(Path(fp8lora.ops.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)

"""The arguments of vLLM's engine."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from vllm import envs

import fp8lora.ops
from fp8lora.models import FAMILIES
from fp8lora.rollout.vllm.limits import FIXED, check_engine_arguments
from fp8lora.rollout.vllm.model import ARCHITECTURE
from fp8lora.rollout.vllm.planned import PlannedWeights
from fp8lora.rollout.vllm.plugin import LIKE_LLAMA
from fp8lora.rollout.vllm.weights import SharedWeights

LARGEST_KV_BLOCK = 128  # tokens
FREE_MEMORY_SHARE = 0.6
PREFILL_TOKENS = 8192


def engine_arguments(
    model: PreTrainedModel,
    weights: SharedWeights | PlannedWeights,
    max_model_len: int,
    max_num_seqs: int,
    gpu_memory_utilization: float | None,
    overrides: dict[str, Any],
) -> dict[str, Any]:
    check_engine_arguments(overrides)
    tokens = max_model_len * max_num_seqs
    needed = kv_cache_bytes(model.config, weights.dtype, max_model_len, max_num_seqs)
    defaults: dict[str, Any] = {
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max(max_num_seqs, min(tokens, PREFILL_TOKENS)),
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": min(needed, memory_budget(weights.device, gpu_memory_utilization)),
        # With the cache's size given, vLLM only checks that this share of the device is free.
        "gpu_memory_utilization": 0.001,
    }
    if weights.device.type == "cuda":
        defaults["enable_sleep_mode"] = True
        defaults["worker_cls"] = "fp8lora.rollout.vllm.worker.GuestWorker"
    else:
        defaults |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["all"]}}
    arguments = defaults | overrides | FIXED
    if isinstance(weights, PlannedWeights):
        arguments |= _uncompiled(overrides)

    # vLLM keys its compile cache on its own configuration, and reuses a graph without checking it.
    config = sampler_config(model, weights)
    key = fingerprint(config, weights)
    arguments["additional_config"] = {**overrides.get("additional_config", {}), "fp8lora": key}
    folder = Path(envs.VLLM_CACHE_ROOT, "fp8lora", key)
    write_atomically(folder / "config.json", config)
    return arguments | {"model": str(folder), "dtype": weights.dtype}


def _uncompiled(overrides: dict[str, Any]) -> dict[str, Any]:
    """Our own model class leaves the compiler nothing to fuse. Each decode step is one graph."""
    given = overrides.get("compilation_config") or {}
    if not isinstance(given, dict):  # a `CompilationConfig` is its owner's whole choice
        return {}
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {"compilation_config": graphs | given}


def kv_cache_bytes(config: PreTrainedConfig, dtype: torch.dtype, length: int, count: int) -> int:
    """What `count` sequences of `length` tokens can fill, plus the block that vLLM keeps empty."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim
    tokens = count * (length + -length % LARGEST_KV_BLOCK) + LARGEST_KV_BLOCK
    return tokens * per_token * dtype.itemsize


def memory_budget(device: torch.device, share_of_total: float | None) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
    else:
        memory = psutil.virtual_memory()
        free, total = memory.available, memory.total
    return int(FREE_MEMORY_SHARE * free if share_of_total is None else share_of_total * total)


def _architecture(model: PreTrainedModel, weights: SharedWeights | PlannedWeights) -> str:
    if isinstance(weights, PlannedWeights):
        return ARCHITECTURE
    layer = FAMILIES[model.config.model_type].layer
    return LIKE_LLAMA if layer and not layer.mixer.head_norms else type(model).__name__


def sampler_config(model: PreTrainedModel, weights: SharedWeights | PlannedWeights) -> str:
    config = json.loads(model.config.to_json_string(use_diff=False))
    for name in ("quantization_config", "compression_config", "auto_map", "_name_or_path"):
        config.pop(name, None)
    # A head of its own can alias the embeddings just as well, and can take an adapter.
    config |= {"architectures": [_architecture(model, weights)], "tie_word_embeddings": False}
    return json.dumps(config, indent=2, sort_keys=True)


def fingerprint(config: str, weights: SharedWeights | PlannedWeights) -> str:
    """Changes with the ranks, the scaling, the activations and the code of the op itself."""
    baked_in = weights.projections if isinstance(weights, SharedWeights) else None
    digest = hashlib.sha256(f"{config} {baked_in}".encode())
    for source in sorted(Path(fp8lora.ops.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)

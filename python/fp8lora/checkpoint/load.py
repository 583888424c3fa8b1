"""`from_pretrained`: transformers builds the model over memory-mapped files; then each linear
layer and each expert in turn goes to the device and becomes FP8."""

import copy
import os
import warnings
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from fp8lora.checkpoint.architecture import build_skeleton, read_config, unloaded_names
from fp8lora.checkpoint.experts import (
    adopt_experts,
    check_experts,
    on_device,
    read_stand_ins,
    stand_in,
    stored_matrices,
)
from fp8lora.checkpoint.formats import DeferredExperts
from fp8lora.checkpoint.origin import Origin, is_text_of, location, vocab_size
from fp8lora.checkpoint.reader import Checkpoint, check_bytes
from fp8lora.checkpoint.source import HUB_OPTIONS, CheckpointError, Source
from fp8lora.guards.device import place, resolve_device
from fp8lora.interop.experts import has_fp8_experts
from fp8lora.interop.pretrained import guard_save_pretrained
from fp8lora.interop.wrapping import expect_adapters
from fp8lora.models.selection import select_layers, skipped_layers, warn_of_unquantized_experts
from fp8lora.nn import FP8Linear
from fp8lora.nn.convert import fuse, install_linear, model_modes, quantize_layers
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.parallel.cuts import check_split
from fp8lora.parallel.loading import Recipe, split
from fp8lora.parallel.ranks import ranks_of
from fp8lora.parallel.slices import await_fsdp, load_slices
from fp8lora.tensor import FP8Tensor, resolve_block_size

_CONFLICTING_OPTIONS = ("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    load_in_fp8: bool | str = True,
    *,
    activations: str = "fp8",
    backward: str | None = None,
    block_size: Sequence[int] = (128, 128),
    skip: Sequence[str] = (),
    kv_cache: str = "bf16",
    tensor_parallel_size: int = 1,
    fsdp: bool = False,
    fast_inference: bool | None = None,
    max_lora_rank: int | None = None,
    max_seq_length: int | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a causal language model, or a multimodal one, with its text layers frozen in FP8.

    Args:
        name_or_path: a directory or a Hub name, holding safetensors in bf16 or in FP8.
        load_in_fp8: `True` or `"row"`, `"block"` or `"tensor"`. An FP8 checkpoint keeps its own
            scaling. `False` gives an ordinary model, and dequantizes an FP8 checkpoint.
        activations, backward, block_size: as for `quantize_model`.
        skip: layers whose name contains one of these are not FP8, even if they are stored so.
        kv_cache: `"fp8"` halves the sampler's cache. Keys and values are then rounded in training
            too, which changes the model a little, and keeps the sampler exact.
        tensor_parallel_size: splits each layer over this many of torchrun's processes. They must
            all make this call, and then run the model on the same inputs.
        fsdp: loads only this rank's slice of each layer, for an `SFTTrainer` with `fsdp=True`.
        fast_inference, max_lora_rank: kept for `GRPOTrainer`: whether to sample with vLLM, and
            the largest adapter rank that it must hold.
        max_seq_length: the most tokens that fp8lora's trainers give a sequence.
        kwargs: passed on to transformers. `device_map` must name one device; the default is the
            current GPU if there is one, which under torchrun becomes this rank's.
    """
    scaling = "row" if load_in_fp8 is True else load_in_fp8
    if scaling not in (False, "row", "block", "tensor"):
        raise ValueError(
            f"load_in_fp8 must be True, False, 'row', 'block' or 'tensor', got {load_in_fp8!r}"
        )
    if max_seq_length is not None and not (type(max_seq_length) is int and max_seq_length > 1):
        raise ValueError(f"max_seq_length must be a whole number above 1, got {max_seq_length!r}")
    if kv_cache not in ("bf16", "fp8"):
        raise ValueError(f"kv_cache must be 'bf16' or 'fp8', got {kv_cache!r}")
    if not (type(tensor_parallel_size) is int and tensor_parallel_size > 0):
        raise ValueError(f"tensor_parallel_size must be 1 or more, got {tensor_parallel_size!r}")
    check_split(tensor_parallel_size, is_fp8=bool(scaling), fsdp=fsdp)
    modes = model_modes(activations, backward)
    resolve_block_size((1, 1), "block", block_size)
    device = resolve_device(kwargs.pop("device_map", None))
    wants_info = kwargs.pop("output_loading_info", False)

    model, info, deferred = _load_as_stored(name_or_path, modes, **kwargs)
    read_stand_ins(model, dim=2)  # of experts that are linear layers of their own
    is_quantized = any(
        isinstance(m, FP8Tensor) for p in model.parameters() for m in stored_matrices(p)
    )
    selected = select_layers(model, skip) if scaling else []
    how = [] if is_quantized else selected, str(scaling), block_size
    recipe = Recipe(selected, *(deferred if is_quantized and deferred else how), modes, device)
    if scaling and (tensor_parallel_size > 1 or fsdp):  # What follows passes over these parts.
        if fsdp:
            load_slices(model, recipe)
        else:
            split(model, tensor_parallel_size, recipe)
    if scaling and not is_quantized:
        _quantize(model, recipe)
        _warn_if_little_is_fp8(model)
    else:
        names = [name for name, _ in model.named_modules(remove_duplicate=False)]
        target = torch.device("cpu") if fsdp and not scaling else device
        _adopt_fp8_weights(model, target, skipped_layers(names, skip) if scaling else set(names))
        if scaling and deferred:
            _quantize(model, recipe)
    read_stand_ins(model, dim=3)
    (await_fsdp if fsdp else place)(model, device)
    expect_adapters(model)
    if scaling:
        guard_save_pretrained(model)
        fuse(model)
        warn_of_unquantized_experts(model, skip)
    if kv_cache == "fp8":
        round_keys_and_values(model)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # a sampler sizes its KV cache by the memory that is free
    model.fp8lora_rollout_options = {
        "fast_inference": fast_inference,
        "max_lora_rank": max_lora_rank,
    }
    model.fp8lora_max_seq_length = max_seq_length
    return (model, info) if wants_info else model


def _load_as_stored(
    name_or_path: str | os.PathLike[str], modes: dict[str, str], **options: Any
) -> tuple[Any, dict[str, Any], DeferredExperts | None]:
    """The model on the CPU, still backed by the files; transformers' report; and what is left."""
    for name in _CONFLICTING_OPTIONS:
        if options.pop(name, None):
            raise ValueError(f"{name} cannot be used here: load_in_fp8 chooses the quantization")
    if options.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors=False is not supported: pickled weights are never read")
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    variant = options.pop("variant", None)
    checkpoint = Checkpoint(Source(name_or_path, **hub), variant)
    check_experts(checkpoint.source.name, checkpoint.names)
    remote = {"trust_remote_code": bool(options.pop("trust_remote_code", False))}
    if remote["trust_remote_code"]:
        remote |= hub | {"code_revision": options.pop("code_revision", None)}
    dtype = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", None) or dtype or "auto"
    generation_config = options.pop("generation_config", None) or _generation_config(checkpoint)

    if "config" in options:
        config = copy.deepcopy(options.pop("config"))
        vars(config).pop("quantization_config", None)
    else:
        config, options = read_config(checkpoint, **remote, **options)
    if dtype == "auto" and checkpoint.is_quantized:
        stated = config.dtype or config.get_text_config().dtype
        dtype = stated if stated in (torch.float16, torch.float32) else torch.bfloat16
    skeleton_config = copy.deepcopy(config)
    skeleton_config._attn_implementation, skeleton_config.dtype = "eager", None
    skeleton = build_skeleton(skeleton_config, **remote)
    if type(skeleton.config) is not type(config):  # the text model of a multimodal checkpoint
        dtype = (config.dtype or dtype) if dtype == "auto" else dtype
        config = config.get_text_config()

    tolerates_mismatch = options.pop("ignore_mismatched_sizes", False)
    options.setdefault("use_kernels", "kernel_config" in options)  # They are code from the Hub.
    model, info = type(skeleton).from_pretrained(
        None,
        config=config,
        state_dict={
            name: stand_in(name, checkpoint.read(name, **modes)) for name in checkpoint.names
        },
        dtype=dtype,
        device_map="cpu",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, by name
        generation_config=generation_config,
        **options,
    )
    _check_complete(checkpoint.source.name, info, tolerates_mismatch)
    model.name_or_path = model.config.name_or_path = checkpoint.source.name
    unloaded = unloaded_names(model, checkpoint.names) or is_text_of(checkpoint.config, model)
    model.fp8lora_origin = Origin(
        location(name_or_path),
        checkpoint.source.revision,
        str(hub["subfolder"]) if hub.get("subfolder") else None,
        variant,
        vocab_size(model),
        checkpoint.is_quantized,
        larger_checkpoint=checkpoint.source.folder if unloaded else None,
    )
    return model, info, checkpoint.deferred_experts


def _generation_config(checkpoint: Checkpoint) -> Any:
    stored = checkpoint.source.read_json("generation_config.json")
    if stored is None:
        return GenerationConfig.from_model_config(dict(checkpoint.config))
    return GenerationConfig.from_dict(stored)


def _check_complete(origin: str, info: dict[str, Any], tolerates_mismatch: bool) -> None:
    """transformers would fill these with random numbers."""
    if missing := sorted(info["missing_keys"]):
        raise CheckpointError(f"{origin} lacks {len(missing)} tensors: {', '.join(missing[:5])}")
    for name, stored, expected in sorted(info["mismatched_keys"]):
        if not tolerates_mismatch:
            raise CheckpointError(
                f"{name} has shape {list(stored)} in {origin}, but config.json implies "
                f"{list(expected)}"
            )


def _quantize(model: Any, recipe: Recipe) -> None:
    quantized = set(recipe.quantized)
    names = [name for name in recipe.selected if name in quantized]
    read = partial(on_device, device=recipe.device)
    options = recipe.modes | {"block_size": recipe.block_size}
    quantize_layers(model, names, recipe.scaling, recipe.device, read, **options)
    for name, weight in model.named_parameters():
        if isinstance(weight, FP8Tensor) and not weight.scale.isfinite().all():
            raise CheckpointError(f"{name} holds a value that is not finite")


def _warn_if_little_is_fp8(model: Any) -> None:
    total = sum(parameter.numel() for parameter in model.parameters())
    head = model.get_output_embeddings()
    embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding) or m is head]
    remaining = total - sum(p.numel() for p in {p for e in embeddings for p in e.parameters()})
    quantized = sum(p.numel() for p in model.parameters() if isinstance(p, FP8Tensor))
    if quantized < remaining / 2 and not ranks_of(model):
        warnings.warn(
            f"only {quantized / total:.0%} of {type(model).__name__}'s parameters are now FP8: "
            "towers, skipped layers and weights outside nn.Linear and plain experts keep "
            "their dtype",
            stacklevel=3,
        )


def _adopt_fp8_weights(model: nn.Module, device: torch.device, dequantize: Collection[str]) -> None:
    """Puts a checkpoint's FP8 weights in FP8 layers.

    Those of the layers in `dequantize` are expanded, as is any that neither a linear layer nor
    plain experts own.
    """
    for name in select_layers(model):
        layer = model.get_submodule(name)
        if not (isinstance(layer, nn.Linear) or name in dequantize or has_fp8_experts(layer)):
            adopt_experts(name, layer, device)
    expanded: dict[nn.Parameter, nn.Parameter] = {}  # so that tied weights stay tied
    for name, stored in list(model.named_parameters(remove_duplicate=False)):
        if not isinstance(stored, FP8Tensor):
            continue
        owner, _, attribute = name.rpartition(".")
        layer = model.get_submodule(owner)
        if has_fp8_experts(layer) or isinstance(layer, FP8Linear):
            continue
        if stored not in expanded:
            weight: Any = stored.detach().to(device).contiguous()
            check_bytes(name, weight)
            if isinstance(layer, nn.Linear) and owner not in dequantize:
                install_linear(model, owner, FP8Linear(weight, layer.bias).train(layer.training))
                continue
            expanded[stored] = nn.Parameter(weight.dequantize())
        setattr(layer, attribute, expanded[stored])

"""A checkpoint's own draft layer, for multi-token prediction, as tensors of a `Drafter`."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.reader import Checkpoint
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.models import text_family
from fp8lora.rollout.drafting.shape import is_dense
from fp8lora.tensor import FP8Tensor

_ATTENTION, _MLP = "layers.0.self_attn", "layers.0.mlp"


def has_whole_layer(model: Any) -> bool:
    """Whether the drafter can draft from it before any lesson."""
    with suppress(CheckpointError, OSError):
        return is_dense(model) and _checkpoint_of(model) is not None
    return False


def read_layer(model: Any) -> dict[str, Tensor]:
    """In fp32, or nothing if there is none. Experts are left out: the drafter has one MLP."""
    if (checkpoint := _checkpoint_of(model)) is None:
        return {}

    def read(module: str) -> Tensor:
        if (name := f"mtp.{module}.weight") not in checkpoint.names:
            raise CheckpointError(f"it has no {name}")
        tensor = checkpoint.read(name)
        return tensor.dequantize(torch.float32) if isinstance(tensor, FP8Tensor) else tensor.float()

    def norm(module: str) -> Tensor:
        return read(module) + text_family(model).layer.stream_norm.offset  # type: ignore[union-attr]

    def folded(matrices: list[str], *norms: str) -> Tensor:
        """The drafter's norms before its matrices have no weights."""
        try:
            return torch.cat(list(map(read, matrices))).mul_(torch.cat(list(map(norm, norms))))
        except RuntimeError as error:
            raise CheckpointError(f"mtp.{matrices[0]} does not fit: {error}") from error

    tensors = {
        "join": folded(["fc"], "pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        "qkv": folded([f"{_ATTENTION}.{x}_proj" for x in "qkv"], "layers.0.input_layernorm"),
        "output": read(f"{_ATTENTION}.o_proj"),
        "q_norm": norm(f"{_ATTENTION}.q_norm"),
        "k_norm": norm(f"{_ATTENTION}.k_norm"),
        "last_norm": norm("norm"),
    }
    last_state = torch.eye(hidden := len(tensors["join"]))  # It reads no other.
    tensors["mix"] = torch.nn.functional.pad(last_state, (2 * hidden, 0))
    if is_dense(model):
        names = [f"{_MLP}.gate_proj", f"{_MLP}.up_proj"]
        tensors["gate_up"] = folded(names, "layers.0.post_attention_layernorm")
        tensors["down"] = read(f"{_MLP}.down_proj")
    return tensors


def _checkpoint_of(model: Any) -> Checkpoint | None:
    family = text_family(model)
    if not (family and family.has_draft_layer and (origin := origin_of(model)).larger_checkpoint):
        return None
    checkpoint = Checkpoint(Source(origin.larger_checkpoint), origin.variant)
    return checkpoint if "mtp.fc.weight" in checkpoint.names else None

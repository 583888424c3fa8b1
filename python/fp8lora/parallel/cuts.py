"""How a model's tensors divide among ranks. It needs neither their values nor the other ranks.

What makes a sublayer's inner features is cut by rows, and what reads them by columns. Every expert
is cut like an MLP, so all ranks route alike and have equal work.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8lora.interop.delta_rule import qkv_widths, small_gates_of
from fp8lora.interop.experts import DOWN, GATE_UP
from fp8lora.models import family as declared
from fp8lora.models import text_family

ROWS, COLUMNS = -2, -1
_SMALL_LAYERS = "conv1d", "in_proj_a", "in_proj_b", "in_proj_ba"  # of a delta net


class Cut(NamedTuple):
    """Runs of features lie one after another along `dim`. A rank has an equal slice of each."""

    dim: int
    widths: tuple[int, ...]
    unit: int = 1  # features that stay together, as a head's do

    def spans(self, index: int, ranks: int) -> list[range]:
        starts = (sum(self.widths[:run]) for run in range(len(self.widths)))
        return [
            range(start + width // ranks * index, start + width // ranks * (index + 1))
            for start, width in zip(starts, self.widths, strict=True)
        ]


def take(tensor: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    """A dense copy, which reads no other values."""
    return torch.cat([tensor.narrow(dim, s.start, len(s)) for s in spans], dim).contiguous()


def check_split(size: int, *, is_fp8: bool = True, fsdp: bool = False) -> None:
    """Refuses the settings that do not go with `tensor_parallel_size`."""
    if size > 1 and fsdp:
        raise ValueError("fsdp and tensor_parallel_size each shard the model: choose one")
    if size > 1 and not is_fp8:
        raise ValueError("tensor_parallel_size splits FP8 layers, and load_in_fp8 is off")


def cuts_of(model: Any, ranks: int, block_size: Sequence[int] | None = None) -> dict[str, Cut]:
    """By parameter, for a transformers model with no adapter. Any other parameter stays whole."""
    cuts = {
        f"{name}.{path}": cut
        for name, layer in decoder_layers(model).items()
        for path, cut in _of_layer(layer, text_family(model))
    }
    pieces = 0  # the most that the model can be cut into
    for name, cut in cuts.items():
        unit = math.lcm(cut.unit, block_size[cut.dim] if block_size and is_fp8_matrix(name) else 1)
        pieces = math.gcd(pieces, *(1 if width % unit else width // unit for width in cut.widths))
    if pieces % ranks:
        sizes = ", ".join(str(size) for size in range(1, pieces + 1) if pieces % size == 0)
        blocks = f", in whole blocks of {block_size[0]} x {block_size[1]}" if block_size else ""
        raise ValueError(
            f"tensor_parallel_size={ranks} does not divide this model's key heads and the width "
            f"of its MLPs{blocks}. The sizes that do: {sizes}"
        )
    return cuts


def decoder_layers(model: Any) -> dict[str, Any]:
    family = text_family(model)
    if family is None or family.layer is None:
        raise ValueError(
            "tensor_parallel_size needs a family whose layers are fused (docs/models.md), and "
            f"{model.config.get_text_config().model_type} is not one"
        )
    if family.has_streams:
        raise ValueError(
            f"tensor_parallel_size cannot split the gated residual streams of {family.model_type}"
        )
    layers = set(model.get_decoder().layers)
    return {name: module for name, module in model.named_modules() if module in layers}


def is_fp8_matrix(name: str) -> bool:
    """Of the parameters that are cut, whether a plan needs this one in FP8."""
    path = name.split(".")
    return path[-1] in ("weight", GATE_UP, DOWN) and path[-2] not in _SMALL_LAYERS


def _of_layer(layer: Any, family: Any) -> Iterator[tuple[str, Cut]]:
    parts: declared.Layer = family.layer
    if family.delta_net and hasattr(layer, family.delta_net.attribute):
        yield from _of_delta_net(layer, family.delta_net)
    else:
        yield from _of_attention(layer, parts.mixer)
    part, beside = parts.feed_forward, parts.experts_beside
    if isinstance(part, declared.GatedMLP):
        yield from _of_mlp(layer, part)
    elif not hasattr(getattr(layer, part.attribute), part.experts):
        yield from _of_mlp(layer, declared.GatedMLP())
    else:
        yield from _of_experts(layer, f"{part.attribute}.{part.experts}")
        if part.shared:
            shared = declared.GatedMLP(attribute=f"{part.attribute}.{part.shared.attribute}")
            yield from _of_mlp(layer, shared)
    if beside and hasattr(layer, beside.experts):
        yield from _of_experts(layer, beside.experts)


def _by_rows(layer: Any, path: str, widths: Sequence[int], unit: int) -> Iterator[tuple[str, Cut]]:
    yield f"{path}.weight", Cut(ROWS, tuple(widths), unit)
    if layer.get_submodule(path).bias is not None:
        yield f"{path}.bias", Cut(0, tuple(widths), unit)


def _of_attention(layer: Any, part: declared.Attention) -> Iterator[tuple[str, Cut]]:
    module = getattr(layer, part.attribute)
    dim, queries = module.head_dim, getattr(module, part.output).in_features
    if part.head_norms and len(getattr(module, part.head_norms[0].attribute).weight) > dim:
        raise ValueError(
            f"tensor_parallel_size cannot split a {type(module).__name__}, whose query and key "
            "norms span all its heads"
        )
    for name in part.qkv:
        if (linear := getattr(module, name, None)) is not None:
            rows = linear.out_features
            widths = [rows] if len(part.qkv) > 1 else [queries, *[(rows - queries) // 2] * 2]
            yield from _by_rows(layer, f"{part.attribute}.{name}", widths, dim)
    yield f"{part.attribute}.{part.output}.weight", Cut(COLUMNS, (queries,), dim)


def _of_delta_net(layer: Any, part: declared.DeltaNet) -> Iterator[tuple[str, Cut]]:
    net, at = getattr(layer, part.attribute), part.attribute
    *apart, last = part.qkv_gates
    for name in apart:
        yield from _by_rows(layer, f"{at}.{name}", qkv_widths(net), 1)
    for name in (last, *small_gates_of(net)):  # These have a run of rows for each key head.
        rows = getattr(net, name).out_features
        yield from _by_rows(layer, f"{at}.{name}", [rows], rows // net.num_k_heads)
    yield f"{at}.conv1d.weight", Cut(0, qkv_widths(net))
    yield from ((f"{at}.{name}", Cut(0, (net.num_v_heads,))) for name in ("A_log", "dt_bias"))
    yield f"{at}.{part.output}.weight", Cut(COLUMNS, (net.value_dim,), net.head_v_dim)


def _of_mlp(layer: Any, part: declared.GatedMLP) -> Iterator[tuple[str, Cut]]:
    width = layer.get_submodule(f"{part.attribute}.{part.down}").in_features
    for name in part.gate_up:
        widths = [width] * (2 // len(part.gate_up))
        yield from _by_rows(layer, f"{part.attribute}.{name}", widths, 1)
    yield f"{part.attribute}.{part.down}.weight", Cut(COLUMNS, (width,))


def _of_experts(layer: Any, path: str) -> Iterator[tuple[str, Cut]]:
    width = layer.get_parameter(f"{path}.{DOWN}").shape[COLUMNS]
    yield f"{path}.{GATE_UP}", Cut(ROWS, (width, width))
    yield f"{path}.{DOWN}", Cut(COLUMNS, (width,))

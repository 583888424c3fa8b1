"""Chooses the FP8 layout that stock transformers and vLLM both read correctly.

Scales are repeated where those readers need finer blocks; FP8 bytes and values never change.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from fp8lora.checkpoint import merge
from fp8lora.checkpoint.architecture import expert_matrix_names, loaded_names, rearranged_matrices
from fp8lora.checkpoint.formats import COARSE_BLOCK_FIELD
from fp8lora.interop.experts import DOWN, STACKS, holds_experts
from fp8lora.models.selection import frozen_weights, select_layers
from fp8lora.nn.experts import matrices_of
from fp8lora.tensor import FP8Stack, FP8Tensor, quantize, quantize_stack

Shape = tuple[int, int]


def matrix_shape(name: str, weight: Tensor) -> Shape:
    """A model's weight's; or, of stacked experts, that of one gate, up or down."""
    return weight.shape[-2] // _parts(name, weight), weight.shape[-1]


def quantize_matrices(name: str, weight: Tensor, block: Shape) -> FP8Tensor:
    if weight.dim() == 2:
        return quantize(weight, "block", block_size=block)
    experts = matrices_of(weight, _parts(name, weight))
    return quantize_stack(experts, len(weight), "block", block_size=block)


def _parts(name: str, weight: Tensor) -> int:
    return STACKS[name.rpartition(".")[2]] if weight.dim() == 3 else 1


def selected_weights(model: Any, skip: Sequence[str]) -> dict[str, Tensor]:
    """Those that are FP8 or could be, by their names in the model without its adapters."""
    plain = merge.plain_layers(model)
    names = select_layers(model, skip, plain.items())
    return {f"{n}.{leaf}": w for n in names for leaf, w in frozen_weights(plain[n]).items()}


def writable_as_fp8(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the weights whose scales other readers could not match to their stored tensors."""
    has_experts = any(weight.dim() == 3 for weight in weights.values())
    if has_experts and expert_matrix_names(model).keys() != STACKS.keys():
        warnings.warn(
            "writing the experts unquantized: this model's can only be stored stacked, where "
            "stock transformers and vLLM do not both read FP8",
            stacklevel=4,
        )
        weights = {name: weight for name, weight in weights.items() if weight.dim() == 2}
    if left_out := rearranged_matrices(model, weights):
        warnings.warn(
            f"writing {left_out[0]} and {len(left_out) - 1} more unquantized: this model's files "
            "hold them joined or transposed, and transformers cannot undo that in FP8",
            stacklevel=4,
        )
    return {name: weight for name, weight in weights.items() if name not in left_out}


class ExportFormat:
    """Row and per-tensor scales are written as compressed-tensors, blocks as fine-grained FP8.

    Experts are written one by one, as FP8 releases have them.
    """

    def __init__(
        self, model: Any, weights: Mapping[str, Tensor], block_of: Mapping[str, Shape]
    ) -> None:
        """Those of the model's `weights` that have a block size will be FP8."""
        shapes = [matrix_shape(name, weights[name]) for name in block_of]
        blocks, chosen = list(block_of.values()), {weights[name] for name in block_of}
        has_experts = any(weight.dim() == 3 for weight in chosen)
        self._matrix_names = expert_matrix_names(model) if has_experts else {}
        self._conversions = get_model_conversion_mapping(model)
        self._activations = getattr(weights[next(iter(block_of))], "activations", "fp8")
        plain = merge.plain_layers(model)
        linears = {f"{n}.weight": m.weight for n, m in plain.items() if isinstance(m, nn.Linear)}
        # By the model's names; `flatten` adds the stored ones.
        self._unquantized = {name for name, weight in linears.items() if weight not in chosen}
        self._unquantized |= {
            f"{name}.{DOWN}"
            for name, layer in plain.items()
            if holds_experts(name, layer) and layer._parameters.get(DOWN) not in chosen
        }
        uses = [weight for weight in linears.values() if weight in chosen]
        self._shares_weights = len(set(uses)) < len(uses)
        self._classes = {type(layer).__name__ for layer in plain.values()}
        self._coarse = max(blocks) if len({bk for _, bk in blocks}) == 1 else None
        # Per-tensor scales become row scales, since vLLM would requantize Q, K and V to one scale.
        self._block: Shape | None = None
        # A stored stack may have one scale for an expert's gate and up together.
        pairs = zip(shapes, blocks, strict=True)
        if not all(bk == k and bn in (1, n, 2 * n) for (n, k), (bn, bk) in pairs):
            # Blocks must divide every weight: transformers infers their size from the grid, and
            # vLLM joins Q, K and V.
            rows, columns = zip(*shapes, *blocks, strict=True)
            self._block = (math.gcd(*rows), math.gcd(*columns))

    def flatten(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Splits each FP8 weight into its bytes and its scales."""
        for name, tensor in chain.from_iterable(starmap(self._one_by_one, tensors)):
            if not isinstance(tensor, FP8Tensor):
                if tensor.ndim >= 2:
                    self._unquantized.add(name)
                yield name, tensor
                continue
            scale = tensor.scale.cpu()
            for axis, step in enumerate(self._block or (1, tensor.shape[-1]), start=-2):
                starts = torch.arange(0, tensor.shape[axis], step, device="cpu")
                scale = scale.index_select(axis, starts // tensor.block_size[axis])
            yield name, tensor.qdata
            yield f"{name}_scale_inv" if self._block else f"{name}_scale", scale

    def _one_by_one(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        experts, _, stack = name.rpartition(".")
        if not isinstance(tensor, FP8Stack):
            yield name, tensor
            return
        endings = self._matrix_names[stack]
        for index in range(len(tensor)):
            parts = tensor.expert(index).chunk(len(endings))
            yield from zip((f"{experts}.{index}{end}" for end in endings), parts, strict=True)

    def _skipped_layers(self, config: dict[str, Any]) -> list[str]:
        """Under every name: a reader that misses one there makes up scales for it."""
        layers = {"lm_head"}  # a tied head has no tensor of its own
        for name in self._unquantized | loaded_names(config, self._unquantized):
            layers.add(name.rpartition(".")[0])
            if ".experts." in name:  # readers hold a layer's experts in one module
                layers.add(name.partition(".experts.")[0] + ".experts")
        return sorted(layers)

    def _warn_if_misread(self, config: dict[str, Any]) -> None:
        renamed = [(s.source_patterns[0], len(s.target_patterns)) for s in self._conversions]
        if any(name.endswith(".weight") and parts > 1 for name, parts in renamed):
            fault, remedy = "fails to cut up its joined tensors", "in bf16"
        elif self._block and any(name.endswith(".scale") for name, _ in renamed):
            fault, remedy = "drops its tensors that are named `scale`", "with row scaling"
        elif not self._block and "Llama4TextExperts" in self._classes:
            fault, remedy = "looks for its experts one by one", "with block scaling"
        elif not self._block and self._shares_weights and config.get("tie_word_embeddings", True):
            fault, remedy = "makes up scales for layers that share a weight", "with block scaling"
        else:
            return
        warnings.warn(
            f"stock transformers cannot load this model in this FP8 format: it {fault}. Load the "
            f"result with fp8lora, or write it {remedy}",
            stacklevel=4,
        )

    def quantization_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The entry for this `config.json`, once every tensor has been through `flatten`."""
        self._warn_if_misread(config)
        skipped = self._skipped_layers(config)
        if self._block is not None:
            refined = self._coarse is not None and self._coarse != self._block
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": self._block,
                "modules_to_not_convert": skipped,
                **({COARSE_BLOCK_FIELD: self._coarse} if refined else {}),
            }
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        per_token = fp8 | {"strategy": "token", "dynamic": True}
        group = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "channel", "dynamic": False},
            "input_activations": per_token if self._activations == "fp8" else None,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": skipped,
        }

"""Chooses the FP8 layout that stock transformers and vLLM both read correctly.

Scales are repeated where those readers need finer blocks; FP8 bytes and values never change.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..tensor import FP8Tensor
from .architecture import loaded_names
from .formats.finegrained import COARSE_BLOCK_FIELD

Shape = tuple[int, int]


class ExportFormat:
    """Row and per-tensor scales are written as compressed-tensors, blocks as fine-grained FP8."""

    def __init__(self, layouts: Iterable[tuple[Shape, Shape]], activations: str = "fp8") -> None:
        """`layouts` holds the shape and the block size of each FP8 weight."""
        shapes, blocks = zip(*layouts, strict=True)
        self._activations = activations
        self._unquantized: set[str] = set()
        self._coarse = blocks[0] if len(set(blocks)) == 1 else None
        # Per-tensor scales become row scales, since vLLM would requantize Q, K and V to one scale.
        self._block: Shape | None = None
        if not all(
            block in (shape, (1, shape[1])) for shape, block in zip(shapes, blocks, strict=True)
        ):
            # Blocks must divide every weight: transformers infers their size from the grid, and
            # vLLM joins Q, K and V.
            rows, columns = zip(*shapes, *blocks, strict=True)
            self._block = (math.gcd(*rows), math.gcd(*columns))

    def flatten(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Splits each FP8 weight into its bytes and its scales."""
        for name, tensor in tensors:
            if not isinstance(tensor, FP8Tensor):
                if tensor.ndim >= 2:
                    self._unquantized.add(name)
                yield name, tensor
                continue
            scale = tensor.scale.cpu()
            for axis, step in enumerate(self._block or (1, tensor.shape[1])):
                starts = torch.arange(0, tensor.shape[axis], step, device="cpu")
                scale = scale.index_select(axis, starts // tensor.block_size[axis])
            yield name, tensor.qdata
            yield f"{name}_scale_inv" if self._block else f"{name}_scale", scale

    def _skipped_layers(self, config: dict[str, Any]) -> list[str]:
        """Under every name: a reader that misses one there makes up scales for it."""
        layers = {"lm_head"}  # a tied head has no tensor of its own
        for name in self._unquantized | loaded_names(config, self._unquantized):
            layers.add(name.rpartition(".")[0])
            if ".experts." in name:  # readers hold a layer's experts in one module
                layers.add(name.partition(".experts.")[0] + ".experts")
        return sorted(layers)

    def quantization_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The entry for this `config.json`, once every tensor has been through `flatten`."""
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

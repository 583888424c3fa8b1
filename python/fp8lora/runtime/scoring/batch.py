"""The one token batch, from which every trainer scores its sequences.

Packed, it is one row with no padding. A group's prompt appears once, as the parent of each
completion, and a completion's last token not at all, since nothing is predicted from it:

    input_ids     p0 p1 p2 a0 a1 b0      prompt p, completions a0 a1 a2 and b0 b1
    position_ids   0  1  2  3  4  3
    segments      [0       ][1  ][2]     the parent of 1 and of 2 is 0
    predictors     2 3 4 2 5             the places that predict a0 a1 a2 b0 b1
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.transfer import to_device


@dataclass(frozen=True)
class Sample:
    """A completion to score, and the prompt before it."""

    prompt: list[int]
    completion: list[int]
    group: int | None = None  # samples of one group have equal prompts
    loss_mask: Sequence[bool] | None = None  # the completion's tokens to score; None: all

    @property
    def inputs(self) -> int:
        return len(self.prompt) + len(self.completion) - 1

    def after(self, tokens: int) -> Self:
        """Without so many of its prompt's first tokens."""
        return replace(self, prompt=self.prompt[tokens:])


@dataclass(frozen=True)
class TokenBatch:
    input_ids: Tensor  # [1, row] if packed, otherwise [sequences, longest]
    predictors: Tensor  # [scored tokens]: places in the flattened `input_ids`
    targets: Tensor  # [scored tokens]
    position_ids: Tensor | None = None
    segments: Segments | None = None

    @classmethod
    def of_prefix(cls, tokens: list[int], prefix: Prefix, device: torch.device) -> Self:
        """It scores nothing, and only leaves its keys and values in `prefix`."""
        segments = Segments([len(tokens)], [None], device, makes=prefix)
        ids, positions = (to_device(row, device) for row in ([tokens], segments.positions()[None]))
        return cls(ids, ids[0, :0], ids[0, :0], positions, segments)

    @classmethod
    def packed(
        cls, samples: Sequence[Sample], device: torch.device, prefix: Prefix | None = None
    ) -> Self:
        """Every prompt begins with `prefix`, if there is one, and the row leaves that out."""
        samples = [sample.after(prefix.length) for sample in samples] if prefix else samples
        ids: list[int] = []
        lengths: list[int] = []
        parents: list[int | None] = []

        def add_segment(tokens: list[int], parent: int | None) -> None:
            if tokens:
                ids.extend(tokens)
                lengths.append(len(tokens))
                parents.append(parent)

        sizes = Counter(sample.group for sample in samples)
        prompts: dict[int, tuple[int, int]] = {}  # a group's segment, and its last token's place
        predictors = []
        for sample in samples:
            fed = sample.completion[:-1]
            if sample.group is None or sizes[sample.group] == 1:
                add_segment(sample.prompt + fed, None)
                prompt_end = len(ids) - len(fed) - 1
            else:
                if sample.group not in prompts:
                    add_segment(sample.prompt, None)
                    prompts[sample.group] = len(lengths) - 1, len(ids) - 1
                parent, prompt_end = prompts[sample.group]
                add_segment(fed, parent)
            predictors.append(np.r_[prompt_end, len(ids) - len(fed) : len(ids)])
        segments = Segments(lengths, parents, device, after=prefix)
        positions = to_device(segments.positions()[None], device)
        scored = _scored(samples, predictors, device)
        return cls(to_device([ids], device), *scored, positions, segments)

    @classmethod
    def padded(cls, samples: Sequence[Sample], device: torch.device) -> Self:
        """A row for each sample, padded on the right, where a causal model needs no mask."""
        longest = max(sample.inputs for sample in samples)
        ids = [s.prompt + s.completion[:-1] + [0] * (longest - s.inputs) for s in samples]
        predictors = [
            row * longest + np.arange(len(sample.prompt) - 1, sample.inputs)
            for row, sample in enumerate(samples)
        ]
        return cls(to_device(ids, device), *_scored(samples, predictors, device))


def _scored(
    samples: Sequence[Sample], predictors: Sequence[np.ndarray], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The predictors and targets that the loss masks leave."""
    masks = [np.ones(len(s.completion)) if s.loss_mask is None else s.loss_mask for s in samples]
    mask = np.concatenate(masks).astype(bool)
    targets = np.concatenate([sample.completion for sample in samples])
    return to_device(np.concatenate(predictors)[mask], device), to_device(targets[mask], device)


def per_token(
    values: Iterable[Iterable[float]], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Joins each sample's per-token values, in the order of a batch's targets."""
    return to_device(list(chain.from_iterable(values)), device, dtype)

"""The one token batch, from which every trainer scores its sequences.

Packed, it is one row with no padding. A group's prompt appears once, as the parent of each
completion, and a completion's last token not at all, since nothing is predicted from it:

    input_ids     p0 p1 p2 a0 a1 b0      prompt p, completions a0 a1 a2 and b0 b1
    position_ids   0  1  2  3  4  3
    segments      [0       ][1  ][2]     the parent of 1 and of 2 is 0
    predictors     2 3 4 2 5             the places that predict a0 a1 a2 b0 b1

An agent's branches have different prompts. Each then continues the last token that it has in common
with the sample before it in its group, so the segments form a deeper tree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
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
    group: int | None = None  # samples of one group may share their first tokens
    loss_mask: Sequence[bool] | None = None  # the completion's tokens to score; None: all

    @property
    def inputs(self) -> int:
        return len(self.prompt) + len(self.completion) - 1

    def after(self, tokens: int) -> Self:
        """Without so many of its prompt's first tokens."""
        return replace(self, prompt=self.prompt[tokens:]) if tokens else self

    @cached_property
    def input_ids(self) -> np.ndarray:
        return np.array(self.prompt + self.completion[:-1])

    def has_prompt_of(self, other: "Sample") -> bool:
        return self.prompt is other.prompt or self.prompt == other.prompt

    def shared_with(self, previous: "Sample | None") -> int:
        """How many inputs it takes from the sample before it in its group."""
        if previous is None or self.group is None:
            return 0
        if self.has_prompt_of(previous):
            return len(self.prompt)
        length = min(self.inputs, previous.inputs)
        differs = self.input_ids[:length] != previous.input_ids[:length]
        return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class TokenBatch:
    input_ids: Tensor  # [1, row] if packed, otherwise [sequences, longest]
    predictors: Tensor  # [scored tokens]: places in the flattened `input_ids`
    targets: Tensor  # [scored tokens]
    position_ids: Tensor | None = None
    segments: Segments | None = None
    # For each sample: the places of its inputs, and how many of them are its prompt's.
    sequences: Sequence[tuple[np.ndarray, int]] = ()

    @classmethod
    def of_prefix(cls, tokens: list[int], prefix: Prefix, device: torch.device) -> Self:
        """It scores nothing, and only leaves in `prefix` what later tokens need of it."""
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
        latest: dict[int | None, tuple[Sample, np.ndarray]] = {}  # by group, with its places
        follows: dict[int, int | None] = {}  # by a sample's first own place: the end of its parent
        cuts, sequences = set[int](), []
        for sample in samples:
            previous, places = latest.get(sample.group, (None, np.arange(0)))
            places = places[: sample.shared_with(previous)]
            end = int(places[-1]) + 1 if len(places) else None
            if own := (sample.prompt + sample.completion[:-1])[len(places) :]:
                follows[len(ids)] = end
            cuts.update([len(ids), end or 0])
            places = np.r_[places, len(ids) : len(ids) + len(own)]
            ids += own
            latest[sample.group] = sample, places
            sequences.append((places, len(sample.prompt)))
        spans = list(pairwise(sorted(cuts | {len(ids)})))
        ending_at: dict[int | None, int] = {stop: index for index, (_, stop) in enumerate(spans)}
        lengths = [stop - start for start, stop in spans]
        parents = [ending_at.get(follows.get(start, start)) for start, _ in spans]
        segments = Segments(lengths, parents, device, after=prefix)
        positions = to_device(segments.positions()[None], device)
        scored = _scored(samples, sequences, device)
        return cls(to_device([ids], device), *scored, positions, segments, sequences)

    @classmethod
    def padded(cls, samples: Sequence[Sample], device: torch.device) -> Self:
        """A row for each sample, padded on the right, where a causal model needs no mask."""
        longest = max(sample.inputs for sample in samples)
        ids = [s.prompt + s.completion[:-1] + [0] * (longest - s.inputs) for s in samples]
        sequences = [
            (row * longest + np.arange(sample.inputs), len(sample.prompt))
            for row, sample in enumerate(samples)
        ]
        scored = _scored(samples, sequences, device)
        return cls(to_device(ids, device), *scored, sequences=sequences)


def _scored(
    samples: Sequence[Sample], sequences: Sequence[tuple[np.ndarray, int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The predictors and targets that the loss masks leave."""
    predictors = [places[prompt - 1 :] for places, prompt in sequences]
    masks = [np.ones(len(s.completion)) if s.loss_mask is None else s.loss_mask for s in samples]
    mask = np.concatenate(masks).astype(bool)
    targets = np.concatenate([sample.completion for sample in samples])
    return to_device(np.concatenate(predictors)[mask], device), to_device(targets[mask], device)


def per_token(
    values: Iterable[Iterable[float]], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Joins each sample's per-token values, in the order of a batch's targets."""
    return to_device(list(chain.from_iterable(values)), device, dtype)

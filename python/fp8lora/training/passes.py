"""Splits a step's sequences into passes, and lays a pass out as tensors.

A packed pass is one row with no padding. A prompt appears once, and a completion's last token not
at all, since nothing is predicted from it:

    input_ids     p0 p1 p2 a0 a1 b0      prompt p, completions a0 a1 a2 and b0 b1
    position_ids   0  1  2  3  4  3
    sequences     [0 1 2 3 4]            each sequence's places in the row, for attention
                  [0 1 2 5 .]
    predictors     2 3 4 2 5             the places that predict a0 a1 a2 b0 b1
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# Attention alone sees padding and repeated prompts. It may see this many times the token budget.
_ATTENTION_ALLOWANCE = 4


@dataclass(frozen=True)
class Sample:
    """A completion to score, and the prompt before it."""

    prompt: list[int]
    completion: list[int]

    @property
    def inputs(self) -> int:
        return len(self.prompt) + len(self.completion) - 1


@dataclass(frozen=True)
class Packing:
    """How attention finds whole sequences in a packed row."""

    sequences: Tensor  # [sequences, longest]: places in the row
    places: Tensor  # [row]: for each place, one spot in the flattened `sequences` that holds it


@dataclass(frozen=True)
class Layout:
    input_ids: Tensor  # [1, row] if packed, otherwise [sequences, longest]
    predictors: Tensor  # [completion tokens]: places in the flattened `input_ids`
    targets: Tensor  # [completion tokens]
    position_ids: Tensor | None = None
    packing: Packing | None = None


def plan_passes(
    samples: Sequence[Sample], max_tokens: int, max_sequences: int, *, packed: bool
) -> list[list[int]]:
    """Indices into `samples` for each pass. A sequence over `max_tokens` gets a pass to itself.

    Samples with one prompt stay together unless they cannot fit in a pass, and similar lengths
    become neighbours.
    """

    def fits(indices: list[int]) -> bool:
        members = [samples[i] for i in indices]
        padded = len(members) * max(sample.inputs for sample in members)
        if len(members) > max_sequences:
            return False
        if not packed:
            return padded <= max_tokens
        prompts = {id(sample.prompt): len(sample.prompt) for sample in members}
        row = sum(prompts.values()) + sum(len(sample.completion) - 1 for sample in members)
        return row <= max_tokens and padded <= _ATTENTION_ALLOWANCE * max_tokens

    groups: dict[int, list[int]] = {}
    for index, sample in enumerate(samples):
        groups.setdefault(id(sample.prompt), []).append(index)
    passes: list[list[int]] = []
    for group in sorted(groups.values(), key=lambda g: -max(samples[i].inputs for i in g)):
        for piece in [group] if fits(group) else [[index] for index in group]:
            if passes and fits(passes[-1] + piece):
                passes[-1] += piece
            else:
                passes.append(list(piece))
    return passes


def packed_layout(samples: Sequence[Sample], device: torch.device) -> Layout:
    """Samples share a prompt when they hold the same list object."""
    ids: list[int] = []
    positions: list[int] = []
    prompt_starts: dict[int, int] = {}
    paths = []
    for sample in samples:
        prompt, fed = sample.prompt, sample.completion[:-1]
        if id(prompt) not in prompt_starts:
            prompt_starts[id(prompt)] = len(ids)
            ids += prompt
            positions += range(len(prompt))
        start = prompt_starts[id(prompt)]
        paths.append(np.r_[start : start + len(prompt), len(ids) : len(ids) + len(fed)])
        ids += fed
        positions += range(len(prompt), sample.inputs)

    longest = max(map(len, paths))
    # Any token will do as right padding under causal attention. Different ones keep the backward
    # pass from adding all its zeros to one address.
    sequences = (np.arange(len(paths) * longest) % len(ids)).reshape(len(paths), longest)
    places = np.empty(len(ids), dtype=np.int64)
    for row, path in enumerate(paths):
        sequences[row, : len(path)] = path
        places[path] = row * longest + np.arange(len(path))
    predictors = [path[len(s.prompt) - 1 :] for path, s in zip(paths, samples, strict=True)]
    return Layout(
        input_ids=to_device([ids], device),
        predictors=to_device(np.concatenate(predictors), device),
        targets=per_token((sample.completion for sample in samples), device),
        position_ids=to_device([positions], device),
        packing=Packing(to_device(sequences, device), to_device(places, device)),
    )


def padded_layout(samples: Sequence[Sample], device: torch.device) -> Layout:
    """A row for each sample, padded on the right, where a causal model needs no mask."""
    longest = max(sample.inputs for sample in samples)
    ids = [s.prompt + s.completion[:-1] + [0] * (longest - s.inputs) for s in samples]
    predictors = (
        range(row * longest + len(sample.prompt) - 1, row * longest + sample.inputs)
        for row, sample in enumerate(samples)
    )
    targets = (sample.completion for sample in samples)
    return Layout(to_device(ids, device), per_token(predictors, device), per_token(targets, device))


def per_token(
    values: Iterable[Iterable[float]], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Joins each sample's per-token values, in the order of a layout's targets."""
    return to_device(list(chain.from_iterable(values)), device, dtype)


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies without waiting for the device, so the host lays out the next pass meanwhile."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    return (
        host.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else host.to(device)
    )

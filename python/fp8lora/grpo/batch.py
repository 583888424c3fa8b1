"""One rank's completions, as they pass through the phases of a step."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fp8lora.data.rows import Row
from fp8lora.episodes.episode import Episode
from fp8lora.rewards.functions import Rewards
from fp8lora.rollout.protocol import Completion
from fp8lora.training.run.reports import Metrics


@dataclass
class Batch:
    """Each list has one entry a completion."""

    rows: list[Row]
    prompts: list[list[int]]
    completions: list[Completion]
    metrics: Metrics = field(default_factory=dict)

    # Of a batch that the trainer chose: each group's place in this rank's order of prompts.
    places: list[int] = field(default_factory=list)
    # With `max_staleness`: how many of each completion's first tokens an earlier policy sampled.
    stale_tokens: list[int] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # With tools.
    environments: list[Any] = field(default_factory=list)

    # Set by scoring.
    texts: list[Any] = field(default_factory=list)
    rewards: Rewards = field(default_factory=Rewards)
    advantages: list[float] = field(default_factory=list)
    total_completions: int = 0  # On all ranks.
    total_tokens: int = 0  # On all ranks, less those of masked completions.

    # Set by the first update, for each pass, and used again by later ones.
    fixed: list[tuple[Tensor, Tensor, Tensor | None]] = field(default_factory=list)

    def samples(self, count: int) -> list[dict[str, Any]]:
        """The first `count` completions, as records for people to read."""
        has_answers = any("answer" in row for row in self.rows)
        columns: dict[str, list[Any]] = {
            "prompt": [row["prompt"] for row in self.rows],
            "completion": self.texts,
            "answer": [row.get("answer") for row in self.rows if has_answers],
            "reward": list(map(_number, self.rewards.total)),
            **{f"rewards/{n}": list(map(_number, v)) for n, v in self.rewards.by_function.items()},
            "advantage": self.advantages,
            **self.rewards.logged_columns,
        }
        return [{k: v[i] for k, v in columns.items() if i < len(v)} for i in range(count)]


@dataclass(frozen=True)
class Outcome:
    """What the other ranks need to know of a batch."""

    lengths: list[int]  # The model's own tokens.
    truncated: list[bool]
    total: list[float]
    named: dict[str, list[float]]  # Each is reported as its mean.

    @classmethod
    def of(cls, batch: Batch) -> "Outcome":
        rewards = batch.rewards
        named = {f"rewards/{name}/mean": values for name, values in rewards.by_function.items()}
        for episode in batch.episodes:
            for name, values in episode.statistics().items():
                named.setdefault(name, []).extend(values)
        lengths = [len(completion.sampled_logprobs) for completion in batch.completions]
        truncated = [completion.truncated for completion in batch.completions]
        return cls(lengths, truncated, rewards.total, named | rewards.logged_metrics)

    @classmethod
    def join(cls, parts: Iterable["Outcome"]) -> "Outcome":
        whole = cls([], [], [], {})
        for part in parts:
            whole.lengths.extend(part.lengths)
            whole.truncated.extend(part.truncated)
            whole.total.extend(part.total)
            for name, values in part.named.items():
                whole.named.setdefault(name, []).extend(values)
        return whole

    def metrics(self) -> Metrics:
        # A share of no calls is 0.
        metrics = {name: _mean(values or [0]) for name, values in self.named.items()}
        for name, values in self.named.items():
            if name.startswith("rewards/") and name.endswith("/mean"):
                metrics[name.removesuffix("mean") + "std"] = _deviation(values)
        return metrics | {
            "reward": _mean(self.total),
            "reward_std": _deviation(self.total),
            "completions/mean_length": _mean(self.lengths),
            "completions/min_length": min(self.lengths),
            "completions/max_length": max(self.lengths),
            "completions/clipped_ratio": _mean(self.truncated),
        }


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value


def _mean(values: Iterable[float]) -> float:
    present = [value for value in values if math.isfinite(value)]
    return statistics.fmean(present) if present else math.nan


def _deviation(values: Iterable[float]) -> float:
    present = [value for value in values if math.isfinite(value)]
    return statistics.stdev(present) if len(present) > 1 else 0.0

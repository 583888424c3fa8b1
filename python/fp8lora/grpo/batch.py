"""One rank's completions, as they pass through the phases of a step."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fp8lora.data.rows import Row
from fp8lora.grpo.rewards import Rewards
from fp8lora.rollout.protocol import Completion
from fp8lora.training.reports import Metrics


@dataclass
class Batch:
    """Each list has one entry a completion. A group's entries share one prompt list."""

    rows: list[Row]
    prompts: list[list[int]]
    completions: list[Completion]
    metrics: Metrics = field(default_factory=dict)

    # Of a batch that the trainer chose: each group's place in this rank's order of prompts.
    places: list[int] = field(default_factory=list)
    # With `max_staleness`: how many of each completion's first tokens an earlier policy sampled.
    stale_tokens: list[int] = field(default_factory=list)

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
        columns: dict[str, list[Any]] = {
            **self.rewards.logged_columns,
            "prompt": [row["prompt"] for row in self.rows],
            "completion": self.texts,
            "reward": [None if math.isnan(value) else value for value in self.rewards.total],
            "advantage": self.advantages,
        }
        return [{k: v[i] for k, v in columns.items() if i < len(v)} for i in range(count)]


@dataclass(frozen=True)
class Outcome:
    """What the other ranks need to know of a batch."""

    lengths: list[int]
    truncated: list[bool]
    total: list[float]
    named: dict[str, list[float]]

    @classmethod
    def of(cls, batch: Batch) -> "Outcome":
        rewards = batch.rewards
        named = {f"rewards/{name}/mean": values for name, values in rewards.by_function.items()}
        lengths = [len(completion.token_ids) for completion in batch.completions]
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
        rewards = [value for value in self.total if not math.isnan(value)]
        return {name: _mean(values) for name, values in self.named.items()} | {
            "reward": _mean(rewards),
            "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
            "completions/mean_length": _mean(self.lengths),
            "completions/clipped_ratio": _mean(self.truncated),
        }


def _mean(values: Iterable[float]) -> float:
    present = [value for value in values if math.isfinite(value)]
    return statistics.fmean(present) if present else math.nan

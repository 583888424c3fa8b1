"""One rank's episodes, as they pass through the phases of a step."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from fp8lora.data.rows import Row
from fp8lora.episodes.episode import Episode
from fp8lora.rewards.functions import Rewards
from fp8lora.rollout.protocol import Completion
from fp8lora.training.run.reports import Metrics


@dataclass(frozen=True)
class Scored:
    """An episode and what it earned. NaN stands for no reward."""

    episode: Episode
    text: Any  # Its completion, as reward functions get it.
    reward: float
    by_function: Mapping[str, float]
    logged: Mapping[str, Any]  # By `log_extra`.
    advantage: float | None = None  # An evaluation has none.

    def sample(self) -> dict[str, Any]:
        """For people to read."""
        row, agent = self.episode.row, self.episode.agent
        return {
            "prompt": row["prompt"],
            "completion": self.text,
            **({"answer": row["answer"]} if "answer" in row else {}),
            "reward": _number(self.reward),
            **{f"rewards/{name}": _number(value) for name, value in self.by_function.items()},
            **({} if self.advantage is None else {"advantage": self.advantage}),
            **({"failure": agent.problem} if agent and agent.failure else {}),
            **self.logged,
        }


@dataclass
class Batch:
    """Whole groups, one after another. The properties are columns of its records."""

    episodes: list[Episode]
    # Of a batch that the trainer chose: the places that it used in this rank's order of prompts.
    places: list[int] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)
    # If groups were scored as they ended: the batch's own, and the flat ones that they replaced.
    verdicts: list["Verdict"] = field(default_factory=list)
    replaced: list["Verdict"] = field(default_factory=list)

    # Set by scoring.
    scored: list[Scored] = field(default_factory=list)
    total_completions: int = 0  # On all ranks.
    total_tokens: int = 0  # On all ranks, less those of masked completions.

    # Set by the first update, for each pass, and used again by later ones.
    fixed: list[tuple[Tensor, Tensor, Tensor | None]] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return [episode.row for episode in self.episodes]

    @property
    def prompts(self) -> list[list[int]]:
        return [episode.prompt for episode in self.episodes]

    @property
    def completions(self) -> list[Completion]:
        return [episode.completion for episode in self.episodes]

    @property
    def texts(self) -> list[Any]:
        return [each.text for each in self.scored]

    @property
    def rewards(self) -> Rewards:
        return Rewards([each.reward for each in self.scored], _by_function(self.scored))

    @property
    def advantages(self) -> list[float]:
        return [each.advantage or 0.0 for each in self.scored]


@dataclass(frozen=True)
class Outcome:
    """What the other ranks need to know of a batch."""

    lengths: list[int]  # The model's own tokens.
    truncated: list[bool]
    total: list[float]
    named: dict[str, list[float]]  # Each is reported as its mean.

    @classmethod
    def of(cls, scored: list[Scored], logged: Mapping[str, list[float]]) -> "Outcome":
        named = {f"rewards/{name}/mean": values for name, values in _by_function(scored).items()}
        episodes = [each.episode for each in scored]
        for record in filter(None, (episode.agent or episode.dialogue for episode in episodes)):
            for name, values in record.statistics().items():
                named.setdefault(name, []).extend(values)
        lengths = [episode.sampled_tokens for episode in episodes]
        truncated = [episode.completion.truncated for episode in episodes]
        return cls(lengths, truncated, [each.reward for each in scored], named | dict(logged))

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


class Verdict(NamedTuple):
    """What some whole groups earned."""

    scored: list[Scored]
    outcome: Outcome

    @property
    def is_flat(self) -> bool:
        """Whether no reward differs from another, which leaves nothing to learn."""
        return len({reward for reward in self.outcome.total if not math.isnan(reward)}) < 2

    def for_other_ranks(self) -> "Verdict":
        scored = [replace(s, episode=for_other_ranks(s.episode), logged={}) for s in self.scored]
        return Verdict(scored, self.outcome)


def for_other_ranks(episode: Episode) -> Episode:
    """Without the user's objects, which may not survive the journey."""
    row = Row({"prompt": episode.row["prompt"]}, episode.row.origin)
    return replace(episode, row=row, lease=None)


def _by_function(scored: list[Scored]) -> dict[str, list[float]]:
    names = scored[0].by_function if scored else ()
    return {name: [each.by_function[name] for each in scored] for name in names}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else value


def _mean(values: Iterable[float]) -> float:
    present = [value for value in values if math.isfinite(value)]
    return statistics.fmean(present) if present else math.nan


def _deviation(values: Iterable[float]) -> float:
    present = [value for value in values if math.isfinite(value)]
    return statistics.stdev(present) if len(present) > 1 else 0.0

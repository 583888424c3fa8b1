"""Rewards completions, and tells how good a policy is and how sure that is."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import compress, zip_longest
from statistics import NormalDist
from typing import Any

import numpy as np

from fp8lora.episodes.episode import Episode, Prompt
from fp8lora.episodes.format import is_left_thinking
from fp8lora.grpo.actor import Actor
from fp8lora.grpo.batch import Outcome, Scored, Verdict
from fp8lora.grpo.config import RewardConfig
from fp8lora.parallel.lockstep import Lockstep
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rewards.functions import RewardFunctions, Rewards, with_reward_models
from fp8lora.rollout.driver import Script, finish
from fp8lora.rollout.protocol import Sampling
from fp8lora.training.model import language_model
from fp8lora.training.run.reports import Metrics

CONFIDENCE = 0.95
_RESAMPLES = 2000


class Judge:
    """The reward functions, reward models and environments' own rewards for an actor's batches."""

    def __init__(
        self,
        actor: Actor,
        args: RewardConfig,
        rewards: Any,
        tokenizers: Any = None,
        *,
        has_thread: bool = False,
    ) -> None:
        device = language_model(actor.model).device
        variables = dict(actor.encoder.chat_template_kwargs)
        functions = with_reward_models(rewards, tokenizers, device, variables)
        own = actor.toolbox.reward_functions() if actor.toolbox else []
        self.functions = RewardFunctions(
            functions,
            args.reward_weights,
            args.reward_timeout,
            own,
            has_agent=actor.has_agent,
            has_thread=has_thread,
        )
        self._actor, self.args = actor, args

    def reward(self, episodes: list[Episode], state: Any) -> Verdict:
        script = self.scoring(episodes, state)
        if (ranks := ranks_of(self._actor.model)) is None:
            return finish(script)
        return Lockstep(ranks).run(lambda _: finish(script), Verdict.for_other_ranks)

    def scoring(self, episodes: list[Episode], state: Any) -> Script[Verdict]:
        """Reward functions are not shown an episode that failed. It has no reward."""
        whole = [episode for episode in episodes if not episode.has_failed]
        environments = [each.environment for each in whole if each.environment is not None]
        if environments and not all(each.lease and each.lease.is_latest for each in whole):
            raise ValueError("the batch's environments were reset: score it before sampling again")
        rewards, texts = Rewards(), self._actor.texts(episodes)
        if whole:
            rows, ids = [each.row for each in whole], [each.completion.token_ids for each in whole]
            shown = list(compress(texts, (not each.has_failed for each in episodes)))
            thinking = list(map(self._is_still_thinking, whole))
            own = environments, [each.agent and each.agent.reward for each in whole]
            rewards = yield from self.functions.scoring(rows, shown, ids, state, thinking, *own)
        earned = (
            (total, _entries(rewards.by_function, index), _entries(rewards.logged_columns, index))
            for index, total in enumerate(rewards.total)
        )
        nothing: Any = math.nan, dict.fromkeys(self.functions.names, math.nan), {}
        scored = [
            Scored(each, text, *(nothing if each.has_failed else next(earned)))
            for each, text in zip(episodes, texts, strict=True)
        ]
        return Verdict(scored, Outcome.of(scored, rewards.logged_metrics))

    def evaluate(
        self,
        prompts: list[Prompt],
        copies: int,
        sampling: Sampling,
        seed: int,
        state: Any,
        per_call: int | None = None,
    ) -> Iterator[Verdict]:
        """Scored batches of whole groups, of `per_call` completions or else a step's worth.

        So a `reward_timeout`, or a reward's memory, that suits a step suits any held-out set.
        """
        actor = self._actor
        scored = copies * max(1, (per_call or actor.max_num_seqs) // copies)
        # With tools or an agent, each rollout holds a thread, and perhaps an environment.
        sampled = scored // copies if actor.toolbox or actor.has_agent else max(1, len(prompts))
        for start in range(0, len(prompts), sampled):
            whole = actor.sample(prompts[start : start + sampled], copies, sampling, seed + start)
            actor.rollout.release()
            for first in range(0, len(whole), scored):
                yield self.reward(whole[first : first + scored], state)

    def deciding(self, outcome: Outcome) -> list[str]:
        """The rewards that must each pay 1 for a completion to pass, with no `pass_reward`.

        Their sum cannot decide: a wrong answer in the right format would pass.
        """
        names = list(by_reward(outcome))
        weights = zip_longest(names, self.args.reward_weights or (), fillvalue=1)
        positive = [str(name) for name, weight in weights if float(weight) > 0]
        return ["accuracy"] if "accuracy" in names else positive or names

    def scores(self, outcome: Outcome, copies: int) -> Metrics:
        """avg@k and pass@k of the whole reward and, if there are several, of each."""
        rewards, pass_reward = by_reward(outcome), self.args.pass_reward
        if pass_reward is None:
            lowest = np.fmin.reduce([rewards[name] for name in self.deciding(outcome)])
            metrics = scores(outcome.total, copies, 1, deciding=lowest)
        else:
            metrics = scores(outcome.total, copies, pass_reward)
        for name, values in rewards.items() if len(rewards) > 1 else ():
            metrics |= {f"rewards/{name}/{k}": v for k, v in scores(values, copies, 1).items()}
        return metrics

    def _is_still_thinking(self, episode: Episode) -> bool:
        if (tokenizer := self._actor.encoder.tokenizer) is None:
            return False
        ids, start = episode.completion.token_ids, episode.last_turn_start
        return is_left_thinking(
            tokenizer, episode.prompt + ids[:start], tokenizer.decode(ids[start:])
        )


def _entries(columns: dict[str, list[Any]], index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in columns.items() if index < len(values)}


def by_reward(outcome: Outcome) -> dict[str, list[float]]:
    """What each reward paid, before its weight."""
    matches = (re.fullmatch("rewards/(.*)/mean", name) for name in outcome.named)
    return {match[1]: outcome.named[match[0]] for match in matches if match}


def prompt_means(rewards: Sequence[float], copies: int) -> np.ndarray:
    """Each prompt's mean reward, which is NaN if none of its completions has one."""
    return np.ma.masked_invalid(np.reshape(rewards, (-1, copies))).mean(1).filled(np.nan)


def scores(
    rewards: Sequence[float], copies: int, pass_reward: float, deciding: np.ndarray | None = None
) -> Metrics:
    """avg@k and pass@k over the prompts that have a reward, each with its interval.

    `deciding` takes the place of `rewards` for pass@k.
    """
    best = np.fmax.reduce(np.reshape(rewards if deciding is None else deciding, (-1, copies)), 1)
    estimates = {
        "avg_at_k": mean_interval(prompt_means(rewards, copies)),
        "pass_at_k": _share_interval(best[~np.isnan(best)] >= pass_reward),
    }
    return {
        name + end: value
        for name, values in estimates.items()
        for end, value in zip(("", "_low", "_high"), values, strict=True)
    }


def mean_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The mean of those that are not NaN, and its bounds by the bootstrap."""
    values, generator = values[~np.isnan(values)], np.random.default_rng(0)
    if not len(values):
        return math.nan, math.nan, math.nan
    means = [generator.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(values.mean()), float(low), float(high)


def _share_interval(passed: np.ndarray) -> tuple[float, float, float]:
    """Wilson's, which has some width even if all pass or none does."""
    if not (count := len(passed)):
        return math.nan, math.nan, math.nan
    share, z = float(passed.mean()), NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre = (count * share + z**2 / 2) / (count + z**2)
    reach = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return share, max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))

"""Signs that a run is learning nothing, each with what to look at."""

import logging
import math
from collections import Counter

from fp8lora.grpo.batch import Batch
from fp8lora.training.run.reports import Metrics

logger = logging.getLogger(__name__)

_MANY_STEPS = 10
_LOW_SAMPLER_WEIGHT = 0.5  # Without masking or truncation, it is 1 on average.


class Signs:
    def __init__(self, is_main: bool) -> None:
        self._is_main, self._streaks, self._told = is_main, Counter[str](), set[str]()

    def after_scoring(self, step: int, batch: Batch) -> None:
        metrics = batch.metrics
        if batch.total_tokens == 0:
            logger.warning(
                "Step %d has nothing to learn from: every completion was truncated and is masked. "
                "Raise max_completion_length.",
                step,
            )
        if math.isnan(metrics["reward"]):
            logger.warning("Step %d has nothing to learn from: every reward is None.", step)
        truncated = f"{metrics['completions/clipped_ratio']:.0%} of the last step's are cut off"
        if self._has_lasted("calls", metrics.get("tools/call_frequency") == 0, _MANY_STEPS):
            logger.warning(
                "No tool has been called for %d steps. Read completions.jsonl. If it has calls, "
                "the tokenizer's response_template does not match them. If not, check that the "
                "chat template shows the tools, and max_completion_length (%s), or teach calls by "
                "SFT first.",
                *(_MANY_STEPS, truncated),
            )
        if self._has_lasted("advantage", metrics["frac_reward_zero_std"] == 1, _MANY_STEPS):
            logger.warning(
                "No group has had an advantage for %d steps, so nothing is learned: a prompt's "
                "completions all get the same reward (now %.3g on average). Read "
                "completions.jsonl. Check that the reward finds their answers, that the task is "
                "neither too hard nor too easy, the temperature, and max_completion_length (%s).",
                *(_MANY_STEPS, metrics["reward"], truncated),
            )

    def after_update(self, step: int, metrics: Metrics) -> None:
        if self._has_lasted("weight", metrics["sampler_weight"] < _LOW_SAMPLER_WEIGHT, 1):
            logger.warning(
                "Step %d kept only %.0f%% of its tokens' weight after the sampler correction. Over "
                "long completions, vllm_importance_sampling_mode='token_truncate' keeps far more.",
                *(step, 100 * metrics["sampler_weight"]),
            )

    def _has_lasted(self, sign: str, shows: bool, steps: int) -> bool:
        """True once in a run, when it has shown for that many steps in a row."""
        self._streaks[sign] = self._streaks[sign] + 1 if shows else 0
        if self._streaks[sign] < steps or sign in self._told:
            return False
        self._told.add(sign)
        return self._is_main

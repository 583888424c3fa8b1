"""The alarm for a sampler that is not running the trainer's policy."""

import math

from fp8lora.rollout.vllm.engine.limits import EXACT_GAP

# Known by identity, so that the same number from a user counts as the user's choice.
DEFAULT_LIMIT = float("0.5")


class PolicyMismatchError(ValueError):
    """The sampler's log-probs are too far from the trainer's for rounding to be the cause."""


def check_gap(
    gap: float, tokens: int, limit: float | None, *, step: int, sampler: object, temperature: float
) -> None:
    """`gap` is the mean absolute difference in log-prob over `tokens` sampled tokens.

    FP8 activations on both sides give about 0.1, and a stale prefix cache about 1.6. One healthy
    token can be off by 2, so a mean over few tokens is allowed more.
    """
    if limit is None:
        return
    allowed, rule = limit * (1 + 4 / math.sqrt(tokens)), f"max_logprob_gap is {limit}"
    if limit is DEFAULT_LIMIT and getattr(sampler, "exact", False):
        # A low temperature magnifies the logits, and their rounding in fp32 with them.
        allowed = EXACT_GAP / min(temperature, 1)
        rule = "an exact sampler leaves no gap (set max_logprob_gap to allow one)"
    if gap <= allowed:
        return
    if not math.isfinite(gap):
        cause = "One of them gave NaN or infinity: look for diverged or damaged weights"
    elif step == 1:
        cause = (
            "They disagree before any update, so they run different models or distributions. Look "
            "for a layer or adapter that the sampler does not apply, log-probs reported before "
            "temperature, top-k or top-p, or heavy dropout"
        )
    else:
        cause = (
            "They agreed at earlier steps, so the sampler has probably missed an update or kept "
            "a prefix cache from before one, or else training has diverged"
        )
    raise PolicyMismatchError(
        f"step {step}: the log-probs of {type(sampler).__name__} and of the trainer differ by "
        f"{gap:.3g} a token over {tokens} tokens, and {rule}. {cause}. The step was not taken. "
        "use_vllm=False samples from the trainer's own model"
    )

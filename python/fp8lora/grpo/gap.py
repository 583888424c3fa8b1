"""The alarm for a sampler that is not running the trainer's policy."""

import math


class PolicyMismatchError(ValueError):
    """The sampler's log-probs are too far from the trainer's for rounding to be the cause."""


def check_gap(gap: float, tokens: int, limit: float | None, *, step: int, sampler: str) -> None:
    """`gap` is the mean absolute difference in log-prob over `tokens` sampled tokens.

    FP8 activations on both sides give about 0.1, and a stale prefix cache about 1.6. One healthy
    token can be off by 2, so a mean over few tokens is allowed more.
    """
    if limit is None or gap <= limit * (1 + 4 / math.sqrt(tokens)):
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
        f"step {step}: the log-probs of {sampler} and of the trainer differ by {gap:.2f} a token "
        f"over {tokens} tokens, and max_logprob_gap is {limit}. {cause}. The step was not taken. "
        "use_vllm=False samples from the trainer's own model"
    )

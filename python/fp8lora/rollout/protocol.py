"""What a trainer needs from whatever samples its policy. Token ids travel end to end."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

from fp8lora.rollout.stops import StopStrings

__all__ = ["Completion", "Rollout", "Sampling"]

PROMPT_ROOM = 4096  # The tokens that a sampler keeps for prompts that are not known yet.
_COLDEST = 1e-35  # Logits are divided by the temperature.


@dataclass(frozen=True)
class Sampling:
    """The distribution to sample from: temperature first, then min-p, top-k and top-p.

    A temperature of 0 is greedy decoding, and a `top_k` of 0 keeps every token. A sampler that
    ignores `stop_strings` only wastes time, since the trainer cuts what comes after one.
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_token_ids: tuple[int, ...] = ()
    min_p: float = 0.0
    stop_strings: StopStrings | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")
        if not self.temperature >= 0:
            raise ValueError(f"temperature must be 0 (greedy) or more, not {self.temperature}")
        if 0 < self.temperature < _COLDEST:
            raise ValueError(f"a temperature of {self.temperature} overflows fp32: 0 is greedy")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.top_k < 0:
            raise ValueError(f"top_k must be 0 (off) or more, not {self.top_k}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 (off) to 1, not {self.min_p}")


@dataclass(frozen=True)
class Completion:
    """One sampled continuation.

    `token_ids` includes the stop token, unless the length limit came first (`truncated`).
    `logprobs` has one entry a token, under the distribution that the token was drawn from, that is
    after temperature and truncation. Under greedy decoding its values are unspecified.

    A sampler leaves `loss_mask` unset. In a rollout with tools, it is false for their tokens.
    """

    token_ids: list[int]
    logprobs: list[float]
    truncated: bool
    loss_mask: list[bool] | None = None

    @property
    def sampled_logprobs(self) -> list[float]:
        """Those of the tokens that the model chose."""
        mask = self.loss_mask
        return self.logprobs if mask is None else list(compress(self.logprobs, mask))


NOTHING_YET = Completion([], [], truncated=True)


def through_stop_string(completion: Completion, sampling: Sampling) -> Completion:
    """The completion, less any tokens after the one that completes a stop string."""
    end = sampling.stop_strings.end(completion.token_ids) if sampling.stop_strings else None
    if end is None:
        return completion
    return Completion(completion.token_ids[:end], completion.logprobs[:end], truncated=False)


def joined(first: Completion, rest: Completion, sampling: Sampling) -> Completion:
    """A completion that was sampled in two pieces. A stop string may span them."""
    if not first.token_ids:
        return rest
    ids, logprobs = first.token_ids + rest.token_ids, first.logprobs + rest.logprobs
    return through_stop_string(Completion(ids, logprobs, rest.truncated), sampling)


class Rollout(Protocol):
    """A sampler. Each step the trainer calls `publish`, `generate` and `release`, in that order."""

    def publish(self) -> None:
        """Makes the model's current adapter the policy that `generate` samples from."""

    def generate(
        self, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
    ) -> list[Completion]:
        """Returns `num_generations` completions of the first prompt, then of the second, and so on.

        All randomness comes from `seed`; torch's global generator is left as it was.
        """

    def release(self) -> None:
        """Frees the KV cache for the update. The next `generate` restores it."""

    def close(self) -> None:
        """Frees everything that the sampler owns. The model's weights stay."""


class Stream(Protocol):
    """Requests that join while others are decoding. A sampler may offer one, from `stream()`."""

    def __len__(self) -> int:
        """How many requests are unfinished."""

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        """Queues one completion of `prompt`. No two unfinished requests may share a key."""

    def step(self) -> dict[Hashable, Completion]:
        """Decodes a little further, and returns the requests that this finished."""

    def interrupt(self) -> dict[Hashable, Completion]:
        """Ends every unfinished request, and returns what each has so far, which may be nothing."""

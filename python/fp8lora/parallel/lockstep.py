"""The first rank alone runs tools, agents and rewards. The others repeat its calls to the sampler.

So every engine gets the same requests in the same steps, however long a tool takes.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from fp8lora.parallel.ranks import Ranks
from fp8lora.rollout.protocol import Completion, Sampling, Stream
from fp8lora.rollout.stops import StopStrings

T = TypeVar("T")


class _Request(NamedTuple):
    key: Hashable
    prompt: list[int]
    sampling: Sampling
    seed: int
    stop_strings: tuple[str, ...]  # in the place of the sampling's, which hold a tokenizer


class _Order(NamedTuple):
    requests: list[_Request]
    method: str | None  # of the stream. None ends the work
    digest: int  # of all that the first rank has sampled
    result: Any = None


class Lockstep:
    """One piece of work. On the first rank, it is also the `Stream` that the work samples from."""

    def __init__(self, ranks: Ranks, stream: Any = None, tokenizer: Any = None) -> None:
        self._ranks, self._stream, self._tokenizer = ranks, stream, tokenizer
        self._requests: list[_Request] = []
        self._digest, self._is_sampling = 0, False

    def run(self, work: Callable[[Stream], T], for_others: Callable[[T], T]) -> T:
        """`work`'s result. The other ranks get what `for_others` leaves of it."""
        if not self._ranks.is_first:
            return self._follow()
        try:
            result = work(self)
        except Exception as error:
            if not self._is_sampling:  # Otherwise the others are in the middle of a layer.
                cause = f"{type(error).__name__}: {error}"
                stop = ValueError(f"the first rank of this model stopped at {cause}")
                with suppress(RuntimeError):  # A timeout has closed the group. `error` says why.
                    self._send(None, stop)
            raise
        self._send(None, for_others(result))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __len__(self) -> int:
        return len(self._stream)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        self._stream.add(key, prompt, sampling, seed)
        strings = sampling.stop_strings.strings if sampling.stop_strings else ()
        plain = replace(sampling, stop_strings=None)
        self._requests.append(_Request(key, list(prompt), plain, seed, strings))

    def step(self) -> dict[Hashable, Completion]:
        self._send("step")
        return self._sample("step")

    def interrupt(self) -> dict[Hashable, Completion]:
        self._send("interrupt")
        return self._sample("interrupt")

    def _send(self, method: str | None, result: Any = None) -> None:
        requests, self._requests = self._requests, []
        self._ranks.of_first(_Order(requests, method, self._digest, result))

    def _sample(self, method: str) -> dict[Hashable, Completion]:
        self._is_sampling = True
        completions: dict[Hashable, Completion] = getattr(self._stream, method)()
        self._is_sampling = False
        self._digest += sum(hash((key, *own.token_ids)) for key, own in completions.items())
        return completions

    def _follow(self) -> Any:
        while True:
            order: _Order = self._ranks.of_first()
            if order.digest != self._digest:
                raise ValueError(
                    "the ranks that hold this model sampled different tokens. With "
                    "tensor_parallel_size they need the same kind of GPU, and the same settings"
                )
            if isinstance(order.result, Exception):
                raise order.result
            if order.method is None:
                return order.result
            for key, prompt, sampling, seed, strings in order.requests:
                stops = StopStrings(self._tokenizer, strings) if strings else None
                self._stream.add(key, prompt, replace(sampling, stop_strings=stops), seed)
            self._sample(order.method)

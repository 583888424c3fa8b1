"""The `Stream` protocol on vLLM's engine, which does the scheduling and keeps the cache."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from fp8lora.rollout.protocol import Completion, Sampling, through_stop_string

PromptCheck = Callable[[Hashable, list[int], Sampling], None]

OWN_REQUEST = {"fp8lora": True}  # It asks for nothing but a `Sampling` and one log-prob a token.

_request_numbers = itertools.count()


class EngineStream:
    def __init__(self, engine: Any, check: PromptCheck | None, options: dict[str, Any]) -> None:
        self._engine, self._check, self._options = engine, check, options
        self._unfinished: dict[str, tuple[Hashable, Sampling]] = {}

    def __len__(self) -> int:
        return len(self._unfinished)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        if self._check:
            self._check(key, prompt, sampling)
        name = f"fp8lora-{next(_request_numbers)}"
        tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        self._engine.add_request(name, tokens, _parameters(sampling, seed), **self._options)
        self._unfinished[name] = key, sampling

    def step(self) -> dict[Hashable, Completion]:
        finished = {}
        for result in self._engine.step():
            (key, sampling), output = self._unfinished[result.request_id], result.outputs[0]
            if not result.finished:
                # With no tokenizer, vLLM cannot look for stop strings itself.
                strings = sampling.stop_strings
                if not (strings and strings.has_ended(output.token_ids)):
                    continue
                self._engine.abort_request([result.request_id])
            del self._unfinished[result.request_id]
            finished[key] = through_stop_string(_completion(output), sampling)
        return finished

    def interrupt(self) -> dict[Hashable, Completion]:
        partial = {}
        for state in self._engine.output_processor.request_states.values():
            result = state.make_request_output([], None, FinishReason.LENGTH, None)
            partial[self._unfinished[result.request_id][0]] = _completion(result.outputs[0])
        self._engine.abort_request(list(self._unfinished))
        self._unfinished.clear()
        return partial


def _parameters(sampling: Sampling, seed: int) -> SamplingParams:
    is_watched = sampling.stop_strings is not None
    return SamplingParams(
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=True,  # `stop_token_ids` is the whole list
        seed=seed,
        logprobs=0,
        flat_logprobs=True,
        detokenize=False,
        extra_args=OWN_REQUEST,
        output_kind=RequestOutputKind.CUMULATIVE if is_watched else RequestOutputKind.FINAL_ONLY,
    )


def _completion(output: Any) -> Completion:
    truncated = output.finish_reason == "length"
    return Completion(list(output.token_ids), list(output.logprobs.logprobs), truncated)

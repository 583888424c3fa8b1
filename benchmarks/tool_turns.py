"""Rollouts with tools: all of a batch, against its slowest rollout alone.

Qwen3-8B's shapes, random weights, 64 rollouts of four turns of 128 tokens, and tools that sleep for
0 to 2 s. Random weights call nothing, so a call is written over the last four tokens of each turn.
The template, the parsing, the tools' threads and the scheduling are the trainer's own.
"""

import argparse
import random
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tokenizers
import transformers
import turns
from contenders import Contender, Shared, Workload

from fp8lora.data.rows import Row
from fp8lora.grpo.actor import Actor
from fp8lora.grpo.config import SamplerConfig
from fp8lora.rollout import Completion, Sampling

TURNS, LONGEST_TOOL_SECONDS = 4, 2.0
TAGS = ["<call>", "wait", "</call>", "<end>", "<go>", "<unknown>"]
CALL = [0, 1, 2, 3]
TEMPLATE = (
    "{% for m in messages %}{{ m.content }} "
    "{{ m.tool_calls[0].function.arguments.key if m.tool_calls }} <end> {% endfor %}"
    "{{ '<go>' if add_generation_prompt }}{{ ' ' * (tools or [])|length }}"
)
_CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "text"}
_FIELDS = {"tool_calls": _CALLS | {"transform": {"name": "{content}"}}, "content": {}}
RESPONSE = {"start_anchor": "<go>", "fields": _FIELDS}


def word_tokenizer(vocabulary: int) -> Any:
    words = [*TAGS, *(f"w{n}" for n in range(len(TAGS), vocabulary))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, TAGS[-1])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        chat_template=TEMPLATE,
        response_template=RESPONSE,
    )


def random_words(work: Workload, count: int) -> str:
    return " ".join(
        f"w{n}" for n in random.choices(range(len(TAGS), work.config.vocab_size), k=count)
    )


class Sleeper:
    def reset(self, seconds: list[float], result: str, **row: Any) -> None:
        self._seconds, self._result = iter(seconds), result

    def wait(self) -> str:
        """Takes a while."""
        time.sleep(next(self._seconds))
        return self._result


class Calling:
    """The sampler, and its stream, with turns of a fixed length that each end in a call."""

    def __init__(self, rollout: Any, turn_tokens: int) -> None:
        self._rollout, self._turn_tokens = rollout, turn_tokens
        self._begun: dict[Hashable, int] = {}  # Tokens of a turn that was carried over.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rollout, name)

    @contextmanager
    def stream(self) -> Iterator["Calling"]:
        with self._rollout.stream() as self._stream:
            yield self

    def __len__(self) -> int:
        return len(self._stream)

    def add(self, key: Hashable, prompt: list[int], sampling: Sampling, seed: int) -> None:
        room = self._turn_tokens - self._begun.get(key, 0)
        self._stream.add(
            key, prompt, replace(sampling, max_new_tokens=room, stop_token_ids=()), seed
        )

    def step(self) -> dict[Hashable, Completion]:
        ended = {}
        for key, turn in self._stream.step().items():
            self._begun.pop(key, None)
            ended[key] = Completion(_words(turn)[: -len(CALL)] + CALL, turn.logprobs, False)
        return ended

    def interrupt(self) -> dict[Hashable, Completion]:
        pieces = {}
        for key, piece in self._stream.interrupt().items():
            words = _words(piece)[: self._turn_tokens - len(CALL) - self._begun.get(key, 0)]
            self._begun[key] = self._begun.get(key, 0) + len(words)
            pieces[key] = Completion(words, piece.logprobs[: len(words)], truncated=True)
        return pieces


def _words(turn: Completion) -> list[int]:
    return [max(token, len(TAGS)) for token in turn.token_ids]


def time_tool_turns(contender: Shared, work: Workload) -> turns.Result:
    turn_tokens, result_tokens = work.new_tokens // TURNS, max(1, work.prompt_tokens // 32)
    between = (TURNS - 1) * (result_tokens + 2)  # The template adds two tags to each message.
    config = SamplerConfig(
        max_completion_length=work.new_tokens + between, max_tool_calling_iterations=TURNS - 1
    )
    tokenizer, sampler = (
        word_tokenizer(work.config.vocab_size),
        Calling(contender.rollout, turn_tokens),
    )
    actor = Actor(
        contender.model, config, tokenizer, None, Sleeper, max_num_seqs=work.batch, rollout=sampler
    )
    draw = random.Random(0)
    sleeps = [
        [draw.uniform(0, LONGEST_TOOL_SECONDS) for _ in range(TURNS - 1)] for _ in range(work.batch)
    ]

    def generate(seconds: list[list[float]]) -> float:
        rows = []
        for index, own in enumerate(seconds):
            if index % work.generations == 0:  # A new prompt, which no cache holds.
                question = random_words(work, work.prompt_tokens - between - 2)
            prompt, result = (
                [{"role": "user", "content": question}],
                random_words(work, result_tokens),
            )
            rows.append(Row({"prompt": prompt, "seconds": own, "result": result}, f"row {index}"))
        prompts = actor.prompts(rows, seed=0)
        elapsed, episodes = turns.seconds(work, actor.sample, prompts, 1, actor.prepare(prompts), 0)
        assert all(len(e.completion.sampled_logprobs) == TURNS * turn_tokens for e in episodes)
        assert not any(result.failure for e in episodes for result in e.dialogue.results)
        return elapsed

    contender.rollout.publish()
    no_tool_time = [generate([[0.0] * (TURNS - 1)] * work.batch) for _ in range(2)][-1]
    slowest = max(sleeps, key=sum)
    alone, together = generate([slowest]), generate(sleeps)
    return {
        "benchmark": "tool turns",
        "rollouts": work.batch,
        "batch_s": round(together, 2),
        "slowest_alone_s": round(alone, 2),
        "ratio": round(together / alone, 3),
        "slowest_tools_s": round(sum(slowest), 2),
        "batch_with_instant_tools_s": round(no_tool_time, 2),
    }


def measure(
    name: str, contender: Contender, work: Workload, args: argparse.Namespace
) -> Iterator[turns.Result]:
    yield time_tool_turns(contender, work)


if __name__ == "__main__":
    turns.conclude(turns.run(measure, turns.parser(__doc__, ["fp8lora"]).parse_args()), [])

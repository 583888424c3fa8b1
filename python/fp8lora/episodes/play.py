"""Plays episodes to their ends, each going on as soon as its own tools have returned."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from fp8lora.episodes.calls import Calls
from fp8lora.episodes.episode import Episode
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.rounds import Rounds
from fp8lora.rollout.seeds import mixed, request_seeds

_LONGEST_WAIT = 60.0  # seconds


def play(rollout: Any, episodes: Sequence[Episode], sampling: Sampling, seed: int) -> None:
    """A sampler with no `stream` takes whole batches, so it waits for every tool of a round."""
    seeds = request_seeds((episode.prompt for episode in episodes), seed)
    streams = hasattr(rollout, "stream")
    waiting: dict[Any, Calls] = {}

    def ask(stream: Any, index: int) -> None:
        episode = episodes[index]
        rest = replace(sampling, max_new_tokens=episode.room)
        stream.add(index, episode.tokens, rest, mixed(seeds[index], episode.turns))

    with rollout.stream() if streams else nullcontext(Rounds(rollout)) as stream:
        for index in range(len(episodes)):
            ask(stream, index)
        try:
            while len(stream) or waiting:
                if len(stream) and (streams or not waiting):
                    turns: dict[Any, Completion] = stream.step()
                    for index, turn in turns.items():
                        episode = episodes[index]
                        if calls := episode.add_turn(turn):
                            waiting[index] = Calls(episode.seat, calls, episode.rules.timeout)
                else:
                    _wait_for_one(list(waiting.values()))
                for index in [index for index, calls in waiting.items() if calls.advance()]:
                    if episodes[index].add_results(waiting.pop(index).results):
                        ask(stream, index)
        finally:
            for unfinished in waiting.values():
                unfinished.abandon()


def _wait_for_one(waiting: list[Calls]) -> None:
    seconds = min(calls.deadline for calls in waiting) - time.monotonic()
    running = [calls.running for calls in waiting if calls.running]
    wait(running, min(max(seconds, 0), _LONGEST_WAIT), FIRST_COMPLETED)

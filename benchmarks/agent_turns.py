"""What agents, slow tools and slow judges cost a GRPO step. Qwen3-8B's shapes, random weights.

sampling: 256 rollouts of 8 turns of 128 tokens with native tools, and through the `openai` client:
    in the trainer's process, and in a process for each rollout.
update: the update for those rollouts, and for the same tokens as single turns.
staleness: 64 rollouts of 4 turns whose calls take a long-tailed 0 to 20 s, at staleness 0 and 2.
judge: the long-tailed workload with no judge, and with an overlapped one that takes 1 s a group.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import openai
from contenders import random_policy, workload
from scripted import ScriptedLengths
from shapes import MODELS
from tool_turns import Calling, random_words, word_tokenizer
from transformers.utils import get_json_schema
from workloads import WORKLOADS, arbitrary_reward

from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout.vllm import VLLMRollout

Figures = dict[str, float]

WAYS = ("tools", "agent", "agent_apart")
TURNS, RESULT = 8, "w10 w11 w12 w13 w14 w15 w16 w17"
BETWEEN_TURNS = len(RESULT.split()) + 2  # The template adds two tags.
HTTP = openai.DefaultAsyncHttpxClient(trust_env=False)
WORKERS_LOOP = asyncio.Runner()  # A worker's connections outlast its rollout.


def wait() -> str:
    """Returns at once."""
    return RESULT


async def agent(base_url: str, api_key: str, model: str, prompt: list[Any], turns: int) -> None:
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    tools: Any = [get_json_schema(wait)]
    for _ in range(turns):
        answer = await client.chat.completions.create(model=model, messages=prompt, tools=tools)
        said = answer.choices[0].message
        prompt += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": wait()}]


def agent_in_worker(*arguments: Any) -> None:
    WORKERS_LOOP.run(agent(*arguments))


class Bench:
    def __init__(self, tiny: bool, model: str, ways: Sequence[str] = WAYS) -> None:
        self.work = work = workload(tiny, model)
        self.ways = ways
        self.shrink = 16 if tiny else 1
        self.turn_tokens, self.batch = 128 // self.shrink, 4 * work.batch
        self.workers = ProcessPoolExecutor(self.batch, multiprocessing.get_context("fork"))
        if "agent_apart" in ways:  # They fork now, before there is a model or a thread.
            self.workers.submit(int).result()
        self.agents_batch: Any = None
        self.model, self.tokenizer = (
            random_policy(work, "row"),
            word_tokenizer(work.config.vocab_size),
        )
        # The default share would not quite hold all the rollouts.
        options: Any = {"enforce_eager": True} if tiny else {"gpu_memory_utilization": 0.62}
        longest = work.prompt_tokens + 4096 // self.shrink
        self.rollout = VLLMRollout(
            self.model, max_model_len=longest, max_num_seqs=self.batch, **options
        )

    def trainer(
        self, reward: Any = arbitrary_reward, *, kinds: dict[str, Any], **settings: Any
    ) -> Any:
        """Its prompts are new, so no cache holds them."""
        work = self.work
        defaults = {"num_generations": work.generations, "per_device_train_batch_size": work.batch}
        # Calls are written over sampled tokens, so their log-probs are not the trainer's.
        defaults |= {"max_steps": 99, "learning_rate": 1e-6, "max_logprob_gap": None}
        questions = (random_words(work, work.prompt_tokens - 2) for _ in range(self.batch))
        rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
        kinds.setdefault("rollout", Calling(self.rollout, self.turn_tokens))
        config = GRPOConfig(**defaults | settings)
        return GRPOTrainer(self.model, reward, config, rows, None, self.tokenizer, **kinds)

    def scored(self, trainer: Any) -> tuple[float, Any]:
        trainer.publish()
        trainer.score(batch := trainer.generate())
        return batch.metrics["time/generate"] + batch.metrics["time/score"], batch

    def with_turns(self, count: int) -> dict[str, int]:
        room = count * (self.turn_tokens + BETWEEN_TURNS)
        return {"max_completion_length": room, "max_tool_calling_iterations": count - 1}

    def wide_trainer(self, turns: int = TURNS, **kinds: Any) -> Any:
        settings = self.with_turns(turns) | {"per_device_train_batch_size": self.batch}
        if "agent" in kinds:
            kinds["agent"] = partial(kinds["agent"], turns=turns)
        return self.trainer(kinds=kinds, **settings)

    async def agent_apart(
        self, base_url: str, api_key: str, model: str, prompt: list[Any], turns: int
    ) -> None:
        arguments = base_url, api_key, model, prompt, turns
        await asyncio.wrap_future(self.workers.submit(agent_in_worker, *arguments))

    def sampling(self) -> Figures:
        ways = {"tools": {"tools": [wait]}, "agent": {"agent": agent}}
        ways["agent_apart"], times = {"agent": self.agent_apart}, {}
        for turns in (1, TURNS):  # The first warms up, and its times are written over.
            for name in self.ways:
                times[f"{name}_s"], batch = self.scored(self.wide_trainer(turns, **ways[name]))
                assert batch.total_tokens == self.batch * turns * self.turn_tokens
                print(f"{name}, {turns} turns: {times[f'{name}_s']:.2f} s", file=sys.stderr)
                if name != "tools":
                    assert batch.metrics["agent/branches"] == 1
                    self.agents_batch = batch
        return times

    def update(self) -> Figures:
        trainer = self.wide_trainer(agent=agent)
        batch = self.agents_batch or self.scored(trainer)[1]
        self.rollout.release()

        def as_one_turn(each: Any) -> Any:
            completion = replace(each.episode.completion, loss_mask=None)
            return replace(each, episode=replace(each.episode, completion=completion, agent=None))

        scored = list(map(as_one_turn, batch.scored))
        single = replace(batch, episodes=[each.episode for each in scored], scored=scored)
        few = 2 * self.work.generations  # to warm up on
        start = replace(batch, episodes=batch.episodes[:few], scored=batch.scored[:few])
        _, many, one = (
            trainer.update(replace(b, fixed=[]))["time/update"] for b in (start, batch, single)
        )
        return {"agent_s": many, "single_turns_s": one, "ratio": many / one}

    def staleness(self) -> Figures:
        draw, rates = random.Random(0), {}

        def wait() -> str:
            """Takes a while."""
            time.sleep(min(20, draw.lognormvariate(0, 1.2)) / self.shrink)
            return RESULT

        # The first steps fill the backlog, and sample far more than they train on.
        for late, warmup, steps in (0, 0, 2), (2, 3, 6):
            trainer = self.trainer(
                kinds={"tools": [wait]}, max_staleness=late, **self.with_turns(4)
            )
            tokens, starts = [], []
            for _ in range(warmup + steps):
                starts.append(time.perf_counter())
                trainer.update(batch := self.scored(trainer)[1])
                tokens.append(batch.total_tokens)
            rates[late] = sum(tokens[warmup:]) / (time.perf_counter() - starts[warmup])
            trainer._backlog.clear()  # `close` would take the sampler with it.
        return {f"tokens_per_s_at_{n}": rate for n, rate in rates.items()} | {
            "ratio": rates[2] / rates[0]
        }

    def judge(self) -> Figures:
        work, times = self.work, {}
        lengths = [n // self.shrink for n in WORKLOADS["long-tailed"].completions[: work.batch]]

        def slow(completion_ids: list[list[int]]) -> list[float]:
            time.sleep(len(completion_ids) / work.generations)
            return arbitrary_reward(completion_ids)

        for name, reward in {"no_judge": arbitrary_reward, "overlapped": slow}.items():
            kinds = {"rollout": ScriptedLengths(self.rollout, work.prompt_tokens, lengths)}
            settings = {
                "max_completion_length": max(lengths),
                "overlap_rewards": name == "overlapped",
            }
            times[f"{name}_s"], batch = self.scored(self.trainer(reward, kinds=kinds, **settings))
            assert batch.total_tokens == sum(lengths)
        return times | {"overlapped_extra_s": times["overlapped_s"] - times["no_judge_s"]}


def main() -> None:
    parts = ["sampling", "update", "staleness", "judge"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS, help="of sampling")
    parser.add_argument("--model", choices=MODELS, default="qwen3-8b")
    parser.add_argument("--tiny", action="store_true", help="a trial on vLLM's CPU build")
    args = parser.parse_args()
    bench = Bench(args.tiny, args.model, args.ways if "sampling" in args.parts else ())
    for part in args.parts:
        figures = {name: round(value, 3) for name, value in getattr(bench, part)().items()}
        print(
            json.dumps({"benchmark": part, "model": "tiny" if args.tiny else args.model} | figures),
            flush=True,
        )
    bench.rollout.close()
    bench.workers.shutdown()


if __name__ == "__main__":
    main()

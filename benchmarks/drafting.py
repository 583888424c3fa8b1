"""Drafts with nothing scripted: the same GRPO run on GSM8K's questions, with them and without.

The runs go side by side, in step. Then each result is loaded and timed alone, on other questions.
A run of minutes would earn its drafter only seconds of lessons, so here it learns from every token,
unless --keep-budget is given.
"""

import argparse
import fcntl
import json
import math
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from transformers import AutoTokenizer, TrainerCallback

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout import Sampling
from fp8lora.rollout.drafting.budget import Budget
from fp8lora.rollout.drafting.pace import DRAFTS
from fp8lora.rollout.vllm import VLLMRollout
from fp8lora.training.loading import sampling_model

MODES, GROUP, HELD_OUT = ("auto", "off"), 8, 64
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def follows_the_solution(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """1 for the right last number. Small models seldom find it, so the steps' numbers count too."""

    def reward(text: str, solution: str) -> float:
        found, wanted = (NUMBER.findall(each.replace(",", "")) for each in (text, solution))
        return (found[-1:] == wanted[-1:]) + len({*found} & {*wanted}) / len({*found, *wanted})

    return list(map(reward, completions, answer))


class Task:
    def __init__(self, args: argparse.Namespace) -> None:
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(args.model)

        def row(question: str, answer: str) -> dict[str, Any]:
            chat = [{"role": "user", "content": question}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            return {"prompt": ids, "answer": answer}

        lines = args.data.read_text(encoding="utf-8-sig").splitlines()
        rows = [row(**json.loads(line)) for line in lines if line.strip()]
        self.rows, self.held_out = rows[:-HELD_OUT], [row["prompt"] for row in rows[-HELD_OUT:]]
        self.sampling = Sampling(args.new_tokens, stop_token_ids=(tokenizer.eos_token_id,))
        self.longest = max(len(row["prompt"]) for row in rows) + args.new_tokens


def say(**result: Any) -> None:
    print(json.dumps(result), flush=True)


class InStep(TrainerCallback):
    """Ends both runs at one step, and tries the drafter each time that its tokens have doubled."""

    def __init__(self, trainer: GRPOTrainer, task: Task, args: Any, shared: Any) -> None:
        self._trainer, self._task, self._args, self._shared = trainer, task, args, shared
        self._tried_at, self._lesson_seconds = 0, 0.0

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "speculation/learned_tokens" in logs:
            self._lesson_seconds += logs["speculation/lesson_seconds"]
            learned, seconds = logs["speculation/learned_tokens"], time.time() - self._shared.start
            if learned >= self._args.tokens or seconds >= self._args.seconds:
                self._shared.is_done.set()
            if self._shared.is_done.is_set() or learned > 2 * self._tried_at:
                self._tried_at = learned
                say(
                    benchmark="learning",
                    step=state.global_step,
                    learned_tokens=learned,
                    tokens_per_step=round(self._tokens_a_step(), 3),
                    seconds=round(seconds),
                    lesson_seconds=round(self._lesson_seconds, 1),
                    **{name: round(logs[name], 3) for name in ("entropy", "frac_reward_zero_std")},
                )
        self._shared.barrier.wait()
        control.should_training_stop = self._shared.is_done.is_set()
        self._shared.barrier.wait()

    def _tokens_a_step(self) -> float:
        """With all the drafts at every step, whether or not they pay."""
        rollout: Any = self._trainer.rollout
        rollout.publish()
        with mock.patch.object(rollout.pace, "choose", lambda batch: max(DRAFTS)):
            rollout.generate(self._task.held_out[: self._args.batch], 1, self._task.sampling, 0)
        tokens, steps = rollout.pace.take_counts()
        return tokens / steps


def train(mode: str, task: Task, args: argparse.Namespace, shared: Any) -> None:
    if not args.keep_budget:
        mock.patch.object(Budget, "earn", lambda own, *_: setattr(own, "left", math.inf)).start()
    base = fp8lora.from_pretrained(args.model, dtype=torch.bfloat16)
    torch.manual_seed(0)
    model = fp8lora.get_peft_model(base, peft.LoraConfig(r=32, target_modules="all-linear"))
    config = GRPOConfig(
        str(args.output_dir / mode),
        max_steps=10**6,
        per_device_train_batch_size=args.train_batch,
        num_generations=GROUP,
        max_completion_length=args.new_tokens,
        save_steps=0,
        disable_tqdm=True,
        use_vllm=True,
        vllm_gpu_memory_utilization=args.cache_share,
        speculation=mode,
    )
    trainer = GRPOTrainer(model, follows_the_solution, config, task.rows, None, task.tokenizer)
    with closing(trainer):
        assert getattr(trainer.rollout, "exact", False), "only an exact sampler drafts"
        trainer.add_callback(InStep(trainer, task, args, shared))
        trainer.train()


def time_generation(rollout: VLLMRollout, task: Task, batch: int, repeats: int) -> dict[str, Any]:
    """The first round warms up, and lets the pace time this size of batch."""
    groups, seconds, ids = max(1, batch // GROUP), [], []
    for seed in range(1 + repeats):
        prompts = (task.held_out * (1 + repeats))[seed * groups : (seed + 1) * groups]
        rollout.publish()
        start = time.perf_counter()
        completions = rollout.generate(prompts, batch // groups, task.sampling, seed)
        seconds.append(time.perf_counter() - start)
        ids += [completion.token_ids for completion in completions] if seed else []
    result = {"seconds": sum(seconds[1:]), "ids": ids}
    if rollout.pace:
        tokens, steps = rollout.pace.take_counts()
        result["tokens_per_step"] = round(tokens / steps, 3)
    return result


def contend(mode: str, args: argparse.Namespace, shared: Any, parent: Any) -> None:
    task = Task(args)
    if not args.only_speed:
        train(mode, task, args, shared)
    sizes: Any = {"max_model_len": task.longest, "max_num_seqs": args.batch}
    model = sampling_model(args.output_dir / mode)
    with closing(VLLMRollout(model, speculation=mode, **sizes)) as rollout:
        parent.send("ready")
        while True:
            parent.send(time_generation(rollout, task, parent.recv(), args.repeats))


def compare(args: argparse.Namespace, pipes: dict[str, Any], hear: Callable[[str], Any]) -> bool:
    for mode in MODES:
        hear(mode)
    auto, off = ((args.output_dir / m / "adapter_model.safetensors").read_bytes() for m in MODES)
    say(benchmark="adapters", are_equal=(all_equal := auto == off))
    with open(args.lock or os.devnull, "a") as lock:
        if args.lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        for batch in sorted({GROUP, args.batch}):
            results = {}
            for mode in MODES:
                pipes[mode].send(batch)
                results[mode] = hear(mode)
            are_equal = results["auto"]["ids"] == results["off"]["ids"]
            all_equal &= are_equal
            tokens = sum(map(len, results["off"]["ids"]))
            say(
                benchmark="generation",
                batch=batch,
                tokens_per_s={mode: round(tokens / results[mode]["seconds"]) for mode in MODES},
                speed_up=round(results["off"]["seconds"] / results["auto"]["seconds"], 2),
                tokens_per_step=results["auto"]["tokens_per_step"],
                are_equal=are_equal,
            )
    return all_equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="GSM8K as JSON Lines")
    parser.add_argument("--output-dir", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--tokens", type=int, default=3_000_000, help="for the drafter to learn")
    parser.add_argument("--seconds", type=float, default=math.inf, help="to train for, at most")
    parser.add_argument("--keep-budget", action="store_true", help="for lessons, as in any run")
    parser.add_argument("--train-batch", type=int, default=512, help="completions in a GRPO step")
    parser.add_argument("--cache-share", type=float, default=0.06, help="of the GPU, for each run")
    parser.add_argument("--batch", type=int, default=64, help="completions that are timed together")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds, after one to warm up")
    parser.add_argument("--only-speed", action="store_true", help="of the runs in --output-dir")
    parser.add_argument("--lock", type=Path, help="time only while holding this file's flock")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    shared = argparse.Namespace(barrier=context.Barrier(2), is_done=context.Event())
    shared.start, pipes, processes = time.time(), {}, []
    for mode in MODES:
        pipes[mode], theirs = context.Pipe()
        processes.append(context.Process(target=contend, args=(mode, args, shared, theirs)))
        processes[-1].start()

    def hear(mode: str) -> Any:
        if pipes[mode] not in wait([pipes[mode], *(process.sentinel for process in processes)]):
            sys.exit("One of the runs failed.")
        return pipes[mode].recv()

    try:
        sys.exit(not compare(args, pipes, hear))
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    main()

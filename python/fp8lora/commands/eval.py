"""`fp8lora eval`."""

import argparse
import gc
import itertools
import math
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm.auto import tqdm
from transformers import TrainerState, set_seed

from fp8lora.checkpoint.adapter import Adapter
from fp8lora.commands.functions import RewardOptions, ToolOptions
from fp8lora.commands.inputs import LOADING_FIELDS, ModelOptions, RowOptions, asking
from fp8lora.commands.settings import add_settings, build, given_settings, only
from fp8lora.data import demo
from fp8lora.data.chat.prompting import prompting_for
from fp8lora.data.rows import Row, rows_in_memory
from fp8lora.episodes.agent.play import AgentError
from fp8lora.episodes.toolbox import EMPTY_PROMPT
from fp8lora.grpo.actor import Actor, at_temperature, tokenizer_for
from fp8lora.grpo.batch import Outcome
from fp8lora.grpo.config import SAMPLER_FIELDS, GRPOConfig, RewardConfig, SamplerConfig
from fp8lora.grpo.evaluation import CONFIDENCE, Judge, by_reward, mean_interval, prompt_means
from fp8lora.grpo.prompts import within_limit
from fp8lora.guards.disk import writing
from fp8lora.guards.options import Options, option
from fp8lora.guards.terminal import printable
from fp8lora.parallel.ranks import ranks_of
from fp8lora.training.run.reports import append_records, json_line
from fp8lora.training.world import World

REPORT_FILE, COMPLETIONS_FILE = "eval.json", "eval_completions.jsonl"
FORMAT_VERSION = 1

# A part moves the progress bar. vLLM idles while its longest completions end, so it is large.
_BATCHES_IN_A_PART = 16

_CONFIG_FIELDS = "seed", "max_prompt_length", "disable_tqdm", "agent_timeout", *SAMPLER_FIELDS


@dataclass(kw_only=True)
class EvalOptions(Options):
    output_dir: str | None = option(None, "where the results go; by default under outputs/")
    baseline: str | None = option(None, "an adapter to compare --adapter with, not its base")
    num_generations: int = option(4, "k: completions for each prompt", at_least=1)
    num_prompts: int | None = option(
        None, "use only the first rows; an environment with no --data makes this many", at_least=1
    )
    temperature: float = option(1.0, "sampling temperature; 0: greedy, with k = 1", at_least=0)
    max_num_seqs: int = option(64, "completions that are sampled together", at_least=1)


class Result(NamedTuple):
    """Of one policy."""

    metrics: dict[str, float]
    means: dict[int, float]  # Each prompt's mean reward, by the index of its row.
    samples: list[dict[str, Any]]
    rewards: list[str]
    deciding: list[str]


_SECTIONS = {
    "evaluation": EvalOptions,
    "data": RowOptions,
    "rewards": RewardOptions,
    "judging": RewardConfig,
    "tools": ToolOptions,
    "model": only(ModelOptions, *LOADING_FIELDS, "tensor_parallel_size"),
    "sampling": only(SamplerConfig, *_CONFIG_FIELDS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, _SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, _SECTIONS)
    data, tools = build(RowOptions, settings), build(ToolOptions, settings)
    is_demo = not (data.data or tools.environment_factory)
    defaults: dict[str, Any] = {"max_completion_length": demo.ANSWER_TOKENS} if is_demo else {}
    if settings.get("temperature") == 0 and settings.setdefault("num_generations", 1) != 1:
        raise ValueError("greedy completions are all the same: leave --num-generations out")
    options, source = build(EvalOptions, settings), build(ModelOptions, settings)
    config = build(SamplerConfig, defaults | settings | {"temperature": options.temperature or 1})
    judging = build(RewardConfig, settings)
    if options.baseline and not source.adapter:
        raise ValueError("--baseline needs an --adapter to compare it with")
    # Two adapters may differ in rank, tokenizer and even base, so each is loaded on its own.
    loads = [(source, ["base", "adapter"] if source.adapter else ["base"])]
    if options.baseline and source.adapter:
        Adapter(source.adapter)  # Checks its files before the baseline is sampled.
        loads = [(replace(source, adapter=options.baseline), ["baseline"]), (source, ["adapter"])]
    rows = _rows(data, tools, options.num_prompts)
    world = World.join()
    with ExitStack() as stack:
        if world.is_main:
            folder, lock = _claim_folder(options.output_dir)
            stack.enter_context(lock)
        rewards = build(RewardOptions, settings).load(settings, {data.data: rows})
        callables: dict[str, Any] = tools.load() | {"max_num_seqs": options.max_num_seqs}
        if is_demo and world.is_main:
            print("No --data: this is the built-in task, to name the largest of three numbers.")
        results: dict[str, Result] = {}
        for loaded, policies in loads:
            model, tokenizer = loaded.load_policy(config, settings)
            actor = Actor(model, config, tokenizer_for(model, rows, tokenizer), **callables)
            with closing(actor):
                judge = Judge(actor, judging, rewards)
                how = asking({"chat": False} if is_demo else settings)
                asked = prompting_for(model, rows, **how, by_agent=actor.has_agent).applied(rows)
                judge.functions.check(asked)
                results |= {n: _evaluate(actor, judge, asked, n, options) for n in policies}
            del model, actor, judge  # The next model needs their memory.
            gc.collect()
            torch.cuda.empty_cache()
        samples = [sample for result in results.values() for sample in result.samples]
        if all(result.metrics.get("agent/failure_ratio") == 1 for result in results.values()):
            raise AgentError(f"every rollout failed. In the first, {samples[0]['failure']}")
        if not world.is_main:
            return 0
        report = _report(results, options.num_generations, settings)
        _print(report, results, judging.pass_reward)
        append_records(folder / COMPLETIONS_FILE, samples)
        with writing(folder / REPORT_FILE):
            (folder / REPORT_FILE).write_bytes(json_line(report))
    print(f"Saved to {printable(folder)}")
    return 0


def _rows(data: RowOptions, tools: ToolOptions, count: int | None) -> list[Row]:
    if data.data or not tools.environment_factory:
        rows = data.load_for_evaluation(tools=tools.tools, agent=tools.agent)
        return rows_in_memory(rows[:count], "the demo")
    if count is None:
        raise ValueError("with no --data, --num-prompts must say how many the environment makes")
    return rows_in_memory([{"prompt": EMPTY_PROMPT}] * count, "the environment")


def _claim_folder(given: str | None) -> tuple[Path, ExitStack]:
    """An absolute folder that can take a result, and the lock that keeps other evaluations out."""
    numbered = (f"outputs/eval-{number}" for number in itertools.count(2))
    for name in itertools.chain(["outputs/eval"], numbered) if given is None else [given]:
        folder = Path(os.path.expanduser(name)).absolute()
        try:
            with ExitStack() as stack:
                folder.mkdir(parents=True, exist_ok=True)
                # Not a run's own lock: the folder may be that of a run which is still training.
                stack.enter_context(FileLock(folder / ".fp8lora-eval-lock", blocking=False))
                if not any((folder / file).exists() for file in (REPORT_FILE, COMPLETIONS_FILE)):
                    tempfile.TemporaryFile(dir=folder).close()
                    return folder, stack.pop_all()
            problem = f"{name} already holds a result"
        except Timeout:
            problem = f"another eval is writing to {name}"
        except OSError as error:
            problem = f"cannot write to {name} ({error.strerror})"
            if not os.path.exists(folder / REPORT_FILE):  # A finished one may be read-only.
                break
    raise OSError(f"{problem}: choose another --output-dir")


def _evaluate(
    actor: Actor, judge: Judge, rows: list[Row], policy: str, options: EvalOptions
) -> Result:
    """Every policy gets the same prompts and the same seeds."""
    config, k = actor.args, options.num_generations
    prompts = within_limit(actor.prompts(rows, config.seed), config.max_prompt_length)
    sampling = at_temperature(actor.prepare(prompts), options.temperature)
    # A timeout was chosen for some step, whose size is not known here: assume the default's.
    per_call = min(options.max_num_seqs, GRPOConfig().sequences_per_rank)
    per_call = per_call if judge.args.reward_timeout else options.max_num_seqs
    size = max(1, options.max_num_seqs // k)
    size *= _BATCHES_IN_A_PART if hasattr(actor.rollout, "stream") else 1
    outcomes, samples, state = [], [], TrainerState()
    world = World.join(ranks=ranks_of(actor.model))
    mine, hides_bar = world.share(prompts), config.disable_tqdm or not world.is_main
    with (
        actor.publishing(adapter=policy != "base"),
        tqdm(desc=policy, total=len(mine), unit="prompt", disable=hides_bar) as bar,
    ):
        set_seed(config.seed)
        for start in range(0, len(mine), size):
            part, seed = mine[start : start + size], config.seed + world.rank * len(prompts) + start
            for scored, outcome in judge.evaluate(part, k, sampling, seed, state, per_call):
                outcomes.append(outcome)
                samples += [
                    {"policy": policy, "row": each.episode.row.origin, **each.sample()}
                    for each in scored
                ]
                bar.update(len(scored) // k)
    outcome = Outcome.join(world.gather(Outcome.join(outcomes)))
    samples = [sample for own in world.gather(samples) for sample in own]
    indices = {id(row): index for index, row in enumerate(rows)}  # Long ones were left out.
    means = zip((indices[id(p.row)] for p in prompts), prompt_means(outcome.total, k), strict=True)
    metrics = judge.scores(outcome, k) | outcome.metrics()
    paying = [name for name, values in by_reward(outcome).items() if not np.isnan(values).all()]
    deciding = [name for name in judge.deciding(outcome) if name in paying or not paying]
    return Result(metrics, dict(means), samples, paying, deciding)


def _report(results: dict[str, Result], k: int, settings: dict[str, Any]) -> dict[str, Any]:
    first, *others = results.values()
    report = {"format_version": FORMAT_VERSION, "settings": settings, "prompts": len(first.means)}
    report |= {"k": k, "confidence": CONFIDENCE}
    report |= {policy: result.metrics for policy, result in results.items()}
    if others:
        gains = [others[0].means.get(row, math.nan) - mean for row, mean in first.means.items()]
        names = "avg_at_k", "avg_at_k_low", "avg_at_k_high"
        report["difference"] = dict(zip(names, mean_interval(np.array(gains)), strict=True))
    return report


def _print(report: dict[str, Any], results: dict[str, Result], pass_reward: float | None) -> None:
    def cells(metrics: dict[str, float], *names: str) -> list[str]:
        ends = ([metrics[name + end] for end in ("", "_low", "_high")] for name in names)
        return [
            f"{value:.3f} ({'no spread' if low == high else f'{low:.3f} to {high:.3f}'})"
            for value, low, high in ends
        ]

    k = report["k"]
    table = [["", f"avg@{k}", f"pass@{k}", "tokens", "truncated"]]
    for policy, result in results.items():
        of = result.metrics
        lengths = f"{of['completions/mean_length']:.1f}", f"{of['completions/clipped_ratio']:.0%}"
        table.append([policy, *cells(of, "avg_at_k", "pass_at_k"), *lengths])
        for name in result.rewards if len(result.rewards) > 1 else ():
            figures = cells(of, f"rewards/{name}/avg_at_k", f"rewards/{name}/pass_at_k")
            table.append([f"  {printable(name)}", *figures, "", ""])
    if "difference" in report:
        table.append(["difference", *cells(report["difference"], "avg_at_k"), "", "", ""])
    print(f"{report['prompts']} prompts, with {CONFIDENCE:.0%} confidence intervals")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    rule = f"1 or more from {' and from '.join(result.deciding)}"
    rule = rule if pass_reward is None else f"a reward of {pass_reward:g} or more in all"
    print(f"A completion passes with {printable(rule)}.")
    for policy, result in results.items():
        if unpaid := sum(map(math.isnan, result.means.values())):
            print(f"{unpaid} of the {policy}'s prompts got no reward, and are left out.")
        if share := result.metrics.get("agent/failure_ratio"):
            print(
                f"The agent failed in {share:.1%} of the {policy}'s rollouts, which are left out."
            )

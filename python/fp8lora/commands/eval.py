"""`fp8lora eval`."""

import argparse
import itertools
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerState, set_seed

from fp8lora.commands.functions import RewardOptions, ToolOptions
from fp8lora.commands.inputs import LOADING_FIELDS, ModelOptions, RowOptions
from fp8lora.commands.settings import add_settings, build, given_settings, only
from fp8lora.data import demo
from fp8lora.data.rows import Row, rows_in_memory
from fp8lora.episodes.toolbox import EMPTY_PROMPT
from fp8lora.grpo.actor import Actor, at_temperature, tokenizer_for
from fp8lora.grpo.batch import Outcome
from fp8lora.grpo.config import SAMPLER_FIELDS, GRPOConfig, sampler_config
from fp8lora.grpo.evaluation import CONFIDENCE, Judge, mean_interval, prompt_means, scores
from fp8lora.grpo.prompts import within_limit
from fp8lora.guards.disk import writing
from fp8lora.guards.terminal import printable
from fp8lora.training.config import check_limits, option
from fp8lora.training.run.reports import append_records, json_line

REPORT_FILE, COMPLETIONS_FILE = "eval.json", "eval_completions.jsonl"
FORMAT_VERSION = 1

_CONFIG_FIELDS = (
    *("seed", "max_prompt_length", "reward_weights", "reward_timeout", "pass_reward"),
    *SAMPLER_FIELDS,
)


@dataclass(kw_only=True)
class EvalOptions:
    output_dir: str | None = option(None, "where the results go; by default under outputs/")
    num_generations: int = option(4, "k: completions for each prompt", at_least=1)
    num_prompts: int | None = option(
        None, "use only the first rows; an environment with no --data makes this many", at_least=1
    )
    temperature: float = option(1.0, "sampling temperature; 0: greedy, with k = 1", at_least=0)
    max_num_seqs: int = option(64, "completions that are sampled together", at_least=1)

    def __post_init__(self) -> None:
        check_limits(self)


_SECTIONS = {
    "evaluation": EvalOptions,
    "data": RowOptions,
    "rewards": RewardOptions,
    "tools": ToolOptions,
    "model": only(ModelOptions, *LOADING_FIELDS),
    "sampling": only(GRPOConfig, *_CONFIG_FIELDS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, _SECTIONS)


def run(args: argparse.Namespace) -> int:
    settings = given_settings(args, _SECTIONS)
    data, tools = build(RowOptions, settings), build(ToolOptions, settings)
    is_demo = not (data.data or tools.environment_factory)
    defaults = {"max_completion_length": demo.ANSWER_TOKENS} if is_demo else {}
    if settings.get("temperature") == 0 and settings.setdefault("num_generations", 1) != 1:
        raise ValueError("greedy completions are all the same: leave --num-generations out")
    options, source = build(EvalOptions, settings), build(ModelOptions, settings)
    chosen = defaults | {name: settings[name] for name in _CONFIG_FIELDS if name in settings}
    config = sampler_config(
        chosen | {"temperature": options.temperature or 1.0}, options.max_num_seqs
    )
    folder = _free_folder(options.output_dir)
    rows = _rows(data, tools, options.num_prompts)
    rewards = build(RewardOptions, settings).load(settings, {data.data: rows})
    callables = tools.load()

    model, tokenizer = source.load_policy(config, settings)
    with closing(Actor(model, config, tokenizer_for(model, rows, tokenizer), **callables)) as actor:
        judge = Judge(actor, rewards)
        judge.functions.check(rows)
        policies = ["base", "adapter"] if source.adapter else ["base"]
        report, samples = _compare(actor, judge, rows, policies, options)

    report = {"format_version": FORMAT_VERSION, "settings": settings, **report}
    folder.mkdir(parents=True, exist_ok=True)
    append_records(folder / COMPLETIONS_FILE, samples)
    with writing(folder / REPORT_FILE):
        (folder / REPORT_FILE).write_bytes(json_line(report))
    _print(report, policies)
    print(f"Saved to {printable(folder)}")
    return 0


def _rows(data: RowOptions, tools: ToolOptions, count: int | None) -> list[Row]:
    if data.data or not tools.environment_factory:
        return rows_in_memory(data.load_for_evaluation(tools=tools.tools)[:count], "the demo")
    if count is None:
        raise ValueError("with no --data, --num-prompts must say how many the environment makes")
    return rows_in_memory([{"prompt": EMPTY_PROMPT}] * count, "the environment")


def _compare(
    actor: Actor, judge: Judge, rows: list[Any], policies: list[str], options: EvalOptions
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Every policy gets the same prompts and the same seeds."""
    config, k = actor.args, options.num_generations
    prompts = within_limit(actor.prompts(rows), config.max_prompt_length)
    sampling = at_temperature(actor.prepare(prompts), options.temperature)
    report: dict[str, Any] = {"prompts": len(prompts), "k": k, "confidence": CONFIDENCE}
    samples, means = [], {}
    for policy in policies:
        with actor.publishing(adapter=policy == "adapter"):
            set_seed(config.seed)
            batches = list(judge.evaluate(prompts, k, sampling, config.seed, TrainerState()))
        outcome = Outcome.join(map(Outcome.of, batches))
        report[policy] = scores(outcome.total, k, config.pass_reward) | outcome.metrics()
        means[policy] = prompt_means(outcome.total, k)
        for batch in batches:
            pairs = zip(batch.rows, batch.samples(len(batch.rows)), strict=True)
            samples += [{"policy": policy, "row": row.origin, **sample} for row, sample in pairs]
    if "adapter" in means:
        gain = mean_interval(means["adapter"] - means["base"])
        names = "avg_at_k", "avg_at_k_low", "avg_at_k_high"
        report["difference"] = dict(zip(names, gain, strict=True))
    return report, samples


def _free_folder(given: str | None) -> Path:
    def is_used(folder: Path) -> bool:
        return any((folder / name).exists() for name in (REPORT_FILE, COMPLETIONS_FILE))

    if given is None:
        names = itertools.chain(["eval"], (f"eval-{number}" for number in itertools.count(2)))
        return next(path for name in names if not is_used(path := Path("outputs", name)))
    if is_used(Path(given)) or Path(given).is_file():
        raise FileExistsError(f"{given} already holds a result: choose another --output-dir")
    return Path(given)


def _print(report: dict[str, Any], policies: list[str]) -> None:
    def cell(metrics: dict[str, float], name: str) -> str:
        value, low, high = (metrics[name + end] for end in ("", "_low", "_high"))
        return f"{value:.3f} ({low:.3f} to {high:.3f})"

    k = report["k"]
    table = [["", f"avg@{k}", f"pass@{k}", "tokens", "truncated"]]
    for policy in policies:
        of = report[policy]
        lengths = f"{of['completions/mean_length']:.1f}", f"{of['completions/clipped_ratio']:.0%}"
        table.append([policy, cell(of, "avg_at_k"), cell(of, "pass_at_k"), *lengths])
    if "difference" in report:
        table.append(["difference", cell(report["difference"], "avg_at_k"), "", "", ""])
    print(f"{report['prompts']} prompts, with {CONFIDENCE:.0%} confidence intervals")
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())

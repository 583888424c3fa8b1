"""Learning curves of FP8 runs beside bf16 ones, from the same settings and seeds.

    python benchmarks/curves.py run outputs/curves --seeds 0 1 2
    python benchmarks/curves.py report outputs/curves

`run` starts `fp8lora grpo` and `fp8lora sft` side by side on one GPU, so it compares what is
learned and not how fast. Flags after `--` go to every run. `report` needs only the metrics.jsonl
files, and writes curves.md and a plot for each task.

GRPO learns the built-in task. SFT learns the text of Python's language reference, which comes with
the interpreter, so that neither needs a download.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

VARIANTS = {
    "bf16": "--load-in-fp8 off",
    "row": "--load-in-fp8 row --backward exact",
    "block": "--load-in-fp8 block --backward exact",
    "row-fp8-backward": "--load-in-fp8 row --backward fp8",
    "block-fp8-backward": "--load-in-fp8 block --backward fp8",
    "row-weight-only": "--load-in-fp8 row --activations bf16 --backward exact",
}
ONLY_FOR = {
    "grpo": {
        "bf16-vllm": f"{VARIANTS['bf16']} --use-vllm",
        "row-vllm": f"{VARIANTS['row']} --use-vllm",
        "block-vllm": f"{VARIANTS['block']} --use-vllm",
        "row-weight-only-vllm": f"{VARIANTS['row-weight-only']} --use-vllm",
        "row-vllm-fp8-sampler": f"{VARIANTS['row']} --use-vllm --vllm-activations fp8",
    },
    "sft": {
        "full-bf16": "--full-finetuning --fp8-recipe off --learning-rate 5e-5",
        "full-fp8": "--full-finetuning --fp8-recipe tensorwise --learning-rate 5e-5",
    },
}
TASK_FLAGS = {
    "grpo": "--no-use-vllm",
    "sft": "--max-steps 60 --per-device-train-batch-size 16 --max-length 256 --learning-rate 5e-4 "
    "--eval-steps 10 --no-gradient-checkpointing",
}
METRICS = {"grpo": ("reward", "accuracy"), "sft": ("loss", "cross-entropy")}
HELD_OUT_PARAGRAPHS = 96


def write_sft_data(folder):
    from pydoc_data.topics import topics

    paragraphs = {" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")}
    rows = [json.dumps({"text": text}) + "\n" for text in sorted(paragraphs) if len(text) > 150]
    random.Random(0).shuffle(rows)
    train, held_out = folder / "sft-train.jsonl", folder / "sft-held-out.jsonl"
    train.write_text("".join(rows[HELD_OUT_PARAGRAPHS:]))
    held_out.write_text("".join(rows[:HELD_OUT_PARAGRAPHS]))
    return ["--data", str(train), "--eval-data", str(held_out)]


def launch(command, folder, deadline):
    """Returns what became of the run, and leaves its output in log.txt."""
    if (folder / "metrics.jsonl").exists():
        return "kept from an earlier run"
    if time.monotonic() >= deadline:
        return "not started: out of time"
    folder.mkdir(parents=True, exist_ok=True)
    log, start = folder / "log.txt", time.monotonic()
    with log.open("w") as file:
        print(*command, file=file, flush=True)
        try:
            code = subprocess.run(
                command,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"} | os.environ,
                timeout=deadline - start,
            ).returncode
        except subprocess.TimeoutExpired:
            return "stopped: out of time"
    tail = "\n    ".join(log.read_text(errors="replace").splitlines()[-8:])
    return f"FAILED ({code}):\n    {tail}" if code else f"done in {time.monotonic() - start:.0f} s"


def run(args, extra):
    args.folder.mkdir(parents=True, exist_ok=True)
    data = {"grpo": [], "sft": write_sft_data(args.folder) if "sft" in args.tasks else []}
    deadline = time.monotonic() + args.timeout
    outcomes = {}
    with ThreadPoolExecutor(args.jobs) as pool:
        for seed, task, variant in product(args.seeds, args.tasks, args.variants):
            if flags := (VARIANTS | ONLY_FOR[task]).get(variant):
                folder = args.folder / task / variant / f"seed-{seed}"
                command = [sys.executable, "-m", "fp8lora", task, "--output-dir", str(folder)]
                command += f"--seed {seed} --save-steps 0 --disable-tqdm --traceback".split()
                command += [*f"{TASK_FLAGS[task]} {flags}".split(), *data[task], *extra]
                outcomes[folder] = pool.submit(launch, command, folder, deadline)
        for folder, outcome in outcomes.items():
            print(f"{folder}: {outcome.result()}", flush=True)
    report(args.folder)
    return int(not all(o.result().startswith(("done", "kept")) for o in outcomes.values()))


def load_runs(folder):
    """Each variant's runs, as lists of records. Those that ended early are returned apart."""
    from fp8lora.training.run.reports import read_records

    seeds = sorted(folder.glob("*/seed-*"))
    files = {seed: seed / "metrics.jsonl" for seed in seeds}
    records = {seed: read_records(file) if file.exists() else [] for seed, file in files.items()}
    steps = max(map(len, records.values()), default=0)
    order = [*VARIANTS, *ONLY_FOR[folder.name]]
    runs, short = defaultdict(list), []
    for seed in sorted(seeds, key=lambda s: [*order, s.parent.name].index(s.parent.name)):
        if records[seed] and len(records[seed]) == steps:
            runs[seed.parent.name].append(records[seed])
        else:
            short.append(f"{seed.parent.name}/{seed.name} ({len(records[seed])} steps)")
    return runs, short


def by_step(runs, name):
    from fp8lora.training.run.reports import series

    values = defaultdict(list)
    for records in runs:
        for step, value in series(records, name):
            values[step].append(value)
    return dict(sorted(values.items()))


def spread(values):
    if not values:
        return ""
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.3f}{deviation}"


def table(task, runs):
    metric, label = METRICS[task]
    gaps = ("logprob_gap", "sampler_kl") if task == "grpo" else ()
    header = [task.upper(), "seeds", "steps", f"held-out {label}, before", "after"]
    rows = [[*header, "training, last 10 steps", *gaps]]
    rows.append(["---"] * len(rows[0]))
    for variant, seeds in runs.items():
        held_out = list(by_step(seeds, f"eval_{metric}").values()) or [[]]
        last = [statistics.fmean(record[metric] for record in seed[-10:]) for seed in seeds]
        means = [statistics.fmean(r[name] for seed in seeds for r in seed) for name in gaps]
        cells = [spread(held_out[0]), spread(held_out[-1]), spread(last)]
        rows.append([variant, len(seeds), len(seeds[0]), *cells, *(f"{m:.2g}" for m in means)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def plot(task, runs, path):
    from matplotlib.figure import Figure

    metric, label = METRICS[task]
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = {"training": metric, "held-out": f"eval_{metric}"}
    for axes, (title, name) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for variant, seeds in runs.items():
            curve = by_step(seeds, name)
            steps, values = list(curve), list(curve.values())
            (line,) = axes.plot(steps, [statistics.fmean(v) for v in values], label=variant)
            bounds = [min(v) for v in values], [max(v) for v in values]
            axes.fill_between(steps, *bounds, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.set(xlabel="step", ylabel=f"{title} {label}")
        axes.grid(alpha=0.3)
    axes.legend(title="mean and range over seeds")
    figure.savefig(path, dpi=120)


def report(folder):
    parts = []
    for task in METRICS:
        runs, short = load_runs(folder / task)
        if runs:
            parts.append(table(task, runs))
            plot(task, runs, folder / f"{task}.png")
        if short:
            parts.append(f"Left out, as they ended early: {', '.join(short)}.")
    if not parts:
        sys.exit(f"there are no runs under {folder}")
    text = "\n\n".join(parts) + "\n"
    (folder / "curves.md").write_text(text, encoding="utf-8")
    print(text)


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("run", "report"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=METRICS, default=list(METRICS))
    names = [*VARIANTS, *ONLY_FOR["grpo"], *ONLY_FOR["sft"]]
    parser.add_argument("--variants", nargs="+", choices=names, default=names[:5])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--timeout", type=float, default=3600, help="seconds, for all runs")
    args = parser.parse_args(argv[:split])
    return run(args, argv[split + 1 :]) if args.action == "run" else report(args.folder)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

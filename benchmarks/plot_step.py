"""Draws what `train_step.py --output` recorded for its first workload."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

WORKLOAD = ("gpu", "model", "batch", "length", "checkpointing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    records = [json.loads(line) for line in args.results.read_text().splitlines() if line.strip()]
    first = records[0]
    records = [r for r in records if r["ms"] and all(r[key] == first[key] for key in WORKLOAD)]
    is_peer = [r["contender"].startswith("peft") for r in records]
    names = [
        f"{'bf16' if peer else 'fp8lora'} {r['contender']}"
        for r, peer in zip(records, is_peer, strict=True)
    ]
    colors = ["tab:gray" if peer else "tab:blue" for peer in is_peer]

    figure = Figure(figsize=(9, 3), layout="constrained")
    title = "{model}, {batch} x {length} tokens, checkpointing {checkpointing}, {gpu}"
    figure.suptitle(title.format(**first), fontsize=10)
    panels = [("ms", "forward + backward, ms", "%.0f"), ("peak_gib", "peak memory, GiB", "%.1f")]
    for axes, (field, label, digits) in zip(
        figure.subplots(1, 2, sharey=True), panels, strict=True
    ):
        bars = axes.barh(names, [r[field] for r in records], color=colors)
        axes.bar_label(bars, fmt=digits, padding=3)
        axes.set(xlabel=label, xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(args.picture, dpi=120)


if __name__ == "__main__":
    main()

"""A run's learning curve."""

from pathlib import Path

from fp8lora.training.reports import METRICS_FILE, read_records, series


def plot_curve(folder: Path, metric: str) -> None:
    """Draws `metric`, and its held-out value if there is one, to METRIC.png."""
    from matplotlib.figure import Figure  # Unlike pyplot, it needs no display and keeps no state.
    from matplotlib.ticker import MaxNLocator

    records = read_records(folder / METRICS_FILE)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label, style in ((metric, "training", "-"), (f"eval_{metric}", "held out", "o-")):
        if points := list(series(records, name)):
            axes.plot(*zip(*points, strict=True), style, label=label)
            axes.legend()
    axes.set(xlabel="step", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(folder / f"{metric}.png", dpi=120)

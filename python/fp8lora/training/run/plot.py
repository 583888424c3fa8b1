"""A run's learning curves, redrawn as it goes."""

import math
import re
import time
from pathlib import Path
from typing import Any

from fp8lora.guards.disk import writing
from fp8lora.guards.terminal import printable
from fp8lora.training.run.checkpoints import scratch_folder
from fp8lora.training.run.reports import METRICS_FILE, read_records, series

# Each panel's title, and the metrics in it. One with none is left out.
_PANELS = {
    "each reward": "rewards/(.*)/mean",
    "spread of rewards": "rewards/(.*)/std",
    "entropy": "(entropy)",
    "gap to the sampler": "((?:stale/)?logprob_gap|sampler_kl)",
    "KL to the starting policy": "(kl)",
    "tokens in a completion": "completions/(.*)_length",
    "sampled tokens a second": "time/(tokens_per_second)",
    "tool use": "tools/(turns|call_frequency|failure_frequency)",
    "gradient norm": "(grad_norm)",
}
_COLUMNS, _MOST_LINES = 3, 10
_LEAST_SECONDS = 30.0
_SHARE_OF_TIME = 0.01  # At most, for drawing.


class Plot:
    """METRIC.png: `metric` and its held-out value first, and then the others."""

    def __init__(self, folder: Path, metric: str) -> None:
        self._folder, self._metric = folder, metric
        self._due = time.monotonic() + _LEAST_SECONDS

    def draw_if_due(self) -> None:
        if (start := time.monotonic()) >= self._due:
            self.draw()
            spent = time.monotonic() - start
            self._due = start + max(_LEAST_SECONDS, spent / _SHARE_OF_TIME)

    def draw(self) -> None:
        path = self._folder / f"{self._metric}.png"
        figure = figure_of(read_records(self._folder / METRICS_FILE), self._metric)
        with writing(path), scratch_folder(self._folder) as scratch:  # A viewer may have it open.
            figure.savefig(scratch / path.name, dpi=100)
            (scratch / path.name).replace(path)


def figure_of(records: list[dict[str, Any]], metric: str) -> Any:
    from matplotlib.figure import Figure  # Unlike pyplot, it needs no display and keeps no state.
    from matplotlib.ticker import MaxNLocator

    names = dict.fromkeys(name for record in records for name in record)
    panels = {metric: {"training": metric, "held out": f"eval_{metric}"}}
    for title, pattern in _PANELS.items():
        if matches := [match for name in names if (match := re.fullmatch(pattern, name))]:
            panels[title] = {match[1]: match[0] for match in matches}
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.5 * columns, 3 * rows))
    figure.subplots_adjust(0.06, 0.16 / rows, 0.98, 1 - 0.1 / rows, wspace=0.2, hspace=0.4)
    for place, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, title=title, xlabel="step")
        drawn = {}
        for label, name in lines.items():
            if points := list(series(records, name)):
                style = "o-" if label == "held out" or len(points) == 1 else "-"
                (drawn[printable(label)[:40]],) = axes.plot(*zip(*points, strict=True), style)
        title_says_all = len(lines) == 1 and lines.keys() == set(lines.values())
        if drawn and len(drawn) <= _MOST_LINES and not title_says_all:
            for text in axes.legend(drawn.values(), drawn.keys()).get_texts():
                text.set_parse_math(False)  # A reward's name is the user's.
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return figure

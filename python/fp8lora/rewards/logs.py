"""What reward functions log, kept apart from what the run itself records."""

import json
import logging
import re
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger(__name__)

_OWN_METRICS = re.compile(
    r"step|epoch|loss|grad_norm|learning_rate|peak_memory_gib|logprob_gap|sampler_kl|clip_ratio|kl"
    r"|entropy|sampler_weight|reward|reward_std|frac_reward_zero_std|rewards/.*/(mean|std)"
    r"|completions/((mean|min|max)_length|clipped_ratio)"
    r"|time/(step|publish|generate|score|update|tokens_per_second)"
    r"|(initial|eval)_.*|(agent|stale|dynamic_sampling|speculation)/.*"
    r"|tools/(turns|turn_limit_ratio|.*_frequency)"
)
_OWN_COLUMNS = re.compile("step|prompt|completion|reward|rewards/.*|advantage")


class RewardLog:
    """`log_metric` and `log_extra`. A name that the run uses is moved under `logged/`."""

    def __init__(self) -> None:
        self._moved: set[str] = set()

    def metric(self, metrics: dict[str, list[float]], name: str, value: float) -> None:
        number = float(value)
        metrics[self._free(str(name), _OWN_METRICS)].append(number)

    def extra(self, columns: dict[str, list[Any]], name: str, values: Iterable[Any]) -> None:
        # A value that JSON cannot hold fails here, in the function's name, and not in the report.
        text = json.dumps(list(values), default=_as_json)
        plain = json.loads(text, parse_constant=lambda constant: None)  # NaN is not JSON.
        columns[self._free(str(name), _OWN_COLUMNS)] += plain

    def _free(self, name: str, taken: re.Pattern[str]) -> str:
        if not taken.fullmatch(name):
            return name
        if name not in self._moved:
            self._moved.add(name)
            logger.warning(
                "The run has its own %r, so a reward function's is logged as %r.",
                *(name, f"logged/{name}"),
            )
        return f"logged/{name}"


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

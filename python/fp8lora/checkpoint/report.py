"""Measures what rounding does to the weights that an export writes."""

import math
from dataclasses import dataclass

from torch import Tensor

MIN_SURVIVAL = 0.9


@dataclass(frozen=True)
class ExportReport:
    """All norms are L2, over the tensors that were merged or rounded.

    Attributes:
        relative_error: |written - exact| / |exact|.
        worst_tensor, worst_error: the tensor for which that ratio is largest, and its ratio.
        adapter_survival: the written change, projected on the adapter's, over the adapter's:
            1 if all of it arrived, 0 if it was rounded away. `None` if there is no change.
        error_to_change: |written - exact| / |adapter's change|; above 1, rounding dominates.
    """

    format: str
    relative_error: float
    worst_tensor: str | None
    worst_error: float
    adapter_survival: float | None
    error_to_change: float | None

    @property
    def warning(self) -> str | None:
        if self.adapter_survival is None or self.error_to_change is None:
            return None
        drowned = self.format == "fp8" and self.error_to_change > 1
        if self.adapter_survival >= MIN_SURVIVAL and not drowned:
            return None
        advice = "export to bf16, or serve" if self.format == "fp8" else "serve"
        return (
            f"the adapter's change is small beside one {self.format} step: {self._survival()}. "
            f"To keep it, {advice} the adapter over its base"
        )

    def _survival(self) -> str:
        return (
            f"{self.adapter_survival:.1%} of the change survived, with a rounding error "
            f"{self.error_to_change:.3g} times its size"
        )

    def __str__(self) -> str:
        lines = [f"Rounding to {self.format} added a relative error of {self.relative_error:.3g}."]
        if self.worst_tensor is not None:
            lines.append(f"Largest: {self.worst_error:.3g}, in {self.worst_tensor}.")
        if self.adapter_survival is not None:
            lines.append(f"Adapter: {self._survival()}.")
        return "\n".join(lines)


def _dot(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()


class ErrorMeter:
    def __init__(self) -> None:
        self._exact = self._error = 0.0  # squared norms
        self._change = self._change_error = self._arrived = 0.0
        self._worst: tuple[float, str | None] = (0.0, None)

    def add(self, name: str, exact: Tensor, written: Tensor, base: Tensor | None = None) -> None:
        """Takes fp32 tensors; `base` is the weight before its adapter was merged."""
        error = written - exact
        squared_error, squared_exact = _dot(error, error), _dot(exact, exact)
        if not math.isfinite(squared_error):
            raise ValueError(f"{name} holds a value that is not finite; nothing was written")
        self._error += squared_error
        self._exact += squared_exact
        if squared_error > self._worst[0] ** 2 * squared_exact:
            self._worst = (math.sqrt(squared_error / squared_exact), name)
        if base is not None:
            change = exact - base
            self._change += _dot(change, change)
            self._arrived += _dot(written - base, change)
            self._change_error += squared_error

    def report(self, format: str) -> ExportReport:
        changed = self._change > 0
        return ExportReport(
            format,
            relative_error=math.sqrt(self._error / self._exact) if self._exact else 0.0,
            worst_tensor=self._worst[1],
            worst_error=self._worst[0],
            adapter_survival=self._arrived / self._change if changed else None,
            error_to_change=math.sqrt(self._change_error / self._change) if changed else None,
        )

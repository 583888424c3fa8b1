"""What `fp8lora doctor` says of a run: its memory, and the flags that would make it fit."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch

from fp8lora.commands import grpo, sft
from fp8lora.commands.inputs import ModelOptions
from fp8lora.commands.settings import build, flag, only
from fp8lora.diagnostics.explanation import explain
from fp8lora.grpo import GRPOConfig
from fp8lora.guards.options import Options, option
from fp8lora.guards.terminal import size_text
from fp8lora.memory.forecast import USABLE_SHARE, Forecast, forecast
from fp8lora.memory.outline import Outline
from fp8lora.memory.resident import capacity
from fp8lora.sft import SFTConfig

Settings = dict[str, Any]

_H100_GIB = 79.2
_GPU_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(kw_only=True)
class GPUOptions(Options):
    gpus: int | None = option(
        None, "the run's GPUs; none: the tensor parallel size, or 8 with --fsdp", at_least=1
    )
    gpu_memory: float | None = option(
        None, "GiB on each; none: this GPU's, or else an H100's", above=0, below=2**20
    )


def _names(sections: dict[str, type]) -> set[str]:
    return {spec.name for section in sections.values() for spec in fields(section)}


_GRPO, _SFT = _names(grpo.SECTIONS), _names(sft.SECTIONS)
SECTIONS: dict[str, type] = {"GPUs": GPUOptions, **grpo.SECTIONS} | {
    f"{title}, for sft": only(section, *names)
    for title, section in sft.SECTIONS.items()
    if (names := [spec.name for spec in fields(section) if spec.name not in _GRPO])
}


def report(settings: Settings, device: torch.device) -> list[str]:
    """On the trainer that has all of these settings, or on both."""
    grpo_only, sft_only = settings.keys() & (_GRPO - _SFT), settings.keys() & (_SFT - _GRPO)
    if grpo_only and sft_only:
        raise ValueError(f"{flag(min(grpo_only))} is grpo's, and {flag(min(sft_only))} is sft's")
    own = capacity(device) if device.type == "cuda" else None
    gib = settings.get("gpu_memory") or (own / 2**30 if own else _H100_GIB)
    sizer = _Sizer(int(gib * 2**30))
    lines = []
    for trainer in ["grpo"] * (not sft_only) + ["sft"] * (not grpo_only):
        lines += ["", *sizer.describe(trainer, settings)]
    if settings.get("full_finetuning"):
        return lines
    model = next(iter(sizer.outlines.values())).model
    return ["", *str(explain(model, device)).splitlines(), *lines]


class _Sizer:
    def __init__(self, gpu_bytes: int) -> None:
        self._capacity = gpu_bytes
        self.outlines: dict[str, Outline] = {}  # Each takes seconds. The first is the user's.

    def describe(self, trainer: str, settings: Settings) -> Iterator[str]:
        found, gpus = self._forecast(trainer, settings), _gpus(settings)
        rows, room = found.rows, size_text(self._capacity)
        where = f"one GPU of {room}" if gpus == 1 else f"each of {gpus} GPUs of {room}"
        yield f"fp8lora {trainer} on {where}, estimated from the model's config:"
        if trainer == "grpo":
            yield (
                f"  a step has {rows.sequences} completions of {rows.completion} tokens, after "
                f"prompts of {rows.prompt} (--max-prompt-length)"
            )
        else:
            yield f"  a step has {rows.sequences} rows of {rows.length} tokens"
        holds = f"holds {found.cached_rows} whole sequences, and makes way for the update"
        for name, size, note in (
            ("weights", found.weights, ""),
            ("adapter", found.adapter, ""),
            ("optimizer", found.optimizer, ""),
            ("drafter", found.drafter, ""),
            ("cache", found.cache, holds),
            ("update", found.update, "activations and gradients"),
            ("needed", found.needed, ""),
            ("peak", found.peak, "spare memory goes to speed" * (found.peak > found.needed)),
        ):
            if size:
                yield f"  {name:<10}{size_text(size):>11}  {note}".rstrip()
        if found.fits:
            yield "It fits."
            return
        usable = size_text(USABLE_SHARE * self._capacity)
        yield f"It does not fit in the {usable} that are usable."
        with warnings.catch_warnings(action="ignore"):  # They are not of the user's flags.
            yield from self._advise(trainer, settings, found)

    def _forecast(self, trainer: str, settings: Settings) -> Forecast:
        command, kind = (grpo, GRPOConfig) if trainer == "grpo" else (sft, SFTConfig)
        chosen = command.defaults_for(settings | {"data": True}) | settings  # not the demo's
        options, config = build(ModelOptions, chosen), build(kind, chosen)
        if options.dtype == "auto":  # The run will have a GPU, though this machine may not.
            options.dtype = "bfloat16"
        is_full = settings.get("full_finetuning", False)
        if (key := repr((options, is_full))) not in self.outlines:
            self.outlines[key] = options.outline(settings, is_full=is_full)
        return forecast(self.outlines[key], config, _gpus(settings), self._capacity)

    def _advise(self, trainer: str, settings: Settings, found: Forecast) -> Iterator[str]:
        """The changes that are enough alone. If none is, the largest savings, until they are."""
        tried = [self._mildest(trainer, settings, steps) for steps in _remedies(settings, found)]
        helpful = [each for each in tried if each and each[1].shortfall < found.shortfall]
        if enough := [each for each in helpful if each[1].fits]:
            yield "It would with any one of these:"
            yield from (_offer(*each) for each in enough)
            return
        together: Settings = {}
        for change, _ in sorted(helpful, key=lambda each: each[1].shortfall):
            if result := self._mildest(trainer, settings, [together | change]):
                together = result[0]
                if result[1].fits:
                    yield from ("It would with all of these:", _offer(*result))
                    return
        yield "No flags make it fit: it takes a smaller model, or a larger GPU."

    def _mildest(
        self, trainer: str, settings: Settings, steps: list[Settings]
    ) -> tuple[Settings, Forecast] | None:
        """The first of `steps` that fits, or else the last that this run could take."""
        result = None
        for change in steps:
            changed = settings | change
            if change.get("full_finetuning") is False:
                changed = {name: v for name, v in changed.items() if not name.startswith("fp8_")}
            try:
                result = change, self._forecast(trainer, changed)
            except ValueError:
                continue
            if result[1].fits:
                break
        return result


def _gpus(settings: Settings) -> int:
    ranks, is_sliced = settings.get("tensor_parallel_size", 1), settings.get("fsdp")
    gpus = settings.get("gpus") or (8 if is_sliced else ranks)
    if is_sliced and (gpus == 1 or ranks > 1):
        raise ValueError("--fsdp needs --gpus above 1, and no --tensor-parallel-size")
    if gpus % ranks:
        raise ValueError(f"--tensor-parallel-size {ranks} does not divide --gpus {gpus}")
    return gpus


def _remedies(settings: Settings, found: Forecast) -> Iterator[list[Settings]]:
    """Each is a list of ever stronger changes. Those that leave the result as it is come first."""

    def lower(name: str, *values: float) -> list[Settings]:
        return [{name: value} for value in values]

    rows, is_grpo = found.rows, found.rows.group > 1
    for name, wasteful, better in (
        ("gradient_checkpointing", False, "auto"),
        ("use_vllm", False, True),
        ("load_in_fp8", "off", "row"),
        ("dtype", "float32", "bfloat16"),
    ):
        if settings.get(name) == wasteful:
            yield [{name: better}]
    if found.drafter:
        yield [{"speculation": "off"}]
    yield lower("max_tokens_per_pass", 4096, 2048, 1024)
    if is_grpo:  # The cache leaves room for the rest, or holds a sequence at all.
        spare = 1 - (found.needed - found.cache) / found.capacity
        yield lower("vllm_gpu_memory_utilization", max(0.01, round(spare - 0.06, 2)))
    else:
        yield [{"fsdp": True, "gpus": gpus} for gpus in _GPU_COUNTS]
    yield [{"tensor_parallel_size": gpus, "gpus": gpus} for gpus in _GPU_COUNTS[:3]]
    if settings.get("full_finetuning"):
        yield [{"full_finetuning": False}]
    elif not settings.get("adapter"):
        yield lower("expert_rank", 4, 0)
        yield lower("lora_r", *(rank for rank in (32, 8) if rank < settings.get("lora_r", 16)))
    if is_grpo:
        yield [{"kv_cache": "fp8"}]
    name = "max_completion_length" if is_grpo else "max_length"
    yield lower(name, *(rows.completion >> n for n in (1, 2, 3) if rows.completion >> n >= 256))


def _offer(change: Settings, found: Forecast) -> str:
    words = [
        f"{flag(name)} {value}"
        if not isinstance(value, bool)
        else flag(name if value else f"no_{name}")
        for name, value in change.items()
        if name != "gpus"
    ]
    where = f", on {change['gpus']} GPUs" if "gpus" in change else ""
    return f"  {' '.join(words)}{where}: needs {size_text(found.needed)}"

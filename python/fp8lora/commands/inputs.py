"""What `grpo` and `sft` are given on the command line besides their config: a model and data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from transformers import set_seed

import fp8lora
from fp8lora.data import demo
from fp8lora.data.files import read_rows
from fp8lora.data.rows import Row
from fp8lora.nn.convert import fuse
from fp8lora.terminal import printable
from fp8lora.training.config import TrainingConfig, check_limits, option
from fp8lora.training.model import load_tokenizer
from fp8lora.training.reports import Metrics, series
from fp8lora.training.run_folder import find_start
from fp8lora.training.world import World

_LATEST = "latest"


@dataclass(kw_only=True)
class ModelOptions:
    model: str = option(demo.MODEL, "a folder or a Hub name, in bf16 or FP8")
    tokenizer: str | None = option(None, "a folder or a Hub name, if not the model's")
    load_in_fp8: str = option(
        "row",
        "how the frozen weights are scaled; off: not FP8 at all",
        choices=("row", "block", "tensor", "off"),
        switch={True: "row", False: "off"},
        bare="row",
    )
    skip: list[str] = option([], "layers whose names hold these are not FP8")
    activations: str = option("fp8", "bf16 is weight-only FP8", choices=("fp8", "bf16"))
    backward: str | None = option(
        None, "fp8 quantizes gradients too; none: as the activations", choices=("exact", "fp8")
    )
    dtype: str = option(
        "auto",
        "of all that is not FP8; auto: bfloat16 on a GPU, float32 on a CPU",
        choices=("auto", "bfloat16", "float32"),
    )
    lora_r: int = option(16, "the adapter's rank", at_least=1)
    lora_alpha: float = option(32, "its scale is lora_alpha / lora_r", above=0)
    lora_dropout: float = option(0.0, "dropout before the adapter", at_least=0, below=1)
    lora_target_modules: list[str] = option(["all-linear"], "the layers that get an adapter")
    use_rslora: bool = option(False, "scale by lora_alpha / sqrt(lora_r)")
    adapter: str | None = option(None, "a PEFT adapter to start from, in place of a new one")

    def __post_init__(self) -> None:
        check_limits(self)

    def load_tokenizer(self) -> Any:
        """None leaves it to the trainer, which needs none for rows of token ids."""
        return load_tokenizer(self.tokenizer) if self.tokenizer else None

    def load_base(self) -> Any:
        automatic = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        return fp8lora.from_pretrained(
            self.model,
            load_in_fp8=False if self.load_in_fp8 == "off" else self.load_in_fp8,
            skip=self.skip,
            activations=self.activations,
            backward=self.backward,
            dtype=automatic if self.dtype == "auto" else getattr(torch, self.dtype),
        )

    def load_with_adapter(self, seed: int) -> Any:
        base = self.load_base()
        if self.adapter:
            return _load_adapter(base, self.adapter)
        targets = self.lora_target_modules
        config = peft.LoraConfig(
            r=self.lora_r,
            lora_alpha=int(self.lora_alpha) if self.lora_alpha % 1 == 0 else self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear" if targets == ["all-linear"] else targets,
            use_rslora=self.use_rslora,
            task_type="CAUSAL_LM",
        )
        set_seed(seed)
        return fp8lora.get_peft_model(base, config)


def _load_adapter(base: Any, folder: str) -> Any:
    # Without this file, PEFT would go on to unpickle adapter_model.bin.
    if not Path(folder, "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{folder} is not a folder with an adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    fuse(model)
    return model


@dataclass(kw_only=True)
class DataOptions:
    data: str | None = option(None, "a JSON Lines, JSON, CSV or Parquet file; none: the demo")
    eval_data: str | None = option(None, "held-out rows, in such a file")
    rename_columns: list[str] = option([], "as in question=prompt solution=answer")
    encoding: str | None = option(None, "of text files that are not UTF-8, such as cp1252")
    chat: bool = option(False, "send text prompts through the chat template, as a user's turn")
    resume: str | None = option(
        None, "continue from the run's last checkpoint, or from the one named", bare=_LATEST
    )

    @property
    def resume_from(self) -> bool | str:
        word = (self.resume or "false").lower()
        return {_LATEST: True, "true": True, "false": False}.get(word, self.resume or False)

    def load(self) -> tuple[list[Any], list[Any] | None]:
        """Training rows, and held-out rows if there are any."""
        if self.data:
            return self._read(self.data), self._read(self.eval_data) if self.eval_data else None
        if self.eval_data or self.chat or self.rename_columns:
            raise ValueError("--eval-data, --chat and --rename-columns need --data")
        train, held_out = demo.demo_rows()
        return train, held_out if torch.cuda.is_available() else held_out[: demo.CPU_HELD_OUT_ROWS]

    def _read(self, path: str) -> list[Row]:
        pairs = [pair.partition("=") for pair in self.rename_columns]
        if not all(old and new for old, _, new in pairs):
            raise ValueError(f"--rename-columns takes OLD=NEW pairs, not {self.rename_columns}")
        rows = read_rows(path, rename={old: new for old, _, new in pairs}, encoding=self.encoding)
        for row in rows:
            if self.chat and isinstance(row.get("prompt"), str):
                row["prompt"] = [{"role": "user", "content": row.require("prompt")}]
        return rows


@contextmanager
def training_process(config: TrainingConfig, data: DataOptions) -> Iterator[World]:
    """Takes this rank's GPU, and refuses a used output folder before the model is loaded."""
    if config.output_dir:
        find_start(Path(config.output_dir), data.resume_from)
    ours = not dist.is_initialized()
    world = World.join()
    yield world
    if ours and world.size > 1 and dist.is_initialized():
        dist.destroy_process_group()


def print_summary(history: list[Metrics], metric: str, folder: Path | None) -> None:
    held_out = list(series(history, f"eval_{metric}"))
    if held_out:
        ends = dict([held_out[0], held_out[-1]]).items()
        print(f"Held-out {metric}:", ", ".join(f"{v:.3f} at step {step}" for step, v in ends))
    print(f"Saved to {printable(folder)}")

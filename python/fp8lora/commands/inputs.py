"""What `grpo` and `sft` are given on the command line besides their config: a model and data."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import set_seed

import fp8lora
from fp8lora.checkpoint.adapter import Adapter
from fp8lora.commands.settings import flag
from fp8lora.data import demo
from fp8lora.data.files.hub import hub_name, hub_rows
from fp8lora.data.files.reader import read_rows
from fp8lora.data.rows import Row
from fp8lora.data.tokenizer import load_tokenizer
from fp8lora.grpo.config import SamplerConfig
from fp8lora.guards.device import resolve_device
from fp8lora.guards.options import Options, option
from fp8lora.guards.terminal import printable
from fp8lora.memory.outline import Outline, outline, outline_of_adapter
from fp8lora.memory.resident import refuse_if_hopeless
from fp8lora.models.targets import with_expert_rank
from fp8lora.training.config import TrainingConfig
from fp8lora.training.run.reports import Metrics, series
from fp8lora.training.run.run_folder import possible_starts
from fp8lora.training.world import World

logger = logging.getLogger(__name__)

_LATEST = "latest"


@dataclass(kw_only=True)
class ModelOptions(Options):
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
    kv_cache: str = option(
        "bf16", "fp8 halves the sampler's cache, and training rounds alike", choices=("bf16", "fp8")
    )
    dtype: str = option(
        "auto",
        "of all that is not FP8; auto: bfloat16 on a GPU, float32 on a CPU",
        choices=("auto", "bfloat16", "float32"),
    )
    tensor_parallel_size: int = option(
        1, "splits each layer over this many of torchrun's processes", at_least=1
    )
    lora_r: int = option(16, "the adapter's rank", at_least=1)
    lora_alpha: float = option(32, "its scale is lora_alpha / lora_r", above=0)
    lora_dropout: float = option(0.0, "dropout before the adapter", at_least=0, below=1)
    lora_target_modules: list[str] = option(["all-linear"], "the layers that get an adapter")
    expert_rank: int | None = option(
        None,
        "the rank on stacked experts; 0: no adapter; none: as the target modules imply",
        at_least=0,
    )
    use_rslora: bool = option(False, "scale by lora_alpha / sqrt(lora_r)")
    adapter: str | None = option(None, "an adapter to start from; its folder supplies the base")

    fsdp = False  # The flag is the trainer's.

    def load_tokenizer(self) -> Any:
        """None leaves it to the trainer, which needs none for rows of token ids."""
        return load_tokenizer(self.tokenizer) if self.tokenizer else None

    def load_base(self) -> Any:
        return fp8lora.from_pretrained(self.model, **self._base_options())

    def load_policy(
        self, config: TrainingConfig | SamplerConfig, given: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """The model with its adapter, and any tokenizer. `given` is what the user set."""
        tokenizer = self.load_tokenizer()
        if self.adapter:
            if "chat_template_kwargs" in given:  # None would take the adapter's.
                config.chat_template_kwargs = config.chat_template_kwargs or {}
            return self._load_adapter(Adapter(self.adapter), given), tokenizer
        base = self.load_base()
        lora = self._lora_config(base)
        set_seed(config.seed)
        return fp8lora.get_peft_model(base, lora), tokenizer

    def outline(self, given: Collection[str], *, is_full: bool = False) -> Outline:
        """That of `load_policy`'s model, or of one whose every weight is trained."""
        if self.adapter:
            adapter = Adapter(self.adapter)
            return outline_of_adapter(adapter, **self._options_for(adapter, given))
        return outline(self.model, None if is_full else self._lora_config, **self._base_options())

    def refuse_if_hopeless(self, config: TrainingConfig, given: Mapping[str, Any]) -> None:
        is_full = given.get("full_finetuning", False)
        refuse_if_hopeless(
            partial(self.outline, given, is_full=is_full), config, resolve_device(None)
        )

    def _lora_config(self, base: Any) -> peft.LoraConfig:
        targets = self.lora_target_modules
        lora = {
            "r": self.lora_r,
            "lora_alpha": int(self.lora_alpha) if self.lora_alpha % 1 == 0 else self.lora_alpha,
            "lora_dropout": self.lora_dropout,
            "target_modules": "all-linear" if targets == ["all-linear"] else targets,
            "use_rslora": self.use_rslora,
            "task_type": "CAUSAL_LM",
        }
        if self.expert_rank is not None:
            lora = with_expert_rank(base, lora, self.expert_rank)
        return peft.LoraConfig(**lora)

    def _base_options(self) -> dict[str, Any]:
        automatic = "bfloat16" if torch.cuda.is_available() else "float32"
        return {
            "load_in_fp8": False if self.load_in_fp8 == "off" else self.load_in_fp8,
            "skip": self.skip,
            "activations": self.activations,
            "backward": self.backward,
            "kv_cache": self.kv_cache,
            "dtype": automatic if self.dtype == "auto" else self.dtype,
            "tensor_parallel_size": self.tensor_parallel_size,
            "fsdp": self.fsdp,
        }

    def _load_adapter(self, adapter: Adapter, given: Collection[str]) -> Any:
        for name in given:
            if name.startswith(("lora_", "use_rslora", "expert_rank")):
                logger.warning("%s has no effect: %s has its own.", name, self.adapter)
        chosen = self._options_for(adapter, given)
        return adapter.load(chosen.pop("model", None), is_trainable=True, **chosen)

    def _options_for(self, adapter: Adapter, given: Collection[str]) -> dict[str, Any]:
        options = {"model": self.model, **self._base_options()}
        for name in ("model", "dtype"):  # The command's defaults are not the library's.
            if name not in given:
                adapter.base_options.setdefault(name, options[name])
        return {name: value for name, value in options.items() if name in given}


# Those of `ModelOptions` for a command that trains nothing.
LOADING_FIELDS = (
    *("model", "adapter", "tokenizer"),
    *("load_in_fp8", "skip", "activations", "kv_cache", "dtype"),
)


def asking(given: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's `chat` and `system_prompt`. Those that the user left out are the adapter's."""
    system_prompt = (given["system_prompt"] or "") if "system_prompt" in given else None
    return {"chat": given.get("chat"), "system_prompt": system_prompt}


@dataclass(kw_only=True)
class RowOptions(Options):
    """How rows are read, for any command."""

    data: str | None = option(
        None, "a JSON Lines, JSON, CSV or Parquet file, or a Hub name; none: the demo"
    )
    dataset_config: str | None = option(None, "which subset of a Hub data set")
    dataset_test_split: str = option("test", "a Hub data set's split of held-out rows")
    rename_columns: list[str] = option([], "as in question=prompt solution=answer")
    encoding: str | None = option(None, "of text files that are not UTF-8, such as cp1252")
    chat: bool | None = option(
        None, "send text prompts as a user's turn of a chat; none: as --adapter was trained"
    )
    system_prompt: str | None = option(None, "a system message for each row; it implies --chat")

    def load_for_evaluation(self, **need_data: Any) -> list[Any]:
        if self.data:
            return self._read(self.data, self.dataset_test_split)
        return self._demo(**need_data)[1]

    def _demo(self, **others: Any) -> tuple[list[Any], list[Any]]:
        given = others | {"chat": self.chat, "rename_columns": self.rename_columns}
        given |= {"system_prompt": self.system_prompt, "dataset_config": self.dataset_config}
        if flags := [flag(name) for name, value in given.items() if value]:
            raise ValueError(f"{' and '.join(flags)} cannot be used without --data")
        train, held_out = demo.demo_rows()
        return train, held_out if torch.cuda.is_available() else held_out[: demo.CPU_HELD_OUT_ROWS]

    def _read(self, source: str, split: str) -> list[Row]:
        pairs = [pair.partition("=") for pair in self.rename_columns]
        if not all(old and new for old, _, new in pairs):
            raise ValueError(f"--rename-columns takes OLD=NEW pairs, not {self.rename_columns}")
        rename = {old: new for old, _, new in pairs}
        if name := hub_name(source):
            return hub_rows(name, self.dataset_config, split, rename)
        return read_rows(source, rename=rename, encoding=self.encoding)


@dataclass(kw_only=True)
class DataOptions(RowOptions):
    dataset_train_split: str = option("train", "a Hub data set's split, as in train[:1000]")
    eval_data: str | None = option(None, "held-out rows, from such a file or Hub name")
    resume: str | None = option(
        None, "continue from the run's last checkpoint, or from the one named", bare=_LATEST
    )

    @property
    def resume_from(self) -> bool | str:
        word = (self.resume or "false").lower()
        return {_LATEST: True, "true": True, "false": False}.get(word, self.resume or False)

    def load(self, **need_data: Any) -> tuple[list[Any], list[Any] | None]:
        """Training rows, and held-out rows if there are any. The demo refuses `need_data`."""
        if self.data:
            return self._read(self.data, self.dataset_train_split), self.load_held_out()
        return self._demo(eval_data=self.eval_data, **need_data)

    def load_held_out(self) -> list[Row] | None:
        return self._read(self.eval_data, self.dataset_test_split) if self.eval_data else None


def join_run(config: TrainingConfig, data: DataOptions) -> World:
    """Takes this rank's GPU, and refuses a used output folder before the model is loaded."""
    if config.output_dir:
        possible_starts(Path(config.output_dir), data.resume_from)
    return World.join(config.ddp_timeout)


def print_summary(history: list[Metrics], metric: str, folder: Path | None) -> None:
    for kind, name in (("Training", metric), ("Held-out", f"eval_{metric}")):
        if points := list(series(history, name)):
            ends = dict([points[0], points[-1]]).items()
            print(f"{kind} {metric}:", ", ".join(f"{v:.3f} at step {step}" for step, v in ends))
    print(f"Saved to {printable(folder)}")

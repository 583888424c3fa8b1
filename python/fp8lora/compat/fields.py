"""Settings written for TRL: which of them change nothing here, and which we lack."""

import difflib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, TypeVar

from fp8lora.guards.options import SettingError, check_fields
from fp8lora.training.config import TrainingConfig

Config = TypeVar("Config", bound=TrainingConfig)

_HARMLESS = {
    # Precision follows the model, and the trainers see to memory and speed themselves.
    *("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "tf32", "use_cache"),
    *("activation_checkpointing", "activation_checkpointing_kwargs", "auto_find_batch_size"),
    *("gradient_checkpointing_kwargs", "torch_empty_cache_steps", "pad_to_multiple_of"),
    *("torch_compile", "torch_compile_backend", "torch_compile_mode"),
    *("use_liger_kernel", "liger_kernel_config", "per_device_eval_batch_size"),
    *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"),
    *("batch_eval_metrics", "include_for_metrics", "prediction_loss_only"),
    # Rows are in memory, every batch is full, and every process takes its share.
    *("dataloader_drop_last", "dataloader_num_workers", "dataloader_pin_memory"),
    *("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_in_order"),
    *("dataloader_multiprocessing_context", "remove_unused_columns", "label_names"),
    *("length_column_name", "accelerator_config", "fsdp_config", "local_rank"),
    *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"),
    *("ddp_static_graph", "ddp_backend", "average_tokens_across_devices"),
    # Every step is logged, and a checkpoint is whole and is also written on the way out.
    *("logging_strategy", "logging_first_step", "logging_nan_inf_filter", "logging_dir"),
    *("log_on_each_node", "log_level", "log_level_replica", "include_num_input_tokens_seen"),
    *("skip_memory_metrics", "debug", "save_only_model", "save_on_each_node"),
    "enable_jit_checkpoint",
    # These are for the script, a tracker or the Hub to read.
    *("do_train", "do_eval", "do_predict", "resume_from_checkpoint"),
    *("trackio_bucket_id", "trackio_static_space_id", "hub_token"),
}
# The optimizer is AdamW with fp32 states, which the others only store in less room.
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit")
_LACKING: dict[str, tuple[Any, ...]] = {
    "optim": (*_ADAMW, "paged_adamw_8bit", "paged_adamw_32bit"),
    "train_sampling_strategy": ("random",),
    **dict.fromkeys(("optim_args", "optim_target_modules", "neftune_noise_alpha"), ()),
    **dict.fromkeys(("data_seed", "deepspeed", "parallelism_config"), ()),
    **dict.fromkeys(("label_smoothing_factor", "eval_delay"), (0,)),
    **dict.fromkeys(("ignore_data_skip", "full_determinism", "fsdp"), (False,)),
    "restore_callback_states_from_checkpoint": (False,),
}
_FOR_LOADING = ("model_init_kwargs", "trust_remote_code", "use_cpu")


@dataclass(frozen=True)
class Dialect:
    """What one of TRL's configs adds to transformers' settings.

    Attributes:
        harmless: fields that change nothing here, whatever their value.
        lacking: for each field that we lack, its values that ask for nothing, besides unset ones.
        respell: rewrites settings that we have under another name, in place.
        translate: does the same for an instance of TRL's class, where a name may mean otherwise.
    """

    harmless: set[str]
    lacking: Mapping[str, tuple[Any, ...]]
    translate: Callable[[dict[str, Any]], None]
    respell: Callable[[dict[str, Any]], None] = lambda settings: None

    def accepted_by(self, config: type[Config]) -> type[Config]:
        """A decorator: the dataclass then takes TRL's fields too, and `output_dir` by position."""
        initialize: Any = config.__init__

        @functools.wraps(initialize)
        def with_trl_fields(own: Config, output_dir: Any = None, **settings: Any) -> None:
            loading = _loading_options(*(settings.pop(name, None) for name in _FOR_LOADING))
            initialize(own, output_dir=output_dir, **self._own_settings(config, settings))
            own.model_init_kwargs = loading
            for name in settings.keys() & (_HARMLESS | self.harmless):  # A callback may read one.
                vars(own).setdefault(name, settings[name])

        config.__init__ = with_trl_fields  # type: ignore[method-assign,assignment]
        return config

    def config(self, kind: type[Config], args: Any) -> Config:
        """Whatever a trainer was given as `args`, as one of `kind`."""
        if args is None:
            return kind()
        if isinstance(args, kind):
            args.__post_init__()  # A field may have been set since.
            return args
        if not (declared := _declared_by_trl(args)):
            raise TypeError(
                f"args must be a {kind.__name__}, fp8lora's or TRL's, not a {type(args).__name__}"
            )
        known = {*_HARMLESS, *self.harmless, *_LACKING, *self.lacking, *_FOR_LOADING}
        known |= {spec.name for spec in fields(kind)}
        settings = {}
        for spec in declared:
            value = getattr(args, spec.name)
            # A later TRL's new field is let through for as long as nobody sets it.
            if spec.name in known or not (_is_unset(value) or value == spec.default):
                settings[spec.name] = value.value if isinstance(value, Enum) else value
        del settings["gradient_checkpointing"]  # "auto" recomputes only what memory demands.
        if fsdp := settings.pop("fsdp"):
            settings["fsdp"] = str(fsdp)  # Its sharding options are not our switch.
        if settings["lr_scheduler_type"] == "constant":  # That one has no warm-up in transformers.
            settings |= {"warmup_steps": 0, "warmup_ratio": None}
        self.translate(settings)
        return kind(**settings)

    def _own_settings(self, config: type, settings: dict[str, Any]) -> dict[str, Any]:
        self.respell(settings)
        names, lacking = {spec.name for spec in fields(config)}, _LACKING | dict(self.lacking)
        own, problems, is_misspelled = {}, [], False
        for name, value in settings.items():
            if name in names and not (name == "fsdp" and isinstance(value, str)):
                own[name] = value
            elif name in lacking or "." in name:
                if not (_is_unset(value) or value in lacking.get(name, ())):
                    problems.append(f"{name}={value!r:.60} is not supported")
            elif name not in _HARMLESS and name not in self.harmless:
                close = difflib.get_close_matches(name, names, n=1)
                problems.append(f"{name} is not a setting" + "".join(f" (try {c})" for c in close))
                is_misspelled = True
        if not problems:
            return own
        lines = "".join(f"\n- {problem}" for problem in problems + check_fields(config, own)[1])
        error = TypeError if is_misspelled else ValueError
        raise error(f"fp8lora cannot train as this {config.__name__} asks:{lines}")


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise SettingError(f"{name} must be a mapping, not {value!r:.60}")
    return dict(value or {})


def _is_unset(value: Any) -> bool:
    """0 and False are values like any other."""
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _declared_by_trl(args: Any) -> list[Any]:
    """Its fields, less those that a script's own subclass adds."""
    for kind in type(args).__mro__:
        if kind.__module__.partition(".")[0] in ("trl", "transformers"):
            has_fields = hasattr(kind, "lr_scheduler_type")
            return [spec for spec in fields(kind) if spec.init] if has_fields else []
    return []


def _loading_options(given: Any, trust_remote_code: Any, use_cpu: Any) -> dict[str, Any]:
    for name, value in (("trust_remote_code", trust_remote_code), ("use_cpu", use_cpu)):
        if value not in (None, True, False):  # The text "false" must not allow remote code.
            raise SettingError(f"{name} must be true or false, not {value!r:.60}")
    options: dict[str, Any] = {"trust_remote_code": True} if trust_remote_code else {}
    options |= {"device_map": "cpu"} if use_cpu else {}
    return options | as_mapping("model_init_kwargs", given)

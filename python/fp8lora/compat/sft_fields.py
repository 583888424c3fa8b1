"""What the fields of `trl.SFTConfig` mean here."""

from typing import Any

from fp8lora.compat.fields import Dialect

# No pass is ever padded. The last two belong to `packing`, which also changes what a step holds.
_HARMLESS = {
    *("padding_free", "pad_token", "dataset_num_proc", "activation_offloading"),
    *("packing_strategy", "eval_packing"),
}
_LACKING: dict[str, tuple[Any, ...]] = {
    "dataset_text_field": ("text",),
    "truncation_mode": ("keep_start",),
    "loss_type": ("nll", "chunked_nll"),
    "packing": (False,),
    **dict.fromkeys(("chat_template_path", "eos_token", "dataset_kwargs"), ()),
}


def _translate(settings: dict[str, Any]) -> None:
    # TRL shuffles its batches whatever `shuffle_dataset` says, unless its sampler is told not to.
    if settings.get("train_sampling_strategy") == "sequential":
        del settings["train_sampling_strategy"]
    else:
        settings["shuffle_dataset"] = True


SFT = Dialect(_HARMLESS, _LACKING, _translate)

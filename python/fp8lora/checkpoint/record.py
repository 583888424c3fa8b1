"""What an adapter's folder records, besides the adapter, to get the trained policy back."""

import warnings
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fp8lora.checkpoint import merge
from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.source import CheckpointError, Source
from fp8lora.checkpoint.writer import write_json
from fp8lora.data.chat.prompting import Prompting, trained_prompting
from fp8lora.models.selection import is_fp8, select_layers
from fp8lora.nn.kv_cache import kv_cache_of
from fp8lora.tensor import FP8Tensor, resolve_block_size

RECORD_FILE = "fp8lora_policy.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record(Prompting):
    """Up to `skip`, these are `from_pretrained`'s arguments. None stands for its default."""

    model: str
    revision: str | None
    subfolder: str | None
    variant: str | None
    dtype: str
    load_in_fp8: str | bool
    block_size: list | None
    activations: str | None
    backward: str | None
    kv_cache: str | None
    skip: list
    eos_token_id: list

    @property
    def prompting(self) -> Prompting:
        return Prompting(**{name: getattr(self, name) for name in asdict(Prompting())})

    def base_options(self) -> dict[str, Any]:
        others = ("eos_token_id", *asdict(Prompting()))
        return {k: v for k, v in asdict(self).items() if k not in others and v not in (None, "")}

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})


def read_record(source: Source) -> Record | None:
    stored = source.read_json(RECORD_FILE)
    if stored is None:
        return None
    where = Path(source.name, RECORD_FILE)
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(f"{where} has format version {version!r}: upgrade fp8lora to read it")
    for spec in fields(Record):
        value = stored.get(spec.name)
        kind: Any = spec.type
        item = str if spec.name in ("skip", "tools") else int
        has_stray = isinstance(value, list) and not all(isinstance(v, item) for v in value)
        if has_stray or not isinstance(value, kind):
            raise CheckpointError(f"{where} is damaged: {spec.name} is {value!r:.60}")
    if stored["dtype"] not in ("bfloat16", "float16", "float32", "float64"):
        raise CheckpointError(f"{where} is damaged: dtype is {stored['dtype']!r:.60}")
    values: dict[str, Any] = {spec.name: stored.get(spec.name) for spec in fields(Record)}
    return Record(**values)


def record_of(model: Any) -> Record:
    """Describes a transformers model as it is now, with or without adapters inside it."""
    origin = origin_of(model)
    weights = [weight for weight in model.parameters() if isinstance(weight, FP8Tensor)]
    # The blocks of stacked gates and ups follow those two, and not the shape of their stack.
    plain = [weight for weight in weights if weight.dim() == 2] or weights[-1:]
    scaling = _scaling(plain)
    is_uniform = len({(weight.activations, weight.backward) for weight in weights}) == 1
    if weights and not (is_uniform and (scaling or origin.is_stored_as_fp8)):
        warnings.warn(
            "the model's FP8 layers differ in scaling or mode, so from_adapter cannot rebuild it: "
            "quantize the base again yourself, and load the adapter with PEFT",
            stacklevel=2,
        )
    return Record(
        model=origin.model,
        revision=origin.revision,
        subfolder=origin.subfolder,
        variant=origin.variant,
        dtype=str(model.dtype).removeprefix("torch."),
        load_in_fp8=(scaling or "row") if weights else False,
        block_size=list(plain[0].block_size) if scaling == "block" else None,
        activations=weights[0].activations if weights else None,
        backward=weights[0].backward if weights else None,
        kv_cache=kv_cache_of(model),
        skip=left_out(model),
        eos_token_id=end_tokens(model),
        **asdict(trained_prompting(model)),
    )


def _scaling(weights: list[FP8Tensor]) -> str | None:
    for scaling in ("row", "block", "tensor") if weights else ():
        first = weights[0].block_size
        if all(w.block_size == resolve_block_size(w.shape[-2:], scaling, first) for w in weights):
            return scaling
    return None


def left_out(model: Any) -> list[str]:
    """The layers of an FP8 model that could be FP8 too, and are not."""
    plain = merge.plain_layers(model)
    names = select_layers(model, layers=plain.items())
    ordinary = [name for name in names if not is_fp8(plain[name])]
    return [] if ordinary == names else ordinary


def end_tokens(model: Any) -> list[int]:
    tokens = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def add_end_tokens(model: Any, tokens: list[int]) -> None:
    """Makes `generate`, and any export of the model, stop at these tokens too."""
    known = end_tokens(model)
    added = [token for token in tokens if token not in known]
    if added and getattr(model, "generation_config", None) is not None:
        model.generation_config.eos_token_id = known + added

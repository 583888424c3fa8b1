"""Our own entry in `config.json`, for experts that no other reader could take as FP8."""

from typing import Any, NamedTuple, Self

from fp8lora.checkpoint.formats.layout import block_size, one_of, refuse, section

DEFERRED_FIELD = "fp8lora_deferred_experts"


class DeferredExperts(NamedTuple):
    """They are stored as they were, and fp8lora quantizes them as it loads."""

    layers: list[str]
    scaling: str
    block_size: tuple[int, ...]

    @classmethod
    def read(cls, entry: Any) -> Self:
        if not isinstance(layers := section(DEFERRED_FIELD, entry).get("layers"), list):
            raise refuse(f"{DEFERRED_FIELD}.layers", layers, "a list of names")
        return cls(
            layers,
            one_of(f"{DEFERRED_FIELD}.scaling", entry.get("scaling"), ["row", "block", "tensor"]),
            block_size(f"{DEFERRED_FIELD}.block_size", entry.get("block_size")),
        )

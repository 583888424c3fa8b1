"""One small reader for each producer's `quantization_config`."""

from typing import Any

from fp8lora.checkpoint.formats import compressed_tensors, fbgemm, finegrained, modelopt, torchao
from fp8lora.checkpoint.formats.layout import Describe, Layout
from fp8lora.checkpoint.source import CheckpointError

__all__ = ["Describe", "Layout", "read_format"]

_READERS = {
    "fp8": finegrained.read,
    "fbgemm_fp8": fbgemm.read,
    "compressed-tensors": compressed_tensors.read,
    "torchao": torchao.read,
    "modelopt": modelopt.read,
    "modelopt_fp8": lambda config: modelopt.read({"quant_algo": "FP8"} | config),
}


def read_format(config: Any) -> Describe:
    """Refuses what the configuration alone rules out, before any weight is fetched."""
    if not isinstance(config, dict):
        raise CheckpointError(f"quantization_config must be a JSON object, got {config!r}")
    if isinstance(nested := config.get("quantization"), dict):  # as ModelOpt's own file has it
        config = config | nested
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    reader = _READERS.get(str(method).lower())
    if reader is None:
        raise CheckpointError(
            f"quantization_config.quant_method is {method!r}; supported: {', '.join(_READERS)}"
        )
    return reader(config)

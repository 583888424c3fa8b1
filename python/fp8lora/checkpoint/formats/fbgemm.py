"""`quant_method: fbgemm_fp8`: row scales, and a bound on the activations."""

from typing import Any

from fp8lora.checkpoint.formats.layout import PER_ROW, Describe, Layout, bound

DEFAULT_BOUND = 1200.0  # transformers' `FbgemmFp8Config`


def read(config: dict[str, Any]) -> Describe:
    limit = bound("activation_scale_ub", config.get("activation_scale_ub", DEFAULT_BOUND))
    return lambda name, metadata: Layout((PER_ROW,), limit)

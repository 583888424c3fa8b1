"""CUDA graphs for the steps that read a few prompt tokens, such as a tool's result.

Launched kernel by kernel, such a step takes the host several times as long as it takes the GPU.
Our kernels find a step's lengths on the device, so one graph serves any mix of sequences.
"""

from copy import copy
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

# With more tokens than the last, launching hides behind the GPU's work.
PROMPT_STEP_TOKENS = (32, 64, *range(128, 1025, 128))


class _WholeSteps:
    """A mode that vLLM lacks. Its `FULL` would give decoding the same graphs, which are slower."""

    def decode_mode(self) -> CUDAGraphMode:
        return CUDAGraphMode.FULL

    mixed_mode = decode_mode

    def separate_routine(self) -> bool:
        return True

    def has_piecewise_cudagraphs(self) -> bool:
        return False


def add_prompt_graphs(runner: Any) -> None:
    """Before vLLM captures any."""
    stock = getattr(runner, "cudagraph_manager", None)  # vLLM's older runner has none.
    if stock is None or stock.cudagraph_mode != CUDAGraphMode.FULL_DECODE_ONLY:
        return
    config = copy(stock.vllm_config)
    most = min(runner.max_num_tokens, runner.max_num_reqs * runner.max_model_len)
    config.compilation_config = graphs = copy(config.compilation_config)
    graphs.prefill_cudagraph_capture_token_sizes = list({min(n, most) for n in PROMPT_STEP_TOKENS})
    runner.cudagraph_manager = ModelCudaGraphManager(
        config, stock.device, _WholeSteps(), stock.decode_max_reqs, None, stock.varlen_decode
    )

"""A side branch in a CUDA graph. Kernels for a few tokens leave most of the GPU to it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from fp8lora.ops.backend import is_capturing

Result = TypeVar("Result")


def beside(like: Tensor, work: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `work`, and returns what waits for its result. Outside a graph it just runs."""
    if not is_capturing(like):
        result = work()
        return lambda: result
    main, side = torch.cuda.current_stream(like.device), _side_stream(like.device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()

    # It holds the inputs, or the main branch could reuse their memory.
    def join(inputs: object = work) -> Result:
        main.wait_stream(side)
        return result

    return join


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

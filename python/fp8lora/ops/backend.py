"""Chooses among the SM90 kernels, the portable path and the plain-PyTorch reference."""

import functools
import importlib
import logging
from types import ModuleType

import torch

logger = logging.getLogger("fp8lora")

KERNELS = ("auto", "portable")
_kernels = "auto"


def set_kernels(kernels: str) -> None:
    """Chooses what runs fp8lora's ops in this process. Call it before loading a model.

    "auto" is the SM90 kernels on a Hopper GPU, and their reference elsewhere. "portable" is
    torch's own matmuls and `torch.compile`, on any device.
    """
    global _kernels
    if kernels not in KERNELS:
        raise ValueError(f"kernels must be one of {KERNELS}, got {kernels!r}")
    _kernels = kernels
    has_kernels.cache_clear()


def is_portable() -> bool:
    return _kernels == "portable"


@functools.cache
def say_once(message: str) -> None:
    logger.warning("fp8lora: %s", message)


def extension() -> ModuleType:
    """The compiled module. Importing it registers the launchers, `torch.ops._fp8lora.*`."""
    try:
        return importlib.import_module("fp8lora._C")
    except ImportError as error:
        raise RuntimeError(
            f"fp8lora's CUDA extension cannot be loaded ({error}). Put nvcc 12.8 or later on PATH, "
            "then reinstall from the source folder: pip install --force-reinstall --no-deps "
            "--no-cache-dir ."
        ) from error


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether ops on `device` run the SM90 kernels. If so, a missing extension raises."""
    if is_portable():
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        extension()
        return True
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    hint = ' See fp8lora.set_kernels("portable"), or --kernels.' if device.type == "cuda" else ""
    say_once(
        f"{name} is not a Hopper GPU, so FP8 ops run their slower plain-PyTorch reference.{hint}"
    )
    return False


def use_kernel(device: torch.device, tuned: bool, case: str) -> bool:
    """Whether to launch a kernel, given that one is `tuned` for these arguments or not."""
    if not has_kernels(device):
        return False
    if not tuned:
        say_once(f"{case} takes the slower general path.")
    return tuned


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` in the dtype that autocast would give a matmul, which it does not do for our ops."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to` takes microseconds even to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether TMA and 16-byte loads can address every row."""
    pitch, step = matrix.stride()
    is_row_major = step == 1 and pitch >= matrix.shape[1]
    return is_row_major and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if is_aligned(matrix) else matrix.new_empty(matrix.shape).copy_(matrix)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, contiguous and on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)

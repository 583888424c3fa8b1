"""Chooses among the SM90 kernels, the portable path and the plain-PyTorch reference."""

import functools
import importlib.util
import logging
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

logger = logging.getLogger("fp8lora")

KERNELS = ("auto", "portable")
_kernels = "auto"
_FIRST_WITH_BF16, _HOPPER = (8, 0), (9, 0)


def set_kernels(kernels: str) -> None:
    """Chooses what runs fp8lora's ops in this process. Call it before loading a model.

    "portable" is torch's own matmuls and `torch.compile`, on any device. "auto" is the SM90 kernels
    on a Hopper GPU, the portable path on any other from Ampere on, and the reference elsewhere.
    """
    global _kernels
    if kernels not in KERNELS:
        raise ValueError(f"kernels must be one of {KERNELS}, got {kernels!r}")
    _kernels = kernels
    has_kernels.cache_clear()


def is_portable(device: torch.device) -> bool:
    return _kernels == "portable" or _is_portable_by_default(device)


@functools.cache
def _is_portable_by_default(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    capability = torch.cuda.get_device_capability(device)
    return capability >= _FIRST_WITH_BF16 and capability != _HOPPER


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
    if _kernels == "portable" or device.type == "meta":
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == _HOPPER:
        extension()
        return True
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    path = "portable path" if is_portable(device) else "plain-PyTorch reference"
    say_once(f"{name} is not a Hopper GPU, so FP8 ops run their slower {path}.")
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


def is_capturing(like: torch.Tensor) -> bool:
    """Whether work on its device goes into a CUDA graph."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def autocast(x: torch.Tensor) -> torch.Tensor:
    """`x` in the dtype that autocast would give a matmul, which it does not do for our ops."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def attention_of_any_shape() -> AbstractContextManager[None]:
    """Leaves out cuDNN, whose plan for each new shape takes far longer than the attention."""
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return sdpa_kernel([*fused, SDPBackend.MATH])


def without_autocast(device: torch.device) -> AbstractContextManager:
    """torch's own context takes microseconds even where there is nothing to turn off."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to` takes microseconds even to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether TMA and 16-byte loads can address every row, of a stack of matrices too."""
    if matrix.dim() == 3:
        return (
            matrix.is_contiguous()
            and (matrix.data_ptr() | matrix.shape[2] * matrix.itemsize) % 16 == 0
        )
    pitch, step = matrix.stride()
    is_row_major = step == 1 and pitch >= matrix.shape[1]
    return is_row_major and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0


def empty_aligned(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """Each row is followed by whatever padding brings the next to a 16-byte boundary."""
    *others, width = shape
    if padding := -width % (16 // like.itemsize):
        return like.new_empty(*others, width + padding)[..., :width]
    return like.new_empty(shape)


def aligned(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if is_aligned(matrix) else empty_aligned(matrix, *matrix.shape).copy_(matrix)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, contiguous and on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)

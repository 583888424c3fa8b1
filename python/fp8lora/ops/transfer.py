"""From the host to the device, without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy from pageable memory would wait for every kernel that is queued."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    if device.type == "cuda":
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)

"""Which GPU is this process's."""

import os

import torch


def local_rank() -> int:
    """Among the processes on this machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def own_gpu() -> torch.device | None:
    """The current GPU. Under torchrun that becomes this rank's, unless the script chose another.

    Ranks that see fewer GPUs than there are of them, as one each under Slurm, take them in turn.
    """
    if not torch.cuda.is_available():
        return None
    if local_rank() > 0 and torch.cuda.current_device() == 0:
        torch.cuda.set_device(local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())

"""Keeps what vLLM does to its process from reaching the trainer."""

import itertools
import os
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING

REQUIRED_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # tensors are shared by address
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM looks for its address by a route to a public server
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # compiled at start-up, then unused with seeded requests
}
DEFAULT_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "ERROR"}  # its warnings are of what is undone here

_FIRST_GROUP_NUMBERS = itertools.count(2**20, 2**10)  # of each engine, far from the ranks' own


def own_generators(device: torch.device) -> AbstractContextManager:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Sets vLLM's environment for its import and start, then undoes its global changes.

    vLLM reads its variables once. It also reseeds every generator, resets the precision of float32
    matmuls, turns cuDNN attention off, changes the number of threads, puts its own config classes
    in place of some of transformers', and on a CPU replaces `torch.set_num_threads`.
    """
    environment = dict(os.environ)
    python_rng, numpy_rng = random.getstate(), numpy.random.get_state()
    precision = torch.get_float32_matmul_precision()
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    set_num_threads, threads = torch.set_num_threads, torch.get_num_threads()
    config_classes = dict(CONFIG_MAPPING._extra_content)
    os.environ.update(DEFAULT_ENVIRONMENT | environment | REQUIRED_ENVIRONMENT)
    try:
        with own_generators(device):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(python_rng)
        numpy.random.set_state(numpy_rng)
        torch.set_float32_matmul_precision(precision)
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)
        CONFIG_MAPPING._extra_content = config_classes


def is_only_process() -> bool:
    return not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1


@contextmanager
def world_of_one(device: torch.device) -> Iterator[None]:
    """Gives vLLM's `external_launcher` a default group with only this process in it.

    So under torchrun a rank can start its engine without the others. Use it inside `isolated`.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.update(RANK="0", LOCAL_RANK=str(device.index or 0))
    with nullcontext() if is_only_process() else _hiding_the_ranks():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield


@contextmanager
def _hiding_the_ranks() -> Iterator[None]:
    """torch names each group by a count, which must stay the same on all ranks."""
    c10d = dist.distributed_c10d
    ranks, count, excepthook = dist.group.WORLD, c10d._world.group_count, sys.excepthook
    c10d._update_default_pg(None)
    c10d._world.group_count = next(_FIRST_GROUP_NUMBERS)
    try:
        yield
    finally:
        own = dist.group.WORLD
        c10d._update_default_pg(ranks)
        c10d._world.group_count, sys.excepthook = count, excepthook
        if own is not None:
            dist.destroy_process_group(own)

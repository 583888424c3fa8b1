"""Real ranks: on gloo, or on NCCL with one card between them. This file is also their launcher."""

import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fp8lora.rollout.vllm.engine.process import isolated


def run_ranks(count, device, script, *arguments):
    """Calls the script's `run_as_one_rank` in torchrun's place, which wants a card for each."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "WORLD_SIZE": str(count),
        "LOCAL_RANK": "0",
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, __file__, device, script, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
        try:
            assert launcher.wait(timeout=1200) == 0
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def launch():
    return run_ranks


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A file's tests share one launch for each."""
    return request.param


def as_rank(rank, script, arguments):
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(RANK=str(rank), NCCL_HOSTID=f"rank-{rank}")
    runpy.run_path(script)["run_as_one_rank"](*arguments)
    dist.destroy_process_group()


def start_ranks(device, script, *arguments):
    """On a CPU they are forked, so that the script's imports are paid for once."""
    if device == "cpu":
        runpy.run_path(script)
        if "vllm" in Path(script).parent.name:
            with isolated(torch.device(device)):
                importlib.import_module("fp8lora.rollout.vllm.engine.lifecycle")
                importlib.import_module("vllm.v1.worker.cpu_worker")
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    count = int(os.environ["WORLD_SIZE"])
    ranks = [context.Process(target=as_rank, args=(n, script, arguments)) for n in range(count)]
    for rank in ranks:
        rank.start()
    while (alive := [r for r in ranks if r.is_alive()]) and not any(r.exitcode for r in ranks):
        wait([rank.sentinel for rank in alive])
    for rank in alive:
        rank.kill()
    return int(any(rank.exitcode != 0 for rank in ranks))


if __name__ == "__main__":
    sys.exit(start_ranks(*sys.argv[1:]))

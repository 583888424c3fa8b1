"""A rank that dies or hangs is named, and the finished steps are kept.

Ranks are real processes on gloo. They are forked, since importing takes longer than all the rest.
This file is also the script that forks them.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fp8lora.guards.device import resolve_device
from fp8lora.sft import SFTConfig, SFTTrainer
from fp8lora.training import world
from fp8lora.training.run.checkpoints import find_damage, list_checkpoints

RANKS = 3
# The rank that is lost during the second step, how, and whether the weights are sharded.
CASES = {
    "last dies": (2, "dies", False),
    "last hangs": (2, "hangs", False),
    "main dies": (0, "dies", False),
    "main hangs": (0, "hangs", False),
    "main dies under torchrun": (0, "dies with a signal to all", False),
    "sharded rank hangs": (1, "hangs", True),
}


class RollCallClock:
    """All but stands still until every rank that is left has answered, however slow they are."""

    sleep = staticmethod(time.sleep)

    def __init__(self, lost):
        self.now, self.left = 0.0, [str(rank) for rank in range(RANKS) if rank != lost]
        self.answers = _groups()[1].get_group_store()

    def monotonic(self):
        self.now += 1 if self.answers.check(self.left) else 0.002
        return self.now


def train_as_rank(kit, folder, rank, lost, how, fsdp):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    config = SFTConfig(folder / "run", max_steps=3, fsdp=fsdp, disable_tqdm=True, ddp_timeout=600)
    trainer = SFTTrainer(kit.policy(), config, [{"text": "7 + 7"}] * 24, None, kit.tokenizer())
    waits = [group._get_backend(torch.device("cpu")).options._timeout for group in _groups()]
    assert waits == [timedelta(seconds=600)] * 2
    world.time = RollCallClock(lost)

    def in_second_step(*unused):
        if not trainer.state.global_step:
            return
        store.set(f"in step 2: {rank}", "")
        store.wait([f"in step 2: {each}" for each in range(RANKS)])
        if how == "hangs":  # Until now, a slow machine could not be taken for a hang.
            world.World.join(1)
        if rank == lost:
            time.sleep(600 if how == "hangs" else 0)
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "dies with a signal to all":
            signal.raise_signal(signal.SIGTERM)

    trainer.model.get_input_embeddings().register_forward_hook(in_second_step)
    trainer.train()


def _groups():
    return dist.group.WORLD, world.World.join()._hosts


def fork_rank(kit, folder, rank, *case):
    if pid := os.fork():
        return pid
    try:
        train_as_rank(kit, folder, rank, *case)
    except BaseException as error:
        (folder / f"{rank}.json").write_text(json.dumps([type(error).__name__, str(error)]))
    finally:
        os._exit(0)


def run_cases(root):
    kit = runpy.run_path(str(Path(__file__).with_name("conftest.py")))["KIT"]
    kit.policy(), kit.tokenizer(), SFTConfig()  # They import more.
    for name, case in CASES.items():
        (folder := root / name).mkdir()
        pids = [fork_rank(kit, folder, rank, *case) for rank in range(RANKS)]
        lost = pids.pop(case[0])
        for pid in pids:
            os.waitpid(pid, 0)
        os.kill(lost, signal.SIGKILL)
        os.waitpid(lost, 0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("lost")
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, __file__, str(root)]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=900)
    return root


@pytest.mark.parametrize("name", CASES)
def test_the_others_name_it_and_keep_the_finished_step(runs, name):
    lost, how, fsdp = CASES[name]
    for rank in set(range(RANKS)) - {lost}:
        kind, message = json.loads((runs / name / f"{rank}.json").read_text())
        if "signal" in how:
            assert (kind, message) == ("SystemExit", str(128 + signal.SIGTERM))
        else:
            assert kind == "LostRanks" and f"rank {lost} " in message, message
            assert f"rank {rank} " not in message
    if not fsdp:  # A slice is gone with its rank.
        [checkpoint] = list_checkpoints(runs / name / "run")
        assert checkpoint.name == "checkpoint-1" and not find_damage(checkpoint)


def test_whichever_rank_saves_it_the_step_is_the_same(runs):
    files = runs.glob("*/run/checkpoint-1/training_state.safetensors")
    assert len({file.read_bytes() for file in files}) == 1


@pytest.mark.parametrize(
    ("local_rank", "gpus", "chosen", "expected"),
    [(None, 8, 0, 0), (None, 8, 5, 5), (3, 8, 0, 3), (3, 8, 5, 5), (3, 1, 0, 0)],
)
@pytest.mark.parametrize("device_map", [None, "auto", "cuda", {"": "cuda"}])
def test_a_model_goes_to_its_ranks_gpu(monkeypatch, device_map, local_rank, gpus, chosen, expected):
    current = [chosen]
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert resolve_device(device_map) == torch.device("cuda", expected)
    assert current[-1] == expected
    assert resolve_device("cuda:0") == torch.device("cuda", 0)


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]))

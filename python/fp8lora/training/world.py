"""The processes of a run. With one process, every collective here is the identity."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from fp8lora.guards.device import own_gpu
from fp8lora.parallel.ranks import Ranks

T = TypeVar("T")

_SECONDS_TO_ANSWER = 3.0  # Of the 30 that torchrun leaves a stopping rank.
_LONGEST_NAP = 0.05
_ROLL_CALL = "roll call"
# For a default group, one of the same ranks on their CPUs. It is freed with the first.
_HOSTS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class LostRanks(ConnectionError):
    """A collective failed, and `ranks` did not answer the roll call that followed."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks

    def __str__(self) -> str:
        if not self.ranks:
            return "another rank was stopped, or the ranks did not make the same calls"
        names = " and ".join(f"rank {rank}" for rank in self.ranks)
        return f"{names} died, or kept the others waiting for longer than ddp_timeout"


@dataclass(frozen=True)
class World:
    """Ranks wait for each other on their CPUs before each collective.

    A GPU that waits in NCCL for a lost rank can do nothing else, not even save.

    `split` processes in a row hold one copy of the model. They have the same data and the same
    results, so `rank`, `size` and all that follows from those count them as one.
    """

    process: int = 0
    processes: int = 1
    split: int = 1

    @classmethod
    def join(cls, timeout: float | None = None, ranks: Ranks | None = None) -> "World":
        """Joins torchrun's process group, if there is one, and takes this rank's GPU.

        `timeout` limits every later wait, in seconds. By default the group keeps its own.
        `ranks` are those of the model, if it is split.
        """
        limit = timedelta(seconds=timeout) if timeout else None
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            backend = "cpu:gloo,cuda:nccl" if own_gpu() else "gloo"
            dist.init_process_group(backend, timeout=limit)
            atexit.register(_leave)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        group: Any = dist.group.WORLD
        if group not in _HOSTS:
            own = group._get_backend(group._device_types[0]).options._timeout
            _HOSTS[group] = dist.new_group(backend="gloo", timeout=limit or own)
            atexit.register(_let_gloo_finish)
        if limit:
            for each in (group, _HOSTS[group], *([ranks.group] if ranks else [])):
                each.set_timeout(limit)
        for key in (_ROLL_CALL, str(group.rank())):  # An earlier run may have been stopped.
            _HOSTS[group].get_group_store().delete_key(key)
        return cls(group.rank(), group.size(), ranks.size if ranks else 1)

    @property
    def _hosts(self) -> Any:
        return _HOSTS[dist.group.WORLD]

    @property
    def rank(self) -> int:
        return self.process // self.split

    @property
    def size(self) -> int:
        return self.processes // self.split

    @property
    def is_main(self) -> bool:
        return self.process == 0

    def share(self, items: list[T]) -> list[T]:
        """This rank's run of `items`. The runs of all ranks, in order, are the whole list."""
        count = len(items)
        return items[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        return self.gather_from_processes(value)[:: self.split]

    def gather_from_processes(self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.processes > 1:
            with self._together():
                dist.all_gather_object(values, value, self._hosts)
        return values

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with self._together():
                dist.all_reduce(tensor.zero_() if self.process % self.split else tensor)
        return tensor

    def copy_from_main_(self, tensor: Tensor) -> None:
        if self.processes > 1:
            with self._together():
                dist.broadcast(tensor, src=0)

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turns the failure of any collective into `LostRanks`."""
        try:
            yield
        except RuntimeError as error:  # gloo's have no class of their own.
            if self.processes > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error)):
                raise LostRanks(self.roll_call()) from error
            raise

    def roll_call(self) -> list[int]:
        """The ranks that, for some seconds, neither call this nor wait for the others."""
        if self.split > 1 and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # One that is stuck in a layer's sum must not offer to save.
        silent, end = list(range(self.processes)), time.monotonic() + _SECONDS_TO_ANSWER
        store = self._hosts.get_group_store()
        try:
            store.multi_set([_ROLL_CALL, str(self.process)], ["", ""])
            while silent and time.monotonic() < end:
                time.sleep(_LONGEST_NAP)
                silent = [rank for rank in silent if not store.check([str(rank)])]
        except dist.DistError:  # Without torchrun, the store lives in the main rank.
            return [] if self.is_main else [0]
        return silent

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Begins once every rank is here. It polls, since a blocked process handles no signal."""
        with self.naming_lost_ranks():
            meeting, start = self._hosts.allreduce([torch.zeros(1)]), time.monotonic()
            store = self._hosts.get_group_store()
            while not meeting.is_completed():
                time.sleep(min(_LONGEST_NAP, (time.monotonic() - start) / 20))
                if store.check([_ROLL_CALL]):
                    store.set(str(self.process), "")
            meeting.wait()
            yield


def _leave() -> None:
    """Ends the process group that we started. An orderly end would wait for the other ranks, and
    so keep one that has failed alive, with torchrun none the wiser."""
    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()


def _let_gloo_finish() -> None:
    """Its threads need the GIL to free a collective's tensors, after that has returned.

    One that is still waiting for it when Python shuts down aborts the process. A busy machine may
    suspend the whole process for one long nap, but each of many short ones gives them a turn.
    """
    for _ in range(20):
        time.sleep(0.01)

"""The ranks that hold one model between them. All of them must make the same calls here."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

RANKS = "fp8lora_ranks"  # on a split model, and on each of its decoder layers
AWAITS_FSDP = "fp8lora_awaits_fsdp"  # on one that has only slices: the hook that refuses to run it
_FEW_VALUES = 2**20  # Below this, a second collective takes longer than the bytes that it saves.
# For a default group, its subgroups by size. They are freed with it.
_GROUPS: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed


@dataclass(frozen=True)
class Ranks:
    index: int
    size: int
    group: Any

    @classmethod
    def join(cls, size: int) -> Self:
        """With this process's neighbours, which torchrun puts on the same machine."""
        processes = dist.get_world_size() if dist.is_initialized() else 1
        if processes % size:
            raise ValueError(
                f"tensor_parallel_size={size} needs a multiple of {size} processes, not "
                f"{processes}: start the run with torchrun --nproc-per-node {size}"
            )
        groups = _GROUPS.setdefault(dist.group.WORLD, {})
        if size not in groups:
            backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
            groups[size], _ = dist.new_subgroups(size, backend=backend)
        return cls(dist.get_rank() % size, size, groups[size])

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new first dimension."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        _all_gather(stacked.view(-1), tensor.contiguous().view(-1), self.group)
        return stacked

    def sum(self, tensor: Tensor) -> Tensor:
        """In rank order. An all-reduce's order, and so a token's bits, change with the batch."""
        if self.size == 2 or tensor.numel() < _FEW_VALUES or tensor.numel() % self.size:
            return _in_order(self.stack(tensor))
        pieces = tensor.new_empty(tensor.numel())  # Each rank adds up one piece for all.
        dist.all_to_all_single(pieces, tensor.contiguous().view(-1), group=self.group)
        return self.stack(_in_order(pieces.view(self.size, -1))).view(tensor.shape)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def of_first(self, value: Any = None) -> Any:
        """The first rank's `value`."""
        values = [value]
        dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _in_order(parts: Tensor) -> Tensor:
    total = parts[0].to(torch.promote_types(parts.dtype, torch.float32))
    for part in parts[1:]:
        total += part
    return total.to(parts.dtype)


def ranks_of(model: Any) -> Ranks | None:
    """Of a model or of a decoder layer. None if this process holds all of it."""
    return getattr(model, RANKS, None)


def is_in_parts(model: Any) -> bool:
    """Whether this process loaded only some of it."""
    return hasattr(model, RANKS) or hasattr(model, AWAITS_FSDP)


@torch.compiler.disable
def check_same_input(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook. The ranks would otherwise add up parts that belong to different tokens."""
    ranks, digest = getattr(decoder, RANKS), hashlib.sha256()
    for x in (*args, *kwargs.values()):
        if isinstance(x, Tensor):
            summary = x.detach().sum(-1, dtype=torch.float32) if x.is_floating_point() else x
            digest.update(f"{x.shape}".encode() + summary.cpu().numpy().tobytes())
    try:
        digests = ranks.gather(digest.digest())
    except RuntimeError as error:  # It keeps its class, by which a trainer knows a lost rank.
        raise type(error)(
            f"another rank did not join this call. With tensor_parallel_size, all {ranks.size} "
            f"must run the model together, so a reward or a tool cannot call it: {error}"
        ) from error
    if len(set(digests)) > 1:
        raise ValueError(
            f"the {ranks.size} ranks that hold this model were given different inputs. With "
            "tensor_parallel_size, give each the same batches, and the same seed to sample with"
        )

"""`gradient_checkpointing="auto"`: recomputes only as many layers as free memory demands."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from transformers import GradientCheckpointingLayer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_USABLE_SHARE = 0.85  # of free memory; the rest is for fragmentation
_HEAD_BYTES = 2**30  # a chunk of logits, and its gradient
_WORKING_LAYERS = 2  # one layer recomputed, and as much again for its gradients
_LONG_SHARE = 1 / 4  # of the budget, taken by the layers' inputs alone
_COSTLY_SHARE = 0.4  # the most that those may take together with the results of `runtime/costly.py`


class GPUMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def free(self) -> int:
        """What this process could still allocate, its allocator's cache included.

        It errs low while vLLM sleeps: torch counts the unmapped KV cache against `allowed`.
        """
        unclaimed, total = torch.cuda.mem_get_info(self._device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(unclaimed + torch.cuda.memory_reserved(self._device), allowed) - self.allocated()

    @contextmanager
    def unfragmented(self) -> Iterator[None]:
        """Inputs that are kept, carved from the freed gigabytes of a long pass, would pin those.

        Expandable segments cannot be pinned so, but vLLM's cache cannot live in them. Settings
        replace one another, so a user's own are left alone.
        """
        if {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            yield
            return
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        try:
            yield
        finally:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
            torch.cuda.empty_cache()


class Recomputation:
    """Lets the last layers of a checkpointed model keep their activations, pass by pass.

    What a layer keeps is measured on each pass for the next, so it holds for any model. With no
    `memory` to measure, this leaves the model's checkpointing as it is.
    """

    def __init__(self, model: Any, memory: GPUMemory | None) -> None:
        self._model, self._memory = model, memory
        self._layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self._budget: float | None = None  # bytes for one pass, during a step
        self._token_bytes: float | None = None  # that one layer keeps
        self._costly_token_bytes = 0  # in all of them, where that count left those out
        self._ceiling = math.inf  # on tokens times layers that keep them
        self._attempted = 0  # that product, in the latest pass
        self._together = 0, 0  # see `together`
        self._step = ExitStack()
        self._is_unfragmented = False  # until the step ends

    def retrying(self, passes: Callable[[], T]) -> T:
        """Runs a step's passes, from no gradient. Out of memory, it starts them again with more
        recomputed: a pass that failed in its backward has added part of its gradient."""
        if self._memory is None:
            return passes()
        while True:
            self._budget = self._free_for_a_pass(self._memory)
            self._attempted, self._is_unfragmented = 0, False
            try:
                with self._step:
                    return passes()
            except torch.OutOfMemoryError:
                if not self._attempted:
                    raise
            finally:
                self._budget = None
            logger.warning("A pass ran out of memory. Trying again with more layers recomputed.")
            self._ceiling = self._attempted // 2
            for weight in self._trained:
                weight.grad = None

    def is_needless(self, tokens: int) -> bool:
        """Whether a pass is known to fit in what is free now, with nothing recomputed."""
        if self._memory is None or self._token_bytes is None:
            return False
        budget = self._free_for_a_pass(self._memory) - tokens * self._costly_token_bytes
        return self._keeping(tokens, budget) == len(self._layers)

    def has_room_for(self, tokens: int, size: int, budget: float | None = None) -> bool:
        """Whether a pass can keep `size` bytes of costly results. By default, in what is free."""
        if self._memory is None or self._ceiling < math.inf:
            return False
        budget = self._free_for_a_pass(self._memory) if budget is None else budget
        return self._input_bytes(tokens) + size <= _COSTLY_SHARE * budget

    @contextmanager
    def together(self, tokens: int, held_bytes: int) -> Iterator[None]:
        """For passes that are alive at once, with so many `tokens` between them at most."""
        self._together = tokens, held_bytes
        try:
            yield
        finally:
            self._together = 0, 0

    @contextmanager
    def forward(self, tokens: int, costly_token_bytes: int = 0) -> Iterator[bool]:
        """The context for a pass's forward. It says whether layers that are recomputed should keep
        their costly results, which take `costly_token_bytes` in all."""
        if self._memory is None or self._budget is None or not torch.is_grad_enabled():
            yield False
            return
        alive, budget = max(tokens, self._together[0]), self._budget - self._together[1]
        costly = alive * costly_token_bytes
        if not self.has_room_for(alive, costly, budget):
            costly = 0
        if self._input_bytes(alive) + costly > _LONG_SHARE * budget and not self._is_unfragmented:
            self._step.enter_context(self._memory.unfragmented())
            self._is_unfragmented = True
        keeping = self._keeping(alive, budget - costly)
        self._attempted = keeping * alive or int(costly > 0)
        layers = self._layers[len(self._layers) - keeping :]
        were = [layer.gradient_checkpointing for layer in layers]
        before = self._memory.allocated()
        try:
            for layer in layers:
                layer.gradient_checkpointing = False
            yield bool(costly)
        finally:
            for layer, was in zip(layers, were, strict=True):
                layer.gradient_checkpointing = was
        if keeping:
            kept_bytes = self._memory.allocated() - before - self._input_bytes(tokens)
            self._costly_token_bytes = costly // alive
            kept_bytes -= tokens * self._costly_token_bytes
            self._token_bytes = max(1.0, kept_bytes / (keeping * tokens))

    @property
    def _trained(self) -> list[torch.Tensor]:
        return [weight for weight in self._model.parameters() if weight.requires_grad]

    def _free_for_a_pass(self, memory: GPUMemory) -> float:
        gradient_bytes = sum(weight.nbytes for weight in self._trained)
        return _USABLE_SHARE * memory.free() - _HEAD_BYTES - gradient_bytes

    def _input_bytes(self, tokens: int) -> int:
        embeddings = self._model.get_input_embeddings().weight
        return len(self._layers) * tokens * embeddings.shape[1] * embeddings.itemsize

    def _keeping(self, tokens: int, budget: float) -> int:
        """How many layers can keep their activations."""
        keeping = 1  # the last layer's are needed at once in any case
        if self._token_bytes is not None:
            room = (budget - self._input_bytes(tokens)) / (tokens * self._token_bytes)
            keeping = int(room) - _WORKING_LAYERS
        return max(0, int(min(keeping, len(self._layers), self._ceiling / tokens)))

"""vLLM's GPU worker, for an engine that is a guest in its process and on its device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from vllm.v1.worker.gpu_worker import Worker

from fp8lora.rollout.vllm.planned.graphs import add_prompt_graphs


class GuestWorker(Worker):
    # A start that fails returns no engine, but its worker must still be shut down: nothing else
    # releases the pool that holds its cache.
    with_open_pool: ClassVar["GuestWorker | None"] = None

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        # Only the KV cache should sleep. Other pools travel to the host and back at every step, and
        # one of weights would keep a second engine from starting in this process.
        if tag != "kv_cache":
            return nullcontext()
        self._check_room_for_cache()
        GuestWorker.with_open_pool = self
        return super()._maybe_get_memory_pool_context(tag)

    def _check_room_for_cache(self) -> None:
        """The pool's allocator does not recover from running out of memory."""
        cache = self.cache_config
        needed = None if cache.num_gpu_blocks_override else cache.kv_cache_memory_bytes
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(self.device)
        if needed and needed > free:
            raise torch.OutOfMemoryError(
                f"vLLM's KV cache would take {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB "
                "are free. Lower gpu_memory_utilization or kv_cache_memory_bytes, or set neither."
            )

    def compile_or_warm_up_model(self) -> Any:
        if getattr(self.get_model(), "reads_pages", False):
            add_prompt_graphs(self.model_runner)
        return super().compile_or_warm_up_model()

    def sleep(self, level: int = 1) -> None:
        try:
            super().sleep(level)
        except AssertionError as error:
            # Once asleep, vLLM asserts that the whole device has more free memory than before. Any
            # other process that allocates in the meantime trips that.
            if "increased after sleeping" not in str(error):
                raise

    def shutdown(self) -> None:
        GuestWorker.with_open_pool = None
        super().shutdown()

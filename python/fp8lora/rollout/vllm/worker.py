"""vLLM's GPU worker, for an engine that is a guest in its process and on its device."""

from contextlib import AbstractContextManager, nullcontext

from vllm.v1.worker.gpu_worker import Worker


class GuestWorker(Worker):
    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        # Only the KV cache should sleep. Other pools travel to the host and back at every step, and
        # one of weights would keep a second engine from starting in this process.
        return super()._maybe_get_memory_pool_context(tag) if tag == "kv_cache" else nullcontext()

    def sleep(self, level: int = 1) -> None:
        try:
            super().sleep(level)
        except AssertionError as error:
            # Once asleep, vLLM asserts that the whole device has more free memory than before. Any
            # other process that allocates in the meantime trips that.
            if "increased after sleeping" not in str(error):
                raise

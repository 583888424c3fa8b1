"""The life of vLLM's engine in this process: start, sample, sleep, shut down."""

import atexit
import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, ClassVar

import torch
from vllm import LLM, envs
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

from fp8lora.rollout.drafting.pace import Pace
from fp8lora.rollout.driver import generate
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.vllm.engine.pages import MidPageShortcut
from fp8lora.rollout.vllm.engine.process import is_only_process, own_generators, world_of_one
from fp8lora.rollout.vllm.engine.stream import EngineStream, PromptCheck


class Engine:
    """An `LLM` that takes and returns token ids. Build it inside `process.isolated`."""

    # vLLM keeps its process groups and its memory pool in globals, so one engine runs at a time.
    _running: ClassVar["Engine | None"] = None

    def __init__(self, device: torch.device, arguments: dict[str, Any]) -> None:
        self.close_running()
        self._llm: LLM | None = None
        self._device = device
        self._can_sleep = arguments.get("enable_sleep_mode", False)
        self._asleep = False
        self.pace: Pace | None = None
        self._owns_process_group = is_only_process()
        Engine._running = self
        try:
            # vLLM needs stdout's descriptor, which a notebook's stand-in for it may lack.
            with world_of_one(device), redirect_stdout(sys.__stdout__):
                self._llm = LLM(**arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the KV cache
            self.close()
            raise
        atexit.register(self._wake)  # before vLLM's allocator frees what it takes to be mapped

    @classmethod
    def close_running(cls) -> None:
        if cls._running is not None:
            cls._running.close()

    @property
    def llm(self) -> LLM:
        if self._llm is None:
            raise RuntimeError("this vLLM sampler was closed, by close() or by starting another")
        return self._llm

    @property
    def scheduler(self) -> Any:
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    def generate(
        self,
        prompts: list[list[int]],
        num_generations: int,
        sampling: Sampling,
        seed: int,
        **options: Any,
    ) -> list[Completion]:
        with self.stream(**options) as stream:
            return generate(stream, prompts, num_generations, sampling, seed)

    @contextmanager
    def stream(self, check: PromptCheck | None = None, **options: Any) -> Iterator[EngineStream]:
        """Requests that are unfinished when it ends are dropped. `options` go with each one."""
        self._wake()
        try:
            with own_generators(self._device):  # vLLM draws noise before it applies the seeds
                yield EngineStream(self.llm.llm_engine, check, options, self.pace)
        finally:
            if self.pace:
                self.pace.rest()
            self._abort_requests()

    def take_over_drafts(self) -> Pace:
        """The scheduler then asks for none, until the result is this engine's `pace`."""
        return Pace(self.scheduler.dynamic_sd_lookup)

    def shorten_scheduling(self) -> None:
        """For our own model class, whose kinds of pages are known."""
        self.scheduler.kv_cache_manager = MidPageShortcut(self.scheduler)

    def reset_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds the previous policy's keys")

    def sleep(self) -> None:
        if self._llm is not None and self._can_sleep and not self._asleep:
            self._llm.sleep(level=1)
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # the update's activations lie where the KV cache was
            self.llm.wake_up()
            self._asleep = False

    def _abort_requests(self) -> None:
        """Keeps an interrupted call's requests from finishing in the next call."""
        engine = self.llm.llm_engine
        if unfinished := list(engine.output_processor.request_states):
            engine.abort_request(unfinished, internal=True)

    def close(self) -> None:
        if Engine._running is not self:
            return
        Engine._running = None
        atexit.unregister(self._wake)
        if self._llm is not None:
            self._wake()  # vLLM's allocator can free only what is mapped
            _shut_down_worker(self._llm.llm_engine)
            self._llm = None
        elif self._device.type == "cuda":
            _shut_down_stray_worker()
        destroy_model_parallel()
        if self._owns_process_group:
            destroy_distributed_environment()
        envs.disable_envs_cache()
        # vLLM freezes the heap, which keeps the collection in every sleep short.
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


def _shut_down_worker(engine: Any) -> None:
    """Stops short of the engine's own shutdown, which destroys the trainer's process group too."""
    engine.engine_core._finalizer.detach()
    engine.model_executor.shutdown()


def _shut_down_stray_worker() -> None:
    from fp8lora.rollout.vllm.engine.worker import GuestWorker  # needs vLLM's CUDA build

    if worker := GuestWorker.with_open_pool:
        worker.shutdown()

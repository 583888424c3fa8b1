"""The life of vLLM's engine in this process: start, sample, sleep, shut down."""

import gc
import random
from typing import Any, ClassVar

import torch
from vllm import LLM, SamplingParams, envs, platforms
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.vllm.process import join_process_group, own_generators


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
        self._owns_process_group = join_process_group(device)
        Engine._running = self
        try:
            self._llm = LLM(**arguments)
        except BaseException:
            self.close()
            raise

    @classmethod
    def close_running(cls) -> None:
        if cls._running is not None:
            cls._running.close()

    @property
    def llm(self) -> LLM:
        if self._llm is None:
            raise RuntimeError("this vLLM sampler was closed, by close() or by starting another")
        return self._llm

    def generate(
        self,
        prompts: list[list[int]],
        num_generations: int,
        sampling: Sampling,
        seed: int,
        **options: Any,
    ) -> list[Completion]:
        self._wake()
        requests = [{"prompt_token_ids": p} for p in prompts for _ in range(num_generations)]
        seeds = random.Random(seed)
        parameters = [_parameters(sampling, seeds.getrandbits(62)) for _ in requests]
        try:
            with own_generators(self._device):  # vLLM draws noise before it applies the seeds
                results = self.llm.generate(requests, parameters, use_tqdm=False, **options)
        except BaseException:
            self._abort_requests()
            raise
        return [_completion(result.outputs[0]) for result in results]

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
        engine.abort_request(list(engine.output_processor.request_states), internal=True)

    def close(self) -> None:
        if Engine._running is not self:
            return
        Engine._running = None
        if self._llm is not None:
            self._wake()  # vLLM's allocator can free only what is mapped
            _shut_down_worker(self._llm.llm_engine)
            self._llm = None
        destroy_model_parallel()
        if self._owns_process_group:
            destroy_distributed_environment()
        envs.disable_envs_cache()
        # 0.26 would capture the next engine's CUDA graphs into this one's dead pool.
        type(platforms.current_platform)._global_graph_pool = None
        # vLLM freezes the heap, which keeps the collection in every sleep short.
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


def _shut_down_worker(engine: Any) -> None:
    """Stops short of the engine's own shutdown, which destroys the trainer's process group too."""
    if finalizer := getattr(engine.engine_core, "_finalizer", None):  # later releases have one
        finalizer.detach()
    engine.model_executor.shutdown()


def _parameters(sampling: Sampling, seed: int) -> SamplingParams:
    return SamplingParams(
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=True,  # `stop_token_ids` is the whole list
        seed=seed,
        logprobs=0,
        flat_logprobs=True,
        detokenize=False,
    )


def _completion(output: Any) -> Completion:
    truncated = output.finish_reason == "length"
    return Completion(list(output.token_ids), list(output.logprobs.logprobs), truncated)

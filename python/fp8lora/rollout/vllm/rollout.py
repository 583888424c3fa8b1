"""The `Rollout` protocol on vLLM."""

import atexit
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft import PeftModel

from fp8lora.nn.kv_cache import kv_cache_of
from fp8lora.ops.checks import check_modes
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rollout.drafting.drafter import Drafter
from fp8lora.rollout.drafting.store import can_guess
from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.vllm.check import check_sampler, confirm_exact
from fp8lora.rollout.vllm.engine.limits import (
    DEFAULT_SPECULATION,
    SIZES_ENGINE,
    asks_for_drafts,
    check_engine_arguments,
    temperature_obstacle,
)
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.rollout.vllm.mirror.weights import SharedWeights
from fp8lora.rollout.vllm.planned.exactness import activations_of, why_inexact, why_not_planned
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.rollout.vllm.support import (
    CannotServe,
    blaming_other_releases,
    why_unusable,
)

logger = logging.getLogger(__name__)


def _share(
    model: PeftModel, activations: str | None, max_model_len: int
) -> tuple[PlannedWeights | SharedWeights, str | None]:
    """The weights for the class that vLLM will run, and why they would not be exact."""
    from fp8lora.rollout.vllm.mirror import architecture  # with vLLM

    base = model.get_base_model()
    obstacle = why_inexact(base)
    if activations is None and obstacle:
        activations = "bf16"  # FP8 activations would amplify every difference in rounding
    if activations is not None and activations_of(base) != {activations}:
        obstacle = obstacle or f"it is asked for {activations} activations, unlike the trainer's"
    if (reason := why_not_planned(base)) is None:
        return PlannedWeights(base, max_model_len, activations), obstacle
    if kv_cache_of(base) == "fp8":
        raise CannotServe(f"it would not round as kv_cache='fp8' does, since {reason}")
    assert activations is not None
    _warn_of_changing_angles(base.config.get_text_config(), max_model_len)
    with _as_refusal():
        return architecture.share(model, activations), obstacle


def _add_drafter(
    model: Any, weights: Any, inexact: str | None, speculation: str, engine_kwargs: dict[str, Any]
) -> Drafter | None:
    base, is_asked = model.get_base_model(), asks_for_drafts(speculation)
    obstacle = inexact and f"they would change tokens, as the sampler is not exact ({inexact})"
    if ranks_of(model):
        obstacle = "the ranks of a split model would have to choose the same number at every step"
    if not obstacle and weights.model.last_gate:
        obstacle = "the drafter reads one residual stream, and this model has several"
    if obstacle and is_asked:
        logger.warning("speculation='auto' makes no drafts: %s.", obstacle)
    if obstacle or speculation == "off":
        return None
    if is_asked or (SIZES_ENGINE.isdisjoint(engine_kwargs) and can_guess(base)):
        weights.add_drafter(base)
    return weights.drafter


@contextmanager
def _as_refusal() -> Iterator[None]:
    """Neither vLLM nor transformers has one kind of error for a model that it does not take."""
    try:
        yield
    except (CannotServe, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CannotServe(f"vLLM did not start ({type(error).__name__}: {error})") from error


def _warn_of_changing_angles(config: Any, max_model_len: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        if max_model_len > limit:
            logger.warning(
                "In a batch with a sequence of over %d tokens, this model changes its rotary "
                "frequencies. The sampler does not, so their gap will be large there.",
                limit,
            )


class VLLMRollout:
    """Samples with a vLLM engine in this process, which reads `model`'s weights where they are.

    One engine runs in a process: starting another closes this one.

    Args:
        model: A PEFT model with LoRA adapters. `why_unusable` tells what is refused at once.
            What only the start can show raises `CannotServe`, a `RuntimeError`.
        max_model_len: The longest prompt plus completion, in tokens.
        max_num_seqs: How many sequences decode together. A call may ask for more.
        activations: The sampler's mode, "bf16" (weight-only) or "fp8". By default it is the
            trainer's if that makes the sampler exact, and otherwise "bf16".
        gpu_memory_utilization: The largest share of the device's memory for the KV cache, which
            never takes more than the sequences can fill. By default, 60% of what is free.
        max_lora_rank: Refuses a larger rank. Buffers are sized by the adapter's actual ranks.
        speculation: "auto" drafts tokens if the sampler is exact, which changes none of them.
            Unless it is given, that takes a drafter that has learned, is in the checkpoint,
            or that a run will teach.
        engine_kwargs: Passed on to `vllm.LLM`.

    Attributes:
        exact: Whether its logits are the trainer's, bit for bit. `fp8lora.explain` tells why not.
        drafter, pace: What makes the drafts, and what chooses their number. None without drafts.
        may_keep_cache: Lets `GRPOTrainer` leave out `release` while it has memory to spare.
    """

    may_keep_cache = True

    def __init__(
        self,
        model: PeftModel,
        *,
        max_model_len: int,
        max_num_seqs: int,
        activations: str | None = None,
        gpu_memory_utilization: float | None = None,
        max_lora_rank: int | None = None,
        speculation: str = DEFAULT_SPECULATION,
        **engine_kwargs: Any,
    ) -> None:
        check_modes("bf16" if activations is None else activations, "exact")
        _check_sizes(max_model_len, max_num_seqs, gpu_memory_utilization)
        if reason := why_unusable(model):
            raise ValueError(f"vLLM cannot sample from this model: {reason}")

        self._max_model_len = max_model_len
        self._vocab_size = model.config.get_text_config().vocab_size
        check_engine_arguments(engine_kwargs, speculation)

        with blaming_other_releases(), isolated(model.get_input_embeddings().weight.device):
            from fp8lora.rollout.vllm.engine import lifecycle, plugin, settings  # with vLLM

            with torch.no_grad():
                weights, obstacle = _share(model, activations, max_model_len)
            drafter = _add_drafter(model, weights, obstacle, speculation, engine_kwargs)
            self._adapters = weights.adapters
            if max_lora_rank is not None and self._adapters.largest_rank > max_lora_rank:
                raise ValueError(
                    f"the adapter has rank {self._adapters.largest_rank}, "
                    f"above max_lora_rank={max_lora_rank}"
                )
            self._adapters.publish()

            lifecycle.Engine.close_running()  # before free memory is measured
            arguments = settings.engine_arguments(
                model.get_base_model(),
                weights,
                max_model_len,
                max_num_seqs,
                gpu_memory_utilization,
                engine_kwargs,
            )
            # With our own class, or the caller's arguments, a failure is not the model's doing.
            blames_model = isinstance(weights, SharedWeights) and not engine_kwargs
            refusing = _as_refusal if blames_model else nullcontext
            with plugin.sharing(weights) as sharing, refusing():
                self._engine = lifecycle.Engine(weights.device, arguments | sharing)
            if ranks_of(model):  # NCCL would not end while the graphs hold its sums.
                atexit.register(self._engine.close)
            try:
                if isinstance(weights, PlannedWeights):
                    self._engine.shorten_scheduling()
                pace = self._engine.take_over_drafts() if drafter else None
                with refusing():  # Some of vLLM's kernels first run here.
                    gap = check_sampler(model, self._engine, self._adapters, max_model_len)
                self.exact = obstacle is None and confirm_exact(model, weights, gap)
            except BaseException:
                self.close()
                raise
        if drafter and not self.exact:
            if asks_for_drafts(speculation):
                logger.warning("speculation='auto' makes no drafts without an exact sampler.")
            drafter = pace = None
        self.drafter, self.pace, self._engine.pace = drafter, pace, pace

    @property
    def llm(self) -> Any:
        """The `vllm.LLM`, for inspection."""
        return self._engine.llm

    def publish(self) -> None:
        """Copies the adapter on the device, and forgets the prefixes that the old one computed."""
        self._engine.reset_prefix_cache()
        self._adapters.publish()

    def generate(
        self, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
    ) -> list[Completion]:
        """Returns each prompt's `num_generations` completions, in the order of the prompts."""
        if num_generations < 1:
            raise ValueError(f"num_generations must be at least 1, not {num_generations}")
        for index, prompt in enumerate(prompts):
            self._check_request(index, prompt, sampling)
        return self._engine.generate(prompts, num_generations, sampling, seed)

    def stream(self) -> Any:
        """A context that gives a `Stream`, to which requests are added while others decode."""
        return self._engine.stream(self._check_request)

    def release(self) -> None:
        """Unmaps the KV cache until the next `generate`. vLLM's CPU build keeps it."""
        self._engine.sleep()

    def close(self) -> None:
        """Shuts the engine down. The model's weights stay."""
        self._engine.close()

    def _check_request(self, index: object, prompt: list[int], sampling: Sampling) -> None:
        if obstacle := temperature_obstacle(sampling.temperature):
            raise ValueError(obstacle)
        max_new_tokens = sampling.max_new_tokens
        if not prompt:
            raise ValueError(f"prompt {index} is empty")
        if len(prompt) + max_new_tokens > self._max_model_len:
            raise ValueError(
                f"prompt {index} has {len(prompt)} tokens, which with {max_new_tokens} new ones "
                f"exceeds max_model_len={self._max_model_len}"
            )
        # With no tokenizer vLLM does not check, and a bad id would take the CUDA context down.
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"prompt {index} has token id {token}, not in [0, {self._vocab_size})"
                )


def _check_sizes(max_model_len: int, max_num_seqs: int, memory_share: float | None) -> None:
    if max_model_len < 2:
        raise ValueError(f"max_model_len must be at least 2, not {max_model_len}")
    if max_num_seqs < 1:
        raise ValueError(f"max_num_seqs must be at least 1, not {max_num_seqs}")
    if memory_share is not None and not 0 < memory_share <= 1:
        raise ValueError(f"gpu_memory_utilization must be in (0, 1], not {memory_share}")

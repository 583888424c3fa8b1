"""The shared-weight vLLM sampler, for TRL's own `GRPOTrainer`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fp8lora.data.chat.template import ChatTemplate
from fp8lora.rollout.protocol import PROMPT_ROOM, Rollout, Sampling
from fp8lora.rollout.seeds import mixed


def trl_rollout_func(
    model: Any, *, max_model_len: int | None = None, rollout: Rollout | None = None, **options: Any
) -> Any:
    """A `rollout_func` for `trl.GRPOTrainer(model, ...)`. Its `close()` shuts vLLM down.

    Args:
        model: the PEFT model that TRL trains.
        max_model_len: the longest prompt plus completion. By default, prompts get 4096 tokens.
        rollout: a running sampler of this model, to use in place of a new one.
        options: for `VLLMRollout`, which starts on the first call.
    """
    from fp8lora.rollout.vllm import why_unusable  # It imports this package.

    if reason := why_unusable(model):
        raise ValueError(f"vLLM cannot sample from this model: {reason}")
    return _RolloutFunc(model, max_model_len, rollout, options)


@dataclass(eq=False, repr=False)
class _RolloutFunc:
    _model: Any
    _max_model_len: int | None
    _rollout: Any
    _options: dict[str, Any]
    _calls: Counter[tuple[int, bool]] = field(default_factory=Counter)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL has already repeated each prompt for its group."""
        from fp8lora.data.tokenizer import text_tokenizer  # `import fp8lora` spares transformers.

        args, tokenizer = trainer.args, text_tokenizer(trainer.processing_class)
        _check(trainer, self._model)
        if isinstance(prompts[0], str):
            prompt_ids = tokenizer(text=prompts)["input_ids"]
        else:
            template = ChatTemplate(tokenizer, args.chat_template_kwargs or {})
            prompt_ids = [template.token_ids(p, add_generation_prompt=True) for p in prompts]
        sampling = Sampling(
            args.max_completion_length,
            args.temperature,
            args.top_p,
            max(args.top_k or 0, 0),
            tuple(trainer.eos_token_ids),
            args.min_p or 0.0,
        )
        # Evaluation, and a step with several batches, call more than once.
        moment = trainer.state.global_step, self._model.training
        seed = mixed(args.seed, args.process_index, *moment, self._calls[moment])
        self._calls[moment] += 1

        self._rollout = self._rollout or self._start(args, len(prompts))
        self._rollout.publish()
        completions = self._rollout.generate(prompt_ids, 1, sampling, seed)
        self._rollout.release()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [completion.token_ids for completion in completions],
            "logprobs": [completion.logprobs for completion in completions],
        }

    def close(self) -> None:
        if self._rollout is not None:
            self._rollout.close()
            self._rollout = None

    def _start(self, args: Any, count: int) -> Any:
        from fp8lora.rollout.vllm import VLLMRollout

        context = self._model.config.get_text_config().max_position_embeddings
        length = self._max_model_len or min(context, PROMPT_ROOM + args.max_completion_length)
        sequences = max(count, args.generation_batch_size // args.world_size)
        options: dict[str, Any] = {"max_num_seqs": sequences} | self._options
        return VLLMRollout(self._model, max_model_len=length, **options)


def _check(trainer: Any, model: Any) -> None:
    args = trainer.args
    if trainer.model is not model:
        raise ValueError("TRL trains another model than the one that trl_rollout_func was given")
    if trainer.tools or trainer.environment_factories:
        raise ValueError(
            "with tools, TRL samples every later turn itself and without vLLM: use "
            "fp8lora.grpo.GRPOTrainer, which takes the same tools and environments"
        )
    problems = {
        "leave use_vllm off, or TRL runs a second vLLM on a copy of the weights": args.use_vllm,
        "set max_completion_length": args.max_completion_length is None,
        "leave repetition_penalty at 1": args.repetition_penalty != 1,
        "leave generation_kwargs unset": args.generation_kwargs,
    }
    if advice := [remedy for remedy, is_needed in problems.items() if is_needed]:
        raise ValueError(f"to use trl_rollout_func, {'; '.join(advice)}")

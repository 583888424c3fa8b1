"""GRPO's settings. docs/grpo.md lists where they differ from TRL's."""

from dataclasses import dataclass
from typing import Any

from fp8lora.compat.grpo_fields import GRPO
from fp8lora.grpo.gap import DEFAULT_LIMIT
from fp8lora.guards.options import Options, option
from fp8lora.rollout.vllm.engine.limits import (
    DEFAULT_SPECULATION,
    SPECULATION,
    check_engine_arguments,
    temperature_obstacle,
)
from fp8lora.training.config import TrainingConfig

_NO_CAP = 1e38  # About the largest fp32 number.

# The trainer gives the sampler these, each from the setting beside it.
_SAMPLER_ARGUMENTS = {
    "max_model_len": "max_completion_length",
    "max_num_seqs": "per_device_train_batch_size",
    "activations": "vllm_activations",
    "gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "speculation": "the setting of that name",
    "max_lora_rank": "from_pretrained's max_lora_rank",
}

# Those of `SamplerConfig` that every command and `TextSampler` take as they are.
SAMPLER_FIELDS = (
    *("max_completion_length", "top_p", "top_k", "min_p", "stop_strings", "chat_template_kwargs"),
    *("max_tool_calling_iterations", "tool_timeout", "max_tool_result_length", "parallel_tools"),
    *("use_vllm", "vllm_activations", "vllm_gpu_memory_utilization", "vllm_engine_kwargs"),
    "speculation",
)


@dataclass(kw_only=True)
class SamplerConfig(Options):
    """How rows become episodes: all that `eval`, `chat` and `TextSampler` need to sample."""

    seed: int = option(42, "decides sampling", at_least=0, below=2**32)
    chat_template_kwargs: dict[str, Any] | None = option(None, "passed to the chat template")
    disable_tqdm: bool = option(False, "hide progress")

    max_prompt_length: int | None = option(None, "longer prompts are left out", at_least=1)
    max_completion_length: int | None = option(
        256, "tokens in a completion, at most; none: what the context has room for", at_least=1
    )
    temperature: float = option(1.0, "sampling temperature", above=0)
    top_p: float = option(1.0, "nucleus sampling's mass", above=0, at_most=1)
    top_k: int = option(0, "sample from this many tokens; 0: all", at_least=-1)
    min_p: float | None = option(
        None, "drop tokens below this share of the likeliest's probability", at_least=0, at_most=1
    )
    stop_strings: list[str] = option([], "a completion ends with the token that completes one")

    max_tool_calling_iterations: int | None = option(
        None, "rounds of tool calls in a rollout, at most; none: any", at_least=0
    )
    tool_timeout: float | None = option(60.0, "seconds for a tool call; none: any", above=0)
    max_tool_result_length: int | None = option(
        None, "a tool's result is cut to this many tokens; none: to what fits", at_least=1
    )
    parallel_tools: bool = option(
        True, "give each rollout's tools a thread; false: plain ones run on the trainer's"
    )

    agent_timeout: float | None = option(
        600.0, "seconds that an agent may take before its next request; none: any", above=0
    )

    use_vllm: bool | None = option(None, "sample with vLLM; none: when it is installed and usable")
    vllm_activations: str | None = option(
        None,
        "the sampler's activations; none: the trainer's if that is exact, or else bf16",
        choices=("fp8", "bf16"),
    )
    vllm_gpu_memory_utilization: float | None = option(
        None,
        "the KV cache's largest share of the GPU; none: what one step needs",
        above=0,
        at_most=1,
    )
    vllm_engine_kwargs: dict[str, Any] | None = option(None, "passed on to vllm.LLM")
    speculation: str = option(
        DEFAULT_SPECULATION,
        "auto: draft tokens with an exact sampler, which changes none. Unless this is set, "
        "only a long run starts a new drafter",
        choices=SPECULATION,
        switch={True: "auto", False: "off"},  # YAML reads `off` as false.
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.top_k = max(self.top_k, 0)  # vLLM spells "all" as -1.
        if not all(self.stop_strings):
            raise ValueError(f"stop_strings must be texts, none empty, not {self.stop_strings!r}")
        if self.use_vllm is not False:
            self._check_for_vllm()

    def _check_for_vllm(self) -> None:
        if self.use_vllm and (obstacle := temperature_obstacle(self.temperature)):
            raise ValueError(f"{obstacle}. Change it, or turn use_vllm off")
        check_engine_arguments(self.vllm_engine_kwargs or (), self.speculation)
        for name, setting in _SAMPLER_ARGUMENTS.items():
            if name in (self.vllm_engine_kwargs or ()):
                raise ValueError(f"vllm_engine_kwargs cannot set {name}: it follows {setting}")


@dataclass(kw_only=True)
class RewardConfig(Options):
    reward_weights: list[float] | None = option(None, "one for each reward function")
    reward_timeout: float | None = option(
        None, "seconds that a reward function may take on a batch; none: any", above=0
    )
    pass_reward: float | None = option(
        None, "the total that passes, for pass@k; none: 1 from accuracy, or else from each reward"
    )


@GRPO.accepted_by
@dataclass(kw_only=True)
class GRPOConfig(TrainingConfig, RewardConfig, SamplerConfig):
    """`per_device_train_batch_size` counts completions, not prompts."""

    headline = "reward"

    num_generations: int = option(8, "completions for each prompt", at_least=2)
    loss_type: str = option(
        "dapo", "the loss, and how it is averaged", choices=("grpo", "dapo", "dr_grpo", "cispo")
    )
    importance_sampling_level: str = option(
        "token", "one ratio a token, or one a sequence (GSPO)", choices=("token", "sequence")
    )
    epsilon: float = option(0.2, "the ratio is clipped at 1 - epsilon", at_least=0)
    epsilon_high: float | None = option(
        None, "and at 1 + this; none: epsilon. cispo caps it at this; none: 5", at_least=0
    )
    num_iterations: int = option(1, "optimizer steps on each batch of completions", at_least=1)
    beta: float = option(0.0, "weight of the KL to the starting policy", at_least=0)
    use_bias_correction_kl: bool = option(True, "multiply the KL estimate by the token's ratio")
    scale_rewards: str = option(
        "group",
        "whose deviation divides advantages",
        choices=("group", "batch", "none"),
        switch={True: "group", False: "none"},
    )
    mask_truncated_completions: bool = option(False, "leave unfinished completions out of the loss")
    num_generations_eval: int | None = option(
        None, "sampled completions for each held-out prompt; none: one greedy one", at_least=1
    )

    vllm_importance_sampling_correction: bool = option(
        True, "weight each token by trainer over sampler probability, with any sampler"
    )
    vllm_importance_sampling_mode: str = option(
        "token_truncate",
        "a weight for each token or each sequence; one out of bounds is clamped, or made 0",
        choices=("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    )
    vllm_importance_sampling_clip_max: float | None = option(
        3.0, "the largest such weight; none: any", above=0
    )
    vllm_importance_sampling_clip_min: float | None = option(
        None, "the smallest such weight; none: any", at_least=0
    )
    max_logprob_gap: float | None = option(
        DEFAULT_LIMIT,
        "stop when sampler and trainer differ by more on average; none: never. "
        "Unless this is set, an exact sampler is allowed no gap",
        above=0,
    )

    max_staleness: int = option(
        0,
        "updates for which an unfinished group is carried over, so that vLLM's batch stays full",
        at_least=0,
    )
    dynamic_sampling: bool = option(False, "replace groups whose rewards are all equal")
    dynamic_sampling_limit: int = option(
        4, "a step then samples at most this many times its groups", at_least=2
    )
    overlap_rewards: bool = option(False, "score each group as it ends, while others decode")

    log_completions: bool = option(True, "record each step's first group in completions.jsonl")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vllm_importance_sampling_clip_max is None:
            self.vllm_importance_sampling_clip_max = _NO_CAP
        if (self.vllm_importance_sampling_clip_min or 0) >= self.vllm_importance_sampling_clip_max:
            raise ValueError("vllm_importance_sampling_clip_min must be below its clip_max")
        if self.metric_for_best_model in ("loss", "eval_loss"):
            raise ValueError("GRPO has no held-out loss: set metric_for_best_model to 'reward'")
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("loss_type dr_grpo divides by max_completion_length, so set that")
        if self.max_staleness and not self.vllm_importance_sampling_correction:
            raise ValueError(
                "max_staleness needs vllm_importance_sampling_correction, to weight stale tokens"
            )
        if 0 < self.max_staleness < self.num_iterations:
            raise ValueError(
                f"a carried group waits num_iterations = {self.num_iterations} updates, which is "
                f"more than max_staleness = {self.max_staleness}"
            )
        if self.sequences_per_rank % self.num_generations:
            raise ValueError(
                f"per_device_train_batch_size x gradient_accumulation_steps = "
                f"{self.sequences_per_rank} completions, which is not a whole number of groups "
                f"of num_generations = {self.num_generations}"
            )

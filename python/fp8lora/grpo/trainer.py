"""The GRPO step: publish, generate, score, update."""

import importlib.util
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fp8lora.data.encoding import Encoder
from fp8lora.data.files import load_rows
from fp8lora.data.fingerprint import rows_fingerprint
from fp8lora.data.rows import DataError, Row, is_token_ids, rows_in_memory
from fp8lora.grpo.advantages import group_advantages
from fp8lora.grpo.answers import is_still_thinking
from fp8lora.grpo.backlog import Backlog, postponed_after, upcoming_places
from fp8lora.grpo.batch import Batch, Outcome
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.gap import check_gap
from fp8lora.grpo.gradient import PolicyGradient, Sums
from fp8lora.grpo.rewards import RewardFunctions, with_reward_models
from fp8lora.grpo.sampler import start_rollout
from fp8lora.grpo.trl_fields import GRPO
from fp8lora.rollout.protocol import Rollout, Sampling, through_stop_string
from fp8lora.rollout.stops import stop_strings_of
from fp8lora.rollout.vllm.limits import temperature_obstacle
from fp8lora.training.loading import trainable_model
from fp8lora.training.loop import Trainer
from fp8lora.training.model import context_length, default_tokenizer, language_model, make_encoder
from fp8lora.training.order import fingerprint
from fp8lora.training.reports import Metrics

logger = logging.getLogger(__name__)

Prompt = tuple[Row, list[int]]

_PROMPT_END_TOKENS = 24  # Enough for a tag that opens thoughts, even a byte at a time.
_LOW_SAMPLER_WEIGHT = 0.5  # Without masking or truncation, it is 1 on average.


class GRPOTrainer(Trainer[GRPOConfig]):
    """Trains a PEFT model's adapter, over an FP8 base or any other.

    A dataset is a list of rows, a `datasets.Dataset` or a file's path. A row's `prompt` is text,
    chat messages or token ids, and its other columns go to the reward functions. The tokenizer,
    `processing_class`, defaults to the model's. `rollout` replaces the sampler that `args` chooses.

    As in TRL, `model` may be a name, `peft_config` adds an adapter, `args` may be TRL's own config,
    and a reward may be a sequence classifier or its name.
    """

    _kind = "grpo"

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        rollout: Rollout | None = None,
    ) -> None:
        given_args, args = args, GRPO.config(GRPOConfig, args)
        train_rows = load_rows(train_dataset, "train_dataset")
        eval_rows = [] if eval_dataset is None else load_rows(eval_dataset, "eval_dataset")
        model = trainable_model(model, peft_config, args, needs_adapter=True)
        inner = language_model(model)
        if given_args not in (None, args) and not args.use_vllm and rollout is None:
            args = _despite_trls_default(model, args, given_args)
        functions = with_reward_models(
            reward_funcs, reward_processing_classes, inner.device, args.chat_template_kwargs
        )
        self._rewards = RewardFunctions(functions, args.reward_weights, args.reward_timeout)
        self._rewards.check(train_rows)
        self._rewards.check(eval_rows)
        has_text = not all(is_token_ids(row.require("prompt")) for row in train_rows + eval_rows)
        if processing_class is None and has_text:
            processing_class = default_tokenizer(inner)
        self._encoder = make_encoder(inner, processing_class, args.chat_template_kwargs)
        self._train = _prompts(train_rows, self._encoder, args.max_prompt_length)
        self._eval = _prompts(eval_rows, self._encoder, args.max_prompt_length)

        row, ids = max(self._train + self._eval, key=lambda prompt: len(prompt[1]))
        new_tokens = _room_after(row, len(ids), args.max_completion_length, context_length(inner))
        stops = self._encoder.stop_token_ids
        strings = stop_strings_of(processing_class, args.stop_strings, stops)
        truncation = args.top_p, args.top_k, stops, args.min_p or 0.0
        self._sampling = Sampling(new_tokens, args.temperature, *truncation, strings)
        self._longest = len(ids) + new_tokens
        super().__init__(
            model,
            args,
            processing_class,
            rows=len(self._train),
            rows_per_rank=args.sequences_per_rank // args.num_generations,
            rows_fingerprint=rows_fingerprint(row for row, _ in self._train),
            data_fingerprint=fingerprint(ids for _, ids in self._train),
            has_held_out_rows=bool(self._eval),
            steps_per_batch=args.num_iterations,
        )
        reference = {n: w.detach().clone() for n, w in self._weights.items()} if args.beta else {}
        self._extra_state = {f"reference/{name}": value for name, value in reference.items()}
        self._identity["use_of_beta"] = bool(args.beta)
        self._settings["reward_funcs"] = self._rewards.identity
        self._gradient = PolicyGradient(
            self._scorer, args, self._sampling, self._weights, reference
        )
        self._rollout = rollout
        self._backlog = Backlog(
            args.sequences_per_rank // args.num_generations,
            args.num_generations,
            args.max_staleness // args.num_iterations,
            self._sampling,
        )
        self._batch: Batch | None = None
        self._has_warned_of_weights = False
        self._start_callbacks(callbacks, given_args)

    @property
    def rollout(self) -> Rollout:
        """The sampler. It starts on first use, after everything that could refuse the run."""
        if self._rollout is None:
            self._rollout = start_rollout(self.model, _for_sampler(self.args), self._longest)
        return self._rollout

    def close(self) -> None:
        """Shuts the sampler down."""
        if self._rollout is not None:
            self._rollout.close()

    def _step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        if self._batch and self.state.global_step % self.args.num_iterations:
            kept = {k: v for k, v in self._batch.metrics.items() if not k.startswith("time/")}
            return kept | self.update(self._batch), []
        published = self.publish()
        self._seed("step")  # A sampler may draw from the global generators as it starts.
        self._batch = batch = self.generate()
        self.score(batch)
        samples = batch.samples(self.args.num_generations if self.args.log_completions else 0)
        return self.update(batch) | batch.metrics | published, samples

    def publish(self) -> Metrics:
        """Hands the current adapter to the sampler."""
        rollout, metrics = self.rollout, Metrics()
        with self._timed("publish", metrics):
            rollout.publish()
        return metrics

    def generate(self, rows: Any = None) -> Batch:
        """Samples a group for each of `rows`, by default this rank's for this step."""
        copies = self.args.num_generations
        if rows is not None:
            prompts = [(row, self._encoder.prompt(row)) for row in rows_in_memory(rows, "rows")]
            return self._sample(prompts, copies, self._sampling)
        if self._backlog.most_rounds_late and not hasattr(self.rollout, "stream"):
            logger.warning("max_staleness has no effect: only vLLM can carry a group over.")
            self._backlog.most_rounds_late = 0
        upcoming = self._upcoming_prompts()
        if self._backlog.most_rounds_late:
            return self._sample_with_backlog(upcoming)
        return replace(
            self._sample([*upcoming.values()], copies, self._sampling), places=[*upcoming]
        )

    def score(self, batch: Batch) -> None:
        """Gives the batch its rewards and advantages."""
        args = self.args
        with self._timed("score", batch.metrics):
            outcomes = self._reward(batch)
            everything = Outcome.join(outcomes)
            rewards = torch.tensor(everything.total, dtype=torch.float64)
            advantages = group_advantages(rewards, args.num_generations, args.scale_rewards)
            start = sum(len(outcome.total) for outcome in outcomes[: self._world.rank])
            batch.advantages = advantages[start : start + len(batch.completions)].tolist()
            batch.total_completions = len(everything.lengths)
            batch.total_tokens = sum(
                length
                for length, truncated in zip(everything.lengths, everything.truncated, strict=True)
                if not (truncated and args.mask_truncated_completions)
            )
            is_flat = (advantages.view(-1, args.num_generations) == 0).all(-1)
            batch.metrics |= everything.metrics() | {
                "frac_reward_zero_std": is_flat.float().mean().item()
            }
        step = self.state.global_step + 1
        if batch.total_tokens == 0:
            logger.warning(
                "Step %d has nothing to learn from: every completion was truncated and is masked. "
                "Raise max_completion_length.",
                step,
            )
        if all(map(math.isnan, everything.total)):
            logger.warning("Step %d has nothing to learn from: every reward is None.", step)

    def update(self, batch: Batch) -> Metrics:
        """Takes one optimizer step on a scored batch."""
        if not batch.advantages:
            raise ValueError("the batch has no advantages yet: call score(batch) first")
        metrics = Metrics()
        with self._timed("update", metrics):
            self._optimizer.zero_grad()
            sums = Sums(*self._world.sum_(self._gradient.accumulate(batch)).tolist())
            fresh_tokens = max(1, int(sums.tokens - sums.stale_tokens))
            gap, step = sums.gap / fresh_tokens, self.state.global_step + 1
            check_gap(
                gap,
                fresh_tokens,
                self.args.max_logprob_gap,
                step=step,
                sampler=self.rollout,
                temperature=self.args.temperature,
            )
            applied = self._apply_gradient(self._postponed_after(batch))
            metrics |= {"loss": sums.loss, **applied, "logprob_gap": gap}
            metrics["entropy"] = sums.entropy / sums.tokens
            metrics["sampler_kl"] = sums.sampler_kl / fresh_tokens
            if self.args.max_staleness:
                metrics["stale/share"] = sums.stale_tokens / sums.tokens
                metrics["stale/logprob_gap"] = sums.stale_gap / max(1, sums.stale_tokens)
            metrics["clip_ratio"] = sums.clipped / max(batch.total_tokens, 1)
            if self.args.beta:
                metrics["kl"] = sums.kl / sums.tokens
            metrics["sampler_weight"] = sums.sampler_weight / sums.tokens
        if metrics["sampler_weight"] < _LOW_SAMPLER_WEIGHT and not self._has_warned_of_weights:
            self._has_warned_of_weights = True
            logger.warning(
                "Step %d kept only %.0f%% of its tokens' weight after the sampler correction. Over "
                "long completions, vllm_importance_sampling_mode='token_truncate' keeps far more.",
                *(step, 100 * metrics["sampler_weight"]),
            )
        return metrics

    def evaluate(self) -> Metrics:
        """The rewards of one greedy completion for each held-out prompt."""
        if not self._eval:
            return {}
        self.publish()
        self._seed("evaluation")
        greedy = replace(self._sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
        batch = self._sample(self._world.share(self._eval), 1, greedy)
        metrics = Outcome.join(self._reward(batch)).metrics()
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _resume(self, checkpoint: Path) -> None:
        super()._resume(checkpoint)
        self._backlog.groups.clear()  # Their tokens are not stored, so postponed groups start anew.

    @property
    def _round(self) -> int:
        return self.state.global_step // self.args.num_iterations

    def _position(self) -> tuple[int, list[int]]:
        """How many groups this rank has trained, and the places that it has postponed."""
        postponed = self._postponed[self._world.rank] if any(self._postponed) else []
        return self._round * self._backlog.groups_per_round, postponed

    def _upcoming_prompts(self) -> dict[int, Prompt]:
        """By place. None starts that the run would end without training."""
        size = self._backlog.groups_per_round
        later_rounds = (self.state.max_steps - 1) // self.args.num_iterations - self._round
        rounds = 1 + max(0, min(self._backlog.most_rounds_late, later_rounds))
        places = islice(upcoming_places(*self._position()), rounds * size)
        rows_of = cache(lambda round_: self._world.share(self._indices_of(round_)))
        return {place: self._train[rows_of(place // size)[place % size]] for place in places}

    def _postponed_after(self, batch: Batch) -> list[list[int]] | None:
        is_used_up = (self.state.global_step + 1) % self.args.num_iterations == 0
        if not (batch.places and is_used_up and (self.args.max_staleness or any(self._postponed))):
            return None
        return self._world.gather(postponed_after(batch.places, *self._position()))

    def _sample_with_backlog(self, upcoming: dict[int, Prompt]) -> Batch:
        rollout: Any = self.rollout
        prompts, metrics = {place: ids for place, (_, ids) in upcoming.items()}, Metrics()
        with self._timed("generate", metrics):
            with rollout.stream() as stream:
                seed = self._seed_for("sampling")
                groups = self._backlog.sample(stream, prompts, self._round, seed)
            rollout.release()
        waited = self._round - groups[0].first_round
        metrics["stale/most_updates"] = waited * self.args.num_iterations
        members = [(group, draft) for group in groups for draft in group.drafts]
        return Batch(
            rows=[upcoming[group.place][0] for group, _ in members],
            prompts=[group.prompt for group, _ in members],
            completions=[draft.completion for _, draft in members],
            metrics=metrics,
            places=[group.place for group in groups],
            stale_tokens=[draft.stale_tokens for _, draft in members],
        )

    def _sample(self, prompts: list[Prompt], copies: int, sampling: Sampling) -> Batch:
        batch = Batch(
            rows=[row for row, _ in prompts for _ in range(copies)],
            prompts=[ids for _, ids in prompts for _ in range(copies)],
            completions=[],
        )
        if prompts:
            with self._timed("generate", batch.metrics):
                seed = self._seed_for("sampling")
                batch.completions = self.rollout.generate(
                    [ids for _, ids in prompts], copies, sampling, seed
                )
                self.rollout.release()
        if len(batch.completions) != len(batch.rows) or not all(
            0 < len(c.token_ids) == len(c.logprobs) for c in batch.completions
        ):
            raise RuntimeError(
                f"{type(self.rollout).__name__} must return {len(batch.rows)} completions, each "
                "with at least one token and a log-prob for every token"
            )
        batch.completions = [through_stop_string(c, sampling) for c in batch.completions]
        return batch

    def _reward(self, batch: Batch) -> list[Outcome]:
        """Rewards this rank's completions, and returns every rank's outcome."""
        ids = [completion.token_ids for completion in batch.completions]
        thinking = None
        if self.processing_class is None:
            batch.texts = list(ids)
        else:
            # These keep special tokens, which the tags around thoughts may be.
            decode = self.processing_class.decode
            thinking = [
                is_still_thinking(decode(prompt[-_PROMPT_END_TOKENS:]), decode(completion))
                for prompt, completion in zip(batch.prompts, ids, strict=True)
            ]
            texts = self._encoder.decode(ids)
            batch.texts = [
                [{"role": "assistant", "content": text}] if _is_chat(row["prompt"]) else text
                for row, text in zip(batch.rows, texts, strict=True)
            ]
        if ids:
            batch.rewards = self._rewards(batch.rows, batch.texts, ids, self.state, thinking)
        return self._world.gather(Outcome.of(batch))


def _despite_trls_default(model: Any, args: GRPOConfig, trls: Any) -> GRPOConfig:
    """In TRL's config, `use_vllm=False` may only mean that nobody set it."""
    if (getattr(model, "fp8lora_rollout_options", None) or {}).get("fast_inference"):
        corrects = trls.vllm_importance_sampling_correction
        return replace(args, use_vllm=True, vllm_importance_sampling_correction=corrects)
    logger.warning("Sampling with transformers, as in TRL. use_vllm=True would be faster.")
    return args


def _for_sampler(args: GRPOConfig) -> GRPOConfig:
    """Left to choose, a run does without vLLM rather than sample at another temperature."""
    if args.use_vllm is not None or not (obstacle := temperature_obstacle(args.temperature)):
        return args
    if importlib.util.find_spec("vllm"):
        logger.warning("Sampling with transformers, which is slower: %s.", obstacle)
    return replace(args, use_vllm=False)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and not is_token_ids(prompt)


def _prompts(rows: list[Row], encoder: Encoder, limit: int | None) -> list[Prompt]:
    """Cutting a prompt would change its question, so one over the limit is left out."""
    prompts = [(row, encoder.prompt(row)) for row in rows]
    too_long = [row for row, ids in prompts if limit and len(ids) > limit]
    if too_long and len(too_long) == len(rows):
        raise DataError(f"every prompt is longer than max_prompt_length = {limit} tokens")
    if too_long:
        logger.warning(
            "Leaving out %d prompts of more than %d tokens. The first is %s.",
            *(len(too_long), limit, too_long[0].origin),
        )
    return [(row, ids) for row, ids in prompts if not limit or len(ids) <= limit]


def _room_after(row: Row, prompt_length: int, wanted: int | None, context: int | None) -> int:
    """How many tokens a completion may have, given the longest prompt."""
    if context is None:
        if wanted is None:
            raise ValueError("the model states no context length, so set max_completion_length")
        return wanted
    if wanted is not None and prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise row.error(
            f"the prompt has {prompt_length} tokens, and the model's context {context}. "
            "Set max_prompt_length to leave such prompts out"
        )
    if wanted is not None:
        logger.warning(
            "Completions stop at %d tokens, not %d: the model's context is %d, and %s takes %d.",
            *(context - prompt_length, wanted, context, row.origin, prompt_length),
        )
    return context - prompt_length

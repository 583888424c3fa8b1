"""The GRPO step: publish, generate, score, update."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fp8lora.compat.arguments import refuse_arguments
from fp8lora.compat.grpo_fields import GRPO
from fp8lora.data.chat.prompting import prompting_for
from fp8lora.data.files.reader import load_rows
from fp8lora.data.fingerprint import rows_fingerprint
from fp8lora.data.rows import Row
from fp8lora.episodes.agent.play import AgentError
from fp8lora.episodes.episode import Prompt
from fp8lora.episodes.toolbox import EMPTY_PROMPT, ROUTE_COLUMN
from fp8lora.grpo.actor import Actor, at_temperature, tokenizer_for
from fp8lora.grpo.advantages import group_advantages
from fp8lora.grpo.backlog import Backlog, postponed_after, upcoming_places
from fp8lora.grpo.batch import Batch, Outcome
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.drafts import Drafts
from fp8lora.grpo.evaluation import Judge
from fp8lora.grpo.gap import check_gap
from fp8lora.grpo.gradient import PolicyGradient, Sums
from fp8lora.grpo.prompts import within_limit
from fp8lora.grpo.signs import Signs
from fp8lora.grpo.text import complete
from fp8lora.parallel.ranks import ranks_of
from fp8lora.rollout.drafting.store import take_drafter_from
from fp8lora.rollout.protocol import Rollout
from fp8lora.rollout.seeds import mixed
from fp8lora.training.loading import trainable_model
from fp8lora.training.loop import Trainer
from fp8lora.training.order import derive_seed, fingerprint
from fp8lora.training.run.reports import Metrics
from fp8lora.training.world import World

logger = logging.getLogger(__name__)


class GRPOTrainer(Trainer[GRPOConfig]):
    """Trains a PEFT model's adapter, over an FP8 base or any other.

    A dataset is a list of rows, a `datasets.Dataset` or a file's path. A row's `prompt` is text,
    chat messages or token ids, and its other columns go to the reward functions. The tokenizer,
    `processing_class`, defaults to the model's. `rollout` replaces the sampler that `args` chooses.

    As in TRL, `model` may be a name, `peft_config` adds an adapter, `args` may be TRL's own config,
    and a reward may be a sequence classifier or its name. `tools` and `environment_factory` give
    the model functions to call, over several turns. An `agent` is a program that calls the model
    itself, at an address that serves OpenAI's chat completions.

    `chat` sends prompts of text through the chat template, as a user's turn. `system_prompt` does
    too, and puts a system message first. Both apply to every row that the trainer is ever given.
    By default they are as the adapter was trained.
    """

    _kind = "grpo"

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        tools: Sequence[Any] | None = None,
        environment_factory: Any = None,
        agent: Callable[..., Any] | None = None,
        rollout: Rollout | None = None,
        chat: bool | None = None,
        system_prompt: str | None = None,
        **lacking: Any,
    ) -> None:
        refuse_arguments(lacking, GRPOConfig)
        given_args, args = args, GRPO.config(GRPOConfig, args)
        has_no_rows = train_dataset is None and environment_factory is not None
        if has_no_rows:
            train_dataset = _rows_for_environment(environment_factory, args, model)
        train_rows = load_rows(train_dataset, "train_dataset")
        eval_rows = [] if eval_dataset is None else load_rows(eval_dataset, "eval_dataset")
        model = trainable_model(model, peft_config, args, needs_adapter=True)
        by_agent = agent is not None
        self._prompting = prompting_for(model, train_rows, chat, system_prompt, by_agent=by_agent)
        train_rows, eval_rows = map(self._prompting.applied, (train_rows, eval_rows))
        if given_args not in (None, args) and not args.use_vllm and rollout is None:
            args = _despite_trls_default(model, args, given_args)
        tokenizer = tokenizer_for(model, train_rows + eval_rows, processing_class)
        sampler: Any = {"max_num_seqs": args.sequences_per_rank, "rollout": rollout, "agent": agent}
        self._actor = Actor(model, args, tokenizer, tools, environment_factory, **sampler)
        self._encoder = self._actor.encoder
        self._prompting = replace(
            self._prompting, tools=self._actor.tool_names, played_by=self._actor.played_by
        )
        self._judge = Judge(
            self._actor,
            args,
            reward_funcs,
            reward_processing_classes,
            has_thread=args.overlap_rewards,
        )
        self._train, self._eval = self._prompts(train_rows), self._prompts(eval_rows)
        self._sampling = self._actor.prepare(self._train + self._eval)
        super().__init__(
            model,
            args,
            tokenizer,
            rows=len(self._train),
            rows_per_rank=args.sequences_per_rank // args.num_generations,
            rows_fingerprint=rows_fingerprint(prompt.row for prompt in self._train),
            data_fingerprint=fingerprint(prompt.ids for prompt in self._train),
            has_held_out_rows=bool(self._eval),
            steps_per_batch=args.num_iterations,
        )
        reference = {n: w.detach().clone() for n, w in self._weights.items()} if args.beta else {}
        self._extra_state = {f"reference/{name}": value for name, value in reference.items()}
        self._identity["use_of_beta"] = bool(args.beta)
        self._identity["lack_of_rows"] = has_no_rows
        if has_no_rows:  # Its stand-ins are as many as a step's groups, and say nothing more.
            del self._identity["training_rows"], self._facts["training_tokens"]
        self._facts["reward_funcs"] = self._judge.functions.identity
        self._gradient = PolicyGradient(
            self._scorer, args, self._sampling, self._weights, reference
        )
        groups = args.sequences_per_rank // args.num_generations
        rounds_late = args.max_staleness // args.num_iterations
        self._backlog = Backlog(groups, args.num_generations, rounds_late)
        if args.dynamic_sampling or args.overlap_rewards:
            self._backlog.judge = partial(self._judge.scoring, state=self.state)
        if args.dynamic_sampling:
            self._backlog.most_replaced = groups * (args.dynamic_sampling_limit - 1)
        self._drafts = Drafts(self._scorer.model, args, self._world)
        self._drafts.plan(self.state.max_steps, self._sampling.max_new_tokens, rollout)
        self._batch: Batch | None = None
        self._has_kept_cache, self._signs = False, Signs(self._world.is_main)
        self._start_callbacks(callbacks, given_args)

    @property
    def rollout(self) -> Rollout:
        """The sampler. It starts on first use, after everything that could refuse the run."""
        return self._actor.rollout

    def close(self) -> None:
        """Shuts the sampler down."""
        self._backlog.clear()
        self._actor.close()

    def _warm_up(self) -> None:
        self._actor.start()

    def _wind_down(self) -> None:
        self._backlog.clear()  # A callback may have stopped the run early.
        if self._has_kept_cache:
            self.rollout.release()
        if ranks_of(self.model):  # NCCL would not end while the sampler's graphs hold its sums.
            self._actor.stop()

    def _step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        if self._batch and self.state.global_step % self.args.num_iterations:
            kept = {k: v for k, v in self._batch.metrics.items() if not k.startswith("time/")}
            return kept | self.update(self._batch), []
        published = self.publish()
        self._batch = batch = self.generate()
        self.score(batch)
        logged = batch.scored[: self.args.num_generations if self.args.log_completions else 0]
        samples = [each.sample() for each in logged]
        return self.update(batch) | batch.metrics | published, samples

    def publish(self) -> Metrics:
        """Hands the current adapter to the sampler."""
        rollout, metrics = self.rollout, Metrics()
        with self._timed("publish", metrics):
            rollout.publish()
        return metrics

    def generate(self, rows: Any = None) -> Batch:
        """Samples a group for each of `rows`, by default this rank's for this step."""
        metrics = Metrics()
        with self._timed("generate", metrics):
            if rows is None:
                batch = self._sample_upcoming()
            else:
                seed, copies = self._seed_for("sampling"), self.args.num_generations
                prompts = self._actor.prompts(self._load(rows, "rows"), seed)
                batch = Batch(self._actor.sample(prompts, copies, self._sampling, seed))
            self._make_room_for(batch)
        batch.metrics |= metrics
        return batch

    def score(self, batch: Batch) -> None:
        """Gives the batch its rewards and advantages."""
        args = self.args
        with self._timed("score", batch.metrics):
            verdicts = batch.verdicts or [self._judge.reward(batch.episodes, self.state)]
            scored = [each for verdict in verdicts for each in verdict.scored]
            own = [Outcome.join(v.outcome for v in part) for part in (verdicts, batch.replaced)]
            outcomes, replaced = zip(*self._world.gather(own), strict=True)
            everything, sampled = Outcome.join(outcomes), Outcome.join(outcomes + replaced)
            if all(sampled.named.get("agent/failure_ratio", [False])):
                problem = scored[0].sample()["failure"]
                raise AgentError(f"every rollout of the step failed. In the first, {problem}")
            rewards = torch.tensor(everything.total, dtype=torch.float64)
            advantages = group_advantages(rewards, args.num_generations, args.scale_rewards)
            start = sum(len(outcome.total) for outcome in outcomes[: self._world.rank])
            # An episode that was scored early may have gone stale since.
            parts = zip(scored, batch.episodes, advantages[start:].tolist(), strict=False)
            batch.scored = [replace(each, episode=e, advantage=a) for each, e, a in parts]
            batch.total_completions = len(everything.lengths)
            batch.total_tokens = sum(
                length
                for length, truncated in zip(everything.lengths, everything.truncated, strict=True)
                if not (truncated and args.mask_truncated_completions)
            )
            is_flat = (advantages.view(-1, args.num_generations) == 0).all(-1)
            batch.metrics |= sampled.metrics()  # Those that were kept would be a biased sample.
            batch.metrics["frac_reward_zero_std"] = is_flat.float().mean().item()
            if args.dynamic_sampling:
                share = 1 - len(everything.total) / len(sampled.total)
                batch.metrics["dynamic_sampling/replaced_ratio"] = share
        if seconds := batch.metrics.get("time/generate"):
            batch.metrics["time/tokens_per_second"] = sum(sampled.lengths) / seconds
        self._signs.after_scoring(self.state.global_step + 1, batch)

    def update(self, batch: Batch) -> Metrics:
        """Takes one optimizer step on a scored batch."""
        if not batch.scored:
            raise ValueError("the batch has no advantages yet: call score(batch) first")
        metrics = Metrics()
        with self._timed("update", metrics):
            self._optimizer.zero_grad()
            teacher = self._drafts.teacher_for(self.rollout)
            sums = Sums(*self._world.sum_(self._gradient.accumulate(batch, teacher)).tolist())
            metrics |= self._drafts.after_update(self.rollout)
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
            applied = self._apply_gradient(*self._position_after(batch))
            metrics |= {"loss": sums.loss, **applied, "logprob_gap": gap}
            metrics["entropy"] = sums.mean_entropy
            metrics["sampler_kl"] = sums.sampler_kl / fresh_tokens
            if self.args.max_staleness:
                metrics["stale/share"] = sums.stale_tokens / sums.tokens
                metrics["stale/logprob_gap"] = sums.stale_gap / max(1, sums.stale_tokens)
            metrics["clip_ratio"] = sums.clipped / max(batch.total_tokens, 1)
            if self.args.beta:
                metrics["kl"] = sums.kl / sums.tokens
            metrics["sampler_weight"] = sums.sampler_weight / sums.tokens
        self._signs.after_update(step, metrics)
        return metrics

    def evaluate(
        self, rows: Any = None, *, num_generations: int | None = None, adapter: bool = True
    ) -> Metrics:
        """The rewards on `rows`, by default the held-out ones, with avg@k and pass@k.

        `num_generations` defaults to `num_generations_eval`. With neither, decoding is greedy.
        `adapter=False` evaluates the base. Every rank must make the same call.
        """
        prompts, sampling = self._eval, self._sampling
        if rows is not None:
            prompts = self._prompts(self._load(rows, "rows"))
            sampling = self._actor.prepare(prompts)
        if not prompts:
            return {}
        if num_generations is not None and (num_generations < 1 or num_generations % 1):
            raise ValueError(f"num_generations must be whole and at least 1, not {num_generations}")
        if not (copies := int(num_generations or self.args.num_generations_eval or 0)):
            copies, sampling = 1, at_temperature(sampling, 0)
        with self._actor.publishing(adapter=adapter):
            self._seed("evaluation")
            mine, seed = self._world.share(prompts), self._seed_for("evaluation")
            batches = self._judge.evaluate(mine, copies, sampling, seed, self.state)
            outcome = Outcome.join(outcome for _, outcome in batches)
        outcome = Outcome.join(self._world.gather(outcome))
        metrics = outcome.metrics() | self._judge.scores(outcome, copies)
        return {f"eval_{name}": value for name, value in metrics.items()}

    def complete(self, prompts: Any, **options: Any) -> Any:
        """As `TextSampler.complete`, with this trainer's sampler and tools."""
        return complete(self._actor, prompts, **options)

    def _load(self, dataset: Any, name: str) -> list[Row]:
        return self._prompting.applied(load_rows(dataset, name))

    def _prompts(self, rows: list[Row]) -> list[Prompt]:
        self._judge.functions.check(rows)
        args = self._actor.args  # With its seed, every evaluation has the same tasks.
        return within_limit(self._actor.prompts(rows, args.seed), args.max_prompt_length)

    def _resume(self, checkpoint: Path) -> None:
        super()._resume(checkpoint)
        self._backlog.clear()  # Their tokens are not stored, so postponed groups start anew.
        take_drafter_from(checkpoint, self._scorer.model)

    @property
    def _round(self) -> int:
        return self.state.global_step // self.args.num_iterations

    def _position(self) -> tuple[int, list[int]]:
        """How many groups this rank has used, and the places that it has postponed."""
        postponed = self._postponed[self._world.rank] if any(self._postponed) else []
        return self._round * self._backlog.groups_per_round + self._own_replaced, postponed

    @property
    def _own_replaced(self) -> int:
        return self._replaced[self._world.rank] if any(self._replaced) else 0

    def _upcoming_prompts(self) -> dict[int, Prompt]:
        """By place. None starts that the run would end without training."""
        size = self._backlog.groups_per_round
        later_rounds = (self.state.max_steps - 1) // self.args.num_iterations - self._round
        rounds = 1 + max(0, min(self._backlog.most_rounds_late, later_rounds))
        count = rounds * size + self._backlog.most_replaced
        places = islice(upcoming_places(*self._position()), count)
        rows_of, tasks = cache(self._timeline.indices_of), derive_seed(self.args.seed, "tasks")

        def prompt_at(place: int) -> Prompt:
            """With a task of its own, which is the same for any number of ranks."""
            round_, index = place // size, self._world.rank * size + place % size
            prompt = self._train[rows_of(round_)[index]]
            return prompt._replace(task_seed=mixed(tasks, round_, index))

        return {place: prompt_at(place) for place in places}

    def _position_after(self, batch: Batch) -> list[Any]:
        """Each rank's postponed places and its count of replaced groups, unless they stay."""
        args = self.args
        is_used_up = (self.state.global_step + 1) % args.num_iterations == 0
        may_move = args.max_staleness or args.dynamic_sampling or any(self._postponed)
        if not (batch.places and is_used_up and may_move):
            return []
        postponed = postponed_after(batch.places, *self._position())
        own = postponed, self._own_replaced + len(batch.replaced)
        return list(map(list, zip(*self._world.gather(own), strict=True)))

    def _sample_upcoming(self) -> Batch:
        if self._backlog.most_rounds_late and not hasattr(self.rollout, "stream"):
            logger.warning("max_staleness has no effect: only vLLM can carry a group over.")
            self._backlog.most_rounds_late = 0
        upcoming, seed = self._upcoming_prompts(), self._seed_for("sampling")
        groups, replaced = self._actor.sample_round(
            self._backlog, upcoming, self._sampling, self._round, seed
        )
        episodes = [episode for group in groups for episode in group.episodes]
        batch = Batch(episodes, [group.place for group in groups + replaced])
        batch.verdicts = [group.scoring.result for group in groups if group.scoring]
        batch.replaced = [group.scoring.result for group in replaced if group.scoring]
        if self._backlog.most_rounds_late:
            waited = self._round - groups[0].first_round
            batch.metrics["stale/most_updates"] = waited * self.args.num_iterations
        return batch

    def _make_room_for(self, batch: Batch) -> None:
        """Unmapping vLLM's cache takes time, so it stays if the update is as fast beside it."""
        branches = (branch for episode in batch.episodes for branch in episode.branches)
        lengths = [len(each.prompt) + len(each.completion.token_ids) for each in branches]
        largest_pass = max([self.args.max_tokens_per_pass, *lengths])
        may_keep = getattr(self.rollout, "may_keep_cache", False)
        self._has_kept_cache = may_keep and self._scorer.recomputation.is_needless(largest_pass)
        if not self._has_kept_cache:
            self.rollout.release()


def _rows_for_environment(factory: Any, args: GRPOConfig, model: Any) -> list[dict[str, Any]]:
    """As in TRL, an environment may make every prompt itself."""
    if isinstance(factory, Mapping):
        raise ValueError(
            f"several environments need a train_dataset with a {ROUTE_COLUMN!r} column"
        )
    if args.max_steps < 0:
        raise ValueError("with no train_dataset to go through, set max_steps")
    world = World.join(args.ddp_timeout, ranks_of(model))
    groups = world.size * args.sequences_per_rank // args.num_generations
    return [{"prompt": EMPTY_PROMPT}] * groups


def _despite_trls_default(model: Any, args: GRPOConfig, trls: Any) -> GRPOConfig:
    """In TRL's config, `use_vllm=False` may only mean that nobody set it."""
    if (getattr(model, "fp8lora_rollout_options", None) or {}).get("fast_inference"):
        args.use_vllm = True
        args.vllm_importance_sampling_correction = trls.vllm_importance_sampling_correction
        args.__post_init__()
        return args
    logger.warning("Sampling with transformers, as in TRL. use_vllm=True would be faster.")
    return args

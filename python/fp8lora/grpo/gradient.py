"""A scored batch's policy gradient, with no forward pass that cannot change it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fp8lora.episodes.episode import Branch
from fp8lora.grpo.batch import Batch
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.losses import Completions, k3, policy_loss, token_weight
from fp8lora.ops.transfer import to_device
from fp8lora.rollout.drafting.teacher import Teacher
from fp8lora.rollout.protocol import Sampling
from fp8lora.runtime.scoring.batch import Sample, per_token
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.training.model import swapped
from fp8lora.training.passes import Stage, plan_stages


class Sums(NamedTuple):
    """Sums over the tokens that went through the model, which add up across ranks."""

    loss: float
    kl: float
    clipped: float
    gap: float
    sampler_kl: float
    sampler_weight: float
    entropy: float
    tokens: float
    stale_gap: float  # `gap` and `sampler_kl` leave out the tokens of an earlier policy
    stale_tokens: float
    trained_entropy: float  # without a pass that only measured the gap
    trained_tokens: float

    @property
    def mean_entropy(self) -> float:
        """The same for any number of ranks, though one with nothing to learn takes such a pass."""
        if self.trained_tokens:
            return self.trained_entropy / self.trained_tokens
        return self.entropy / self.tokens


class _Member(NamedTuple):
    """A sequence in a pass. An agent's episode may have several."""

    episode: int
    branch: Branch
    sample: Sample
    token_weight: float


@dataclass(frozen=True)
class PolicyGradient:
    scorer: Scorer
    args: GRPOConfig
    sampling: Sampling
    weights: Mapping[str, nn.Parameter]
    reference: Mapping[str, Tensor]  # The starting values of `weights`, if `beta` needs them.

    def accumulate(self, batch: Batch, teacher: Teacher | None = None) -> Tensor:
        """Fills each weight's `.grad` and returns `Sums`' fields, with no wait for the device."""
        size, whole = self.args.num_generations, [not each.has_failed for each in batch.episodes]
        trained = [i for i in range(len(whole)) if whole[i] and self._has_gradient(batch, i)]
        # A wrong policy earns equal rewards everywhere, so the gap is measured even then.
        members = self._members(batch, trained or list(compress(range(len(whole)), whole))[:size])
        if not members:  # Only another rank's agents came through.
            return torch.zeros(len(Sums._fields), device=self.scorer.device)
        stages = self._plan(members)

        def run_pass(number: int, own: list[_Member]) -> Tensor:
            return self._pass(batch, number, own, references.get(number), teacher)

        def run_passes() -> Tensor:
            return torch.stack(self._each_pass(stages, members, run_pass)).sum(0)

        with self.scorer.scoring():
            references = self._reference_logprobs(batch, stages if trained else [], members)
            self.scorer.train()
            with torch.set_grad_enabled(bool(trained)):
                try:
                    return self.scorer.recomputation.retrying(run_passes)
                except torch.OutOfMemoryError:
                    if not (teacher and teacher.give_way()):
                        raise
                for weight in self.weights.values():
                    weight.grad = None
                return self.scorer.recomputation.retrying(run_passes)

    def _has_gradient(self, batch: Batch, index: int) -> bool:
        scored = batch.scored[index]
        if self.args.mask_truncated_completions and scored.episode.completion.truncated:
            return False
        return scored.advantage != 0 or self.args.beta != 0

    def _members(self, batch: Batch, indices: list[int]) -> list[_Member]:
        members, totals = [], (batch.total_completions, batch.total_tokens)
        for index in indices:
            episode, group = batch.episodes[index], index // self.args.num_generations
            has_gradient = self._has_gradient(batch, index)
            weight = (
                token_weight(self.args, episode.sampled_tokens, *totals) if has_gradient else 0.0
            )
            for branch in episode.branches:
                prompt, completion, _ = branch
                sample = Sample(prompt, completion.token_ids, group, completion.loss_mask)
                members.append(_Member(index, branch, sample, weight))
        return members

    def _plan(self, members: list[_Member]) -> list[Stage]:
        return plan_stages(
            [member.sample for member in members],
            self.args.max_tokens_per_pass,
            self.args.per_device_train_batch_size,
            packed=self.scorer.packs,
            longest_prefix=self.scorer.longest_prefix,
            prefix_unit=self.scorer.prefix_unit,
        )

    def _each_pass(
        self,
        stages: list[Stage],
        members: list[_Member],
        run: Callable[[int, list[_Member]], Tensor],
    ) -> list[Tensor]:
        """`run` is given a pass's number and its own members."""
        results: list[Tensor] = []
        for prefix, passes, largest_pass in stages:
            with self.scorer.continuing(prefix, largest_pass):
                for indices in passes:
                    results.append(run(len(results), [members[index] for index in indices]))
        return results

    def _pass(
        self,
        batch: Batch,
        number: int,
        members: list[_Member],
        reference: Tensor | None,
        teacher: Teacher | None,
    ) -> Tensor:
        device, is_first_update = self.scorer.device, number == len(batch.fixed)
        sampled_logprobs = [member.branch.completion.sampled_logprobs for member in members]
        samples = [member.sample for member in members]
        with ExitStack() as stack:
            watched = stack.enter_context(teacher.watching()) if teacher and is_first_update else {}
            scores = self.scorer(samples, self.sampling, as_sampled=is_first_update)
        if is_first_update:
            # The policy is still the one that was sampled, so these are the old log-probs too.
            sampled = per_token(sampled_logprobs, device, torch.float32)
            batch.fixed.append((scores.logprobs.detach(), scores.as_sampled - sampled, reference))
        old_logprobs, log_ratios, reference = batch.fixed[number]

        lengths = list(map(len, sampled_logprobs))
        scored = [batch.scored[member.episode] for member in members]
        weights = [member.token_weight for member in members]
        columns = np.array([lengths, [each.advantage for each in scored], weights])
        counts, advantages, token_weights = to_device(columns, device, torch.float32)
        owners = to_device(np.repeat(np.arange(len(members)), lengths), device)
        completions = Completions(
            owners, counts, advantages, token_weights, old_logprobs, log_ratios, reference
        )
        loss = policy_loss(scores.logprobs, completions, self.args)
        if scores.balancing is not None:
            share = sum(lengths) / max(batch.total_tokens, 1)
            loss = loss._replace(value=loss.value + scores.balancing * share)
        if loss.value.requires_grad:
            loss.value.backward()
        if teacher and scores.batch:
            teacher.teach(scores.batch, watched)
        orders = np.concatenate([member.branch.order for member in members])
        staleness = orders < np.repeat([each.episode.stale_tokens for each in scored], lengths)
        is_stale = to_device(staleness, device, torch.bool)
        fresh, stale = log_ratios.masked_fill(is_stale, 0), log_ratios.masked_fill(~is_stale, 0)
        of_fresh, of_stale = (
            (fresh.abs().sum(), k3(fresh).sum()),
            (stale.abs().sum(), is_stale.sum()),
        )
        of_loss = loss.value.detach(), loss.kl, loss.clipped.float()
        of_all = scores.entropy.sum(), counts.sum()
        of_trained = (total * loss.value.requires_grad for total in of_all)
        sums = *of_loss, *of_fresh, loss.sampler_weight, *of_all, *of_stale, *of_trained
        return torch.stack(sums)

    @torch.no_grad()
    def _reference_logprobs(
        self, batch: Batch, stages: list[Stage], members: list[_Member]
    ) -> dict[int, Tensor]:
        if not self.reference or not stages or batch.fixed:
            return {}

        def score(number: int, own: list[_Member]) -> Tensor:
            return self.scorer([member.sample for member in own], self.sampling).logprobs

        self.scorer.eval()
        with swapped(self.weights, self.reference):
            return dict(enumerate(self._each_pass(stages, members, score)))

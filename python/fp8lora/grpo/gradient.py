"""A scored batch's policy gradient, with no forward pass that cannot change it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fp8lora.grpo.batch import Batch
from fp8lora.grpo.config import GRPOConfig
from fp8lora.grpo.losses import Completions, k3, policy_loss, token_weight
from fp8lora.ops.transfer import to_device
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


@dataclass(frozen=True)
class PolicyGradient:
    scorer: Scorer
    args: GRPOConfig
    sampling: Sampling
    weights: Mapping[str, nn.Parameter]
    reference: Mapping[str, Tensor]  # The starting values of `weights`, if `beta` needs them.

    def accumulate(self, batch: Batch) -> Tensor:
        """Fills each weight's `.grad` and returns `Sums`' fields, with no wait for the device."""
        trained = [i for i in range(len(batch.scored)) if self._has_gradient(batch, i)]
        # A wrong policy earns equal rewards everywhere, so the gap is measured even then.
        stages = self._plan(batch, trained or list(range(self.args.num_generations)))

        def run_passes() -> Tensor:
            sums = self._each_pass(
                stages, lambda n, members: self._pass(batch, n, members, references.get(n))
            )
            return torch.stack(sums).sum(0)

        with self.scorer.scoring():
            references = self._reference_logprobs(batch, stages if trained else [])
            self.scorer.train()
            with torch.set_grad_enabled(bool(trained)):
                return self.scorer.recomputation.retrying(run_passes)

    def _has_gradient(self, batch: Batch, index: int) -> bool:
        scored = batch.scored[index]
        if self.args.mask_truncated_completions and scored.episode.completion.truncated:
            return False
        return scored.advantage != 0 or self.args.beta != 0

    def _samples(self, batch: Batch, indices: list[int]) -> list[Sample]:
        size, prompts, samples = self.args.num_generations, batch.prompts, []
        for index in indices:
            prompt, completion = prompts[index], batch.episodes[index].completion
            # An environment may give each rollout of a group a prompt of its own.
            first = prompts.index(prompt, index - index % size)
            samples.append(Sample(prompt, completion.token_ids, first, completion.loss_mask))
        return samples

    def _plan(self, batch: Batch, indices: list[int]) -> list[Stage]:
        limits = self.args.max_tokens_per_pass, self.args.per_device_train_batch_size
        stages = plan_stages(
            self._samples(batch, indices),
            *limits,
            packed=self.scorer.packs,
            longest_prefix=self.scorer.longest_prefix,
        )
        return [s._replace(passes=[[indices[i] for i in p] for p in s.passes]) for s in stages]

    def _each_pass(
        self, stages: list[Stage], run: Callable[[int, list[int]], Tensor]
    ) -> list[Tensor]:
        """`run` is given a pass's number and its members."""
        results: list[Tensor] = []
        for prefix, passes, largest_pass in stages:
            with self.scorer.continuing(prefix, largest_pass):
                results += [run(n, members) for n, members in enumerate(passes, len(results))]
        return results

    def _pass(
        self, batch: Batch, number: int, members: list[int], reference: Tensor | None
    ) -> Tensor:
        device, episodes = self.scorer.device, [batch.episodes[i] for i in members]
        sampled_logprobs = [episode.completion.sampled_logprobs for episode in episodes]
        is_first_update = number == len(batch.fixed)
        scores = self.scorer(
            self._samples(batch, members), self.sampling, as_sampled=is_first_update
        )
        if is_first_update:
            # The policy is still the one that was sampled, so these are the old log-probs too.
            sampled = per_token(sampled_logprobs, device, torch.float32)
            batch.fixed.append((scores.logprobs.detach(), scores.as_sampled - sampled, reference))
        old_logprobs, log_ratios, reference = batch.fixed[number]

        lengths = list(map(len, sampled_logprobs))
        weights = [
            token_weight(self.args, length, batch.total_completions, batch.total_tokens)
            if self._has_gradient(batch, i)
            else 0.0
            for i, length in zip(members, lengths, strict=True)
        ]
        columns = np.array([lengths, [batch.scored[i].advantage for i in members], weights])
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
        pairs = zip(lengths, episodes, strict=True)
        staleness = np.concatenate([np.arange(n) < episode.stale_tokens for n, episode in pairs])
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
    def _reference_logprobs(self, batch: Batch, stages: list[Stage]) -> dict[int, Tensor]:
        if not self.reference or not stages or batch.fixed:
            return {}

        def score(number: int, members: list[int]) -> Tensor:
            return self.scorer(self._samples(batch, members), self.sampling).logprobs

        self.scorer.eval()
        with swapped(self.weights, self.reference):
            return dict(enumerate(self._each_pass(stages, score)))

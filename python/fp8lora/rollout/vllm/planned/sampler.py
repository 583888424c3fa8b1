"""From logits to a token and its log-prob, by the trainer's own cut and softmax.

vLLM's top-k and top-p break ties among equal logits in a way that changes with the size of the
batch, and its sampling takes several slow passes over the vocabulary where this takes one.

A token depends only on its logits, its request's seed and its position. So drafts are verified by
drawing at each of their positions as always, and keeping tokens while they equal the drafts.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from fp8lora.ops.elementwise.draw import draw
from fp8lora.ops.elementwise.fused_reference import capped
from fp8lora.ops.transfer import to_device
from fp8lora.rollout.distribution import kept_logits, truncates
from fp8lora.rollout.drafting.chain import verify
from fp8lora.rollout.protocol import Sampling
from fp8lora.rollout.vllm.engine.stream import OWN_REQUEST
from fp8lora.runtime.scoring.logits import Head


class Sampler:
    """Wraps vLLM's, which keeps the seeds, and serves any request that is not from our stream."""

    enable_adaptive_verification = False  # vLLM's warm-up asks it of a verifier

    def __init__(self, stock: Any, stock_verifier: Any, after_head: Head) -> None:
        self._stock, self._stock_verifier, self._after_head = stock, stock_verifier, after_head
        self._distributions: dict[int, Sampling | None] = {}  # by a request's slot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def add_request(self, slot: int, parameters: Any) -> None:
        self._stock.add_request(slot, parameters)
        self._distributions[slot] = _distribution(parameters, self._after_head.divisor or 1.0)

    def __call__(self, logits: Tensor, batch: Any, draft_logits: None = None) -> Any:
        has_drafts = batch.num_draft_tokens > 0
        samplings = list(map(self._distributions.get, batch.idx_mapping_np.tolist()))
        if not all(samplings):
            stock = self._stock_verifier if has_drafts else self._stock
            return stock(self._after_head.in_fp32(logits), batch)
        if has_drafts:
            rows = np.diff(batch.cu_num_logits_np).tolist()
            samplings = [own for own, n in zip(samplings, rows, strict=True) for _ in range(n)]
        seeds = self._stock.sampling_states.seeds.gpu[batch.expanded_idx_mapping]
        positions = batch.positions[batch.logits_indices]
        tokens, logprobs = _sample_each(samplings, self._after_head.cap, logits, seeds, positions)
        scores = LogprobsTensors(tokens[:, None], logprobs[:, None], torch.ones_like(tokens))
        if has_drafts:
            inputs = batch.input_ids[batch.logits_indices]
            drawn, kept = verify(tokens, inputs, batch.cu_num_logits, max(rows))
            scores = scores._replace(cu_num_generated_tokens=batch.cu_num_logits_np.tolist())
        else:
            drawn, kept = tokens[:, None], batch.seq_lens.new_ones(batch.num_reqs)
        # A request whose prompt is not through yet has sampled nothing.
        prompt_lengths = self._stock.req_states.prefill_len.gpu
        counts = input_batch.get_num_sampled_and_rejected(
            kept, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prompt_lengths
        )
        return SamplerOutput(drawn, scores, None, *counts)


class ModelState(DefaultModelState):
    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        """Skips vLLM's, which would spend a minute compiling a top-p that we do not use."""
        return isinstance(sampler, Sampler)

    def custom_sampler(self, sampler: Any) -> tuple[Sampler, Sampler | None] | None:
        weights, drafting = self.model.weights, self.vllm_config.speculative_config
        if drafting is not None and weights.drafter is None:
            return None
        weights.has_own_sampler = True
        stock_verifier = drafting and RejectionSampler(sampler, drafting, self.device)
        own = Sampler(sampler, stock_verifier, weights.after_head)
        return own, own if drafting else None


def _distribution(given: Any, divisor: float) -> Sampling | None:
    """The model's own divisor counts as a temperature, as it does in the trainer."""
    if given.extra_args != OWN_REQUEST:
        return None
    return _shared(
        Sampling(
            1, given.temperature * divisor, given.top_p, max(0, given.top_k), min_p=given.min_p
        )
    )


@functools.lru_cache
def _shared(sampling: Sampling) -> Sampling:
    """One object for equal settings, so that each step compares them by address."""
    return sampling


def _sample_each(samplings: list[Any], cap: float, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    if samplings.count(samplings[0]) == len(samplings):
        return _sample(samplings[0], cap, *inputs)
    tokens = torch.empty_like(inputs[-1])
    logprobs = torch.empty_like(tokens, dtype=torch.float32)
    for sampling in set(samplings):
        rows = to_device([i for i, own in enumerate(samplings) if own == sampling], tokens.device)
        tokens[rows], logprobs[rows] = _sample(sampling, cap, *(x[rows] for x in inputs))
    return tokens, logprobs


def _sample(
    sampling: Sampling, cap: float, logits: Tensor, *randomness: Tensor
) -> tuple[Tensor, Tensor]:
    if sampling.temperature == 0:
        return logits.argmax(-1), logits.new_zeros(len(logits), dtype=torch.float32)
    if truncates(sampling):
        is_cut = kept_logits(capped(logits, cap), sampling).isneginf()
        logits = logits.masked_fill(is_cut, -torch.inf)
    seeds, positions = randomness
    return draw(logits, seeds, positions, sampling.temperature, cap)

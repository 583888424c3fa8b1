"""From logits to a token and its log-prob, by the trainer's own cut and softmax.

vLLM's top-k and top-p break ties among equal logits in a way that changes with the size of the
batch, and its sampling takes several slow passes over the vocabulary where this takes one.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from fp8lora.ops.elementwise.draw import draw
from fp8lora.ops.transfer import to_device
from fp8lora.rollout.distribution import kept_logits, truncates
from fp8lora.rollout.protocol import Sampling
from fp8lora.rollout.vllm.engine.stream import OWN_REQUEST


class Sampler:
    """Wraps vLLM's, which keeps the seeds, and serves any request that is not from our stream."""

    def __init__(self, stock: Any, logit_divisor: float) -> None:
        self._stock, self._divisor = stock, logit_divisor
        self._distributions: dict[int, Sampling | None] = {}  # by a request's slot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def add_request(self, slot: int, parameters: Any) -> None:
        self._stock.add_request(slot, parameters)
        self._distributions[slot] = _distribution(parameters, self._divisor)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        samplings = list(map(self._distributions.get, batch.idx_mapping_np.tolist()))
        if not all(samplings):
            # In fp32, or it would round after the temperature.
            return self._stock(logits.float() / self._divisor, batch)
        seeds = self._stock.sampling_states.seeds.gpu[batch.idx_mapping]
        tokens, logprobs = _sample_each(
            samplings, logits, seeds, batch.positions[batch.logits_indices]
        )
        ones = batch.seq_lens.new_ones(batch.num_reqs)
        scores = LogprobsTensors(tokens[:, None], logprobs[:, None], torch.ones_like(tokens))
        # A request whose prompt is not through yet has sampled nothing.
        prompt_lengths = self._stock.req_states.prefill_len.gpu
        counts = input_batch.get_num_sampled_and_rejected(
            ones, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prompt_lengths
        )
        return SamplerOutput(tokens[:, None], scores, None, *counts)


class ModelState(DefaultModelState):
    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        """Skips vLLM's, which would spend a minute compiling a top-p that we do not use."""
        return isinstance(sampler, Sampler)

    def custom_sampler(self, sampler: Any) -> tuple[Sampler, None] | None:
        weights = self.model.weights
        if self.vllm_config.speculative_config is not None or weights.after_head.cap:
            return None
        weights.has_own_sampler = True
        return Sampler(sampler, weights.after_head.divisor), None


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


def _sample_each(samplings: list[Any], *inputs: Tensor) -> tuple[Tensor, Tensor]:
    if samplings.count(samplings[0]) == len(samplings):
        return _sample(samplings[0], *inputs)
    tokens = torch.empty_like(inputs[-1])
    logprobs = torch.empty_like(tokens, dtype=torch.float32)
    for sampling in set(samplings):
        rows = to_device([i for i, own in enumerate(samplings) if own == sampling], tokens.device)
        tokens[rows], logprobs[rows] = _sample(sampling, *(tensor[rows] for tensor in inputs))
    return tokens, logprobs


def _sample(sampling: Sampling, logits: Tensor, *randomness: Tensor) -> tuple[Tensor, Tensor]:
    if sampling.temperature == 0:
        return logits.argmax(-1), logits.new_zeros(len(logits), dtype=torch.float32)
    if truncates(sampling):
        logits = logits.masked_fill(kept_logits(logits, sampling).isneginf(), -torch.inf)
    seeds, positions = randomness
    return draw(logits, seeds, positions, sampling.temperature)

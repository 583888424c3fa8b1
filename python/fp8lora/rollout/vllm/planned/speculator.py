"""Our drafter as one of vLLM's speculative methods. `sampler.py` verifies its drafts."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    register_speculative_method,
)

from fp8lora.rollout.drafting.chain import Chain, Requests, Tokens
from fp8lora.rollout.drafting.pace import DRAFTS, OVERSHOOT, largest_batch
from fp8lora.rollout.vllm.engine.plugin import NAME, layer_name, shared_weights
from fp8lora.rollout.vllm.planned.model import pages_of
from fp8lora.rollout.vllm.planned.weights import PlannedWeights

# vLLM's own, and those whose rows with drafts just fill a GEMM's tile.
_GRAPHED_BATCHES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16), 6, 12, 20]


def drafting_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """What changes among an engine's `arguments`.

    vLLM captures a number of drafts up to the largest batch that its schedule gives that number.
    So each smaller number gets a further place, which no request fills. `Pace` takes over after it.
    """
    sequences, schedule, last = arguments["max_num_seqs"], [], 0
    for spare, drafts in enumerate(reversed(DRAFTS)):
        end = spare + (min(sequences, largest_batch(drafts)) if drafts else sequences)
        schedule.append((last + 1, end, drafts))
        last = end
    graphs = arguments.get("compilation_config")
    if isinstance(graphs, dict) and not any("capture" in name for name in graphs):
        sizes = sorted({min(size, sequences) for size in _GRAPHED_BATCHES})
        graphs = graphs | {"decode_cudagraph_capture_request_sizes": sizes}
    return {
        "speculative_config": {
            "method": NAME,
            "num_speculative_tokens": max(DRAFTS),
            "num_speculative_tokens_per_batch_size": schedule,
        },
        # At its limit vLLM cuts a sequence's drafts short, and that whole step has no graph.
        "max_model_len": arguments["max_model_len"] + OVERSHOOT,
        "max_num_seqs": last,
        "max_num_active_seqs": sequences,
        "max_num_batched_tokens": max(
            arguments["max_num_batched_tokens"], *(end * (1 + n) for _, end, n in schedule)
        ),
        "compilation_config": graphs,
    }


class Speculator(BaseSpeculator):
    """One graph makes all of a step's drafts. vLLM's "query length" is one more than those."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        weights = shared_weights()
        assert isinstance(weights, PlannedWeights)
        self._config, self._device, self._weights = vllm_config, device, weights
        self._layer = layer_name(len(weights.attentions) - 1)
        self._rows = vllm_config.scheduler_config.max_num_seqs
        self._drafts = torch.zeros(self._rows, max(DRAFTS), dtype=torch.int64, device=device)

    @cached_property
    def _chain(self) -> Chain:
        """It needs the cache, which vLLM makes later."""
        layer = self._config.compilation_config.static_forward_context[self._layer]
        assert self._weights.drafter is not None
        longest = self._config.model_config.max_model_len
        return Chain(self._weights.drafter, pages_of(layer, None), self._rows, longest)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        self.__dict__.pop("_chain", None)  # An earlier cache may have been only a trial.
        is_whole = cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        mode = CUDAGraphMode.FULL_DECODE_ONLY if is_whole else CUDAGraphMode.NONE
        sizes = [2**power for power in range(1 + self._rows.bit_length())]
        batches = {1 + drafts: largest_batch(drafts) for drafts in DRAFTS}
        self._graphs = CudaGraphManager(
            self._config, self._device, mode, batches, decode_request_sizes=sizes
        )

    def capture(self) -> None:
        if self._weights.has_own_sampler:
            chain, drafts = self._chain, self._drafts

            def write(graph: Any, mode: CUDAGraphMode) -> None:
                chain.write(drafts[: graph.num_reqs, : graph.uniform_token_count - 1])

            self._graphs.capture(lambda graph: partial(write, graph))

    def propose(
        self,
        input_batch: Any,
        attn_metadata: dict[str, Any],
        slot_mappings: Any,
        last_hidden_states: Tensor,  # the drafter's features: see `PlannedModel`
        aux_hidden_states: None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *,
        num_speculative_tokens: int,
        dummy_run: bool = False,
        **unused: Any,
    ) -> Tensor:
        count, depth = input_batch.num_reqs, num_speculative_tokens
        drafts = self._drafts[:count]
        if dummy_run:
            return drafts
        if not self._weights.has_own_sampler:  # Only vLLM's warm-up asks.
            return drafts.zero_()
        step = Tokens(last_hidden_states, input_batch.positions, slot_mappings[self._layer])
        last = input_batch.query_start_loc[1 : count + 1] - 1 - num_rejected
        self._chain.start(step, last, last_sampled[:, 0], input_batch.idx_mapping)
        if depth:
            page_table = attn_metadata[self._layer].block_table_tensor
            self._chain.aim(Requests(seeds, temperature), input_batch.idx_mapping, page_table)
        graph = self._graphs.dispatch(count, count * (1 + depth), 1 + depth, num_active_loras=0)
        if graph.cg_mode == CUDAGraphMode.FULL:
            self._graphs.run_fullgraph(graph)
        else:
            self._chain.write(drafts[:, :depth])
        return drafts


class Config(SpeculatorConfig):
    speculator_class = f"{__name__}.Speculator"


register_speculative_method(NAME, Config)

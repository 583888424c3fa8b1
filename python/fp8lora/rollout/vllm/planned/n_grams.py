"""Looks up a step's n-grams before it runs, since a CUDA graph cannot read tables in host memory.

The tokens are the runner's own record of each request, so forks and preemption need no care.
"""

from typing import Any

import torch

from fp8lora.ops.attention.paged import owners


class LooksUpNGrams:
    """Mixed into the state of a `HybridModel`."""

    model: Any

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        batch, known = input_batch, req_states.all_token_ids.gpu
        for index, own in self.model.weights.n_grams.items():
            sequences, _ = owners(batch.query_start_loc[: batch.num_reqs], batch.num_tokens)
            back = torch.arange(own.table.ngram_size, device=sequences.device)
            places = batch.positions[: batch.num_tokens, None] - back
            history = known[batch.idx_mapping[sequences, None], places.clamp(min=0)]
            looked_up = own.look_up(history.where(places >= 0, -1))
            self.model.looked_up[index][: batch.num_tokens] = looked_up
        return super().prepare_inputs(input_batch, req_states)  # type: ignore[misc]

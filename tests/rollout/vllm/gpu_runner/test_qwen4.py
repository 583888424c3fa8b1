"""Qwen4 on plans, on either side of its indexer's budget."""

from contextlib import closing

import pytest
from test_hybrids import assert_exact, policy

import fp8lora
from fp8lora.rollout import Sampling

BUDGET = 16
QWEN4 = {"hc_lowrank": 32, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
QWEN4 |= {"indexer_budget": BUDGET, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25}


@pytest.mark.parametrize(("length", "heads"), [(BUDGET + 3, 2), (BUDGET + 4, 3)])
def test_the_indexer_has_a_head_in_the_pages_only_if_it_can_be_needed(lab, length, heads):
    model, prompts = policy(lab, "qwen4_text", **QWEN4), [lab.prompt(length - 4)]
    with closing(lab.start(model, max_model_len=length)) as rollout:
        assert rollout.exact and fp8lora.explain(model).exact
        assert rollout.llm.apply_model(lambda m: m.caches[1].num_kv_heads) == [heads]
        assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(4), seed=0))

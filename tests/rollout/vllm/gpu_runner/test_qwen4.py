"""Qwen4 on plans. Its n-grams and its indexer's keys outlast whatever vLLM does to a hybrid."""

from contextlib import closing

import pytest
import test_hybrids as hybrids
import torch

import fp8lora
from fp8lora.guards.device import host_tables
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm import CannotServe

BUDGET, END = 16, 7
QWEN4 = {"hc_lowrank": 32, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
QWEN4 |= {"indexer_budget": BUDGET, "indexer_compress_ratio": 4, "partial_rotary_factor": 0.25}
N_GRAMS = {"ple_layer_ids": [1, 3], "ngram_vocab_size_base": 100, "eos_token_id": END}


def with_n_grams(lab):
    model = hybrids.policy(lab, "qwen4_moe_text", **QWEN4 | N_GRAMS | hybrids.EXPERTS)
    for name, taps in model.named_parameters():
        if name.endswith("ple.conv1d.weight"):  # They start at zero, and so read nothing.
            torch.nn.init.normal_(taps)
    for table in host_tables(model.get_base_model()):
        table.cpu()
    return model


@pytest.fixture(scope="class")
def started(lab):
    with closing(lab.start(model := with_n_grams(lab), max_num_seqs=12)) as rollout:
        yield model, rollout


class TestOneEngine(hybrids.TestOneEngine):
    def test_an_end_cuts_the_n_grams(self, started):
        model, rollout = started
        prompts = [[END], [20, END], [20, 21, END, 22]]
        hybrids.assert_exact(model, prompts, rollout.generate(prompts, 1, Sampling(3), seed=0))


def test_short_steps_and_preemption(lab):
    hybrids.test_short_steps_and_preemption(lab, with_n_grams)


def test_grpo_steps_have_a_nil_gap(lab, tmp_path):
    hybrids.test_grpo_steps_have_a_nil_gap(lab, tmp_path, with_n_grams)


@pytest.mark.parametrize(("length", "heads"), [(BUDGET + 3, 2), (BUDGET + 4, 3)])
def test_the_indexer_has_a_head_in_the_pages_only_if_it_is_needed(lab, length, heads, caplog):
    model, prompts = hybrids.policy(lab, "qwen4_text", **QWEN4), [lab.prompt(length - 4)]
    with closing(lab.start(model, max_model_len=length, speculation="auto")) as rollout:
        assert rollout.exact and fp8lora.explain(model).exact
        assert rollout.drafter is None and "one residual stream" in caplog.text
        assert rollout.llm.apply_model(lambda m: m.caches[1].num_kv_heads) == [heads]
        hybrids.assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(4), seed=0))


def test_vllms_own_drafts_are_refused_with_n_grams(lab):
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    with pytest.raises(CannotServe, match="speculative_config"):
        lab.start(with_n_grams(lab), speculative_config=drafts)

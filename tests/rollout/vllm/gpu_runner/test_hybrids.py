"""Models with delta nets, on plans: however vLLM cuts, forks or preempts them, the gap is nil."""

from contextlib import closing, contextmanager
from unittest import mock

import pytest
import torch
from guesses import guessing, play

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm.engine.limits import EXACT_GAP
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer

# A state takes as much as 75 tokens' keys and values, so these sequences outgrow a page.
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRID |= {"num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 128}
HYBRID |= {"num_attention_heads": 2, "head_dim": 256}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 128}


def policy(lab, family="qwen3_5_text", **config):
    base = lab.base(family, **HYBRID | config)
    for name, parameter in base.named_parameters():
        if name.endswith("A_log"):  # Slow to forget, so a state that leaks or goes missing shows.
            parameter.data.fill_(-4)
    model = lab.policy(fp8lora.quantize_model(base))
    lab.update(model, seed=0)
    return model


def assert_exact(model, prompts, completions):
    copies = len(completions) // len(prompts)
    samples = [
        Sample(prompts[i // copies], own.token_ids, i // copies)
        for i, own in enumerate(completions)
    ]
    scorer = Scorer(model.get_base_model())
    with scorer.scoring(), torch.no_grad():
        trained = scorer(samples).logprobs.cpu()
    sampled = torch.tensor([value for own in completions for value in own.logprobs])
    assert (trained - sampled).abs().max() < EXACT_GAP


@contextmanager
def prefills(rollout):
    """How many tokens each step takes."""
    scheduler = rollout.llm.llm_engine.engine_core.engine_core.scheduler
    counts, stock = [], scheduler.schedule

    def count(*arguments):
        step = stock(*arguments)
        counts.extend(filter(None, [step.total_num_scheduled_tokens]))
        return step

    with mock.patch.object(scheduler, "schedule", count):
        yield counts


@pytest.fixture(scope="class")
def started(lab):
    with closing(lab.start(model := policy(lab), max_num_seqs=12)) as rollout:
        yield model, rollout


class TestOneEngine:
    def test_it_runs_on_plans_and_is_exact(self, started):
        model, rollout = started
        assert rollout.llm.apply_model(lambda m: type(m).__name__) == ["HybridModel"]
        assert rollout.exact and fp8lora.explain(model).exact

    def test_a_group_computes_its_prompt_once(self, lab, started):
        model, rollout = started
        prompts = [lab.prompt(length) for length in (70, 71, 131)]
        with prefills(rollout) as counts:
            completions = rollout.generate(prompts, 4, Sampling(3), seed=0)
        assert_exact(model, prompts, completions)
        assert len(counts) <= 6  # The groups do not wait for each other.
        assert sum(counts) <= (64 + 64 + 128) + 4 * (6 + 7 + 3) + 12 * 2

    def test_decoding_crosses_chunks_and_pages(self, lab, started):
        model, rollout = started
        page = rollout.llm.llm_engine.vllm_config.cache_config.block_size
        prompts = [lab.prompt(length) for length in (1, 14, page - 3, page, page + 1)]
        assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(6), seed=0))

    def test_a_next_turn_goes_on_from_the_last_prompt(self, lab, started):
        model, rollout = started
        [first] = rollout.generate([prompt := lab.prompt(90)], 1, Sampling(4), seed=0)
        prompts = [prompt + first.token_ids + lab.prompt(9)]
        with prefills(rollout) as counts:
            completions = rollout.generate(prompts, 1, Sampling(2), seed=0)
        assert_exact(model, prompts, completions)
        assert sum(counts) <= len(prompts[0]) - 80 + 1

    def test_an_update_leaves_no_old_state_behind(self, lab, started):
        model, rollout = started
        rollout.generate(prompts := [lab.prompt(40)], 2, Sampling(1), seed=0)
        lab.update(model, seed=1)
        rollout.release()
        rollout.publish()
        assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(2), seed=0))


def test_short_steps_and_preemption(lab, policy=policy):
    model = policy(lab)
    crowded = {"num_gpu_blocks_override": 13, "max_num_batched_tokens": 50, "max_model_len": 200}
    with closing(lab.start(model, **crowded)) as rollout:
        page = rollout.llm.llm_engine.vllm_config.cache_config.block_size
        scheduler = rollout.llm.llm_engine.engine_core.engine_core.scheduler
        prompts = [lab.prompt(page - short) for short in (3, 4, 5)]
        with mock.patch.object(
            scheduler, "_preempt_request", wraps=scheduler._preempt_request
        ) as spy:
            completions = rollout.generate(prompts, 1, Sampling(12), seed=0)
    assert spy.called
    assert_exact(model, prompts, completions)


def test_sequences_that_the_cache_cannot_hold_wait(lab, caplog):
    model, prompts = policy(lab), [lab.prompt(2)]
    with closing(lab.start(model, max_num_seqs=64, kv_cache_memory_bytes=2**22)) as rollout:
        config = rollout.llm.llm_engine.vllm_config
        assert config.scheduler_config.max_num_seqs < config.cache_config.num_gpu_blocks < 64
        assert "so 64 run in waves" in caplog.text
        assert_exact(model, prompts, rollout.generate(prompts, 12, Sampling(1), seed=0))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_with_experts(lab, family):
    model, prompts = policy(lab, family, **EXPERTS), [lab.prompt(30)]
    with closing(lab.start(model)) as rollout:
        assert rollout.exact
        assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(4), seed=0))


def test_grpo_steps_have_a_nil_gap(lab, tmp_path, policy=policy):
    def reward(completion_ids):
        return [float(sum(ids)) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 3}
    config = GRPOConfig(tmp_path, max_steps=2, learning_rate=1e-2, disable_tqdm=True, **sizes)
    config.gradient_checkpointing = lab.device == "cuda"  # A replay would not sum in fp64.
    rows = [{"prompt": lab.prompt(31)}] * 2
    with closing(GRPOTrainer(policy(lab), reward, config, rows)) as trainer:
        history = trainer.train()
    assert all(step["logprob_gap"] < EXACT_GAP < step["grad_norm"] for step in history)


def test_drafts_are_taken_back_across_chunks_and_pages(lab):
    model = policy(lab)
    with closing(lab.start(model, speculation="auto")) as rollout:
        page = rollout.llm.llm_engine.vllm_config.cache_config.block_size
        requests = [(lab.prompt(length), Sampling(12)) for length in (9, page - 7, page - 4)]
        expected = play(rollout, requests)  # A new drafter is nearly always wrong.
        assert_exact(model, [prompt for prompt, _ in requests], expected)
        rollout.pace.take_counts()
        with guessing(requests, expected, 0.8):
            assert play(rollout, requests) == expected
        tokens, steps = rollout.pace.take_counts()
        assert tokens > 1.3 * steps

        # A next turn goes on from a page that was copied while it still held drafts.
        prompts = [requests[2][0] + expected[2].token_ids]
        with prefills(rollout) as counts:
            completions = rollout.generate(prompts, 1, Sampling(1), seed=0)
        assert_exact(model, prompts, completions)
        assert sum(counts) == len(prompts[0]) - page


def test_with_an_fp8_cache(lab):
    round_keys_and_values((model := policy(lab)).get_base_model())
    with closing(lab.start(model, speculation="auto")) as rollout:
        page = rollout.llm.llm_engine.vllm_config.cache_config.block_size
        assert rollout.exact and page > 2 * 70  # A state takes the room of twice the tokens.
        prompts = [lab.prompt(length) for length in (21, page - 3)]
        assert_exact(model, prompts, rollout.generate(prompts, 2, Sampling(6), seed=0))

"""Qwen3 with row scaling, under an adapter with every option that changes its arithmetic.

Its head has an adapter too, so it runs in vLLM's own model class.
"""

import gc
import math
import os
import random

import numpy
import psutil
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import fp8lora
from fp8lora.rollout import Sampling


def process_state():
    generators = [torch.get_rng_state()]
    if torch.cuda.is_available():
        generators.append(torch.cuda.get_rng_state())
    return {
        "torch": [state.tolist() for state in generators],
        "python": random.getstate(),
        "numpy": numpy.random.get_state()[1].tolist(),
        "environment": {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")},
        "cudnn attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "dtype": torch.get_default_dtype(),
        "set_num_threads": torch.set_num_threads,
        "threads": torch.get_num_threads(),
    }


@pytest.fixture(scope="module")
def model(lab):
    projections = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return lab.policy(
        fp8lora.quantize_model(lab.base("qwen3"), "row", activations="bf16"),
        target_modules=[*projections, "lm_head"],
        r=24,
        lora_alpha=16,
        use_rslora=True,
        rank_pattern={"k_proj": 1, "up_proj": 256, "layers.1.mlp.down_proj": 1},
        alpha_pattern={"v_proj": 64, "gate_proj": 2},
    )


@pytest.fixture(scope="module")
def started(lab, model):
    torch.set_float32_matmul_precision("high")
    before = process_state()
    rollout = lab.start(model, max_lora_rank=256)
    rollout.generate([lab.prompt(5)], 2, Sampling(4), seed=0)
    after = process_state()
    torch.set_float32_matmul_precision("highest")
    yield rollout, before, after
    rollout.close()


@pytest.fixture
def rollout(lab, model, started):
    lab.update(model, seed=0)
    started[0].publish()
    return started[0]


def test_starting_and_sampling_leave_the_process_as_it_was(started):
    _, before, after = started
    for name in before:
        assert before[name] == after[name], name


def test_one_copy_of_the_weights(lab, model, rollout):
    lab.assert_shares_weights(model, rollout)


def test_qkv_and_gate_up_are_one_matmul_each(rollout):
    [layer] = rollout.llm.apply_model(lambda model: model.model.layers[0])
    assert len(layer.self_attn.qkv_proj.projection.parts) == 1
    assert len(layer.mlp.gate_up_proj.projection.parts) == 1


def test_sampler_and_trainer_agree(lab, model, rollout):
    lab.assert_follows_updates(model, rollout)


def test_a_cached_prompt_follows_the_new_policy(lab, model, rollout):
    prompt, sampling = lab.prompt(260), Sampling(8)
    rollout.generate([prompt], 1, sampling, seed=0)
    [cached] = rollout.llm.generate({"prompt_token_ids": prompt}, use_tqdm=False)
    assert cached.num_cached_tokens == 256

    lab.update(model, seed=1)
    rollout.publish()
    assert lab.gap(model, prompt, rollout.generate([prompt], 4, sampling, seed=0)) < 0.05


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, 0), (1.0, 5), (0.5, 20)])
def test_logprobs_are_of_the_distribution_sampled_from(lab, model, rollout, top_p, top_k):
    prompt = lab.prompt(9)
    warpers = [
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k or 999),
        TopPLogitsWarper(top_p),
    ]
    gaps = []
    for completion in rollout.generate([prompt], 8, Sampling(12, 0.7, top_p, top_k), seed=0):
        logits = lab.logits(model, prompt, completion.token_ids)
        for warper in warpers:
            logits = warper(None, logits)
        expected = logits.log_softmax(-1)[range(12), completion.token_ids]
        gaps.append(torch.tensor(completion.logprobs) - expected)
    gaps = torch.cat(gaps)
    # Rounding can move a token across the cut. Ignoring the cut shifts all by log(0.9) or more.
    assert gaps.isfinite().float().mean() > 0.85
    assert gaps.median().abs() < -math.log(0.9) / 3
    assert gaps.abs().median() < 0.1


def test_greedy_decoding(lab, model, rollout):
    prompt = lab.prompt(9)
    first, second = rollout.generate([prompt], 2, Sampling(8, temperature=0), seed=0)
    logits = lab.logits(model, prompt, first.token_ids)
    assert (logits.amax(-1) - logits[range(8), first.token_ids]).max() < 0.15
    assert len(second.token_ids) == 8


def test_completions_come_in_prompt_order_beyond_max_num_seqs(lab, model, rollout):
    prompts = [lab.prompt(length) for length in (30, 1, 17, 4)]
    completions = rollout.generate(prompts, 3, Sampling(6), seed=0)
    assert len(completions) == 12
    for index, prompt in enumerate(prompts):
        assert lab.gap(model, prompt, completions[3 * index : 3 * index + 3]) < 0.06
    assert rollout.generate([], 3, Sampling(6), seed=0) == []


def test_the_seed_decides_and_no_two_samples_share_it(lab, rollout):
    def sample(seed):
        completions = rollout.generate([lab.prompt(5)] * 2, 3, Sampling(8), seed)
        return [tuple(completion.token_ids) for completion in completions]

    assert sample(0) == sample(0)
    assert len({*sample(0), *sample(1)}) == 12


def test_any_stop_token_ends_a_completion_and_is_included(lab, rollout):
    stops = tuple(range(0, lab.vocab_size, 10))
    completions = rollout.generate([lab.prompt(5)], 24, Sampling(8, stop_token_ids=stops), seed=0)
    assert {completion.truncated for completion in completions} == {True, False}
    for completion in completions:
        *body, last = completion.token_ids
        assert not set(body) & set(stops)
        assert completion.truncated == (last not in stops)
        assert len(completion.logprobs) == len(completion.token_ids)
        assert len(completion.token_ids) == 8 or not completion.truncated


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "prompt 1 is empty"),
        ([1] * 317, "prompt 1 has 317 tokens.*max_model_len=320"),
        ([1, 300], "token id 300"),
        ([-100, 1], "token id -100"),
    ],
)
def test_bad_prompts_are_refused(rollout, prompt, message):
    with pytest.raises(ValueError, match=message):
        rollout.generate([[1], prompt], 1, Sampling(4), seed=0)


def test_an_interrupted_call_leaves_nothing_behind(lab, rollout, monkeypatch):
    engine, steps = rollout.llm.llm_engine, iter(range(3))
    step = engine.step

    def interrupted_step():
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return step()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "step", interrupted_step)
        rollout.generate([lab.prompt(5)], 4, Sampling(30), seed=0)
    rollout.publish()
    assert len(rollout.generate([lab.prompt(5)], 1, Sampling(4), seed=0)) == 1


def test_a_change_of_active_adapters_is_refused(model, rollout):
    with model.disable_adapter(), pytest.raises(RuntimeError, match="active adapters changed"):
        rollout.publish()


def test_release_returns_the_kv_cache_to_the_device(lab, rollout):
    if lab.device != "cuda":
        pytest.skip("vLLM's CPU build cannot release its KV cache")
    rollout.release()
    rollout.release()
    assert rollout.llm.llm_engine.is_sleeping()
    from vllm.device_allocator.cumem import CuMemAllocator

    segments = CuMemAllocator.get_instance().pointer_to_data.values()
    assert segments and all(segment.is_asleep for segment in segments)
    assert all(segment.cpu_backup_tensor is None for segment in segments)


def test_200_updates_keep_the_weights_and_the_memory(lab, model, rollout):
    def base_bytes():
        tensors = [p for name, p in model.named_parameters() if "lora_" not in name]
        parts = [t for p in tensors for t in ([p.qdata, p.scale] if hasattr(p, "qdata") else [p])]
        return torch.cat([part.detach().flatten().view(torch.uint8).cpu() for part in parts])

    def memory():
        gc.collect()
        on_gpu = lab.device == "cuda"
        return torch.cuda.memory_allocated() if on_gpu else psutil.Process().memory_info().rss

    prompt = lab.prompt(5)
    first = rollout.generate([prompt], 2, Sampling(2), seed=0)
    weights, used = base_bytes(), []
    for step in range(1, 201):
        rollout.release()
        lab.update(model, seed=step % 200)  # the last update returns to the first policy
        rollout.publish()
        last = rollout.generate([prompt], 2, Sampling(2), seed=0)
        if step in (50, 200):
            used.append(memory())
    assert last == first
    assert torch.equal(base_bytes(), weights)
    assert used[1] - used[0] < 2**20 * (1 if lab.device == "cuda" else 32)

"""vLLM hands out pages of half the size, and our attention lays them out."""

import pytest

import fp8lora
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm import CannotServe

WINDOW = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}


def policy(lab, kind, **changes):
    base = fp8lora.quantize_model(lab.base(kind, **changes), activations="bf16")
    round_keys_and_values(base)
    model = lab.policy(base)
    lab.update(model, seed=0)
    return model


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("olmo3", WINDOW)])
def test_it_samples_the_trainers_policy_from_half_the_bytes(lab, kind, changes):
    model, prompt = policy(lab, kind, head_dim=128, **changes), lab.prompt(290)
    rollout = lab.start(model, max_num_batched_tokens=100)
    try:
        completions = rollout.generate([prompt], 3, Sampling(20), seed=0)
        # No view of the cache may outlive the engine, whose allocator alone can free it.
        assert rollout.llm.apply_model(lambda own: own.caches[0].kv_cache[0, 0, 0].nbytes) == [264]
        assert rollout.exact == (lab.device == "cuda")
    finally:
        rollout.close()
    assert lab.gap(model, prompt, completions) < 0.05


def test_a_class_that_would_not_round_is_refused(lab):
    model = policy(lab, "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(CannotServe, match="would not round as kv_cache='fp8' does"):
        lab.start(model)

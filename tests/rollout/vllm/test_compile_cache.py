"""vLLM reuses a compiled graph without checking it, so the cache's key must tell models apart."""

import pytest

import fp8lora
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.rollout.vllm.planned.exactness import why_not_planned


def policy(lab, scaling="row", block_size=(128, 128), **lora):
    base = lab.base(num_hidden_layers=1)
    fp8lora.quantize_model(base, scaling, block_size=block_size, activations="bf16")
    return lab.policy(base, **lora)


def test_the_key_follows_what_a_graph_bakes_in(lab):
    def key(model, activations="bf16"):
        with isolated(model.device):
            from fp8lora.rollout.vllm.engine import settings
            from fp8lora.rollout.vllm.mirror import architecture

            weights = architecture.share(model, activations)
        config = settings.sampler_config(model.get_base_model(), weights)
        return settings.fingerprint(config, weights)

    keys = [
        key(policy(lab)),
        key(policy(lab), activations="fp8"),
        key(policy(lab, r=16)),
        key(policy(lab, target_modules=["q_proj"])),
        key(policy(lab, "block")),
        key(policy(lab, "block", (64, 128))),
    ]
    assert len(set(keys)) == len(keys)
    assert key(policy(lab, lora_alpha=3)) == keys[0]  # scaling is data, not code


def test_a_graph_is_reused_for_the_same_layout_only(lab, tmp_path, monkeypatch):
    targets = ["q_proj", "down_proj", "lm_head"]
    models = [policy(lab, r=rank, target_modules=targets) for rank in (8, 16, 8)]
    assert why_not_planned(models[0].get_base_model())  # Only vLLM's own class is compiled.
    if lab.device != "cuda":
        pytest.skip("vLLM's CPU build runs uncompiled here")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    reused = []
    for model in models:
        rollout = lab.start(model)
        lab.assert_follows_updates(model, rollout)
        reused += rollout.llm.apply_model(lambda m: m.model.was_aot_compile_fn_loaded_from_disk)
        rollout.close()
    assert reused == [False, False, True]

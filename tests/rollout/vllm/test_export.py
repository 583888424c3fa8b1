"""Stock vLLM, with none of our extensions, loads the checkpoints that we write."""

import pytest

import fp8lora
from fp8lora.checkpoint import quantize_checkpoint

# vLLM quantizes activations, and a merge to FP8 rounds the weights a second time.
NOISE = 0.25
RAGGED = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("format", "scaling", "activations"),
    [
        ("bf16", "row", "bf16"),
        pytest.param("fp8", "row", "fp8", marks=pytest.mark.gpu),
        pytest.param("fp8", "row", "bf16", marks=pytest.mark.gpu),
        pytest.param("fp8", "block", "bf16", marks=pytest.mark.gpu),
    ],
)
def test_a_merged_model_samples_the_trained_policy(lab, tmp_path, format, scaling, activations):
    if (format, scaling, activations) == ("fp8", "row", "bf16"):
        pytest.importorskip("humming", reason="vLLM's weight-only kernels are a package apart")
    model = lab.policy(fp8lora.quantize_model(lab.base(), scaling, activations=activations))
    lab.update(model, seed=0)
    fp8lora.save_merged(model, tmp_path / "merged", format)
    prompt = lab.prompt(11)
    completions = lab.sample_with_stock_vllm(tmp_path / "merged", prompt)
    assert lab.gap(model, prompt, completions) < NOISE
    with model.disable_adapter():
        assert lab.gap(model, prompt, completions) > 1.5 * NOISE


@pytest.mark.parametrize(
    ("kind", "format", "scaling"),
    [
        ("qwen3_moe", "bf16", "row"),
        ("granitemoe", "bf16", "row"),
        pytest.param("qwen3_moe", "fp8", "row", marks=pytest.mark.gpu),
        pytest.param("qwen3_moe", "fp8", "block", marks=pytest.mark.gpu),
    ],
)
def test_merged_experts_sample_the_trained_policy(lab, tmp_path, kind, format, scaling):
    base = fp8lora.quantize_model(
        lab.base(kind, **EXPERTS), scaling, activations="bf16" if format == "bf16" else "fp8"
    )
    model = lab.policy(base, target_modules=[], target_parameters=STACKS)
    lab.update(model, seed=0)
    fp8lora.save_merged(model, tmp_path / "merged", format)
    prompt = lab.prompt(11)
    completions = lab.sample_with_stock_vllm(tmp_path / "merged", prompt)
    gap = lab.gap(model, prompt, completions)
    with model.disable_adapter():
        assert gap < lab.gap(model, prompt, completions) / 2


@pytest.mark.gpu
def test_its_own_lora_serves_an_adapter_on_experts(lab, tmp_path):
    from vllm.lora.request import LoRARequest

    lab.base("qwen3_moe", **EXPERTS).save_pretrained(tmp_path / "base")
    base = fp8lora.from_pretrained(tmp_path / "base", activations="bf16")
    model = lab.policy(base, target_modules=["q_proj"], target_parameters=STACKS, lora_alpha=16)
    lab.update(model, seed=0)
    for name, weight in model.named_parameters():
        if "q_proj.lora_B" in name:  # or it could hide experts that ignore their adapters
            weight.data.zero_()
    model.save_pretrained(tmp_path / "adapter")
    request = LoRARequest("trained", 1, str(tmp_path / "adapter"), is_3d_lora_weight=True)
    options, prompt = {"enable_lora": True, "enable_mixed_moe_lora_format": True}, lab.prompt(11)
    completions = lab.sample_with_stock_vllm(tmp_path / "base", prompt, request, **options)
    gap = lab.gap(model, prompt, completions)
    with model.disable_adapter():
        assert gap < lab.gap(model, prompt, completions) / 2


@pytest.mark.gpu
def test_a_quantized_checkpoint_with_ragged_blocks(lab, tmp_path):
    base = lab.base("llama", tie_word_embeddings=True, **RAGGED)
    base.save_pretrained(tmp_path / "bf16")
    quantize_checkpoint(tmp_path / "bf16", tmp_path / "fp8", "block")
    prompt = lab.prompt(11)
    assert lab.gap(base, prompt, lab.sample_with_stock_vllm(tmp_path / "fp8", prompt)) < NOISE

"""What is refused before an engine starts. These need no vLLM."""

import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import peft
import pytest
import torch

import fp8lora
from fp8lora.rollout.vllm import VLLMRollout, support, why_unusable
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.runtime.adapters import PackedAdapters

SIZES = {"max_model_len": 32, "max_num_seqs": 2}


@pytest.fixture
def base(cpu_lab):
    return fp8lora.quantize_model(cpu_lab.base("qwen2", num_hidden_layers=1), "row")


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"modules_to_save": ["lm_head"]}, "lm_head is trained directly"),
        ({"modules_to_save": ["norm"]}, "norm is trained directly"),
        ({"trainable_token_indices": [1, 2]}, "embed_tokens"),
        ({"use_dora": True}, "(?i)q_proj.*dora"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "q_proj.*lora_bias"),
        ({"bias": "all"}, "q_proj.base_layer.bias is trainable"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens has an adapter"),
    ],
)
def test_what_the_sampler_cannot_apply_is_refused(cpu_lab, base, lora, message):
    with pytest.raises(ValueError, match=message):
        VLLMRollout(cpu_lab.policy(base, **lora), **SIZES)


def test_other_models_are_refused(cpu_lab, base):
    assert "not a PeftModel" in why_unusable(base)
    sparse = cpu_lab.policy(cpu_lab.base("gpt_oss", num_local_experts=2), target_modules=["q_proj"])
    assert "it has experts that are not FP8" in why_unusable(sparse)
    encoder = cpu_lab.base("gemma3_text", use_bidirectional_attention=True)
    assert "bidirectional" in why_unusable(cpu_lab.policy(encoder))
    ia3 = peft.get_peft_model(cpu_lab.base("llama", num_hidden_layers=1), peft.IA3Config())
    assert "IA3, not LoRA" in why_unusable(ia3)


def test_a_norm_of_another_dtype_is_refused(cpu_lab, base):
    base.model.norm.float()
    assert "model.norm.weight is torch.float32" in why_unusable(cpu_lab.policy(base))


@pytest.mark.parametrize(
    ("version", "message"), [(None, "not installed"), ("0.36.0", "built for cuda")]
)
def test_a_missing_or_unsuitable_build_is_named(cpu_lab, base, monkeypatch, version, message):
    monkeypatch.setattr(support, "installed_version", lambda: version)
    assert message in why_unusable(cpu_lab.policy(base))


@pytest.mark.parametrize(
    "option",
    [
        {"activations": "int8"},
        {"max_model_len": 1},
        {"max_num_seqs": 0},
        {"gpu_memory_utilization": 90},
    ],
)
def test_bad_options_are_named(cpu_lab, base, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        VLLMRollout(cpu_lab.policy(base), **(SIZES | option))


def test_the_extra_names_the_tested_releases():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm{support.RELEASES}"]


@pytest.mark.parametrize("version", ["0.26.0+cpu", "0.36.1+cpu", "0.37.0rc1+cpu"])
def test_another_release_that_does_not_import_gets_one_message(cpu_lab, base, monkeypatch, version):
    monkeypatch.setattr(support, "installed_version", lambda: version)
    monkeypatch.setitem(sys.modules, "fp8lora.rollout.vllm.engine", None)
    with warnings.catch_warnings(action="error"), pytest.raises(support.CannotServe) as refusal:
        VLLMRollout(cpu_lab.policy(base), **SIZES)
    assert f"needs vllm{support.RELEASES}, and {version} is installed" in str(refusal.value)


def test_only_another_release_that_starts_warns(monkeypatch):
    monkeypatch.setattr(support, "installed_version", lambda: "0.99.0")
    with pytest.warns(UserWarning, match=r"0\.99\.0"), support.blaming_other_releases():
        pass
    monkeypatch.setattr(support, "installed_version", lambda: "0.36.0+cpu")
    with warnings.catch_warnings(action="error"), support.blaming_other_releases():
        pass


@torch.no_grad()
def test_the_sampler_gets_the_trainers_matrices_bit_for_bit(cpu_lab, base):
    model = cpu_lab.policy(base, r=3, lora_alpha=7, target_modules=["q_proj", "v_proj"])
    model.add_adapter("second", peft.LoraConfig(r=5, use_rslora=True, target_modules=["v_proj"]))
    model.base_model.set_adapter(["default", "second"])
    attention = base.model.layers[0].self_attn
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    buffers = AdapterBuffers(torch.bfloat16)
    copy = buffers.allocate(layers)
    buffers.scramble()
    cpu_lab.update(model, seed=0)
    buffers.publish()
    (adapter,) = PackedAdapters([layers]).pack(torch.bfloat16)
    for found, expected in ((copy.a, adapter.a), (copy.b, adapter.b)):
        assert torch.equal(found, expected)


def test_importing_the_package_does_not_import_vllm():
    script = "import sys, fp8lora.rollout.vllm; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)

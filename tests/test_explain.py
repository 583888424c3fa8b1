"""`explain` says what a forward pass then really does."""

import re

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig
from twins import bf16_or_fp32_base, build, fused_layers, lora_config

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.memory.outline import outline
from fp8lora.ops import backend
from fp8lora.rollout.vllm import support


def test_a_model_on_the_fast_path(device):
    model, _ = build(device, lora={"lora_dropout": 0.1})
    report = fp8lora.explain(model)
    assert report.fused and report.packed and not report.exact
    assert fused_layers(model, device) == 2
    fp8 = 2 * (192 * (192 + 64 + 64 + 192) + 3 * 192 * 256)
    assert report.fp8_share == pytest.approx(fp8 / sum(p.numel() for p in model.parameters()))
    assert ("Hopper" in str(report)) == (device == "cpu")


@pytest.mark.parametrize(
    ("lora", "skip", "words", "fused"),
    [
        ({"use_dora": True}, [], "In 2 of 2 decoder layers.*(?i:dora)", 0),
        ({}, ["layers.1.mlp"], "In 1 of 2 decoder layers.*mlp.gate_proj is not FP8", 1),
        ({"modules_to_save": ["mlp"]}, ["mlp"], "its mlp is a ModulesToSaveWrapper", 0),
    ],
)
def test_an_unfused_layer_is_named(lora, skip, words, fused):
    base = fp8lora.quantize_model(bf16_or_fp32_base("cpu"), skip=skip)
    model = fp8lora.get_peft_model(base, lora_config(**lora))
    report = fp8lora.explain(model)
    assert not report.fused and fused_layers(model) == fused
    assert re.search(words, str(report))


def test_a_model_that_was_just_loaded():
    model = fp8lora.quantize_model(bf16_or_fp32_base("cpu"))
    flags = [weight.requires_grad for weight in model.parameters()]
    report = fp8lora.explain(model)
    assert report.fused and "gradient" not in str(report) and "no adapter yet" in str(report)
    assert any(flags) and flags == [weight.requires_grad for weight in model.parameters()]


def test_the_present_mode_counts():
    model, _ = build("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert not fp8lora.explain(model).fused and fused_layers(model) == 0
    assert fp8lora.explain(model).fused


def test_other_models():
    assert "No layer is FP8" in str(report := fp8lora.explain(bf16_or_fp32_base("cpu")))
    assert (report.fp8_share, report.fused, report.packed) == (0, False, True)
    report = fp8lora.explain(fp8lora.quantize_model(bf16_or_fp32_base("cpu", "cohere")))
    assert (report.fused, report.packed, report.sampler) == (False, False, "transformers")
    assert "not for cohere" in str(report) and "pads its batches" in str(report)
    with pytest.raises(TypeError, match="Linear"):
        fp8lora.explain(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(("version", "sampler"), [(None, "transformers"), ("0.36.0+cpu", "vllm")])
def test_the_sampler(monkeypatch, version, sampler):
    monkeypatch.setattr(support, "installed_version", lambda: version)
    report = fp8lora.explain(build("cpu")[0])
    assert report.sampler == sampler
    assert ("vLLM is not installed" in str(report)) == (version is None)


def test_a_model_that_is_not_loaded_is_judged_for_the_gpu_it_will_run_on(tmp_path, monkeypatch):
    bf16_or_fp32_base("cpu").save_pretrained(tmp_path)
    model = outline(tmp_path, lambda base: lora_config(), dtype="bfloat16").model
    monkeypatch.setattr(backend, "has_kernels", lambda device: device.type == "cuda")
    monkeypatch.setattr(backend, "is_portable", lambda device: False)
    monkeypatch.setattr(support, "installed_version", lambda: "0.36.0")
    report = fp8lora.explain(model, torch.device("cuda", 0))
    assert report.exact and report.reasons == []


def test_doctor_explains_a_model(tmp_path, capsys, device):
    bf16_or_fp32_base("cpu").save_pretrained(tmp_path)
    assert main(["doctor", "--device", device, "--model", str(tmp_path)]) == 0
    assert "fused: yes, packed: yes" in capsys.readouterr().out


@pytest.mark.skipif("internlm3" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_an_undeclared_family_of_llamas_layers(tmp_path, capsys):
    base = bf16_or_fp32_base("cpu", "internlm3")
    base.save_pretrained(tmp_path)
    assert fused_layers(fp8lora.get_peft_model(fp8lora.quantize_model(base), lora_config())) == 2
    assert main(["doctor", "--device", "cpu", "--model", str(tmp_path)]) == 0
    assert "fused: yes, packed: no" in capsys.readouterr().out


@pytest.mark.skipif(not support.installed_version(), reason="needs vLLM")
@pytest.mark.parametrize(
    ("kind", "sampler"), [("recurrent_gemma", "transformers"), ("mamba2", "vllm")]
)
def test_recurrent_layers_need_a_class_of_vllms(kind, sampler, tmp_path):
    AutoConfig.for_model(kind, num_hidden_layers=3).save_pretrained(tmp_path)
    model = outline(tmp_path, lambda base: lora_config(), dtype="bfloat16").model
    device = torch.device("cpu" if "cpu" in support.installed_version() else "cuda")
    assert support.why_unusable(model, device) is None
    assert fp8lora.explain(model, device).sampler == sampler

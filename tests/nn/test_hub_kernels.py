"""transformers' kernels from the Hub, which it puts back at every change of mode."""

import pytest
import torch
import transformers
from twins import bf16_or_fp32_base, fused_layers, lora_config

import fp8lora
from fp8lora.rollout.vllm.planned.exactness import why_not_planned


@pytest.fixture
def folder(tmp_path):
    bf16_or_fp32_base("cpu").save_pretrained(tmp_path)
    return tmp_path


def by_transformers(folder):
    return fp8lora.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(folder))


def by_fp8lora(folder):
    return fp8lora.from_pretrained(folder, device_map="cpu")


@pytest.mark.parametrize("load", [by_transformers, by_fp8lora])
def test_a_loaded_model_stays_exact_through_changes_of_mode(load, folder):
    model = fp8lora.get_peft_model(load(folder), lora_config())
    for mode in (True, False, True):
        assert why_not_planned(model.train(mode).get_base_model()) is None


def test_no_family_gets_them_unasked(tmp_path):
    bf16_or_fp32_base("cpu", "cohere").save_pretrained(tmp_path)
    assert not by_fp8lora(tmp_path).use_kernels


def test_those_in_place_give_way_with_a_warning(folder, caplog):
    if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        pytest.skip("this transformers loads them only when asked")
    import kernels

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states

    class LocalRepository:
        def load(self):
            return Norm

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": LocalRepository()}}):
        model.train()
    assert model.model.norm.forward.__func__ is Norm.forward
    assert fused_layers(fp8lora.get_peft_model(fp8lora.quantize_model(model), lora_config())) == 2
    assert caplog.text.count("replace the Hub kernels") == 1

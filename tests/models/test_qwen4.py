"""Qwen4. Its n-gram table takes tens of GiB, and its indexer passes no gradient back."""

import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.checkpoint.placement import place
from fp8lora.models.targets import linear_layers
from fp8lora.rollout.vllm import support
from fp8lora.sft import SFTConfig, SFTTrainer

pytestmark = pytest.mark.skipif(
    "qwen4_moe_text" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers"
)

SIZES = {"layer_types": ("linear_attention", "indexed_attention"), "hc_lowrank": 32}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "indexer_budget": 8}
SIZES |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SIZES |= {"ple_layer_ids": (1,), "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"


def test_all_else_goes_to_the_device(checkpoint, stock):
    place(model := stock(checkpoint("qwen4_moe_text", **SIZES)), torch.device("meta"))
    assert [name for name, t in model.state_dict().items() if not t.is_meta] == [TABLE]


def test_the_model_trains_beside_it(checkpoint, ours, adapt, device):
    base = ours(checkpoint("qwen4_moe_text", **SIZES), device_map=device, dtype="bfloat16")
    table, ids = base.get_parameter(TABLE), torch.arange(12, 52, device=device)[None]
    assert table.is_cpu and not table.requires_grad
    model = adapt(base, fp8lora.get_peft_model, target_modules=["key_proj"])
    model(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("targets", ["all-linear", ".*_proj", ["o_proj", "index_qk_proj"]], ids=str)
def test_an_indexer_gets_an_adapter_only_by_name(checkpoint, ours, adapt, targets):
    base, ids = ours(checkpoint("qwen4_moe_text", **SIZES)), torch.arange(12, 52)[None]
    assert not any("indexer" in name for name in linear_layers(base))
    model = adapt(base, fp8lora.get_peft_model, target_modules=targets, target_parameters=[])
    model(ids, labels=ids).loss.backward()
    idle = [name for name, w in model.named_parameters() if w.requires_grad and w.grad is None]
    assert len(idle) == 2 * isinstance(targets, list)


def test_a_run_that_adapted_the_indexer_resumes(checkpoint, tmp_path):
    def train(wrap, steps):
        base = fp8lora.from_pretrained(checkpoint("qwen4_moe_text", **SIZES))
        model = wrap(base, peft.LoraConfig(target_modules="all-linear", target_parameters=[]))
        config = SFTConfig(tmp_path, max_steps=steps, per_device_train_batch_size=1)
        return SFTTrainer(model, config, [{"text": "a b c d"}]).train(steps > 1)

    train(peft.get_peft_model, 1)
    assert any(
        "indexer.index_qk_proj.lora" in n for n in fp8lora.from_adapter(tmp_path).state_dict()
    )
    assert [line["step"] for line in train(fp8lora.get_peft_model, 2)] == [2]


def test_explain_knows_that_vllm_cannot_serve_it(checkpoint, ours, adapt, monkeypatch):
    monkeypatch.setattr(support, "installed_version", lambda: "0.36.0+cpu")
    base = ours(checkpoint("qwen4_moe_text", **SIZES), dtype="bfloat16")
    report = fp8lora.explain(adapt(base, target_parameters=[]))
    assert report.sampler == "transformers" and "its family is not declared, and" in str(report)

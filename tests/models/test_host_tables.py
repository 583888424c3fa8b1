"""Qwen4-MoE's n-gram table takes tens of GiB, and a token reads a few of its rows."""

import pytest
import torch
import transformers

import fp8lora
from fp8lora.checkpoint.placement import place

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

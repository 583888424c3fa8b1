"""Every way into FP8 takes the same layers."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.checkpoint import export_checkpoint, quantize_checkpoint

EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


def fp8_layers(model):
    weights = model.named_parameters()
    return {name.split(".")[-2] for name, w in weights if isinstance(w, fp8lora.FP8Tensor)}


def load(folder, *args, **options):
    return fp8lora.from_pretrained(folder, *args, activations="bf16", device_map="cpu", **options)


def each_way(folder, skip=()):
    def in_memory():
        stock = AutoModelForCausalLM.from_pretrained(folder)
        return fp8lora.quantize_model(stock, activations="bf16", skip=skip)

    def streamed():
        quantize_checkpoint(folder, folder.with_name("streamed"), "row", skip=skip, device="cpu")
        return load(folder.with_name("streamed"))

    def exported():
        export_checkpoint(folder, None, folder.with_name("out"), "fp8", scaling="row", skip=skip)
        return load(folder.with_name("out"))

    return in_memory, streamed, exported, lambda: load(folder, skip=skip)


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("falcon", {}, {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
        ("phimoe", EXPERTS, ATTENTION | {"experts"}),  # Its router is an nn.Linear.
        # This one's router holds one.
        ("hunyuan_v1_moe", EXPERTS | {"head_dim": 64}, ATTENTION | MLP | {"experts"}),
    ],
    ids=["falcon", "phimoe", "hunyuan"],
)
def test_the_same_layers_and_never_a_router(kind, changes, expected, make_model, tmp_path, logits):
    make_model(kind, torch.float32, **changes).save_pretrained(tmp_path / "in")
    models = [convert() for convert in each_way(tmp_path / "in")]
    for model in models:
        assert fp8_layers(model) == expected
        assert torch.equal(logits(model), logits(models[0]))


def test_a_skip_entry_that_matches_nothing_gets_a_warning(bf16_checkpoint):
    for convert in each_way(bf16_checkpoint, ["o_proj", "absent"]):
        with pytest.warns(UserWarning, match="'absent' matches no layer"):
            assert fp8_layers(convert()) == (ATTENTION | MLP) - {"o_proj"}


def test_skip_expands_a_layer_that_is_stored_as_fp8(bf16_checkpoint, tmp_path):
    quantize_checkpoint(bf16_checkpoint, tmp_path / "fp8")
    assert fp8_layers(load(tmp_path / "fp8", skip="mlp")) == ATTENTION


def test_plain_modules_and_what_they_keep_in_fp32():
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    layers = {name: nn.Linear(16, 16) for name in ("plain", "precise", "gate")}
    block = nn.ModuleDict(layers | {"experts": nn.Sequential(nn.Linear(16, 16)), "norm": computed})
    block._keep_in_fp32_modules = ["precise"]
    assert fp8_layers(fp8lora.quantize_model(block)) == {"plain", "0"}


def test_a_gate_with_a_few_rows_is_left_alone(make_model):
    model = make_model(head_dim=8)  # Its k_proj has as few.
    model.model.layers[0].stream_weights = nn.Linear(192, 4, dtype=torch.bfloat16)
    assert fp8_layers(fp8lora.quantize_model(model)) == ATTENTION | MLP


def test_quantize_says_when_most_is_left_as_it_was(make_model, tmp_path):
    make_model("phimoe", **EXPERTS).save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match=r"only \d+% of the parameters"):
        quantize_checkpoint(tmp_path / "in", tmp_path / "out", skip=["experts"])

"""Families that are not declared, each here for one thing that it does unlike the others."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

import fp8lora
from fp8lora.checkpoint import quantize_checkpoint
from fp8lora.models.targets import linear_layers

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*gives the experts no adapter"),
    pytest.mark.filterwarnings("ignore:.*to say how its base was loaded"),
]

ROUTED = {"num_experts_per_tok": 2}
EXPERTS = ROUTED | {"num_experts": 2, "moe_intermediate_size": 128}
MAMBA = {"mamba_d_state": 16, "mamba_chunk_size": 8, "mamba_n_heads": 8, "mamba_d_ssm": 256}
LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
KINDS = {
    "camembert": {"is_decoder": True},
    "ernie4_5_moe": {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": 128},
    "ergo": EXPERTS | {"shared_intermediate_size": 128, "first_dense_intermediate_size": 256},
    "falcon_h1": MAMBA,
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 16,
    },
    "hrm_text": {},
    "inkling_mm_model": ROUTED
    | {"n_routed_experts": 2, "moe_intermediate_size": 128, "rel_extent": 32}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 64},
    "kimi_linear": EXPERTS
    | LATENT
    | {"num_experts_per_token": 2, "linear_head_dim": 32, "linear_num_heads": 4}
    | {"layer_types": ("linear_attention", "full_attention")},
    "laguna": EXPERTS | {"shared_expert_intermediate_size": 128},
    "lfm2_moe": EXPERTS | {"num_dense_layers": 0, "layer_types": ("conv", "full_attention")},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 256},
    "phimoe": ROUTED | {"num_local_experts": 2},
    "sarvam_moe": EXPERTS,
    "zamba2": {"layers_block_type": ("hybrid", "hybrid"), "mamba_d_state": 16, "chunk_size": 8}
    | {"use_mamba_kernels": False},
}
IDS = torch.arange(12, 36).view(2, 12)


@pytest.fixture
def folder(checkpoint, kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return checkpoint(kind, **KINDS[kind])


@pytest.fixture
def twins(folder, ours, stock, adapt, tmp_path):
    """Our model with an adapter, and stock PEFT's with that config on the same weights."""
    model = adapt(ours(folder), fp8lora.get_peft_model)
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    twin = peft.get_peft_model(stock(folder), peft.LoraConfig.from_pretrained(tmp_path / "config"))
    twin.load_state_dict(model.state_dict())
    return model.eval(), twin.eval()


def gradients(model):
    torch.manual_seed(0)  # PhiMoE routes at random while it trains
    model.train()(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return {name: w.grad for name, w in model.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("kind", ["gemma3n_text", "lfm2_moe"])
def test_most_of_it_is_fp8_and_trains_like_stock(twins):
    """Gemma 3n clamps a narrow layer's weight in place. LFM2's activation is a plain function."""
    model, twin = twins
    assert fp8lora.explain(model).fp8_share > 0.7
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "leaf"), [("phimoe", "router"), ("llama4_text", "router"), ("falcon_h1", "out_proj")]
)
@pytest.mark.parametrize("excluded", [["k_proj"], r".*\.k_proj"])
def test_all_linear_leaves_out_what_peft_cannot_adapt(folder, ours, adapt, leaf, excluded):
    base = ours(folder)
    assert leaf not in {name.rpartition(".")[2] for name in linear_layers(base)}
    with pytest.warns(UserWarning, match=rf"leaves out .*\.{leaf} and 1 more"):
        model = adapt(base, fp8lora.get_peft_model, exclude_modules=excluded)
    adapted = {part for name in gradients(model) for part in name.split(".")}
    assert adapted & {"q_proj", "k_proj", leaf} == {"q_proj"}


@pytest.mark.parametrize("kind", ["laguna", "phimoe", "falcon_h1"])
def test_its_adapter_loads_again(twins, logits, error, tmp_path):
    """PEFT takes Laguna's `shared_experts` for the stored `shared_expert`, and renames it."""
    model, twin = twins
    model.save_pretrained(tmp_path / "adapter")
    options = {"activations": "bf16", "dtype": "float32", "device_map": "cpu"}
    assert error(logits(fp8lora.from_adapter(tmp_path / "adapter", **options)), logits(twin)) < 1e-4


@pytest.mark.parametrize("kind", ["camembert", "ernie4_5_moe", "zamba2"])
def test_a_merged_export_is_whole(twins, stock, logits, error, tmp_path):
    """CamemBERT's head precedes its embeddings. ERNIE's adapted router holds a module. Zamba2's
    layers share weights, which their adapters then set apart."""
    model, twin = twins
    fp8lora.save_merged(model, tmp_path / "out")
    assert error(logits(stock(tmp_path / "out")), logits(twin)) < 0.03


@pytest.mark.parametrize("kind", ["camembert"])
def test_an_export_keeps_a_tie_that_no_adapter_changed(twins, stock, tmp_path):
    fp8lora.save_merged(twins[0], tmp_path / "out")
    merged = stock(tmp_path / "out")
    assert merged.get_output_embeddings().weight is merged.get_input_embeddings().weight


@pytest.mark.parametrize("kind", ["sarvam_moe"])
@pytest.mark.parametrize("way", ["quantize", "merge"])
def test_layers_that_are_stored_joined_are_written_unquantized(
    folder, way, ours, stock, logits, error, tmp_path
):
    model, out = ours(folder, "block"), tmp_path / "out"
    with pytest.warns(UserWarning, match="q_proj.weight and 5 more unquantized"):
        if way == "quantize":
            quantize_checkpoint(folder, out, device="cpu")
        else:
            fp8lora.save_merged(model, out, "fp8")
    stored = load_file(out / "model.safetensors")
    assert stored["model.layers.0.attention.query_key_value.weight"].element_size() > 1
    assert stored["model.layers.0.attention.dense.weight"].dtype == torch.float8_e4m3fn
    assert error(logits(ours(out)), logits(model)) < 0.1
    assert error(logits(stock(out)), logits(ours(out))) < 0.02


@pytest.mark.parametrize("kind", ["sarvam_moe"])
def test_fp8_layers_that_are_stored_joined_keep_their_bytes(folder, ours, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    stored = load_file(folder / "model.safetensors")
    name = "model.layers.0.attention.query_key_value.weight"
    joined = fp8lora.quantize(stored[name], "block")
    stored |= {name: joined.qdata, f"{name}_scale_inv": joined.scale}
    save_file(stored, copy / "model.safetensors")
    config = json.loads((copy / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (copy / "config.json").write_text(json.dumps(config))
    attention = ours(copy).model.layers[0].self_attn
    parts = [getattr(attention, f"{part}_proj").weight.dequantize() for part in "qkv"]
    assert torch.equal(torch.cat(parts), joined.dequantize(torch.float32))


@pytest.mark.parametrize("kind", ["kimi_linear", "camembert"])
def test_readers_are_told_of_every_layer_that_is_not_fp8(folder, ours, tmp_path):
    """Kimi's gates have other names in its files, and CamemBERT's head has no tensor there."""
    quantize_checkpoint(folder, tmp_path / "out", "row", device="cpu")
    config = json.loads((tmp_path / "out/config.json").read_text())
    layers = ours(tmp_path / "out").named_modules()
    plain = {name for name, layer in layers if type(layer) is torch.nn.Linear}
    assert plain and plain <= set(config["quantization_config"]["ignore"])


@pytest.mark.filterwarnings("ignore:.*experts", "ignore:only .* become FP8")
@pytest.mark.parametrize("kind", ["llama4_text", "zamba2"])
@pytest.mark.parametrize("way", ["quantize", "merge"])
def test_row_scales_that_stock_would_misread_come_with_a_warning(
    folder, way, ours, stock, logits, error, recwarn, tmp_path
):
    for scaling in ("block", "row"):
        model, out = ours(folder, scaling), tmp_path / scaling
        if way == "quantize":
            quantize_checkpoint(folder, out, scaling, device="cpu")
        else:
            fp8lora.save_merged(stock(folder), out, "fp8", scaling=scaling)
        is_warned = any("write it with block scaling" in str(w.message) for w in recwarn)
        assert is_warned == (scaling == "row")
        assert error(logits(ours(out)), logits(model)) < 0.02
    assert error(logits(stock(tmp_path / "block")), logits(ours(tmp_path / "block"))) < 0.02


@pytest.mark.filterwarnings("ignore:.*experts", "ignore:only .* FP8", "ignore:.*unquantized")
@pytest.mark.parametrize(
    ("kind", "remedy"), [("ergo", "with row scaling"), ("hrm_text", "in bf16")]
)
def test_blocks_that_stock_would_misread_come_with_a_warning(
    folder, remedy, ours, stock, logits, error, tmp_path
):
    with pytest.warns(UserWarning, match=f"write it {remedy}"):
        quantize_checkpoint(folder, tmp_path / "out", device="cpu")
    assert error(logits(ours(tmp_path / "out")), logits(ours(folder, "block"))) < 0.02
    with pytest.raises((AssertionError, ValueError)):
        stock(tmp_path / "out")


@pytest.mark.filterwarnings("ignore:.*experts", "ignore:only .* become FP8", "ignore:stock trans")
@pytest.mark.parametrize("kind", ["inkling_mm_model"])
def test_experts_whose_scales_would_have_no_name_are_quantized_as_they_load(
    folder, ours, logits, tmp_path
):
    quantize_checkpoint(folder, tmp_path / "out", device="cpu")
    torch.testing.assert_close(logits(ours(tmp_path / "out")), logits(ours(folder, "block")))


def test_a_multimodal_config_may_hold_infinity(checkpoint, ours, tmp_path):
    """Mamba's limit on its time step does, in Nemotron's."""
    folder = checkpoint("gemma3", final_logit_softcapping=math.inf)
    quantize_checkpoint(folder, tmp_path / "out", device="cpu")
    assert ours(tmp_path / "out").config.text_config.final_logit_softcapping == math.inf

"""Multimodal checkpoints: loaded, quantized and exported, and judged by stock transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.checkpoint import export_checkpoint, quantize_checkpoint

MLP = {"gate_proj", "up_proj", "down_proj"}
PROJECTIONS = MLP | {"q_proj", "k_proj", "v_proj", "o_proj"}
FP8_LAYERS = {
    **dict.fromkeys(("gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl"), PROJECTIONS),
    "qwen3_5": PROJECTIONS | {"in_proj_qkv", "in_proj_z", "out_proj"},
    "llama4": PROJECTIONS,
}
TEXT_CLASSES = ("qwen3_5", "llama4")  # Those that AutoModelForCausalLM loads without their tower.


def fp8_names(model):
    return [name for name, w in model.named_parameters() if isinstance(w, fp8lora.FP8Tensor)]


def tensors(folder):
    return load_file(folder / "model.safetensors")


def config(folder):
    return json.loads((folder / "config.json").read_text())


def is_tower(name):
    return any(word in name for word in ("visual", "vision", "projector"))


@pytest.mark.parametrize("kind", FP8_LAYERS)
def test_only_the_text_models_projections_become_fp8(
    kind, checkpoint, stock, ours, logits, error, tmp_path
):
    folder = checkpoint(kind)
    whole = stock(folder)
    wanted = logits(whole)
    torch.testing.assert_close(logits(ours(folder, False)), wanted)
    quantize_checkpoint(folder, tmp_path / "fp8", "row", device="cpu")
    models = ours(folder), ours(tmp_path / "fp8"), fp8lora.quantize_model(whole, activations="bf16")
    for model in models:
        assert {name.split(".")[-2] for name in fp8_names(model)} == FP8_LAYERS[kind]
        assert not any(map(is_tower, fp8_names(model)))
        assert 0 < error(logits(model), wanted) < 0.2
        torch.testing.assert_close(logits(model), logits(models[0]))


def test_qwen3_5_is_its_text_class(checkpoint, ours):
    model = ours(checkpoint("qwen3_5"))
    assert type(model) is transformers.Qwen3_5ForCausalLM
    assert (len(model.model.layers), model.config.vocab_size) == (2, 64)


@pytest.mark.parametrize("scaling", [None, "row", "block"])
@pytest.mark.parametrize("kind", FP8_LAYERS)
def test_an_export_keeps_its_class_and_its_tower(
    kind, scaling, checkpoint, stock, ours, adapt, logits, error, tmp_path
):
    folder, out = checkpoint(kind), tmp_path / "out"
    targets = r"(?!.*vision).*layers\.\d\.(mlp|feed_forward)\.(up|down)_proj"
    base = ours(folder, scaling or "row")
    model = adapt(base, fp8lora.get_peft_model, target_modules=targets)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    fp8lora.save_merged(model, out, "fp8" if scaling else "bf16", tokenizer=tokenizer)

    for field in ("architectures", "model_type"):
        assert config(out)[field] == config(folder)[field]
    assert (out / "preprocessor_config.json").is_file()
    before, after = tensors(folder), tensors(out)
    assert {name for name in after if "weight_scale" not in name} == before.keys()
    tower = list(filter(is_tower, before))
    assert tower and all(torch.equal(after[name].float(), before[name].float()) for name in tower)
    if scaling == "block":
        assert config(out)["quantization_config"]["weight_block_size"] == [128, 128]

    again = ours(out, bool(scaling))
    assert error(logits(again), logits(model)) < (0.2 if scaling else 0.02)
    with model.disable_adapter():
        assert error(logits(again), logits(model)) > 0.2
    for loader in (None, AutoModelForCausalLM) if kind in TEXT_CLASSES else (None,):
        theirs = stock(out, loader)
        # compressed-tensors rounds activations too.
        assert error(logits(theirs), logits(again)) < (0.2 if scaling == "row" else 1e-4)
        scaled = {name for name, _ in theirs.named_parameters() if "weight_scale" in name}
        assert len(scaled) in (0, len(fp8_names(again)))


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_quantized_copy_loads_in_stock_transformers(
    kind, scaling, checkpoint, stock, logits, error, tmp_path
):
    if scaling == "row" and transformers.__version__.startswith("5.17."):
        pytest.skip("this release expands a renamed weight to its scale's dtype")
    out = tmp_path / "out"
    quantize_checkpoint(checkpoint(kind), out, scaling, skip=["o_proj"], device="cpu")
    if scaling == "block":
        assert config(out)["quantization_config"]["weight_block_size"] == [128, 128]
    for loader in (None, AutoModelForCausalLM):
        found = logits(stock(out, loader, torch.bfloat16))
        assert error(found, logits(stock(checkpoint(kind)))) < 0.2


@pytest.mark.parametrize("route", ["export", "quantize", "memory"])
@pytest.mark.parametrize(
    ("kind", "layer"),
    [("qwen3_5", "mtp.fc"), ("qwen3_next", "mtp.fc"), ("qwen3_moe", "model.layers.2.eh_proj")],
)
def test_tensors_that_transformers_ignores_are_kept(
    kind, layer, route, checkpoint, stock, adapt, tmp_path
):
    folder, out = shutil.copytree(checkpoint(kind), tmp_path / "in"), tmp_path / "out"
    draft = {f"{layer}.weight": torch.randn(128, 256).bfloat16(), f"{layer}.bias": torch.randn(128)}
    save_file(tensors(checkpoint(kind)) | draft, folder / "model.safetensors")
    if route == "memory":
        base = fp8lora.quantize_model(stock(folder, dtype=torch.bfloat16))
        fp8lora.save_merged(adapt(base, target_modules=["q_proj"]), out, "fp8")
    elif route == "export":
        export_checkpoint(folder, None, out, "fp8")
    else:
        quantize_checkpoint(folder, out, device="cpu")
    written, entry = tensors(out), config(out)["quantization_config"]
    assert {name for name in written if "weight_scale" not in name} == tensors(folder).keys()
    torch.testing.assert_close({name: written[name] for name in draft}, draft, rtol=0, atol=0)
    assert layer in entry.get("modules_to_not_convert", entry.get("ignore"))


def test_an_ordinary_model_still_saves_itself(checkpoint, ours, tmp_path):
    ours(checkpoint("qwen3_5"), False).save_pretrained(tmp_path)
    assert tensors(tmp_path)


def test_layers_that_were_taken_out_stay_out(checkpoint, ours, tmp_path):
    fp8lora.save_merged(ours(checkpoint("llama"), num_hidden_layers=1), tmp_path / "out")
    assert not any(".layers.1." in name for name in tensors(tmp_path / "out"))


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"]])
def test_the_published_config_follows_the_text_model(
    targets, checkpoint, stock, adapt, logits, error, tmp_path
):
    base = stock(checkpoint("qwen3_5", tie_word_embeddings=True), AutoModelForCausalLM)
    base.resize_token_embeddings(72, mean_resizing=False)
    model = adapt(fp8lora.quantize_model(base, activations="bf16"), target_modules=targets)
    fp8lora.save_merged(model, tmp_path / "out")
    whole = stock(tmp_path / "out")
    assert type(whole) is transformers.Qwen3_5ForConditionalGeneration
    assert whole.config.tie_word_embeddings == (targets == ["q_proj"])
    assert error(logits(whole), logits(model)) < 0.02


def test_without_its_files_the_text_model_is_written_alone(
    checkpoint, stock, ours, logits, error, tmp_path
):
    model = ours(shutil.copytree(checkpoint("qwen3_5"), tmp_path / "in"))
    shutil.rmtree(tmp_path / "in")
    with pytest.warns(UserWarning, match="the text model alone"):
        fp8lora.save_merged(model, tmp_path / "out")
    assert error(logits(stock(tmp_path / "out")), logits(model)) < 0.02


def test_ministral_3_loads_from_its_published_fp8_layout(
    checkpoint, stock, ours, logits, error, tmp_path
):
    """One bf16 scale for a weight, with shape `[]`, beside a static scale for its input."""
    folder = shutil.copytree(checkpoint("mistral3"), tmp_path / "in")
    stored = tensors(checkpoint("mistral3"))
    layers = [n.removesuffix(".weight") for n in stored if "_proj." in n and not is_tower(n)]
    for layer in layers:
        weight = stored[f"{layer}.weight"]
        scale = weight.abs().max() / 440
        stored[f"{layer}.weight"] = (weight.float() / scale).to(torch.float8_e4m3fn)
        stored[f"{layer}.weight_scale_inv"] = scale
        stored[f"{layer}.activation_scale"] = torch.tensor(0.02).bfloat16()
    save_file(stored, folder / "model.safetensors")
    entry = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "dequantize": False,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config(folder) | {"quantization_config": entry}))

    model = ours(folder)
    assert len(fp8_names(model)) == len(layers) == 14
    found = model.model.language_model.layers[1].mlp.up_proj.weight.qdata
    wanted = stored["language_model.model.layers.1.mlp.up_proj.weight"]
    assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
    assert error(logits(model), logits(stock(folder))) < 0.02
    fp8lora.save_merged(model, tmp_path / "out", "fp8")
    assert error(logits(stock(tmp_path / "out")), logits(model)) < 0.2

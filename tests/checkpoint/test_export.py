"""What is written, judged by stock transformers and PEFT."""

import argparse
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.checkpoint import CheckpointError, export_checkpoint, quantize_checkpoint
from fp8lora.commands import export, quantize
from fp8lora.ops import backend


def trained(model, size=0.05):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
    return model


@pytest.fixture
def adapted(bf16_checkpoint, lora_config):
    def make(scaling="block", size=0.05, device="cpu", **changes):
        options = {"activations": "bf16", "device_map": device}
        model = fp8lora.from_pretrained(bf16_checkpoint, scaling, **options)
        return trained(fp8lora.get_peft_model(model, lora_config(**changes)), size)

    return make


def stock(path):
    config = json.loads((path / "config.json").read_text())
    method = config.get("quantization_config", {}).get("quant_method")
    if method == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    if method == "fp8" and torch.cuda.is_available():
        pytest.skip("on a GPU, transformers downloads its FP8 kernels")
    return AutoModelForCausalLM.from_pretrained(path)


def command(module, *arguments):
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    return module.run(parser.parse_args([str(argument) for argument in arguments]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"use_dora": True},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [4, 5]},
    ],
    ids=lambda changes: next(iter(changes), "plain"),
)
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("tied", [False, True])
def test_merge_to_bf16(changes, tied, bf16_checkpoint, edit, adapted, tmp_path, logits, error):
    if tied:
        edit(bf16_checkpoint, {"lm_head.weight": None}, tie_word_embeddings=True)
    model = adapted(**changes)
    wanted = logits(model)
    report = fp8lora.save_merged(model, tmp_path / "out")
    assert "quantiz" not in (tmp_path / "out/config.json").read_text()
    assert {t.dtype for t in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }
    assert error(logits(stock(tmp_path / "out")), wanted) < 0.02
    assert report.adapter_survival == pytest.approx(1, abs=0.01)
    assert torch.equal(logits(model), wanted)
    with model.disable_adapter():
        assert error(logits(model), wanted) > 0.1


@pytest.mark.parametrize("scaling", ["row", "block", "tensor", False])
def test_merge_to_fp8(scaling, adapted, tmp_path, logits, error, device):
    model = adapted(scaling, device=device)
    report = fp8lora.save_merged(model, tmp_path / "out", "fp8", shard_bytes=100_000)
    assert 0.01 < report.relative_error <= report.worst_error < 0.04
    assert report.adapter_survival == pytest.approx(1, abs=0.02) and report.warning is None
    ours = fp8lora.from_pretrained(tmp_path / "out", activations="bf16", device_map=device)
    assert error(logits(ours), logits(model)) < 0.1
    block = (1, 192) if scaling in ("row", "tensor") else (128, 128)
    assert ours.model.layers[0].mlp.up_proj.weight.block_size == block
    if device == "cpu":
        assert error(logits(stock(tmp_path / "out")), logits(ours)) < 0.02


@pytest.mark.parametrize("changes", [{}, {"kind": "qwen3_moe", "num_experts": 8}], ids=str)
def test_safetensors_points_to_save_merged(changes, make_model, tmp_path):
    state = fp8lora.quantize_model(make_model(**changes), skip=["self_attn"]).state_dict()
    with pytest.raises(TypeError, match="save_merged"):
        save_file(state, tmp_path / "model.safetensors")


def test_layers_with_no_change_keep_their_bytes(adapted, tmp_path):
    model = adapted("row", size=0, target_modules=["q_proj"])
    report = fp8lora.save_merged(model, tmp_path / "out", "fp8")
    stored = load_file(tmp_path / "out/model.safetensors")
    for name in ("q_proj", "k_proj"):
        weight = getattr(model.model.model.layers[0].self_attn, name).weight
        key = f"model.layers.0.self_attn.{name}.weight"
        assert torch.equal(stored[key].view(torch.uint8), weight.qdata.view(torch.uint8))
        assert torch.equal(stored[f"{key}_scale"], weight.scale)
    assert (report.relative_error, report.adapter_survival) == (0, None)


def test_a_change_below_one_fp8_step_is_reported(adapted, tmp_path):
    with pytest.warns(UserWarning, match="of the change survived"):
        report = fp8lora.save_merged(adapted(size=1e-4), tmp_path / "out", "fp8")
    assert report.adapter_survival < 0.2
    saved = json.loads((tmp_path / "out/export_report.json").read_text())
    assert (saved["version"], saved["adapter_survival"]) == (1, report.adapter_survival)


def test_nothing_is_overwritten_or_left_half_written(adapted, bf16_checkpoint, tmp_path):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    model, before = adapted(), contents()
    with pytest.raises(FileExistsError):
        fp8lora.save_merged(model, bf16_checkpoint)
    with pytest.raises(FileExistsError):
        quantize_checkpoint(bf16_checkpoint, bf16_checkpoint)
    with pytest.raises(ValueError, match="save_merged"):
        model.get_base_model().save_pretrained(bf16_checkpoint)
    model.model.model.layers[0].mlp.down_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    for format in ("bf16", "fp8"):
        with pytest.raises(ValueError, match=r"down_proj\.weight .* not finite"):
            fp8lora.save_merged(model, tmp_path / "out", format, shard_bytes=1)
    assert contents() == before


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("wrap", [peft.get_peft_model, fp8lora.get_peft_model], ids=["peft", "own"])
def test_merging_in_place_is_refused(
    wrap, safe_merge, use_dora, bf16_checkpoint, lora_config, logits
):
    model = trained(wrap(fp8lora.from_pretrained(bf16_checkpoint), lora_config(use_dora=use_dora)))
    before = logits(model)
    with pytest.raises((NotImplementedError, TypeError), match="save_merged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("scaling", ["block", "row"])
def test_quantize_command(scaling, bf16_checkpoint, tmp_path, logits, error, capsys, device):
    (bf16_checkpoint / "tokenizer_config.json").write_text("{}")
    out = tmp_path / "new/out"
    options = ["--scaling", scaling, "--skip", "o_proj", "--device", device]
    assert command(quantize, "--model", bf16_checkpoint, "--output-dir", out, *options) == 0
    assert "relative error of 0.02" in capsys.readouterr().out
    assert (out / "tokenizer_config.json").is_file()
    wanted = AutoModelForCausalLM.from_pretrained(bf16_checkpoint, use_kernels=False)
    fp8lora.quantize_model(wanted, scaling, skip=["o_proj"], activations="bf16")
    found = fp8lora.from_pretrained(out, activations="bf16", device_map="cpu")
    assert torch.equal(logits(found), logits(wanted))
    with pytest.raises(CheckpointError, match="FP8 already"):
        quantize_checkpoint(out, tmp_path / "again")
    if device == "cpu":
        limit = 0.1 if scaling == "row" else 0.02  # compressed-tensors rounds activations too
        assert error(logits(stock(out)), logits(wanted)) < limit


def test_an_export_has_the_tokenizer_of_a_subfolder(bf16_checkpoint, tmp_path):
    (bf16_checkpoint / "tokenizer_config.json").write_text("{}")
    model = fp8lora.from_pretrained(bf16_checkpoint.parent, subfolder=bf16_checkpoint.name)
    fp8lora.save_merged(model, tmp_path / "out")
    assert (tmp_path / "out/tokenizer_config.json").read_text() == "{}"


def test_export_command(adapted, bf16_checkpoint, tmp_path, logits, error):
    model, adapter = adapted("row"), tmp_path / "adapter"
    model.save_pretrained(adapter)
    assert command(export, "--adapter", adapter, "-o", tmp_path / "a", "--load-in-fp8", "row") == 0
    assert error(logits(stock(tmp_path / "a")), logits(model)) < 0.02
    assert command(export, "--adapter", adapter, "-o", tmp_path / "b") == 0
    over_bf16 = peft.PeftModel.from_pretrained(stock(bf16_checkpoint), adapter)
    assert error(logits(stock(tmp_path / "b")), logits(over_bf16)) < 0.02


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("changes", [{"num_hidden_layers": 2}, {"intermediate_size": 64}], ids=str)
def test_an_adapter_for_another_model_is_refused(
    changes, make_model, lora_config, bf16_checkpoint, tmp_path
):
    peft.get_peft_model(make_model(**changes), lora_config()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="lora_"):
        export_checkpoint(bf16_checkpoint, tmp_path / "adapter", tmp_path / "out")


def test_converting_on_the_cpu_is_no_cause_for_a_warning(bf16_checkpoint, tmp_path, caplog):
    backend.has_kernels.cache_clear()
    backend.say_once.cache_clear()
    quantize_checkpoint(bf16_checkpoint, tmp_path / "quantized", device="cpu")
    export_checkpoint(bf16_checkpoint, None, tmp_path / "exported", "fp8", load_in_fp8="row")
    assert "Hopper" not in caplog.text

"""Experts in checkpoints: one by one or stacked, in bf16 or in FP8."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp8lora
from fp8lora.checkpoint import CheckpointError, experts, quantize_checkpoint
from fp8lora.checkpoint.architecture import with_stored_names

KINDS = {
    "qwen3_moe": {},  # one by one
    "granitemoe": {"intermediate_size": 384},  # stacked, under other names
    "qwen3_vl_moe": {},  # stacked, and may be transposed
    "qwen3_5_moe": {},  # inside a multimodal checkpoint
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
ONLY_STACKED = ["granitemoe", "qwen3_vl_moe"]
SCALINGS = ["row", "block", "tensor"]
TARGETS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
EXPERTS = "model.layers.0.mlp.experts"


def stacks(model):
    found = {name: w for name, w in model.named_parameters() if ".experts." in name}
    assert len(found) == 4 and all(isinstance(w, fp8lora.FP8Tensor) for w in found.values())
    return [(w.qdata.view(torch.uint8), w.dequantize(torch.float32)) for w in found.values()]


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_the_same_bytes(kind, scaling, checkpoint, ours, stock, tmp_path):
    folder = checkpoint(kind, **KINDS[kind])
    model = ours(folder, scaling)
    assert_equal(stacks(fp8lora.quantize_model(stock(folder), scaling)), stacks(model))
    quantize_checkpoint(folder, tmp_path / "streamed", scaling, device="cpu")
    if kind not in ONLY_STACKED:
        fp8lora.save_merged(model, tmp_path / "saved", "fp8")
        fp8lora.save_merged(ours(folder, False), tmp_path / "fresh", "fp8", scaling=scaling)
    names = load_file(folder / "model.safetensors").keys()
    for written in tmp_path.iterdir():
        assert_equal(stacks(ours(written)), stacks(model))
        assert names <= load_file(written / "model.safetensors").keys()


@pytest.mark.parametrize("width", [32, 192])
@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe"])
def test_ragged_blocks_come_back_as_they_were(kind, width, checkpoint, logits, tmp_path):
    size = "intermediate_size" if kind == "granitemoe" else "moe_intermediate_size"
    model = fp8lora.from_pretrained(checkpoint(kind, **{size: width}), "block", device_map="cpu")
    if kind in ONLY_STACKED:
        quantize_checkpoint(model.name_or_path, tmp_path / "out", device="cpu")
    else:
        fp8lora.save_merged(model, tmp_path / "out", "fp8")
    assert_equal(logits(fp8lora.from_pretrained(tmp_path / "out", device_map="cpu")), logits(model))


@pytest.mark.parametrize(("format", "scaling"), [("bf16", "row"), ("fp8", "row"), ("fp8", "block")])
@pytest.mark.parametrize("kind", KINDS)
def test_stock_transformers_loads_a_merged_model(
    kind, format, scaling, checkpoint, ours, stock, adapt, logits, error, tmp_path
):
    # With every expert chosen, rounding cannot send a token to another.
    folder = checkpoint(
        kind, **(KINDS[kind] | {"num_experts_per_tok": 3 if kind == "mixtral" else 4})
    )
    model = adapt(ours(folder, scaling), fp8lora.get_peft_model, r=16, lora_alpha=32, **TARGETS)
    before = logits(model)
    report = fp8lora.save_merged(model, tmp_path / "out", format)
    assert report.adapter_survival == pytest.approx(1, abs=0.01)
    with model.disable_adapter():
        change = error(logits(model), before)
    found = logits(stock(tmp_path / "out"))
    assert error(found, before) < change / 4
    if format == "fp8":
        assert error(found, logits(ours(tmp_path / "out"))) < change / 10
    assert_equal(logits(model), before)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_transposed_stacks(is_fp8, checkpoint, ours, tmp_path):
    """Qwen3-VL is published so."""
    source, folder = checkpoint("qwen3_vl_moe"), tmp_path / "transposed"
    wanted = ours(source, "block")
    write_fp8_stacks(wanted, folder) if is_fp8 else shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    turned = {k: (t.mT if ".experts." in k else t).contiguous().clone() for k, t in tensors.items()}
    save_file(turned, folder / "model.safetensors")
    assert_equal(stacks(ours(folder, "block")), stacks(wanted))
    if not is_fp8:
        quantize_checkpoint(folder, tmp_path / "streamed", device="cpu")
        assert_equal(stacks(ours(tmp_path / "streamed")), stacks(wanted))


def write_fp8_stacks(model, folder):
    """As earlier releases of `fp8lora quantize` did, for experts that are only stored stacked."""
    shutil.copytree(model.name_or_path, folder)
    tensors = load_file(Path(model.name_or_path, "model.safetensors"))
    stored = with_stored_names(model, {k: w for k, w in model.named_parameters() if w.dim() == 3})
    for name, stack in stored.items():
        tensors |= {name: stack.qdata, f"{name}_scale_inv": stack.scale}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))


def test_granites_fp8_stacks_still_load(checkpoint, ours, tmp_path):
    model = ours(checkpoint("granitemoe"), "block")
    write_fp8_stacks(model, tmp_path / "out")
    assert_equal(stacks(ours(tmp_path / "out")), stacks(model))


def test_the_host_never_holds_a_stack(checkpoint, ours, monkeypatch):
    monkeypatch.delattr(experts.Unstacked, "read")
    stacks(ours(checkpoint("qwen3_moe")))


def test_without_fp8_the_model_is_stock(checkpoint, ours, stock, tmp_path):
    folder = checkpoint("qwen3_moe")
    assert_equal(ours(folder, False).state_dict(), stock(folder).state_dict())
    quantize_checkpoint(folder, tmp_path / "fp8", device="cpu")
    expanded = ours(tmp_path / "fp8", False).get_parameter(f"{EXPERTS}.gate_up_proj")
    assert type(expanded) is torch.nn.Parameter
    assert_equal(expanded, stacks(ours(folder, "block"))[0][1])


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_stacks_are_written_one_by_one_where_transformers_reads_that(
    scaling, wide, ours, stock, logits, error, tmp_path, recwarn
):
    """Qwen3.5 is published stacked in bf16. vLLM reads its FP8 experts only one by one."""
    stock(wide).bfloat16().save_pretrained(tmp_path / "in", save_original_format=False)
    assert f"{EXPERTS}.down_proj" in load_file(tmp_path / "in/model.safetensors")
    model = ours(tmp_path / "in", scaling)
    fp8lora.save_merged(model, tmp_path / "saved", "fp8")
    quantize_checkpoint(tmp_path / "in", tmp_path / "streamed", scaling, device="cpu")
    for folder in (tmp_path / "saved", tmp_path / "streamed"):
        assert f"{EXPERTS}.3.up_proj.weight" in load_file(folder / "model.safetensors")
        assert_equal(stacks(ours(folder)), stacks(model))
    assert not [warning for warning in recwarn if "stacked" in str(warning.message)]


@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("kind", ONLY_STACKED)
def test_stacks_that_others_would_misread_are_written_unquantized(
    kind, scaling, checkpoint, ours, stock, logits, error, tmp_path
):
    folder = checkpoint(kind, num_experts_per_tok=4)
    with pytest.warns(UserWarning, match="writing the experts unquantized"):
        quantize_checkpoint(folder, tmp_path / "quantized", scaling, device="cpu")
    with pytest.warns(UserWarning, match="writing the experts unquantized"):
        fp8lora.save_merged(ours(folder, scaling), tmp_path / "merged", "fp8")
    for written in tmp_path.iterdir():
        assert error(logits(stock(written)), logits(stock(folder))) < 0.1


@pytest.fixture
def wide(checkpoint):
    """A Qwen3-MoE whose experts have several blocks."""
    return checkpoint("qwen3_moe", moe_intermediate_size=256)


@pytest.fixture
def edited(wide, tmp_path):
    """It in FP8, once `change` has had its tensors and its quantization_config."""

    def make(change, scaling="block", skip=()):
        folder = tmp_path / "edited"
        shutil.rmtree(folder, ignore_errors=True)
        quantize_checkpoint(wide, folder, scaling, skip=skip, device="cpu")
        tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
        config = json.loads((folder / "config.json").read_text())
        change(tensors, config["quantization_config"])
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


@pytest.mark.parametrize(("scaling", "suffix"), [("block", "_scale_inv"), ("row", "_scale")])
def test_stacked_as_transformers_holds_them(scaling, suffix, edited, wide, ours):
    def restack(tensors, config):
        for layer in (EXPERTS, EXPERTS.replace("0", "1")):
            for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                for end in ("", suffix):
                    keys = [[f"{layer}.{e}.{p}_proj.weight{end}" for p in parts] for e in range(4)]
                    whole = [torch.cat([tensors.pop(key) for key in own]) for own in keys]
                    tensors[f"{layer}.{name}_proj{end}"] = torch.stack(whole)

    wanted = stacks(ours(wide, scaling))
    assert_equal(stacks(ours(edited(restack, scaling))), wanted)


def test_one_scale_for_each_matrix_and_calibration_beside_it(edited, wide, ours):
    def to_scalars(tensors, config):
        config["config_groups"]["group_0"]["weights"]["strategy"] = "tensor"
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name] = tensors[name][0, 0].clone()
            tensors[name.replace("weight_scale", "input_scale")] = torch.ones(())

    wanted = stacks(ours(wide, "tensor"))
    assert_equal(stacks(ours(edited(to_scalars, "tensor"))), wanted)


def drop(*endings):
    return lambda tensors, _: [tensors.pop(f"{EXPERTS}.{ending}") for ending in endings]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            drop("2.up_proj.weight_scale_inv"),
            r"experts\.2\.up_proj\.weight is FP8 and needs one scale",
        ),
        (
            drop("2.down_proj.weight", "2.down_proj.weight_scale_inv"),
            r"lacks .*experts\.2\.down_proj\.weight",
        ),
        (
            drop("2.up_proj.weight", "2.up_proj.weight_scale_inv"),
            r"lacks .*experts\.2\.up_proj\.weight",
        ),
        (
            lambda t, _: t[f"{EXPERTS}.3.up_proj.weight"].view(torch.uint8)[5].fill_(0x7F),
            r"experts\.gate_up_proj holds NaN",
        ),
        (lambda _, config: config.update(quant_method="mxfp4"), "quant_method is 'mxfp4'"),
    ],
    ids=["no scale", "no down", "no up", "NaN", "MXFP4"],
)
def test_damage_is_named(change, message, edited, ours):
    with pytest.raises(CheckpointError, match=message):
        ours(edited(change))


def test_an_fp8_checkpoints_bf16_experts_are_kept_and_named(edited, ours):
    """Release 0.1 wrote all of its FP8 exports so."""
    folder = edited(lambda *_: None, skip=["experts"])
    with pytest.warns(UserWarning, match="checkpoint does not quantize them"):
        model = ours(folder)
    stored = load_file(folder / "model.safetensors")[f"{EXPERTS}.1.down_proj.weight"]
    assert_equal(model.get_parameter(f"{EXPERTS}.down_proj")[1], stored.float())

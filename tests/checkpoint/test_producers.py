"""Checkpoints that other projects' own code wrote. They live outside the repository."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp8lora
from fp8lora.checkpoint import CheckpointError

SAMPLES = Path(__file__).parents[2] / "../shared/checkpoints"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs ../shared/checkpoints")

DOWN_PROJECTION_BLOCKS = {
    "hf-block-128": (128, 128),
    "hf-block-ragged": (128, 128),
    "hf-block-64x128": (64, 128),
    "hf-tensor-static": (128, 256),
    "fbgemm-row": (1, 320),
    "compressed-tensors-channel": (1, 320),
    "torchao-row": (1, 320),
    "modelopt-tensor": (128, 256),
}


@pytest.mark.parametrize("name", DOWN_PROJECTION_BLOCKS)
@pytest.mark.parametrize(("activations", "limit"), [("bf16", 0.02), ("fp8", 0.1)])
def test_gives_the_expected_logits_and_trains(name, activations, limit, device, error, lora_config):
    expected = load_file(SAMPLES / f"{name}.expected.safetensors")
    ids = expected["input_ids"].to(device)
    model = fp8lora.from_pretrained(SAMPLES / name, activations=activations, device_map=device)
    assert error(model(ids).logits.float().cpu(), expected["logits"]) < limit

    stored = load_file(SAMPLES / name / "model.safetensors")
    layers = {key: m for key, m in model.named_modules() if isinstance(m, fp8lora.FP8Linear)}
    assert len(layers) == 7
    for key, layer in layers.items():
        qdata = stored.get(f"{key}.weight", stored.get(f"{key}._weight_qdata"))
        assert torch.equal(layer.weight.qdata.view(torch.uint8).cpu(), qdata.view(torch.uint8))
        assert layer.weight.activation_bound == (900 if name == "fbgemm-row" else None)
    assert model.model.layers[0].mlp.down_proj.weight.block_size == DOWN_PROJECTION_BLOCKS[name]

    model = fp8lora.get_peft_model(model, lora_config()).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    before = model(ids, labels=ids).loss
    before.backward()
    optimizer.step()
    assert model(ids, labels=ids).loss < before


@pytest.mark.parametrize("name", DOWN_PROJECTION_BLOCKS)
@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_survives_an_export(name, format, tmp_path, error):
    expected = load_file(SAMPLES / f"{name}.expected.safetensors")
    fp8lora.checkpoint.export_checkpoint(SAMPLES / name, None, tmp_path, format)
    model = fp8lora.from_pretrained(tmp_path, False, dtype=torch.float32, device_map="cpu")
    limit = 0.01 if format == "bf16" else 1e-4
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < limit


@pytest.mark.parametrize(
    ("name", "named"),
    [("refuse-missing-scale", "model.layers.0.mlp.up_proj.weight"), ("refuse-int4", "pack-quant")],
)
def test_is_refused(name, named):
    with pytest.raises(CheckpointError, match=named):
        fp8lora.from_pretrained(SAMPLES / name)

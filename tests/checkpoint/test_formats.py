"""Each producer's layout, and what must be refused, on checkpoints with a single weight."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import fp8lora
from fp8lora.checkpoint import CheckpointError
from fp8lora.checkpoint.reader import Checkpoint
from fp8lora.checkpoint.source import Source

FP8 = torch.float8_e4m3fn
N, K = 160, 288
QDATA = torch.linspace(-448, 448, N * K).view(N, K).to(FP8)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(directory, config, tensors, metadata=None):
    """Puts each tensor in a shard of its own."""
    (directory / "config.json").write_text(json.dumps({"quantization_config": config}))
    files = {f"layer.{leaf}": f"{index}.safetensors" for index, leaf in enumerate(tensors)}
    for (name, file), tensor in zip(files.items(), tensors.values(), strict=True):
        save_file({name: tensor}, directory / file, metadata)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def read(directory):
    checkpoint = Checkpoint(Source(directory))
    (name,) = checkpoint.names
    return checkpoint.read(name)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def values(qdata, scale, block):
    rows, columns = (torch.arange(size) // b for size, b in zip(qdata.shape, block, strict=True))
    return qdata.float() * scale.view(rows[-1] + 1, columns[-1] + 1)[rows][:, columns]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    block=st.tuples(st.integers(1, 200), st.integers(1, 300)),
    leaf=st.sampled_from(["weight_scale_inv", "weight_scale", "scale"]),
    dtype=st.sampled_from(["bfloat16", "float16", "float32", "float8_e8m0fnu", "uint8"]),
)
def test_scales_of_any_block_name_and_dtype_are_multiplied_in(block, leaf, dtype):
    grid = (-(-N // block[0]), -(-K // block[1]))
    exponents = torch.randint(-12, 3, grid, generator=torch.Generator().manual_seed(0))
    scale = 2.0**exponents
    stored = (exponents + 127 if dtype == "uint8" else scale).to(getattr(torch, dtype))
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), BLOCKS | {"weight_block_size": block}, {"weight": QDATA, leaf: stored})
        weight = read(name)
        assert weight.block_size == block
        assert torch.equal(weight.dequantize(torch.float32), values(QDATA, scale, block))


@pytest.mark.parametrize(
    ("config", "shape", "block"),
    [
        *[(BLOCKS | {"weight_block_size": None}, shape, (N, K)) for shape in ([], [1], [1, 1])],
        ({"quant_method": "fp8", "activation_scheme": "static"}, [], (N, K)),
        ({"quant_method": "FP8", "activation_scheme": "Dynamic"}, [2, 3], (128, 128)),
        ({"quant_method": "fbgemm_fp8"}, [N, 1], (1, K)),
        (compressed(strategy="tensor"), [1], (N, K)),
        (compressed(strategy="channel"), [N, 1], (1, K)),
        (compressed(strategy="block", block_structure=[64, 128]), [3, 3], (64, 128)),
        (compressed(strategy="group", group_size=32), [N, 9], (1, 32)),
        (BLOCKS | {"fmt": "float8_e4m3fn"}, [2, 3], (128, 128)),
        (modelopt("FP8"), [], (N, K)),
        ({"quant_method": "modelopt_fp8"}, [], (N, K)),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}}, [], (N, K)),
        ({"producer": {}, "quantization": {"quant_algo": "FP8_PB_WO"}}, [2, 3], (128, 128)),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), [N], (1, K)),
        (modelopt("FP8_PB_WO"), [2, 1, 3, 1], (128, 128)),
    ],
)
def test_layouts(config, shape, block, tmp_path):
    scale = torch.rand(shape)
    write(tmp_path, config, {"weight": QDATA, "weight_scale": scale, "input_scale": torch.ones(())})
    weight = read(tmp_path)
    assert weight.block_size == block
    assert torch.equal(weight.dequantize(torch.float32), values(QDATA, scale, block))


def test_older_modelopt_has_only_a_sidecar(tmp_path):
    write(tmp_path, None, {"weight": QDATA, "weight_scale": torch.tensor(0.5)})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert torch.equal(read(tmp_path).dequantize(torch.float32), QDATA.float() / 2)


def test_groups_that_fit_alike_need_a_name(tmp_path):
    config = compressed(strategy="block", block_structure=[128, 128])
    other = compressed(strategy="block", block_structure=[96, 96])["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = other
    tensors = {"weight": QDATA, "weight_scale": torch.ones(2, 3)}
    write(tmp_path, config, tensors)
    with pytest.raises(CheckpointError, match=r"layer\.weight_scale fits"):
        read(tmp_path)
    other["targets"] = ["layer"]
    write(tmp_path, config, tensors)
    assert read(tmp_path).block_size == (96, 96)


@pytest.mark.parametrize("granularity", ["PerRow", "PerTensor"])
def test_reads_what_torchao_writes(granularity, tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    theirs = ao.Float8Tensor.from_hp(
        torch.randn(N, K),
        granularity=getattr(ao, granularity)(),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(hp_value_ub=500.0),
    )
    tensors, metadata = flatten_tensor_state_dict({"layer.weight": theirs})
    parts = {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}
    write(tmp_path, {"quant_method": "torchao"}, parts, metadata)
    ours = read(tmp_path)
    assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize())
    assert ours.activation_bound == 500


GRID = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        (BLOCKS, {"weight_scale": None}, "layer.weight is FP8 and needs one scale"),
        (BLOCKS, {"weight_scale_inv": GRID}, "layer.weight_scale_inv and layer.weight_scale"),
        (BLOCKS, {"weight_scale": torch.ones(3, 2)}, "layer.weight_scale has shape"),
        (BLOCKS, {"weight_scale": torch.ones(6)}, "layer.weight_scale has shape"),
        (BLOCKS, {"weight_scale": torch.ones(())}, "layer.weight_scale has shape"),
        (BLOCKS, {"weight_scale": GRID * torch.nan}, "layer.weight_scale holds"),
        (BLOCKS, {"weight_scale": GRID * torch.inf}, "layer.weight_scale holds"),
        (BLOCKS, {"weight_scale": -GRID}, "layer.weight_scale holds"),
        (BLOCKS, {"weight_scale": (GRID * 255).byte()}, "layer.weight_scale holds"),
        (BLOCKS, {"weight_scale": GRID.int()}, "layer.weight_scale is I32"),
        (BLOCKS, {"weight": QDATA.view(torch.float8_e5m2)}, "layer.weight .*E5M2"),
        (BLOCKS, {"weight": QDATA.view(torch.float8_e4m3fnuz)}, "layer.weight .*FNUZ"),
        (BLOCKS, {"weight": QDATA.view(torch.int8)}, "layer.weight .*I8"),
        (BLOCKS, {"weight": QDATA.bfloat16()}, "layer.weight_scale not applied"),
        (BLOCKS, {"weight": QDATA.view(2, -1, K)}, r"layer.weight .*needs \[2, 1, 3\]"),
        (BLOCKS, {"weight": QDATA.flatten()}, "layer.weight .*neither a matrix nor a stack"),
        (BLOCKS, {"experts.0.up.weight": QDATA}, "layer.experts.0.up.weight .*one scale"),
        (BLOCKS, {"experts.gate_up_proj": QDATA}, "layer.experts.gate_up_proj .*one scale"),
        (BLOCKS, {"weight_zero_point": GRID}, "layer.weight_zero_point"),
        (BLOCKS, {"pre_quant_scale": torch.ones(K)}, "layer.pre_quant_scale"),
        (None, {}, "quantization_config"),
        ("fp8", {}, "quantization_config"),
        ({"quant_method": "gptq"}, {}, "quant_method is 'gptq'"),
        (BLOCKS | {"fmt": "e5m2"}, {}, "fmt"),
        (BLOCKS | {"weight_block_size": [0, 128]}, {}, "weight_block_size"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": -1}, {}, "activation_scale_ub"),
        (compressed(num_bits=4), {}, "num_bits"),
        (compressed(type="int"), {}, "type is 'int'"),
        (compressed(symmetric=False), {}, "symmetric"),
        (compressed() | {"transform_config": {"config_groups": 1}}, {}, "transform_config"),
        (modelopt("NVFP4"), {}, "quant_algo"),
        ({"quant_method": "modelopt_fp8", "quantization": modelopt("NVFP4")}, {}, "quant_algo"),
        ({"quant_method": "torchao"}, {}, "no torchao entry for layer.weight"),
    ],
)
def test_refusals_name_the_tensor_or_field(config, tensors, named, tmp_path):
    tensors = {"weight": QDATA, "weight_scale": GRID} | tensors
    write(tmp_path, config, {leaf: t for leaf, t in tensors.items() if t is not None})
    with pytest.raises(CheckpointError, match=named):
        read(tmp_path)


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def fp8_checkpoint(bf16_checkpoint, tmp_path):
    fp8lora.checkpoint.quantize_checkpoint(bf16_checkpoint, tmp_path / "fp8", block_size=(64, 64))
    return tmp_path / "fp8"


@pytest.mark.filterwarnings("ignore:ignoring .*weight_scale_inv")
@pytest.mark.parametrize("stale_scale", [{}, {f"{UP}_scale_inv": None}])
def test_the_stored_dtype_wins_over_the_skip_list(stale_scale, fp8_checkpoint, edit):
    plain = torch.randn(320, 192, dtype=torch.bfloat16)
    config = BLOCKS | {"weight_block_size": [64, 64], "modules_to_not_convert": ["down_proj"]}
    edit(fp8_checkpoint, {UP: plain} | stale_scale, quantization_config=config)
    mlp = fp8lora.from_pretrained(fp8_checkpoint, device_map="cpu").model.layers[0].mlp
    assert torch.equal(mlp.up_proj.weight, plain)
    assert mlp.down_proj.weight.block_size == (64, 64)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_nan_bytes_are_refused(byte, fp8_checkpoint, edit, device):
    qdata = torch.zeros(320, 192, dtype=torch.uint8)
    qdata[7, 9] = byte
    edit(fp8_checkpoint, {UP: qdata.view(FP8)})
    with pytest.raises(CheckpointError, match=f"{UP} holds NaN"):
        fp8lora.from_pretrained(fp8_checkpoint, device_map=device)


def test_an_fp8_embedding_is_expanded(fp8_checkpoint, edit):
    table = fp8lora.quantize(torch.randn(64, 192).bfloat16(), "block", block_size=(64, 64))
    name = "model.embed_tokens.weight"
    edit(fp8_checkpoint, {name: table.qdata, f"{name}_scale_inv": table.scale})
    model = fp8lora.from_pretrained(fp8_checkpoint, device_map="cpu")
    assert torch.equal(model.get_input_embeddings().weight, table.dequantize())


def test_per_tensor_projections_are_joined_without_requantizing(bf16_checkpoint, edit):
    names = [f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv"]
    weights = [
        fp8lora.quantize(torch.randn(rows, 192) * size, "tensor")
        for rows, size in [(192, 1), (64, 0.1), (64, 7)]
    ]
    tensors = {}
    for name, weight in zip(names, weights, strict=True):
        tensors |= {name: weight.qdata, f"{name}_scale": weight.scale}
    edit(bf16_checkpoint, tensors, quantization_config=modelopt("FP8"))
    model = fp8lora.from_pretrained(bf16_checkpoint, device_map="cpu")
    joined = fp8lora.runtime.storage.join_weights([model.get_parameter(name) for name in names])
    wanted = torch.cat([weight.dequantize() for weight in weights])
    assert torch.equal(joined.dequantize(torch.float32), wanted)

"""`from_pretrained` on ordinary checkpoints."""

import copy
import json

import pytest
import torch
import transformers

import fp8lora
from fp8lora.checkpoint import CheckpointError
from fp8lora.runtime.storage import join_weights


@pytest.mark.parametrize("load_in_fp8", [True, "block", "tensor"])
def test_equals_quantizing_in_memory(load_in_fp8, bf16_checkpoint, device, logits):
    modes = {"activations": "bf16", "backward": "fp8", "block_size": (64, 128)}
    model = fp8lora.from_pretrained(bf16_checkpoint, load_in_fp8, device_map=device, **modes)
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        bf16_checkpoint, use_kernels=False
    ).to(device)
    fp8lora.quantize_model(stock, "row" if load_in_fp8 is True else load_in_fp8, **modes)
    assert torch.equal(logits(model), logits(stock))
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {device}
    assert type(model.lm_head) is torch.nn.Linear and not model.training
    attention = model.model.layers[0].self_attn
    weights = [layer.weight for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert join_weights(weights) is not None and weights[0].backward == "fp8"


@pytest.mark.parametrize(("activations", "backward"), [("fp8", "fp8"), ("bf16", "exact")])
def test_the_backward_follows_the_activations_by_default(activations, backward, bf16_checkpoint):
    stock = transformers.AutoModelForCausalLM.from_pretrained(bf16_checkpoint)
    for model in (
        fp8lora.from_pretrained(bf16_checkpoint, activations=activations),
        fp8lora.quantize_model(stock, activations=activations),
    ):
        assert model.model.layers[0].mlp.down_proj.weight.backward == backward


FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "gemma3_text": {"head_dim": 32},
    "phi3": {},
    "gpt_neox": {},  # transformers renames its head
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 192},
    "falcon": {},  # its linear layers are a subclass
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_any_causal_lm_loads_and_exports(kind, make_model, tmp_path, logits, error):
    stock = make_model(kind, **FAMILIES[kind])
    stock.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    plain = fp8lora.from_pretrained(tmp_path / "in", False, device_map="cpu")
    assert torch.equal(logits(plain), logits(stock))

    model = fp8lora.from_pretrained(tmp_path / "in", "block", activations="bf16", device_map="cpu")
    assert fp8lora.verify_fp8_conversion(model)["fp8_count"] >= 4
    assert 0 < error(logits(model), logits(stock)) < 0.15
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == stock.config.tie_word_embeddings

    fp8lora.save_merged(model, tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert error(logits(merged), logits(model)) < 0.02
    fp8lora.save_merged(model, tmp_path / "saved", "fp8")
    fp8lora.checkpoint.quantize_checkpoint(tmp_path / "in", tmp_path / "streamed", device="cpu")
    for name in ("saved", "streamed"):
        again = fp8lora.from_pretrained(tmp_path / name, activations="bf16", device_map="cpu")
        assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize(
    ("kind", "text", "vision"),
    [
        ("gemma3", {}, {"num_hidden_layers": 1, "num_attention_heads": 2}),
        ("qwen3_5", {"num_hidden_layers": 4}, {"depth": 1, "num_heads": 2}),  # loads as text only
    ],
)
def test_a_multimodal_checkpoint(kind, text, vision, tmp_path, logits, error):
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    text = sizes | {"vocab_size": 64, "head_dim": 32, "num_hidden_layers": 1} | text
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=sizes | vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    whole.save_pretrained(tmp_path / "in")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
    model = fp8lora.from_pretrained(tmp_path / "in", activations="bf16", device_map="cpu")
    assert type(model) is type(stock) and 0 < error(logits(model), logits(stock)) < 0.1
    fp8lora.save_merged(model, tmp_path / "saved", "fp8")
    fp8lora.checkpoint.quantize_checkpoint(tmp_path / "in", tmp_path / "streamed", "row")
    for name in ("saved", "streamed"):
        again = fp8lora.from_pretrained(tmp_path / name, activations="bf16", device_map="cpu")
        assert torch.equal(logits(again), logits(model))


def test_says_when_little_can_be_quantized(make_model, tmp_path):
    make_model("gpt2").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="only 0%"):
        fp8lora.from_pretrained(tmp_path)


def test_passes_keywords_on_and_reads_the_generation_config(bf16_checkpoint):
    (bf16_checkpoint / "generation_config.json").write_text('{"eos_token_id": [2, 5]}')
    model = fp8lora.from_pretrained(
        bf16_checkpoint.parent,
        subfolder=bf16_checkpoint.name,
        dtype="float32",
        attn_implementation="eager",
        attention_dropout=0.25,
        fast_inference=True,
        max_lora_rank=32,
    )
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert (model.config._attn_implementation, model.config.attention_dropout) == ("eager", 0.25)
    assert model.generation_config.eos_token_id == [2, 5]
    assert model.name_or_path == str(bf16_checkpoint.parent)
    assert model.fp8lora_rollout_options == {"fast_inference": True, "max_lora_rank": 32}


def test_end_token_comes_from_the_config_if_need_be(bf16_checkpoint):
    (bf16_checkpoint / "generation_config.json").unlink()
    assert fp8lora.from_pretrained(bf16_checkpoint).generation_config.eos_token_id == 2


def test_reads_a_hub_name_from_the_cache(bf16_checkpoint, tmp_path, logits):
    repository, commit = tmp_path / "cache/models--some--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots").mkdir()
    wanted = logits(fp8lora.from_pretrained(bf16_checkpoint))
    bf16_checkpoint.rename(repository / "snapshots" / commit)
    hub = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    assert torch.equal(logits(fp8lora.from_pretrained("some/model", **hub)), wanted)
    with pytest.raises(CheckpointError, match="some/other"):
        fp8lora.from_pretrained("some/other", **hub)


def test_conversions_of_a_loaded_model(bf16_checkpoint, logits):
    model = fp8lora.from_pretrained(bf16_checkpoint, device_map="cpu")
    wanted, duplicate = logits(model), copy.deepcopy(model)
    duplicate.load_state_dict(model.state_dict())
    assert torch.equal(logits(duplicate.cpu()), wanted)
    mlp = duplicate.float().to(torch.bfloat16).model.layers[0].mlp
    assert join_weights([mlp.gate_proj.weight, mlp.up_proj.weight]) is not None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, bf16_checkpoint, logits):
    wanted = logits(fp8lora.from_pretrained(bf16_checkpoint))
    for file in bf16_checkpoint.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert torch.equal(logits(fp8lora.from_pretrained(bf16_checkpoint)), wanted)


def test_remote_code_runs_only_on_request(bf16_checkpoint, edit, tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    (bf16_checkpoint / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit(bf16_checkpoint, model_type="own", auto_map=auto_map)
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        fp8lora.from_pretrained(bf16_checkpoint)
    model = fp8lora.from_pretrained(bf16_checkpoint, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "value",
    [None, torch.zeros(8, 8), torch.full((320, 192), torch.inf)],
    ids=["none", "shape", "inf"],
)
def test_a_missing_or_broken_weight_is_named(value, bf16_checkpoint, edit):
    edit(bf16_checkpoint, {UP: value})
    with pytest.raises(CheckpointError, match=UP):
        fp8lora.from_pretrained(bf16_checkpoint)


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("model.safetensors", lambda data: data[:-500], r"cut off .* model\."),
        ("model.safetensors", lambda data: data[:20], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: b"version 1\noid sha256:0\n", "git lfs pull"),
        ("config.json", lambda data: data[:-5], r"config\.json is not valid"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b'{"a":' * 100_000, "nested"),
        ("config.json", lambda data: b'{"a":' * 70 + b"1" + b"}" * 70, "nested"),
        ("config.json", lambda data: b"{}", "model_type"),
        ("config.json", lambda data: data.replace(b"silu", b"silo"), r"config\.json .*silo"),
    ],
)
def test_a_damaged_file_is_named(file, damage, named, bf16_checkpoint):
    path = bf16_checkpoint / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=named):
        fp8lora.from_pretrained(bf16_checkpoint)


def test_pickles_are_not_read(bf16_checkpoint):
    (bf16_checkpoint / "model.safetensors").rename(bf16_checkpoint / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="never read"):
        fp8lora.from_pretrained(bf16_checkpoint)


@pytest.mark.parametrize("file", ["absent.safetensors", "../bf16/shard.safetensors"])
def test_an_index_must_name_its_own_files(file, bf16_checkpoint):
    (bf16_checkpoint / "model.safetensors").rename(bf16_checkpoint / "shard.safetensors")
    index = json.dumps({"weight_map": {UP: file}})
    (bf16_checkpoint / "model.safetensors.index.json").write_text(index)
    with pytest.raises(CheckpointError, match=UP):
        fp8lora.from_pretrained(bf16_checkpoint)


@pytest.mark.parametrize(
    "option",
    [
        {"load_in_fp8": "rows"},
        {"load_in_4bit": True},
        {"activations": "int8"},
        {"block_size": (128,)},
        {"device_map": {"model": 0, "lm_head": "cpu"}},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(option, bf16_checkpoint):
    with pytest.raises(ValueError, match=next(iter(option))):
        fp8lora.from_pretrained(bf16_checkpoint, **option)

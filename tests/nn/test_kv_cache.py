"""`kv_cache="fp8"` is part of the model: every way of running it rounds."""

import json

import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.checkpoint import export_checkpoint
from fp8lora.commands.cli import main
from fp8lora.nn.kv_cache import kv_cache_of
from fp8lora.ops.attention import fp8_cache
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
IDS = torch.arange(10, 34)[None]


def saved(folder, kind="qwen3", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base")


def load(base, is_fused=True, **options):
    model = fp8lora.from_pretrained(base, activations="bf16", device_map="cpu", **options)
    for layer in () if is_fused else model.get_decoder().layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return fp8lora.get_peft_model(model, lora)


def rounding_attention(module, q, k, v, mask, **options):
    k, v = (x + (y - x).detach() for x, y in zip((k, v), fp8_cache.rounded(k, v), strict=True))
    return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)


def logprobs_and_gradients(model, packed):
    model.zero_grad()
    if packed:
        with (scorer := Scorer(model.get_base_model())).scoring():
            found = scorer([Sample(IDS[0, :1].tolist(), IDS[0, 1:].tolist())]).logprobs
            found.sum().backward()
    else:
        found = model(IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
        found.sum().backward()
    return found, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_it_is_attention_on_rounded_heads_with_gradients_straight_through(
    tmp_path, kind, packed, is_fused
):
    hybrid = {"layer_types": ["linear_attention", "full_attention"]}
    base = saved(tmp_path, kind, **hybrid if kind != "qwen3" else {})
    transformers.AttentionInterface.register("rounding", rounding_attention)
    wanted = logprobs_and_gradients(load(base, attn_implementation="rounding"), packed=False)
    found = logprobs_and_gradients(load(base, is_fused, kv_cache="fp8"), packed)
    plain = logprobs_and_gradients(load(base), packed)
    for ours, theirs, unrounded in zip(found, wanted, plain, strict=True):
        assert (ours - theirs).norm() < (unrounded - theirs).norm() / 100


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [True, False])
def test_transformers_cache_holds_rounded_heads(base, is_fused):
    [layer, _] = load(base, is_fused, kv_cache="fp8")(IDS, use_cache=True).past_key_values.layers
    assert all(torch.equal(x, fp8_cache.rounded(x, x)[0]) for x in (layer.keys, layer.values))


@torch.no_grad()
def test_a_compiled_model_rounds(base):
    model = load(base, kv_cache="fp8")
    found = torch.compile(model, backend="eager")(IDS, use_cache=False).logits
    wanted = model(IDS).logits
    assert (found - wanted).norm() < (load(base)(IDS).logits - wanted).norm() / 100


def test_what_cannot_round_is_refused(base):
    with pytest.raises(ValueError, match="kv_cache must be 'bf16' or 'fp8', got 'int8'"):
        load(base, kv_cache="int8")
    with pytest.raises(ValueError, match="cannot have kv_cache='fp8': it is not FP8"):
        load(base, kv_cache="fp8", load_in_fp8=False)


def test_a_run_records_it(base, tmp_path, caplog):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": [3, 4], "completion": [5, 6]}))
    run = tmp_path / "run"
    line = ["sft", f"--model={base}", f"--data={tmp_path}/rows.jsonl", f"--output-dir={run}"]
    assert main([*line, "--max-steps=1", "--save-steps=1", "--kv-cache=fp8"]) == 0
    assert kv_cache_of(fp8lora.from_adapter(run)) == "fp8"
    with pytest.warns(UserWarning, match="using kv_cache = 'bf16', though"):
        assert kv_cache_of(fp8lora.from_adapter(run, kv_cache="bf16")) == "bf16"
    assert main([*line, "--max-steps=2", "--resume"]) == 0
    assert "kv_cache changed from 'fp8' to 'bf16'" in caplog.text
    with pytest.warns(UserWarning, match="load_in_fp8"):
        export_checkpoint(None, run, tmp_path / "merged", load_in_fp8=False)

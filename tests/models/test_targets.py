"""Which layers get an adapter, on models with towers and with experts."""

import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file

import fp8lora
from fp8lora.models.targets import with_expert_rank

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
LEFT_OUT = "gives the experts no adapter"


def in_towers(names):
    return [name for name in names if "lora_" in name and ".language_model." not in name]


@pytest.mark.parametrize("targets", ["all-linear", SEVEN, r".*\.(q|v)_proj"], ids=str)
@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl"])
def test_towers_get_no_adapter(kind, targets, checkpoint, ours, stock, adapt, logits, tmp_path):
    model = adapt(ours(checkpoint(kind), False), fp8lora.get_peft_model, target_modules=targets)
    assert not in_towers(model.state_dict())
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        theirs = peft.PeftModel.from_pretrained(stock(checkpoint(kind)), tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model))


@pytest.mark.parametrize("targets", [["q_proj", "fc1"], r".*(vision_tower|language_model).*q_proj"])
def test_a_target_that_is_meant_for_a_tower_reaches_it(targets, checkpoint, ours, adapt, tmp_path):
    model = adapt(ours(checkpoint("gemma3")), fp8lora.get_peft_model, target_modules=targets)
    model.save_pretrained(tmp_path)
    assert in_towers(load_file(tmp_path / "adapter_model.safetensors"))


def test_peft_itself_takes_the_usual_names_on_gemma_4(checkpoint, ours, adapt):
    model = adapt(ours(checkpoint("gemma4", has_audio=True)), target_modules=SEVEN)
    assert len(model.targeted_module_names) == 14 and not in_towers(model.state_dict())


def test_pefts_own_idle_adapters_on_towers_are_not_saved(checkpoint, ours, logits, tmp_path):
    folder, ids = checkpoint("mistral3"), torch.arange(12, 24)[None]
    model = peft.get_peft_model(ours(folder), peft.LoraConfig(target_modules="all-linear"))
    assert in_towers(model.state_dict())
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=0.01).step()
    model.save_pretrained(tmp_path)
    assert not in_towers(load_file(tmp_path / "adapter_model.safetensors"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        again = peft.PeftModel.from_pretrained(ours(folder), tmp_path)
    torch.testing.assert_close(logits(again), logits(model))


@pytest.mark.parametrize("wrap", [fp8lora.get_peft_model, peft.get_peft_model], ids=["our", "peft"])
@pytest.mark.parametrize("kind", ["qwen3_5_moe", "granitemoe", "qwen3_vl_moe", "mixtral"])
def test_experts_that_the_usual_names_miss_are_named(kind, wrap, checkpoint, ours, adapt):
    with pytest.warns(UserWarning, match=LEFT_OUT) as caught:
        adapt(ours(checkpoint(kind)), wrap, target_modules=SEVEN)
    assert sum(LEFT_OUT in str(warning.message) for warning in caught) == 1


def add_second_adapter(base, config):
    peft.get_peft_model(base, peft.LoraConfig(target_modules=ATTENTION)).add_adapter("b", config)


@pytest.mark.parametrize(
    "add",
    [peft.get_peft_model, add_second_adapter, lambda base, config: base.add_adapter(config)],
    ids=["peft", "second", "transformers"],
)
@pytest.mark.parametrize("targets", ["all-linear", SEVEN, ["q_proj", "input_linear"]], ids=str)
def test_every_route_names_the_experts_that_it_misses(targets, add, checkpoint, ours):
    with pytest.warns(UserWarning, match=LEFT_OUT) as caught:
        add(ours(checkpoint("granitemoe")), peft.LoraConfig(target_modules=targets))
    assert sum(LEFT_OUT in str(warning.message) for warning in caught) == 1


def test_a_dense_text_model_installs_no_hook_in_torch(checkpoint, ours, adapt, monkeypatch):
    monkeypatch.setattr("fp8lora.interop.wrapping._start_watching", pytest.fail)
    adapt(ours(checkpoint("llama")))


@pytest.mark.filterwarnings(f"error:.*{LEFT_OUT}")
def test_peft_is_left_alone_on_a_base_that_is_not_ours(checkpoint, ours, stock, adapt):
    ours(checkpoint("granitemoe"))
    for kind in ("granitemoe", "qwen3_5"):
        model = adapt(stock(checkpoint(kind)))
        assert type(model) is peft.PeftModelForCausalLM
        assert "inject_adapter" not in vars(model.base_model)


@pytest.mark.filterwarnings(f"error:.*{LEFT_OUT}")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"target_modules": SEVEN}),
        ("granitemoe", {"target_modules": ATTENTION}),
        ("granitemoe", {"target_parameters": []}),
    ],
)
def test_no_warning_where_the_targets_mean_what_they_say(kind, settings, checkpoint, ours, adapt):
    adapt(ours(checkpoint(kind)), fp8lora.get_peft_model, **settings)


@pytest.mark.parametrize("setting", [{"lora_dropout": 0.05}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("targets", ["all-linear", SEVEN], ids=str)
def test_what_experts_cannot_take_is_named(targets, setting, checkpoint, ours, adapt):
    base = ours(checkpoint("qwen3_moe"))
    with pytest.raises(ValueError, match=r"experts .*take no dropout, DoRA.*--expert-rank 0"):
        adapt(base, fp8lora.get_peft_model, target_modules=targets, **setting)


@pytest.mark.filterwarnings(f"error:.*{LEFT_OUT}", "ignore:.*to say how its base was loaded")
@pytest.mark.parametrize("targets", ["all-linear", SEVEN], ids=str)
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_next"])
def test_rank_0_keeps_off_the_experts(kind, targets, checkpoint, ours, adapt, tmp_path):
    """With this many layers PEFT shortens their names, and Qwen3-Next has two `down_proj`s."""
    deeper = {"num_hidden_layers": 4, "layer_types": ("full_attention",) * 4}
    base = ours(checkpoint(kind, **deeper))
    settings = with_expert_rank(base, {"target_modules": targets}, 0)
    adapt(base, fp8lora.get_peft_model, **settings).save_pretrained(tmp_path)
    names = [name for name in fp8lora.from_adapter(tmp_path).state_dict() if "lora_" in name]
    assert names and not any(".experts." in name for name in names)


def test_targets_that_match_nothing_are_named(checkpoint, ours, adapt, recwarn):
    """Phi-3 joins its projections. Qwen3-MoE has no `up_proj`, but its experts do."""
    for kind in ("phi3", "qwen3_moe"):
        adapt(ours(checkpoint(kind)), fp8lora.get_peft_model, target_modules=SEVEN)
    [warning] = [str(w.message) for w in recwarn if "match no layer" in str(w.message)]
    assert "['gate_proj', 'k_proj', 'q_proj', 'up_proj', 'v_proj']" in warning

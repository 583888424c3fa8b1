"""A layer is planned once, by whichever route it got its adapters, and every change is noticed."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from twins import (
    assert_same_step,
    bf16_or_fp32_base,
    build,
    calls,
    distance,
    fused_layers,
    lora_config,
    step,
    tokens,
)

import fp8lora
from fp8lora.nn import decoder
from fp8lora.ops import backend


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def doubling_subclass(module):
    stock = type(module)
    members = {"forward": lambda self, x: 2 * stock.forward(self, x)}
    module.__class__ = type(stock.__name__, (stock,), members)


def shrink_rank(layer):
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    down.data, up.data = down.data[:2].clone(), up.data[:, :2].clone()


UNFUSING = {
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "subclassed MLP": lambda layer: doubling_subclass(layer.mlp),
    "wrapped MLP": lambda layer: setattr(layer, "mlp", Doubled(layer.mlp)),
    "subclassed norm": lambda layer: doubling_subclass(layer.self_attn.k_norm),
    "subclassed projection": lambda layer: doubling_subclass(layer.mlp.up_proj),
    "subclassed base": lambda layer: doubling_subclass(layer.mlp.up_proj.base_layer),
    "subclassed adapter": lambda layer: doubling_subclass(layer.mlp.up_proj.lora_B["default"]),
    "another dropout": lambda layer: layer.mlp.up_proj.lora_dropout.update({"default": nn.Tanh()}),
    "replaced forward": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.tanh),
    "hook": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, args: 3 * args[0]),
    "trained norm": lambda layer: layer.input_layernorm.weight.requires_grad_(),
}
KEEPING = {
    "scaling": lambda layer: layer.mlp.up_proj.set_scale("default", 5),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "norm's values": lambda layer: layer.input_layernorm.weight.data.mul_(2),
    "adapter's values": lambda layer: layer.mlp.up_proj.lora_B["default"].weight.data.mul_(9),
    "adapter's rank": lambda layer: shrink_rank(layer.mlp.up_proj),
    "weight's scales": lambda layer: layer.self_attn.k_proj.weight.scale.mul_(2),
    "weight's data": lambda layer: setattr(
        layer.mlp.up_proj.weight, "data", layer.mlp.gate_proj.weight.clone()
    ),
}


@pytest.mark.parametrize("change", [*UNFUSING, *KEEPING])
def test_a_change_after_the_first_call_gives_the_stock_result(change):
    fused, stock = build("cpu")
    assert fused_layers(fused) == 2
    for model in (fused, stock):
        (UNFUSING | KEEPING)[change](model.get_base_model().model.layers[0])
    assert_same_step(fused, stock)
    assert fused_layers(fused) == (1 if change in UNFUSING else 2)


def test_a_removed_hook_brings_the_plan_back():
    fused, _ = build("cpu")
    with fused.get_base_model().model.layers[1].mlp.register_forward_hook(lambda *_: None):
        assert fused_layers(fused) == 1
    assert fused_layers(fused) == 2


@pytest.mark.parametrize("scaling", ["row", "tensor", "block"])
def test_a_state_dict_loaded_after_the_first_call_is_used(scaling):
    fused, _ = build("cpu", "qwen2", scaling)
    fused(tokens("cpu"))
    _, other = build("cpu", "qwen2", scaling)
    fused.load_state_dict(other.state_dict())
    assert_same_step(fused, other)


def test_an_unchanged_layer_is_bound_once():
    fused, _ = build("cpu")
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(p for p in fused.parameters() if p.requires_grad)

    def train():
        for _ in range(3):
            step(fused.train(), tokens("cpu"))
            optimizer.step()

    assert calls(decoder, "bind", train) == 2


def test_a_pickled_model_loads_fused():
    fused, stock = build("cpu")
    fused(tokens("cpu"))
    torch.save(fused, file := io.BytesIO())
    del fused
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert fused_layers(loaded) == 2
    assert_same_step(loaded, stock)
    assert type(loaded(tokens("cpu"), labels=tokens("cpu")).logits).__name__ == "LazyLogits"


def test_a_deleted_model_is_freed_at_once():
    model = fp8lora.quantize_model(bf16_or_fp32_base("cpu").requires_grad_(False))
    assert fused_layers(model) == 2
    gc.collect()
    weight = weakref.ref(model.model.layers[0].mlp.down_proj.weight.qdata)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("route", ["get_peft_model", "from_pretrained", "add_adapter"])
def test_pefts_own_routes_are_fused(device, tmp_path, route):
    bf16_or_fp32_base(device).save_pretrained(tmp_path / "base")
    base = fp8lora.from_pretrained(tmp_path / "base", device_map=device)
    ours = fp8lora.get_peft_model(copy.deepcopy(base), lora_config()).train()
    ours.save_pretrained(tmp_path / "adapter")
    if route == "from_pretrained":
        model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    elif route == "get_peft_model":
        model = peft.get_peft_model(base, lora_config())
        model.load_state_dict(ours.state_dict())
    else:
        (model := base).add_adapter(lora_config())
        model.load_state_dict(ours.get_base_model().state_dict())
    assert fused_layers(model.train(), device) == 2
    assert distance(step(model, tokens(device))[1], step(ours, tokens(device))[1]) < 2**-5
    assert type(model(tokens(device), labels=tokens(device)).logits).__name__ == "LazyLogits"


def test_an_undeclared_model_gets_fused_linears_by_pefts_route():
    config = transformers.CohereConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    base = fp8lora.quantize_model(transformers.CohereForCausalLM(config))
    model = peft.get_peft_model(base, lora_config())
    adapted = calls(fp8lora.FP8LoRALinear, "forward", lambda: model(tokens("cpu")))
    assert adapted == 7


@pytest.mark.parametrize("is_planned", [True, False])
def test_an_adapter_on_a_linear_layers_parameter(caplog, is_planned):
    base = fp8lora.quantize_model(bf16_or_fp32_base("cpu"), activations="bf16")
    plain = bf16_or_fp32_base("cpu")
    plain.load_state_dict({name: t.dequantize() for name, t in base.state_dict().items()})
    targets = {"target_modules": [], "target_parameters": ["q_proj.weight"]}
    config = peft.LoraConfig(r=4, init_lora_weights=False, **targets)
    model, stock = fp8lora.get_peft_model(base, config), peft.get_peft_model(plain, config)
    peft.set_peft_model_state_dict(stock, peft.get_peft_model_state_dict(model))
    if not is_planned:
        base.model.layers[0].mlp.register_forward_hook(lambda *unused: None)
    backend.say_once.cache_clear()
    torch.testing.assert_close(step(model, tokens("cpu")), step(stock, tokens("cpu")))
    assert ("multiplies in full precision" in caplog.text) != is_planned

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fp8lora
from fp8lora import FP8Config, apply_fp8_to_model, verify_fp8_conversion
from fp8lora.float8 import RECIPES

pytest.importorskip("torchao")


def network():
    widths = {"first": (32, 64), "middle": (64, 64), "odd": (64, 24)}
    model = nn.Sequential()
    for name, (inputs, outputs) in widths.items():
        model.add_module(name, nn.Linear(inputs, outputs))
    return model


def converted(model):
    return [entry["name"] for entry in verify_fp8_conversion(model)["fp8_modules"]]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_each_recipe_gives_the_gradient_to_fp8_precision(recipe, device):
    plain = network().to(device, torch.bfloat16)
    model = apply_fp8_to_model(copy.deepcopy(plain), recipe_name=recipe, emulate=device == "cpu")
    x = torch.randn(21, 32).to(plain.first.weight)  # 16 does not divide the number of tokens
    for candidate in (plain, model):
        candidate(x).float().square().mean().backward()
    wanted, found = plain.first.weight.grad.float(), model.first.weight.grad.float()
    assert 0.005 < (found - wanted).norm() / wanted.norm() < 0.15


def test_skips_filtered_odd_and_frozen_layers():
    assert converted(apply_fp8_to_model(network(), ["midd"], emulate=True)) == ["first"]
    model = network()
    model.first = frozen = fp8lora.FP8Linear.from_linear(model.first)
    apply_fp8_to_model(model, FP8Config(emulate=True))
    assert model.first is frozen
    assert verify_fp8_conversion(model) == {
        "linear_count": 3,
        "fp8_count": 2,
        "conversion_rate": pytest.approx(200 / 3),
        "fp8_modules": [
            {"name": "first", "type": "FP8Linear", "weight_shape": [64, 32]},
            {"name": "middle", "type": "Float8Linear", "weight_shape": [64, 64]},
        ],
        "success": True,
    }


def test_nothing_converted_is_not_a_success():
    for model in (nn.ReLU(), apply_fp8_to_model(network(), config=FP8Config(enabled=False))):
        counts = verify_fp8_conversion(model)
        assert (counts["success"], counts["conversion_rate"]) == (False, 0)


def test_fp8_all_gather_keeps_weights_tied():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32))
    model[2].weight = model[0].weight
    apply_fp8_to_model(model, enable_fsdp_float8_all_gather=True, emulate=True)
    assert model[2].weight is model[0].weight and converted(model) == ["1"]
    assert hasattr(model[1].weight, "fsdp_pre_all_gather")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_needs_a_gpu_or_emulation():
    with pytest.raises(ValueError, match="SM89"):
        apply_fp8_to_model(network())


def test_config_round_trip_and_errors():
    config = FP8Config("rowwise", filter_fqns=["lm_head"], emulate=True)
    assert config.to_dict()["fp8_recipe_name"] == "rowwise"
    assert FP8Config.from_config_node(config.to_dict()) == config
    node = SimpleNamespace(recipe_name="rowwise", filter_fqns="lm_head", emulate=True)
    assert FP8Config.from_config_node(node) == config
    assert FP8Config.from_config_node(None) == FP8Config()
    assert not FP8Config.from_config_node(FP8Config(enabled=False).to_dict()).enabled
    with pytest.warns(UserWarning, match="recipe"):
        FP8Config.from_config_node({"recipe": "rowwise"})
    with pytest.raises(ValueError, match="recipe_name"):
        FP8Config("blockwise")
    with pytest.raises(TypeError, match="emulate"):
        FP8Config(emulate="false")
    with pytest.raises(TypeError, match="not both"):
        apply_fp8_to_model(network(), recipe_name="tensorwise", config=config)

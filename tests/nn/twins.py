"""A fused model and its twin on stock layers, and the comparisons between them."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn

import fp8lora
from fp8lora.ops.elementwise import stages

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]  # tests/models compares every family


def bf16_or_fp32_base(device, family="qwen3", dtype=None, hidden_size=192, **settings):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=96,
        hidden_size=hidden_size,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=3,  # blocks of 128 straddle Q, K and V, but not gate and up
        num_key_value_heads=1,
        head_dim=64,
        initializer_range=0.05,
        use_cache=False,
        **({"sliding_window": 8} if family == "mistral" else {}),
        **settings,
    )
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
    for name, parameter in base.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return base


def lora_config(**options):
    defaults = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=2, **(defaults | options))


def build(device, family="qwen3", scaling="row", dtype=None, lora=None, hidden_size=192, **modes):
    """Returns a fused model, and one on stock PEFT and stock layers with the same numbers."""
    base = bf16_or_fp32_base(device, family, dtype, hidden_size)
    twin = copy.deepcopy(base)
    fp8lora.quantize_model(base, scaling, **({"activations": "bf16"} | modes))
    for name, layer in base.named_modules():
        if isinstance(layer, fp8lora.FP8Linear):
            twin.get_submodule(name).weight = nn.Parameter(layer.weight.clone(), False)
    stock = peft.get_peft_model(twin, lora_config(**(lora or {})))
    fused = fp8lora.get_peft_model(base, lora_config(**(lora or {})))
    fused.load_state_dict(stock.state_dict())
    return fused.train(), stock.train()


def tokens(device):
    return torch.randint(96, (2, 19), generator=torch.Generator().manual_seed(1)).to(device)


def step(model, ids, **kwargs):
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids, **kwargs).loss
    loss.backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    assert all(grad.any() for grad in grads)
    return loss.detach(), torch.cat([grad.flatten() for grad in grads])


def distance(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_same_step(fused, stock, device="cpu", **kwargs):
    """In bf16, the fused model may be twice as far from fp32 as the stock one is."""
    ids = tokens(device)
    found, expected = step(fused, ids, **kwargs), step(stock, ids, **kwargs)
    if device == "cpu":
        assert distance(found[1], expected[1]) < 1e-4
        torch.testing.assert_close(found[0], expected[0])
        return
    on_cpu = {name: value.cpu() for name, value in kwargs.items()}
    exact = step(copy.deepcopy(stock).cpu().float(), ids.cpu(), **on_cpu)
    assert distance(found[1].cpu(), exact[1]) < 2 * distance(expected[1].cpu(), exact[1])
    assert found[0].item() == pytest.approx(exact[0].item(), rel=2**-7)


def calls(module, name, function):
    with mock.patch.object(module, name, side_effect=getattr(module, name), autospec=True) as spy:
        function()
    return spy.call_count


def fused_layers(model, device="cpu"):
    """How many layers of a forward pass really run on their plans."""
    return calls(stages, "swiglu", lambda: model(tokens(device)))

import copy

import peft
import pytest
import torch
from torch import nn

import fp8lora
from fp8lora import FP8Linear, FP8LoRALinear
from fp8lora.ops.adapter import packing
from fp8lora.runtime.scoring.head import token_logprobs
from fp8lora.runtime.storage import join_weights, pack_projections


def layer_and_twin(device, **options):
    """A fused layer, and stock PEFT's over the dequantized weight, with the same adapter."""
    linear = nn.Linear(256, 192, device=device)
    options |= {"r": 12, "lora_alpha": 6, "init_lora_weights": False}
    layer = FP8LoRALinear.from_linear(linear, "block", activations="bf16", **options)
    linear.weight.data = layer.weight.dequantize(torch.float32)
    config = peft.LoraConfig(**options)
    twin = peft.tuners.lora.Linear(linear, "default", config=config, r=12, lora_alpha=6)
    twin.lora_A, twin.lora_B = copy.deepcopy(layer.lora_A), copy.deepcopy(layer.lora_B)
    return layer, twin


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_rslora": True}, {"lora_dropout": 0.3}, {"lora_bias": True}], ids=str
)
def test_matches_peft(device, options, needs_gradient):
    x = torch.randn(2, 9, 256, device=device, requires_grad=needs_gradient)
    results = []
    for layer in layer_and_twin(device, **options):
        torch.manual_seed(1)
        y = layer(x)
        inputs = [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
        results.append((y, *torch.autograd.grad(y.square().sum(), inputs + [x] * needs_gradient)))
    for found, expected in zip(*results, strict=True):
        # The kernels round operands and results to bf16, whatever the layer's dtype.
        assert (found - expected).norm() < (1e-5 if device == "cpu" else 2**-7) * expected.norm()


def test_autocast(device):
    layer, _ = layer_and_twin(device)
    x = torch.randn(4, 256, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert torch.equal(y, layer(x.bfloat16()))
    assert layer.lora_A["default"].weight.grad.dtype == torch.float32


def test_compiles_with_its_backward(device):
    layer, x = layer_and_twin(device)[0].bfloat16(), torch.randn(4, 256, device=device).bfloat16()
    compiler = "inductor" if device == "cuda" else "aot_eager"
    results = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend=compiler)):
        y = run(x.requires_grad_())
        results.append((y, *torch.autograd.grad(y.sum(), [x, layer.lora_B["default"].weight])))
    torch.testing.assert_close(*results)


def test_casts_and_copies_leave_the_weight_unchanged(device):
    layer, _ = layer_and_twin(device)
    qdata, scale = layer.weight.qdata.cpu().clone(), layer.weight.scale.cpu().clone()
    fresh, _ = layer_and_twin("cpu")
    fresh.load_state_dict(copy.deepcopy(layer).to(torch.bfloat16).float().cpu().state_dict())
    assert torch.equal(fresh.weight.qdata.view(torch.uint8), qdata.view(torch.uint8))
    assert torch.equal(fresh.weight.scale, scale)


def test_merging_in_place_points_to_save_merged():
    with pytest.raises(NotImplementedError, match="save_merged"):
        layer_and_twin("cpu")[0].merge()


def test_quantize_model_skips_and_shares():
    shared = nn.Linear(32, 32)
    names = {"a": shared, "b": shared, "router": nn.Linear(32, 4), "lm_head": nn.Linear(32, 8)}
    model = fp8lora.quantize_model(nn.ModuleDict(names), skip=["rout"])
    assert isinstance(model.a, FP8Linear) and model.a is model.b
    assert type(model.router) is type(model.lm_head) is nn.Linear
    with pytest.raises(ValueError, match="layer to quantize"):
        fp8lora.quantize_model(nn.Sequential(nn.ReLU()))
    with pytest.raises(ValueError, match="scaling"):
        fp8lora.quantize_model(nn.Sequential(nn.Linear(16, 16)), "column")


@pytest.mark.parametrize("scaling", ["row", "tensor", "block"])
@pytest.mark.parametrize("q_rows", [256, 192])
def test_siblings_join_without_a_copy_or_requantizing(scaling, q_rows):
    sizes = {"q_proj": q_rows, "k_proj": 128, "v_proj": 64}
    model = nn.ModuleDict(
        {name: FP8Linear.from_linear(nn.Linear(256, n), scaling) for name, n in sizes.items()}
    )
    weights = [layer.weight for layer in model.values()]
    expected = torch.cat([weight.dequantize() for weight in weights])
    assert join_weights(weights) is None
    pack_projections(model)
    joined = join_weights(weights)
    if scaling == "block" and q_rows % 128:
        assert joined is None
    else:
        assert joined.qdata.data_ptr() == model.q_proj.weight.qdata.data_ptr()
        assert torch.equal(joined.dequantize(), expected)


@pytest.mark.parametrize("trainable_head", [False, True])
def test_token_logprobs_in_chunks(device, trainable_head, monkeypatch):
    monkeypatch.setattr("fp8lora.runtime.scoring.head.CHUNK_LOGITS", 1)
    head = nn.Linear(16, 40, bias=False, device=device).requires_grad_(trainable_head)
    hidden = torch.randn(300, 16, device=device, requires_grad=True)
    targets, weights = torch.randint(40, (300,), device=device), torch.randn(300, device=device)
    plain = (head(hidden) / 0.7).log_softmax(-1).gather(1, targets[:, None])[:, 0]
    inputs = [hidden] + [head.weight] * trainable_head
    chunked, entropy = token_logprobs(hidden, head, targets, 0.7)
    results = [
        (logprobs, *torch.autograd.grad(logprobs, inputs, weights)) for logprobs in (chunked, plain)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
    expected = torch.distributions.Categorical(logits=head(hidden) / 0.7).entropy()
    torch.testing.assert_close(entropy, expected, atol=1e-4, rtol=1e-5)
    assert not entropy.requires_grad


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_packing_matches_its_reference(device, stored):
    def factors(rank, features, scaling, first):
        a, b = (torch.randn(shape, device=device) for shape in ((rank, 72), (features, rank)))
        return packing.Factors(*(m.to(stored).requires_grad_() for m in (a, b)), scaling, first)

    groups = [
        packing.Group([factors(3, 40, 0.3, 0), factors(8, 40, 2.0, 0), factors(1, 9, 1, 51)], 60),
        packing.Group([factors(4, 5000, 0.5, 5000 * i) for i in range(17)], 85000),
    ]
    found = list(packing.Packing(groups).pack_differentiably(torch.bfloat16))
    expected = [m for group in groups for m in packing.reference(group, torch.bfloat16)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    parts = [part for group in groups for f in group.factors for part in f[:2]]
    upstream = [torch.randn_like(matrix) for matrix in found]
    gradients = [torch.autograd.grad(matrices, parts, upstream) for matrices in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    by_hand = packing.Packing(groups)
    torch.testing.assert_close(by_hand.pack(torch.bfloat16), expected, rtol=0, atol=0)
    torch.testing.assert_close(by_hand.unpack(upstream), gradients[1], rtol=0, atol=0)

"""The fused layers against the stock transformers layers, over the same FP8 weights."""

import copy
import gc
import weakref
from unittest import mock

import peft
import pytest
import torch
from twins import FAMILIES, assert_same_step, build, calls, distance, fused_layers, step, tokens

from fp8lora.interop import attention as interop
from fp8lora.ops import projection
from fp8lora.ops.attention.causal import Attention
from fp8lora.ops.elementwise import stages
from fp8lora.runtime.scoring.logits import LazyLogits


@pytest.mark.parametrize("scaling", ["row", "block", "tensor"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("attention")
def test_matches_stock_block(device, family, scaling):
    fused, stock = build(device, family, scaling)
    assert (fused_layers(fused, device), fused_layers(stock, device)) == (2, 0)
    assert_same_step(fused, stock, device)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_fp8_activations_and_gradients_stay_close_to_exact(device, scaling):
    torch.manual_seed(0)
    exact = step(build(device, scaling=scaling)[1], tokens(device))[1]
    torch.manual_seed(0)
    fused, stock = build(device, scaling=scaling, activations="fp8", backward="fp8")
    errors = [distance(step(model, tokens(device))[1], exact) for model in (fused, stock)]
    assert 0.5 * errors[1] < errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj"], "use_rslora": True},
        {"rank_pattern": {"k_proj": 1, "up_proj": 24}, "alpha_pattern": {"o_proj": 5}},
        {"use_dora": True},
        {"modules_to_save": ["input_layernorm"]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
    ids=lambda lora: "-".join(lora),
)
@pytest.mark.usefixtures("attention")
def test_adapter_layouts(device, lora):
    assert_same_step(*build(device, lora=lora), device)


@pytest.mark.parametrize("padding", [0, 4])
def test_a_mask_that_only_spells_out_the_window_takes_our_attention(device, monkeypatch, padding):
    monkeypatch.setattr(interop, "has_kernel", lambda *_: True)
    mask = torch.ones(2, 19, dtype=torch.long, device=device)
    mask[0, 19 - padding :] = 0
    fused, stock = build(device, "mistral")
    ours = calls(Attention, "forward", lambda: fused(tokens(device), attention_mask=mask))
    assert ours == (0 if padding else 2)
    assert_same_step(fused, stock, device, attention_mask=mask)


def test_padding(device):
    mask = torch.ones(2, 19, dtype=torch.long, device=device)
    mask[0, 15:] = 0
    assert_same_step(*build(device), device, attention_mask=mask)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("attention")
def test_checkpointing_reaches_every_adapter(device, reentrant):
    fused, _ = build(device)
    plain = step(fused, tokens(device))[1]
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert distance(step(fused, tokens(device))[1], plain) < (1e-6 if device == "cpu" else 2**-7)


@pytest.mark.usefixtures("attention")
def test_recomputation_skips_the_last_gemm():
    fused, _ = build("cpu")
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    assert calls(projection.Projection, "forward", lambda: step(fused, tokens("cpu"))) == 2 * (
        4 + 3
    )


@pytest.mark.parametrize("attention", ["ours"], indirect=True)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_recomputation_repeats_only_the_adapters_that_read_a_norm(attention, family):
    fused, _ = build("cpu", family)
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    assert calls(projection.Adapter, "down", lambda: step(fused, tokens("cpu"))) == 2 * (4 + 2)


@pytest.mark.parametrize("attention", ["ours"], indirect=True)
@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_an_update_that_is_normed_can_be_kept(attention, device, family):
    fused, _ = build(device, family, activations="fp8")
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    ids, gradients = tokens(device), []
    for keeps in (False, True):
        with mock.patch("fp8lora.nn.loss._can_keep_costly", return_value=keeps):
            gemms = calls(projection.Projection, "forward", lambda: step(fused, ids))
            gradients.append(step(fused, ids)[1])
        assert gemms == 2 * (4 + 4 - keeps)
    assert torch.equal(*gradients)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_twice_with_retain_graph(device, checkpointed):
    fused, _ = build(device, activations="fp8")
    if checkpointed:
        fused.gradient_checkpointing_enable({"use_reentrant": False})
    loss = fused(input_ids=tokens(device), labels=tokens(device)).loss
    parameters = [p for p in fused.parameters() if p.requires_grad]
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), first)


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("how", ["plain", "selective", "unfused"])
def test_a_checkpointed_layer_keeps_little_more_than_its_input(how):
    fused, stock = build("cpu", lora={"r": 1}, hidden_size=512)
    options = {"determinism_check": "none"} if how == "selective" else {}
    fused.gradient_checkpointing_enable({"use_reentrant": False, **options})
    layer, saved = fused.get_base_model().model.layers[0], []
    if how == "unfused":
        layer.mlp.register_forward_hook(lambda *_: None)
    x = torch.randn(2, 19, 512, requires_grad=True)
    rotary = tuple(torch.randn(2, 1, 19, 64))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), id):
        layer(x, position_embeddings=rotary)
    assert x.numel() <= sum(saved) < 1.2 * x.numel()
    assert_same_step(fused, stock)


@pytest.mark.usefixtures("attention")
def test_a_recomputed_layer_is_freed_with_no_help_from_the_collector(monkeypatch):
    fused, _ = build("cpu")
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    storages, real = [], stages.rms_norm

    def recording(*arguments):
        total, normed = real(*arguments)
        storages.append(weakref.ref(total.untyped_storage()))
        return total, normed

    monkeypatch.setattr(stages, "rms_norm", recording)
    gc.disable()
    try:
        step(fused, tokens("cpu"))
        assert storages and not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_generate_in_inference_mode_then_train(device):
    fused, stock = build(device)
    with torch.inference_mode():
        options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True, "pad_token_id": 0}
        found, expected = (m.eval().generate(tokens(device), **options) for m in (fused, stock))
    assert device != "cpu" or torch.equal(found, expected)
    assert_same_step(fused.train(), stock.train(), device)


def test_hooks_and_extra_outputs_keep_working():
    fused, stock = build("cpu")
    ids = tokens("cpu")
    found, expected = (m(ids, output_hidden_states=True).hidden_states for m in (fused, stock))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert fused_layers(fused) == 2
    for model in (fused, stock):
        up = model.get_base_model().model.layers[0].mlp.up_proj
        up.lora_B["default"].register_forward_hook(lambda module, args, output: 3 * output)
    assert_same_step(fused, stock, "cpu")


def test_disabled_and_second_adapters():
    fused, stock = build("cpu")
    ids = tokens("cpu")
    with fused.disable_adapter(), stock.disable_adapter():
        assert distance(fused(ids).logits, stock(ids).logits) < 1e-5
    for model in (fused, stock):
        torch.manual_seed(2)
        targets = ["k_proj", "up_proj"]
        model.add_adapter("other", peft.LoraConfig(target_modules=targets, init_lora_weights=False))
        model.base_model.set_adapter(["default", "other"])
    assert_same_step(fused, stock, "cpu")


def test_a_copy_runs_on_its_own_weights():
    fused, stock = build("cpu")
    duplicate = copy.deepcopy(fused)
    for parameter in fused.parameters():
        if parameter.requires_grad:
            parameter.data.zero_()
    assert_same_step(duplicate, stock, "cpu")


def test_logits_are_computed_only_when_read():
    fused, stock = build("cpu")
    ids = tokens("cpu")
    labels = ids.masked_fill(ids < 30, -100)
    found, expected = (m(ids, labels=labels, num_items_in_batch=7) for m in (fused, stock))
    torch.testing.assert_close(found.loss, expected.loss)
    assert isinstance(found.logits.float(), LazyLogits)
    assert found.logits.shape == expected.logits.shape
    assert found.logits.compute.cache_info().currsize == 0
    assert distance(found.logits[:, :-1], expected.logits[:, :-1]) < 1e-5
    assert torch.cat([found.logits, found.logits]).requires_grad


def test_stock_peft_loads_the_adapter(tmp_path):
    fused, stock = build("cpu")
    fused.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(stock.unload(), tmp_path)
    assert distance(reloaded(tokens("cpu")).logits, fused(tokens("cpu")).logits) < 1e-5


def test_whole_model_compiles_without_a_break():
    fused, stock = build("cpu")
    ids = tokens("cpu")
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert distance(step(compiled, ids, use_cache=False)[1], step(stock, ids)[1]) < 1e-4

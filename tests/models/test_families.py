"""Each declared family's shortcuts, against stock transformers and PEFT on the same weights."""

import gc
import weakref
from functools import partial

import pytest
import torch
from twins import calls

import fp8lora
from fp8lora.interop import attention, indexed_attention
from fp8lora.models import FAMILIES
from fp8lora.models.multimodal import towers
from fp8lora.ops.attention.indexed import Indexer
from fp8lora.ops.delta import rule
from fp8lora.ops.elementwise import stages
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.logits import is_pending
from fp8lora.runtime.scoring.scorer import Scorer

PROMPT = [15, 19, 11, 20, 31, 17, 18]  # Longer than any family's window here.
SAMPLES = [
    Sample(PROMPT, [13, 14, 15, 16, 1], group=0),
    Sample(PROMPT, [40, 41], group=0),
    Sample([17], [29, 29, 30, 29, 31, 29, 29, 12]),
]
TWICE = ("sliding_attention", "full_attention") * 2
EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

TEXT_HYBRIDS = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
HYBRIDS = "qwen3_5", "qwen3_5_moe", *TEXT_HYBRIDS, *(k for k in FAMILIES if k.startswith("qwen4"))
FUSED = sorted(FAMILIES)
SHARED_KEYS = {"num_kv_shared_layers": 2, "num_hidden_layers": 4, "layer_types": TWICE}


def disturb_vectors(model):
    """Norms start all alike, which would hide a mix-up."""
    for name, vector in model.get_decoder().state_dict().items():
        if vector.is_floating_point() and (vector.dim() == 1 or ".ple.conv1d" in name):
            vector.add_(0.2 * torch.randn(vector.shape).to(vector))
        if "q_norm" in name:  # Gemma 4 does not scale its scores: trained norms do.
            vector.mul_(0.25)


# Parts that a family's usual test model lacks.
VARIANTS = {
    "qwen3_next-dense": {"mlp_only_layers": (1,), "norm_topk_prob": False},
    "qwen4_moe_text-sees_all": {
        "indexer_budget": 64,
        "output_gate_type": "sigmoid",
        "hc_count": 3,
        "norm_topk_prob": False,
    },
    "gemma4_text-experts": EXPERTS,
    "gemma4_text-shared_keys": SHARED_KEYS | {"attention_k_eq_v": True},
}
WIDE_HEADS = {"linear_key_head_dim": rule.KERNEL_DIM, "linear_value_head_dim": rule.KERNEL_DIM}
CHANGES = VARIANTS | {f"{name}-wide": WIDE_HEADS for name in (*TEXT_HYBRIDS, "qwen4_moe_text")}


@pytest.fixture(params=[*sorted(FAMILIES), *VARIANTS])
def twins(request, checkpoint, ours, stock, adapt):
    """Our model, and a stock one with its rounded weights and its adapter."""
    folder = checkpoint(request.param.partition("-")[0], **CHANGES.get(request.param, {}))
    twin = stock(folder)
    if type(base := ours(folder)) is not type(twin):  # We load the text class, a family too.
        base = fp8lora.quantize_model(stock(folder), activations="bf16")
    disturb_vectors(base)
    indexers = [name for name, _ in twin.named_modules() if name.endswith(".indexer")]
    unused = "|".join(f"{name}.*" for name in [*towers(twin), *indexers]) or None  # as in ours
    model, twin = adapt(base, fp8lora.get_peft_model), adapt(twin, exclude_modules=unused)
    assert fp8lora.explain(model).fused
    weights = model.state_dict().items()
    twin.load_state_dict(
        {name: w.dequantize() if isinstance(w, fp8lora.FP8Tensor) else w for name, w in weights}
    )
    return model.train(), twin.train()


def with_gradients(model, values):
    (values * torch.linspace(1, 2, values.numel())).sum().backward()
    return values.detach(), gradients_of(model)


def gradients_of(model):
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    assert gradients and all(gradient.any() for gradient in gradients.values())
    return gradients


def alone(model, sample):
    ids = torch.tensor([[*sample.prompt, *sample.completion]])
    logprobs = model(input_ids=ids).logits[0, len(sample.prompt) - 1 : -1].log_softmax(-1)
    return logprobs.gather(-1, ids[0, len(sample.prompt) :, None])[:, 0]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_chunked_loss(twins, recomputes):
    """With no recomputation the model makes a cache, and so runs its own mixers."""
    if recomputes:
        twins[0].gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(11, 64, (2, 9))
    labels = ids.index_fill(1, torch.arange(3), -100)
    found, wanted = (model(input_ids=ids, labels=labels) for model in twins)
    assert is_pending(found.logits)
    assert_close(found.logits + 0, wanted.logits)
    assert_close(*map(with_gradients, twins, (found.loss, wanted.loss)))


def test_a_packed_row_against_each_sequence_alone(twins):
    model, twin = twins
    scorer = Scorer(model.get_base_model())
    assert scorer.packs
    wanted = with_gradients(twin, torch.cat([alone(twin, s) for s in SAMPLES]))
    for recomputes in (False, True):
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.zero_grad()
        with scorer.scoring():
            assert_close(with_gradients(model, scorer(SAMPLES).logprobs), wanted)


@pytest.mark.parametrize("twins", TEXT_HYBRIDS, indirect=True)
def test_a_packed_row_on_our_delta_rule(twins, own_rule):
    assert calls(rule, "backward", lambda: test_a_packed_row_against_each_sequence_alone(twins))


@pytest.mark.parametrize("recomputes", [False, True])
def test_passes_that_continue_a_prefix_against_each_sequence_alone(twins, recomputes):
    model, twin = twins
    scorer = Scorer(model.get_base_model())
    prompt = list(range(11, 31))
    prefix = prompt[: 19 - 19 % scorer.prefix_unit]
    assert 0 < len(prefix) <= scorer.longest_prefix
    samples = [Sample(prompt, list(range(30 + n, 30 + 3 * n)), 0) for n in (1, 4, 2)]
    wanted = torch.cat([alone(twin, sample) for sample in samples])
    wanted.sum().backward()
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    found = []
    with scorer.scoring(), scorer.continuing(prefix, 12):
        for members in (samples[:2], samples[2:]):
            found.append(scorer(members).logprobs)
            found[-1].sum().backward()
    assert_close((torch.cat(found), gradients_of(model)), (wanted, gradients_of(twin)))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "qwen4_moe_text"])
def test_a_prefix_that_gets_no_backward_is_freed(kind, checkpoint, ours):
    scorer, prompt = Scorer(ours(checkpoint(kind))), list(range(11, 31))
    with scorer.scoring(), scorer.continuing(prompt[:16], 12):
        prefix = weakref.ref(scorer([Sample(prompt, [13, 14])]).batch.segments.after)
    gc.collect()
    assert prefix() is None


@pytest.mark.parametrize("twins", TEXT_HYBRIDS, indirect=True)
def test_a_prefix_on_our_delta_rule(twins, own_rule):
    test = test_passes_that_continue_a_prefix_against_each_sequence_alone
    assert calls(rule, "mix", lambda: test(twins, recomputes=True))


@pytest.mark.parametrize("twins", [*FUSED, *VARIANTS], indirect=True)
def test_every_layer_runs_on_its_plan(twins):
    ids, model = torch.randint(11, 64, (2, 9)), twins[0]
    config = model.config.get_text_config()
    has_two = hasattr(config, "shared_expert_intermediate_size")
    mlps = config.num_hidden_layers * (1 + (has_two or getattr(config, "enable_moe_block", False)))
    mlps -= has_two * len(getattr(config, "mlp_only_layers", ()))
    assert calls(stages, "swiglu", lambda: model(input_ids=ids, use_cache=False)) == mlps


def test_gemma_4s_routers_are_recorded_as_stock_ones_are(checkpoint, ours, stock):
    folder, ids = checkpoint("gemma4_text", **EXPERTS), torch.randint(11, 64, (2, 9))
    model = ours(folder).requires_grad_(False)
    with torch.no_grad():
        found, wanted = (
            own.get_decoder()(ids, output_router_logits=True).router_logits
            for own in (model, stock(folder))
        )
    assert fp8lora.explain(model).fused
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)  # Ours has FP8 weights.


def test_gemma_4s_inputs_for_each_layer_may_be_fp8(checkpoint, ours, adapt):
    """As some checkpoints are published. A hook makes the same model run its stock modules."""
    base = ours(checkpoint("gemma4_text"))
    for name, layer in list(base.named_modules()):
        if type(layer) is torch.nn.Linear and "per_layer" in name:
            base.set_submodule(name, fp8lora.FP8Linear.from_linear(layer, activations="bf16"))
    model = adapt(base, fp8lora.get_peft_model, target_modules=r".*(_proj|projection|input_gate)")
    assert fp8lora.explain(model).fused
    found = with_gradients(model, alone(model, SAMPLES[0]))
    model.zero_grad()
    for name, module in model.named_modules():
        if "per_layer" in name and name.endswith("norm"):
            module.register_forward_hook(lambda *_: None)
    assert not fp8lora.explain(model).fused
    assert_close(found, with_gradients(model, alone(model, SAMPLES[0])))


@pytest.mark.parametrize(
    ("length", "padding", "indexed"), [(5, 0, 0), (23, 0, 1), (23, 3, 0)], ids=str
)
@pytest.mark.parametrize("twins", ["qwen4_text", "qwen4_exp_text"], indirect=True)
def test_qwen4s_rows_on_either_side_of_the_budget(twins, monkeypatch, length, padding, indexed):
    monkeypatch.setattr(attention, "has_kernel", lambda *_: True)
    ids, results = torch.randint(11, 64, (2, length)), []
    mask = torch.arange(length) >= torch.tensor([[0], [padding]])

    def run(model):
        logits = model(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits[mask]
        results.append((logits, with_gradients(model, logits.log_softmax(-1)[:, 5])))

    assert calls(indexed_attention, "over_chosen_blocks", lambda: run(twins[0])) == indexed
    run(twins[1])
    assert_close(*results)


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_qwen4s_gates_may_all_be_fp8_or_none(checkpoint, ours, adapt, kind):
    """As checkpoints are published. A hook makes the same model run its stock modules."""
    base = ours(checkpoint("qwen4_moe_text"), skip=["hyper_connection"])
    for name, layer in list(base.named_modules()):
        if kind == "fp8" and type(layer) is torch.nn.Linear and "hyper_connection" in name:
            base.set_submodule(name, fp8lora.FP8Linear.from_linear(layer, activations="bf16"))
    model, ids = adapt(base, fp8lora.get_peft_model).train(), torch.randint(11, 64, (2, 9))
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def step():
        model.zero_grad()
        return with_gradients(model, model(ids, labels=ids, output_router_logits=True).loss)

    assert fp8lora.explain(model).fused
    found = step()
    for layer in base.model.layers:
        layer.mlp_hyper_connection.register_forward_hook(lambda *_: None)
    assert not fp8lora.explain(model).fused
    assert_close(found, step())


def test_generating_with_a_cache_and_padding(twins):
    ids = torch.randint(11, 64, (2, 7))
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(7) >= torch.tensor([[0], [2]])).long(),
    }
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    assert_close(
        *(
            m.eval().generate(**inputs, **options, return_dict_in_generate=True).logits
            for m in twins
        )
    )


@pytest.fixture
def no_near_ties(twins, monkeypatch):
    """An indexer's 20 blocks get whole, distinct scores, in the dimension that turns least."""

    def only_last(like, values):
        rows = torch.zeros_like(like).flatten(0, -2)
        rows[:, -1] = values(torch.arange(len(rows), device=like.device))
        return rows.view(like.shape)

    queries = partial(only_last, values=torch.ones_like)
    keys, choose = partial(only_last, values=lambda block: 7 * block % 20 + 1), Indexer.choose

    def scripted(own, q, sequences, positions, blocks):
        blocks = blocks._replace(keys=keys(blocks.keys))
        return choose(own, queries(q), sequences, positions, blocks)

    monkeypatch.setattr(Indexer, "choose", scripted)
    for module in twins[1].modules():
        if hasattr(module, "index_qk_proj"):
            module.q_layernorm.register_forward_hook(lambda _, __, y: queries(y))
            module.k_layernorm.register_forward_hook(lambda _, __, y: keys(y))


@pytest.mark.gpu
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("twins", [*FUSED, *VARIANTS], indirect=True)
@pytest.mark.usefixtures("no_near_ties")
def test_the_kernels_are_as_accurate_as_stock_bf16(twins, recomputes):
    ids = torch.randint(11, 64, (2, 40))
    # Every expert is chosen, or one near tie, broken either way, would be all the error.
    for module in (*twins[0].modules(), *twins[1].modules()):
        if "top_k" in vars(module) and hasattr(module, "num_experts"):
            module.top_k = module.num_experts

    def run(model, device):
        model.zero_grad()
        logits = model(input_ids=ids.to(device), use_cache=False).logits.float().cpu()
        _, gradients = with_gradients(model, logits.log_softmax(-1)[:, :, 5].flatten())
        return logits.detach(), torch.cat([g.flatten().float().cpu() for g in gradients.values()])

    exact = run(twins[1], "cpu")
    if recomputes:
        twins[0].gradient_checkpointing_enable({"use_reentrant": False})
    found, stock = (run(model.to("cuda", torch.bfloat16), "cuda") for model in twins)
    assert fp8lora.explain(twins[0]).fused
    for wanted, ours, theirs in zip(exact, found, stock, strict=True):
        assert (ours - wanted).norm() < 2 * (theirs - wanted).norm() < wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "twins", [name for name in CHANGES if name.endswith("-wide")], indirect=True
)
@pytest.mark.usefixtures("no_near_ties")
def test_our_delta_rules_kernels_are_as_accurate_as_stock_bf16(twins):
    assert calls(
        rule, "_backward", lambda: test_the_kernels_are_as_accurate_as_stock_bf16(twins, True)
    )


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4", "mistral3", "olmo3", "phi3", "qwen3_5", "qwen3_vl", "qwen4"]
)
def test_packing_in_bf16_is_as_accurate_as_not_packing(device, family, checkpoint, ours, adapt):
    def scores(dtype, where, groups):
        base = ours(checkpoint(family), dtype=dtype)
        torch.manual_seed(0)
        model = adapt(base, fp8lora.get_peft_model).to(where)
        scorer = Scorer(model.get_base_model())
        scorer.packs = len(groups) == 1
        with scorer.scoring():
            values = torch.cat([scorer(group).logprobs for group in groups]).cpu()
            values, gradients = with_gradients(model, values)
        return values, torch.cat([gradient.flatten().cpu() for gradient in gradients.values()])

    separate = [[sample] for sample in SAMPLES]
    runs = ("float32", "cpu", separate), *(("bfloat16", device, g) for g in ([SAMPLES], separate))
    for exact, packed, apart in zip(*(scores(*run) for run in runs), strict=True):
        assert (packed - exact).norm() < 3 * (apart - exact).norm() < exact.norm()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_prefix_in_bf16_is_as_accurate_as_one_row(device, family, checkpoint, ours, adapt):
    prompt = list(range(11, 50))
    samples = [Sample(prompt, sample.completion, 0) for sample in SAMPLES]

    def scores(dtype, where, prefix):
        base = ours(checkpoint(family), dtype=dtype)
        torch.manual_seed(0)
        model = adapt(base, fp8lora.get_peft_model).to(where)
        scorer = Scorer(model.get_base_model())
        with scorer.scoring(), scorer.continuing(prefix, 64):
            (values := scorer(samples).logprobs).sum().backward()
        return values.detach().cpu(), torch.cat(
            [g.flatten().cpu() for g in gradients_of(model).values()]
        )

    runs = ("float32", "cpu", []), ("bfloat16", device, prompt[:32]), ("bfloat16", device, [])
    for exact, continued, whole in zip(*(scores(*run) for run in runs), strict=True):
        assert (continued - exact).norm() < 2 * (whole - exact).norm() < exact.norm()


@pytest.mark.parametrize(
    ("kind", "value"),
    [("gemma3", True), ("gemma3_text", True), ("gemma4", "all"), ("gemma4_text", "all")],
)
def test_bidirectional_attention_is_not_packed(kind, value, checkpoint, ours):
    assert not fp8lora.explain(ours(checkpoint(kind, use_bidirectional_attention=value))).packed


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3_text", {"final_logit_softcapping": 0.5}),
        ("gemma4", {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}),
        ("gemma4", {"global_head_dim": 512, "num_attention_heads": 4}),
        ("gemma4", SHARED_KEYS),
        ("gemma4", EXPERTS),
        ("qwen3_5", {}),
    ],
    ids=lambda value: next(iter(value), "") if isinstance(value, dict) else value,
)
def test_a_variant_packed_and_checkpointed(kind, changes, checkpoint, stock, adapt):
    """Loaded by transformers, which puts the stock `forward`s back at each change of mode."""
    base = fp8lora.quantize_model(stock(checkpoint(kind, **changes)), activations="bf16")
    for name, weight in base.named_parameters():
        if "q_norm" in name:  # Gemma 4 does not scale its scores: trained norms do.
            weight.data *= 0.1
    model = adapt(
        base,
        fp8lora.get_peft_model,
        target_modules=r".*\.layers\.\d+\.(self_attn|linear_attn)\.\w*proj\w*",
        exclude_modules=".*vision.*",
    )
    wanted = with_gradients(model, torch.cat([alone(model, s) for s in SAMPLES]))
    model.zero_grad()
    base.gradient_checkpointing_enable({"use_reentrant": False})
    scorer = Scorer(base)
    assert scorer.packs
    with scorer.scoring():
        assert_close(with_gradients(model, scorer.train()(SAMPLES).logprobs), wanted)


@torch.no_grad()
@pytest.mark.parametrize("kind", [kind for kind in FUSED if kind not in HYBRIDS])
def test_a_layer_off_its_plan_rounds_for_an_fp8_cache_too(kind, checkpoint, ours, logits, error):
    plain, model = (ours(checkpoint(kind), kv_cache=mode) for mode in ("bf16", "fp8"))
    unfused = logits(model)  # Its norms are not frozen yet.
    fused = logits(model.requires_grad_(False))
    assert fp8lora.explain(model).fused
    assert error(unfused, fused) < error(logits(plain), fused) / 3

"""Models with experts, against stock transformers and PEFT on the same rounded weights."""

import copy
import io

import peft
import pytest
import torch
from torch import nn
from twins import calls

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.nn import decoder
from fp8lora.ops.gemm import grouped
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.sft import SFTConfig, SFTTrainer

ROUTED = {"num_experts_per_tok": 2}
DECLARED = ["qwen3_moe", "granitemoe", "qwen3_5_moe_text"]
KINDS = {kind: {} for kind in DECLARED} | {
    "mixtral": ROUTED | {"num_local_experts": 3},
    "qwen2_moe": ROUTED
    | {"num_experts": 3, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = ["mlp.gate.weight", "router.weight"]
LINEAR = ["q_proj", "gate_proj", "up_proj", "down_proj", "shared_expert_gate"]
TARGETS = {"target_modules": ["q_proj"], "target_parameters": STACKS + ROUTERS}
IDS = torch.arange(12, 48).view(3, 12)
ROWS = [{"text": "a b c d"}, {"text": "one two three"}]


@pytest.fixture
def twins(checkpoint, ours, stock, adapt):
    def make(kind, wrap=fp8lora.get_peft_model, lora=TARGETS, **changes):
        folder = checkpoint(kind, **KINDS[kind], **changes)
        model, twin = adapt(ours(folder), wrap, **lora), adapt(stock(folder), **lora)
        twin.load_state_dict(model.state_dict())
        return model.train(), twin.train()

    return make


def step(model, **options):
    model.zero_grad()
    outputs = model(input_ids=IDS, labels=IDS, use_cache=False, **options)
    outputs.loss.backward()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}
    assert all(gradient.any() for gradient in gradients.values())
    return outputs.loss.detach(), gradients


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=2e-4)


def first_experts(model):
    return next(m for m in model.modules() if type(m).__name__.endswith("Experts"))


@pytest.mark.parametrize(
    "wrap", [fp8lora.get_peft_model, peft.get_peft_model], ids=["ours", "peft"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_on_experts_and_routers(twins, kind, wrap):
    model, twin = twins(kind, wrap)
    assert fp8lora.explain(model).fp8_share > 0.9
    routers = [
        w for name, w in model.named_parameters() if w.shape == (4, 128) and "lora" not in name
    ]
    assert not any(isinstance(router, fp8lora.FP8Tensor) for router in routers)
    wanted = step(twin)
    assert_close(step(model), wanted)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(step(model), wanted)


@pytest.mark.parametrize("kind", DECLARED)
def test_a_step_binds_nothing_again_and_recomputes_only_the_gates(twins, kind):
    model, _ = twins(kind)
    step(model)
    assert calls(decoder, "bind", lambda: step(model)) == 0
    assert calls(grouped, "multiply", lambda: step(model)) == 2 * 4
    assert calls(torch, "searchsorted", lambda: step(model)) == 2  # it routes once a layer
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert calls(grouped, "multiply", lambda: step(model)) == 2 * 5
    scorer = Scorer(model.get_base_model())

    def packed_step():
        with scorer.scoring():
            scorer([Sample([12, 13], [14, 15])]).logprobs.sum().backward()

    assert calls(grouped, "multiply", packed_step) == 2 * 5


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": True},
        {"num_experts": 8, "num_experts_per_tok": 1},
        {"num_experts": 11, "num_experts_per_tok": 11},
        {"mlp_only_layers": (0,)},
    ],
    ids=str,
)
def test_other_routers(twins, changes):
    models = twins("qwen3_moe", **changes)
    assert fp8lora.explain(models[0]).fused
    assert_close(*map(step, models))


@pytest.mark.parametrize("kind", DECLARED)
def test_a_graph_can_be_kept_for_a_second_backward(twins, kind):
    model, _ = twins(kind, lora=TARGETS | {"target_modules": ["q_proj", "shared_expert_gate"]})
    loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    first, second = (torch.autograd.grad(loss, trained, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.filterwarnings("ignore:.*gives the experts no adapter")
@pytest.mark.parametrize("recomputes", [False, True])
def test_dropout_in_a_shared_expert_has_the_gradient_of_its_mask(twins, recomputes):
    lora = {"target_modules": LINEAR, "lora_dropout": 0.5, "lora_alpha": 64}
    model, _ = twins("qwen3_5_moe_text", lora=lora, num_experts_per_tok=4)
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def loss_after(weight, change):
        weight.data += change
        torch.manual_seed(1)
        loss, gradients = step(model)
        weight.data -= change
        return loss, gradients

    for name, weight in model.named_parameters():
        if "layers.0." in name and ".lora_A." in name:
            gradient = loss_after(weight, 0)[1][name]
            change = 1e-3 * gradient / gradient.norm()
            rise = loss_after(weight, change)[0] - loss_after(weight, -change)[0]
            torch.testing.assert_close(rise / 2e-3, gradient.norm(), rtol=0.02, atol=0)


def hook_the_router(model):
    model.get_decoder().layers[0].mlp.gate.register_forward_hook(
        lambda module, inputs, outputs: (outputs[0], 2 * outputs[1], outputs[2])
    )


def train_the_router(model):
    model.get_decoder().layers[0].mlp.gate.base_layer.weight.requires_grad_()


def disable_a_merged_router(model):
    router = model.get_decoder().layers[0].mlp.gate
    router.merge()
    router.enable_adapters(False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook_the_router, "its mlp.gate has a hook"),
        (train_the_router, "its mlp.gate requires a gradient"),
        (disable_a_merged_router, "its mlp.gate is merged"),
    ],
)
def test_a_changed_router_gives_the_stock_result(twins, change, reason):
    models = twins("qwen3_moe")
    step(models[0])
    for model in models:
        change(model)
    assert reason in str(fp8lora.explain(models[0]))
    assert_close(*map(step, models))


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": [], "target_parameters": STACKS[1:]},
        TARGETS | {"r": 3, "use_rslora": True, "rank_pattern": {"gate_up_proj": 9}},
    ],
    ids=["down alone", "ranks"],
)
def test_other_adapters(twins, lora):
    assert_close(*map(step, twins("granitemoe", lora=lora)))


def test_disabling_adding_and_deleting_adapters(twins, logits):
    models = twins("qwen3_moe")
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **TARGETS))
        model.base_model.set_adapter(["default", "other"])
    assert_close(*map(step, models))
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_close(*map(logits, models))
    for model in models:
        model.delete_adapter("default")
    assert_close(*map(logits, models))
    with pytest.raises(NotImplementedError, match="save_merged"):
        models[0].merge_adapter()


def test_a_replaced_activation_gives_the_stock_result(twins, caplog):
    models = twins("qwen3_moe")
    step(models[0])
    for model in models:
        first_experts(model).act_fn = nn.Tanh()
    assert_close(*map(step, models))
    report = fp8lora.explain(models[0])
    assert not report.fused and "dequantized at every call" in str(report)


def test_copies_casts_and_pickles_keep_the_bytes(twins, logits):
    model, _ = twins("granitemoe")
    wanted, stored, file = logits(model), first_experts(model).down_proj.qdata.clone(), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (copy.deepcopy(model), loaded):
        assert torch.equal(logits(other), wanted)
    after = first_experts(model.to(torch.bfloat16).float().cpu()).down_proj
    assert torch.equal(after.qdata.view(torch.uint8), stored.view(torch.uint8))
    assert after.scale.dtype == torch.float32
    with pytest.raises(NotImplementedError, match="on stacked experts"):
        after @ after.mT


def test_training_after_generating_and_under_autocast(twins, error):
    model, twin = twins("qwen3_moe")
    with torch.inference_mode():
        model.generate(input_ids=IDS, max_new_tokens=2)
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = step(model)
    assert error(loss, step(twin)[0]) < 0.01


@pytest.mark.parametrize(
    "wrap", [fp8lora.get_peft_model, peft.get_peft_model], ids=["ours", "peft"]
)
def test_under_torch_compile(twins, wrap):
    model, twin = twins("granitemoe", wrap)
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    assert_close(step(model), step(twin))


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_an_adapter_passes_each_way(kind, checkpoint, ours, stock, adapt, logits, error, tmp_path):
    folder, options = checkpoint(kind), {"dtype": "float32", "device_map": "cpu"}
    adapt(ours(folder), fp8lora.get_peft_model, **TARGETS).save_pretrained(tmp_path / "ours")
    adapt(stock(folder), **TARGETS).save_pretrained(tmp_path / "theirs")
    for adapter in (tmp_path / "ours", tmp_path / "theirs"):
        wanted = logits(peft.PeftModel.from_pretrained(stock(folder), adapter))
        plain = fp8lora.from_adapter(adapter, load_in_fp8=False, **options)
        assert error(logits(plain), wanted) < 1e-4 < 0.01 < error(logits(stock(folder)), wanted)
        rounded = logits(fp8lora.from_adapter(adapter, activations="bf16", **options))
        assert error(logits(peft.PeftModel.from_pretrained(ours(folder), adapter)), rounded) < 1e-4


def test_all_linear_means_what_it_does_in_peft(twins):
    model, twin = twins("qwen3_moe", lora={})
    shapes = {name: tuple(w.shape) for name, w in model.named_parameters()}
    experts = "base_model.model.model.layers.0.mlp.experts"
    assert shapes[f"{experts}.base_layer.lora_A.default.weight"] == (4 * 2 * 4, 128)
    assert shapes[f"{experts}.lora_A.default.weight"] == (4 * 4, 128)
    assert_close(step(model), step(twin))
    for kind in ("granitemoe", "qwen3_5_moe_text"):
        with pytest.warns(UserWarning, match="gives the experts no adapter"):
            step(twins(kind, lora={"lora_dropout": 0.1})[0])


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_experts_of_another_layout_are_named(kind, checkpoint, ours, stock):
    folder, message = (
        checkpoint(kind, num_local_experts=2, **ROUTED),
        r"experts in .*are not FP8: they",
    )
    for load in (lambda: ours(folder), lambda: fp8lora.quantize_model(stock(folder))):
        with pytest.warns(UserWarning, match=message):
            model = load()
    assert "are not FP8" in str(fp8lora.explain(model))


def test_skipped_experts_stay_as_they_are(checkpoint, ours, stock, recwarn):
    model = ours(checkpoint("qwen3_moe"), skip=["experts"])
    assert not [w for w in recwarn if "The experts" in str(w.message)]
    assert torch.equal(*(first_experts(m).gate_up_proj for m in (model, stock(model.name_or_path))))
    assert not fp8lora.explain(model).fused


def skip_unless_recorded(twin):
    if "router_logits" not in twin.get_decoder().can_record_outputs:
        pytest.skip("this release of transformers has no balancing loss for the family")


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kind", DECLARED)
def test_the_models_own_loss_balances_its_routers(twins, kind, recomputes):
    models = twins(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    skip_unless_recorded(models[1])
    if recomputes:
        models[0].gradient_checkpointing_enable({"use_reentrant": False})
    found, wanted = map(step, models)
    assert_close(found, wanted)
    assert_close(*(model(input_ids=IDS, use_cache=False).router_logits for model in models))
    assert fp8lora.explain(models[0]).fused
    assert found[0] > step(models[0], output_router_logits=False)[0] + 0.5


@pytest.mark.parametrize("kind", DECLARED)
def test_a_recomputed_plan_gives_the_balancing_loss_its_gradient(twins, kind):
    model, twin = twins(kind)
    skip_unless_recorded(twin)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    scorer = Scorer(model.get_base_model(), balancing_weight=1.0)
    with scorer.scoring():
        found = scorer([Sample(IDS[0, :1].tolist(), IDS[0, 1:].tolist())]).balancing
        found.backward()
    wanted = twin(input_ids=IDS[:1, :-1], output_router_logits=True).aux_loss
    wanted.backward()
    assert_close(found, wanted)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad)


def router_change(model, trainer):
    [router] = [w for n, w in model.named_parameters() if "0.mlp.gate.lora_B" in n]
    before = router.detach().clone()
    return trainer.train()[0]["loss"], router.detach() - before


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_the_trainers_balance_routers_where_asked(twins, kind, tmp_path, caplog):
    def run(name, asks=False, **settings):
        torch.manual_seed(0)
        model, _ = twins("qwen3_moe", output_router_logits=asks, router_aux_loss_coef=0.5)
        settings |= {"output_dir": tmp_path / name, "max_steps": 1, "disable_tqdm": True}
        if kind == "sft":
            return router_change(model, SFTTrainer(model, SFTConfig(**settings), ROWS))
        args = GRPOConfig(max_completion_length=3, use_vllm=False, **settings)
        rewards = lambda completion_ids, **_: [ids[0] for ids in completion_ids]  # noqa: E731
        return router_change(model, GRPOTrainer(model, rewards, args, [{"prompt": "a b"}]))

    run("made")  # A checkpoint's first use draws random numbers.
    run("made too", asks=True)
    plain, by_model = run("plain"), run("by model", asks=True)
    assert "no balancing loss" in caplog.text
    assert_close(run("by setting", router_aux_loss_coef=0.5), by_model)
    assert_close(run("off", asks=True, router_aux_loss_coef=0), plain)
    # With two choices of four experts, the loss is 2 if they are even, and at most 4.
    assert 0.5 * 1.9 < by_model[0] - plain[0] < 0.5 * 4
    assert not torch.equal(by_model[1].sign(), plain[1].sign())


def test_a_dense_model_refuses_a_balancing_loss(checkpoint, ours, adapt):
    with pytest.raises(ValueError, match="no routers to balance"):
        SFTTrainer(adapt(ours(checkpoint("llama"))), SFTConfig(router_aux_loss_coef=0.1), ROWS)

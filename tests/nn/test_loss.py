"""`labels=` on models that are not declared, against their own forward on the same weights."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from twins import bf16_or_fp32_base, lora_config, tokens

import fp8lora
from fp8lora.runtime.scoring.logits import LazyLogits, is_pending

EXPERTS = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MODELS = {
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"final_logit_softcapping": 0.3},
    "mixtral": EXPERTS,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64, "dropout": 0.0},
}


def twins(kind="gemma2"):
    torch.manual_seed(0)
    base = fp8lora.quantize_model(
        bf16_or_fp32_base("cpu", kind, **MODELS[kind]), activations="bf16"
    )
    config = lora_config(target_modules=["q_proj", "v_proj"])
    model = fp8lora.get_peft_model(base, config).get_base_model().train()
    stock = copy.deepcopy(model)
    del stock.forward
    return model, stock


def gradients(model, loss):
    return torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_is_the_models_own_and_needs_no_logits(kind):
    model, stock = twins(kind)
    ids = tokens("cpu")
    found, wanted = (m(ids, labels=ids.masked_fill(ids < 30, -100)) for m in (model, stock))
    assert is_pending(found.logits)
    assert type(found) is type(wanted) and found.keys() == wanted.keys()
    torch.testing.assert_close(found.loss, wanted.loss)
    torch.testing.assert_close(gradients(model, found.loss), gradients(stock, wanted.loss))
    assert torch.equal(found.logits + 0, wanted.logits)


@pytest.mark.parametrize(
    "options",
    [
        {"return_dict": False},
        {"logits_to_keep": 3, "shift_labels": torch.tensor([[5, -100, 7], [8, 9, -100]])},
        {"num_items_in_batch": torch.tensor(5), "ignore_index": 31},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_the_call(options):
    ids = tokens("cpu")
    found, wanted = (model(ids, labels=ids, **options) for model in twins())
    assert is_pending(found[1])
    torch.testing.assert_close((found[0], found[1] + 0), wanted[:2])


def test_what_a_caller_derives_is_an_ordinary_tensor():
    model, _ = twins()
    logits = model(tokens("cpu"), labels=tokens("cpu")).logits
    assert type(logits.float() / 2) is torch.Tensor and (logits / 2).requires_grad


class SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("upcast", [False, True])
def test_a_callers_own_autograd_function_reaches_the_adapters(upcast):
    def run(model):
        output = model(tokens("cpu"), labels=tokens("cpu"))
        logits = output.logits.float() if upcast else output.logits
        return gradients(model, output.loss + SumOfSquares.apply(logits) / 100 + logits.mean())

    torch.testing.assert_close(*map(run, twins()))


def test_unread_logits_hold_nothing_once_dropped():
    model, _ = twins()
    gc.disable()
    try:
        hidden = weakref.ref(model(tokens("cpu"), labels=tokens("cpu")).logits.hidden)
        assert hidden() is None
    finally:
        gc.enable()


def test_a_model_that_edits_its_logits_in_place():
    text = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.ChameleonConfig(
        **text,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocabulary_map={"<image>": 1, "IMGIMGAZ": 2},
        vq_config={"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 4},
    )
    model = fp8lora.quantize_model(transformers.ChameleonForConditionalGeneration(config))
    ids = tokens("cpu").clamp(min=3)
    found = model.requires_grad_(False).train()(ids, labels=ids)
    assert isinstance(found.logits, LazyLogits) and not is_pending(found.logits)
    torch.testing.assert_close(found.loss, model.eval()(ids, labels=ids).loss)


def test_a_failed_call_leaves_the_model_as_it_was():
    model, _ = twins()
    before = [vars(module).keys() | set() for module in (model, model.lm_head)]
    with pytest.raises(IndexError):
        model(tokens("cpu") + 1000, labels=tokens("cpu"))
    assert [vars(module).keys() for module in (model, model.lm_head)] == before


def test_a_loss_function_of_the_users_gets_real_logits():
    model, _ = twins()
    model.loss_function = lambda logits, *_, **__: logits.square().mean()
    found = model(tokens("cpu"), labels=tokens("cpu"))
    assert type(found.logits) is torch.Tensor
    assert found.loss == found.logits.square().mean()

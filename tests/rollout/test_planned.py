"""The sampler's forward takes the trainer's steps and roundings, which needs no engine to show."""

from unittest import mock

import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.interop.experts import TARGET_PARAMETERS
from fp8lora.ops import grouped
from fp8lora.ops.attention import Attention, unpadded
from fp8lora.ops.segments import Segments
from fp8lora.rollout.vllm.check import experts_are_batch_independent
from fp8lora.rollout.vllm.exactness import why_not_planned
from fp8lora.rollout.vllm.planned import PlannedWeights
from fp8lora.runtime import head
from fp8lora.runtime.batch import Sample
from fp8lora.training.scorer import Scorer

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0}
EXPERTS = {"num_experts_per_tok": 3, "num_experts": 12, "moe_intermediate_size": 128}
FAMILIES = {
    "granite": GRANITE,
    "olmo2": {},
    "qwen3": {},
    "granitemoe": GRANITE | {"num_experts_per_tok": 3, "num_local_experts": 12},
    "qwen3_moe": EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
}
IDS = list(range(10, 50))


def policy(kind, device):
    config = transformers.AutoConfig.for_model(kind, **(SIZES | FAMILIES[kind]))
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    targets = {"target_modules": "all-linear"}
    if "moe" in kind:
        routers = ["mlp.gate.weight", "router.weight"]
        targets = {"target_modules": r".*_proj"}
        targets["target_parameters"] = TARGET_PARAMETERS + routers
    base = fp8lora.quantize_model(base.to(device))
    model = fp8lora.get_peft_model(base, peft.LoraConfig(r=4, **targets)).get_base_model()
    assert why_not_planned(model) is None
    return model


def sampler_states(inference, device):
    def attend(index, qkv, rotary):
        (q, k), segments = rotary.forward(qkv), Segments.rows(1, qkv.shape[1], qkv.device)
        attention = Attention(segments, inference.plans[index].mixer.scaling, None)
        out = attention.forward(q[0], k[0], qkv[0, :, -k.shape[2] :]).out
        return unpadded(out, qkv.shape[3]).flatten(1)

    ids = torch.tensor(IDS[:-1], device=device)
    with torch.no_grad():
        return inference.hidden_states(ids, torch.arange(len(ids), device=device), attend)


def trainer_states(model):
    scorer = Scorer(model)
    with mock.patch.object(head, "logits_of", wraps=head.logits_of) as spy, scorer.scoring():
        scorer([Sample(IDS[:1], IDS[1:])])
    return spy.call_args.args[0][: len(IDS) - 1]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_whole_sequence_gets_the_trainers_bits_once_published(kind, device):
    model = policy(kind, device)
    weights = PlannedWeights(model, len(IDS))
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_(std=0.05)
    stale = sampler_states(weights.inference, device)
    weights.adapters.publish()
    found = sampler_states(weights.inference, device)
    assert not torch.equal(found, stale)
    assert torch.equal(found, trainer_states(model))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert torch.equal(found, trainer_states(model))


def test_gated_attention_is_left_to_vllms_class():
    sizes = SIZES | {"layer_types": ["full_attention"] * 2}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
    model = fp8lora.quantize_model(transformers.AutoModelForCausalLM.from_config(config))
    assert "output gates" in why_not_planned(model.requires_grad_(False))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if "moe" in kind])
def test_a_tokens_experts_do_not_depend_on_its_batch(kind):
    weights = PlannedWeights(policy(kind, "cuda"), len(IDS))
    hidden = torch.randn(1024, 128, device="cuda", dtype=torch.bfloat16)
    assert experts_are_batch_independent(weights, hidden) and not weights.waits_for_device


def test_the_start_up_check_sees_through_a_new_adapter_and_restores_it(device):
    weights = PlannedWeights(policy("qwen3_moe", device), len(IDS))
    hidden = torch.randn(1024, 128, device=device, dtype=torch.bfloat16)
    before, to_ranks = sampler_states(weights.inference, device), grouped.to_ranks
    with mock.patch.object(grouped, "to_ranks", lambda x, *rest: to_ranks(x, *rest) * len(x)):
        assert not experts_are_batch_independent(weights, hidden)
    assert torch.equal(sampler_states(weights.inference, device), before)

"""The sampler's forward takes the trainer's steps and roundings, which needs no engine to show."""

from unittest import mock

import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.interop.experts import TARGET_PARAMETERS
from fp8lora.ops.attention.causal import Attention, unpadded
from fp8lora.ops.attention.segments import Segments
from fp8lora.rollout.vllm.planned.exactness import why_not_planned
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime.feed_forward.mixture import Mixture
from fp8lora.runtime.scoring import head
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.runtime.sublayer import Branch, Tape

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
    weights.adapters.scramble()
    inference, hidden = weights.inference, torch.randn(4096, 128, device="cuda").bfloat16()
    [mixture] = (own for own in inference.plans[-1].after.sublayers if isinstance(own, Mixture))

    @torch.no_grad()
    def mix(stream):
        unchanged = Branch.of(stream, lambda: torch.zeros_like(stream))
        return mixture.forward(unchanged, Tape(inference.adapters[-1], saves=False)).finish()

    whole = mix(hidden)
    for tokens in (1, 9, 24, 40, 64, 100, 200, 400, 768):
        assert torch.equal(mix(hidden[-tokens:]), whole[-tokens:])
    assert not weights.waits_for_device

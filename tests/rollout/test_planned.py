"""The sampler's forward takes the trainer's steps and roundings, which needs no engine to show."""

import random
from itertools import accumulate
from unittest import mock

import peft
import pytest
import torch
import transformers
from twins import calls

import fp8lora
from fp8lora.interop.experts import TARGET_PARAMETERS
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.ops.attention import fp8_cache
from fp8lora.ops.attention.paged import Paged, Step
from fp8lora.ops.delta import paged as delta
from fp8lora.ops.delta import rule
from fp8lora.ops.elementwise import stages
from fp8lora.ops.elementwise.rotary import Rotary
from fp8lora.rollout.vllm.planned.exactness import why_inexact, why_never_exact, why_not_planned
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime import n_grams
from fp8lora.runtime.feed_forward.mixture import Mixture
from fp8lora.runtime.mixers.attention import Pages
from fp8lora.runtime.scoring import head
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.runtime.sublayer import Tape

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "pad_token_id": 0}
GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0}
EXPERTS = {"num_experts_per_tok": 3, "num_experts": 12, "moe_intermediate_size": 128}
KINDS = ["sliding_attention", "full_attention"]
WINDOW = {"sliding_window": 9, "layer_types": KINDS}
GEMMA4 = WINDOW | {"global_head_dim": 128}
FAMILIES = {
    "granite": GRANITE,
    "olmo2": {},
    "qwen3": {},
    "granitemoe": GRANITE | {"num_experts_per_tok": 3, "num_local_experts": 12},
    "qwen3_moe": EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
    "qwen3_5_text": {"layer_types": ["full_attention"] * 2},  # output gates
    "mistral": {"sliding_window": 9},
    "olmo3": WINDOW,
    "gemma3_text": WINDOW,  # a norm after each sublayer, and a rotary table for each kind of layer
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": KINDS * 2, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16},
    "gemma4_text-experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 128, "hidden_size_per_layer_input": 0},
}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 128}
FAMILIES |= {
    "qwen3_5_text-hybrid": DELTA_NET,
    "qwen3_5_moe_text-hybrid": DELTA_NET | SHARED_EXPERT,
    "qwen3_next-hybrid": DELTA_NET | SHARED_EXPERT,
}
QWEN4 = DELTA_NET | {"hc_lowrank": 32, "indexer_n_heads": 3, "indexer_kv_heads": 1}
QWEN4 |= {"indexer_head_dim": 64, "indexer_budget": 12, "indexer_compress_ratio": 4}
N_GRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "eos_token_id": 30}
FAMILIES |= {
    "qwen4_text-hybrid": QWEN4,
    "qwen4_text-hybrid_in_budget": QWEN4 | {"indexer_budget": 40},
    "qwen4_text-hybrid_narrow_index": QWEN4
    | {"indexer_compress_ratio": 3, "head_dim": 128, "partial_rotary_factor": 0.25},
    "qwen4_moe_text-hybrid": QWEN4 | SHARED_EXPERT | N_GRAMS,
}
IDS = list(range(10, 50))
PAGE = 16

pytestmark = pytest.mark.usefixtures("own_rule")


def policy(kind, device, dtype=torch.bfloat16, activations="fp8", kv_cache="bf16", **lora):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.partition("-")[0], **(SIZES | FAMILIES[kind]))
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, own in base.state_dict().items():
        if own.is_floating_point() and (own.dim() == 1 or ".ple.conv1d" in name):
            own += 0.2 * torch.randn_like(own)  # norms that are all alike would hide a mix-up
    targets = {"target_modules": "all-linear"}
    if "moe" in kind or "next" in kind:
        routers = ["mlp.gate.weight", "router.weight"]
        targets = {"target_modules": r".*_proj"}
        targets["target_parameters"] = TARGET_PARAMETERS + routers
    base = fp8lora.quantize_model(base.to(device), activations=activations)
    if kv_cache == "fp8":
        round_keys_and_values(base)
    model = fp8lora.get_peft_model(base, peft.LoraConfig(r=4, **targets, **lora)).get_base_model()
    assert why_not_planned(model) is None
    return model


def update(model):
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_(std=0.05)


class Engine:
    """Stands where vLLM would, with each sequence's pages scattered over the cache."""

    def __init__(self, weights, sequences, fill=0.0):
        self.weights, self.sequences, self.counts = weights, sequences, [0] * len(sequences)
        count = len(sequences) * (max(map(len, sequences)) // PAGE + 1)
        self.table = torch.randperm(count).view(len(sequences), -1)
        self.caches = []
        for shape in weights.attentions:
            width = (shape.cell_bytes or 0) // weights.head.itemsize or 2 * shape.head_dim
            own = weights.head.new_full((count, shape.kv_heads, PAGE, width), fill).transpose(1, 2)
            self.caches.append(own if shape.keys_from is None else self.caches[shape.keys_from])
        self.states = {}
        for index, layout in weights.page_layouts().items():
            parts = zip(*layout, strict=True)
            self.states[index] = [
                weights.head.new_full((len(sequences), *shape), fill, dtype=dtype)
                for shape, dtype in parts
            ]

    @torch.no_grad()
    def step(self, lengths, padding=0):
        """The states of so many more tokens of each sequence."""
        device, spans = self.weights.device, list(enumerate(zip(self.counts, lengths, strict=True)))
        places = [(row, at) for row, (start, n) in spans for at in range(start, start + n)]
        self.counts = [start + n for _, (start, n) in spans]
        ids = [self.sequences[row][at] for row, at in places] + [0] * padding
        positions = [at for _, at in places] + [0] * padding
        slots = [int(self.table[row, at // PAGE]) * PAGE + at % PAGE for row, at in places]
        ids, positions, slots = (
            torch.tensor(values, device=device)
            for values in (ids, positions, slots + [-1] * padding)
        )
        tables = self.table, torch.tensor([0, *accumulate(lengths)]), torch.tensor(self.counts)
        table, *ranges = (table.to(device, torch.int32) for table in tables)
        step = Step(table, *ranges, max(lengths))
        pasts = [Pages(self._paged(layer, step), slots) for layer in range(len(self.caches))]
        for index, tensors in self.states.items():
            pages = torch.arange(len(table)).to(table)
            past = delta.Pages(*tensors[:3], rule.Step.of(pages, *ranges, max(lengths)))
            if own := self.weights.n_grams.get(index):
                history = [[*self.sequences[row][at::-1], -1, -1][:3] for row, at in places]
                looked_up = own.look_up(ids.new_tensor(history + [[0] * 3] * padding))
                past = n_grams.Past(past, tensors[3], looked_up)
            pasts.insert(index, past)
        states = self.weights.model.hidden_states(ids, positions, pasts.__getitem__)
        return states[: len(places)].split(lengths)

    def _paged(self, layer, step):
        if self.weights.attentions[layer].cell_bytes:
            return fp8_cache.of_cells(self.caches[layer], step)
        return Paged(*self.caches[layer].chunk(2, dim=-1), step)

    def free_windows(self):
        for shape, cache in zip(self.weights.attentions, self.caches, strict=True):
            for pages, count in zip(self.table, self.counts, strict=True):
                if shape.window:
                    cache[pages[: max(0, count + 1 - shape.window) // PAGE]] = torch.nan


def sampler_states(weights):
    return Engine(weights, [IDS[:-1]]).step([len(IDS) - 1])[0]


def trainer_states(model, ids=IDS):
    scorer = Scorer(model)
    with mock.patch.object(head, "logits_of", wraps=head.logits_of) as spy, scorer.scoring():
        scorer([Sample(ids[:1], ids[1:])])
    return spy.call_args.args[0][: len(ids) - 1]


def attention_in_fp64(
    q, k, v, *rest, stock=torch.nn.functional.scaled_dot_product_attention, **how
):
    return stock(q.double(), k.double(), v.double(), *rest, **how).to(q.dtype)


@pytest.mark.parametrize(
    ("kv_cache", "kind"),
    [("bf16", kind) for kind in FAMILIES]
    + [("fp8", kind) for kind in FAMILIES if "hybrid" not in kind],
)
def test_a_whole_sequence_gets_the_trainers_bits_once_published(
    kind, kv_cache, device, monkeypatch
):
    if device == "cpu" and "qwen4" in kind:  # Torch's sums would follow the number of masked keys.
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention_in_fp64)
    model = policy(kind, device, kv_cache=kv_cache)
    if device == "cuda" and (reason := why_inexact(model)):
        pytest.skip(reason)
    weights = PlannedWeights(model, len(IDS))
    before = sampler_states(weights)
    update(model)
    assert torch.equal(sampler_states(weights), before)
    weights.adapters.publish()
    found = sampler_states(weights)
    assert not torch.equal(found, before)
    assert torch.equal(found, trainer_states(model))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert torch.equal(found, trainer_states(model))


@pytest.mark.parametrize("kind", FAMILIES)
def test_steps_of_any_size_with_padding_and_freed_pages(kind):
    model = policy(kind, "cpu", torch.float32, "bf16")
    update(model)
    sequences, draw = [IDS, IDS[::-1][:29]], random.Random(kind)
    engine = Engine(PlannedWeights(model, len(IDS)), sequences, fill=torch.nan)
    steps = []
    while any(left := [len(s) - 1 - n for s, n in zip(sequences, engine.counts, strict=True)]):
        steps.append(engine.step([min(n, draw.choice([1, 7, 18])) for n in left], padding=2))
        engine.free_windows()
    for ids, pieces in zip(sequences, zip(*steps, strict=True), strict=True):
        wanted = trainer_states(model, ids)
        torch.testing.assert_close(torch.cat(pieces), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_weight_only_sampler_runs_on_plans_beside_an_fp8_trainer(kind):
    model, twin = (policy(kind, "cpu", activations=mode) for mode in ("fp8", "bf16"))
    update(model), update(twin)
    found = sampler_states(PlannedWeights(model, len(IDS), "bf16"))
    assert torch.equal(found, trainer_states(twin))
    assert not torch.equal(found, trainer_states(model))


def test_a_delta_net_is_on_plans_where_our_rule_has_kernels(device, monkeypatch):
    model = policy("qwen3_5_text-hybrid", device)
    monkeypatch.undo()
    reason = "our delta rule needs Hopper, bf16 and heads of 128"
    assert why_not_planned(model) == (None if device == "cuda" else reason)


def test_lora_dropout_stays_on_plans_and_out_of_the_sampler():
    model = policy("qwen3", "cpu", lora_dropout=0.5).train()
    update(model)
    assert why_not_planned(model) is None and "dropout" in why_never_exact(model)
    found = sampler_states(PlannedWeights(model, len(IDS)))
    assert not torch.equal(found, trainer_states(model))
    assert torch.equal(found, trainer_states(model.eval()))


def test_a_step_adds_each_update_in_the_next_norm_and_turns_keys_into_the_cache():
    engine = Engine(PlannedWeights(policy("qwen3", "cpu"), len(IDS)), [IDS])
    with mock.patch.object(stages, "rms_norm", wraps=stages.rms_norm) as norm:
        assert calls(Rotary, "to_cache", lambda: engine.step([1])) == 2
    assert [call.args[1] is not None for call in norm.call_args_list] == [False] + [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [kind for kind in FAMILIES if "moe" in kind and "qwen4" not in kind]
)
def test_a_tokens_experts_do_not_depend_on_its_batch(kind):
    weights = PlannedWeights(policy(kind, "cuda"), len(IDS))
    weights.adapters.scramble()
    layer, hidden = weights.model.layers[-1], torch.randn(4096, 128, device="cuda").bfloat16()
    [mixture] = (own for own in layer.plan.mixer.after.sublayers if isinstance(own, Mixture))

    @torch.no_grad()
    def mix(stream):
        weights.model.signals.zero_()  # as before each step
        return mixture.forward(stream, Tape(layer.adapters, saves=False)).finish()

    whole = mix(hidden)
    for tokens in (1, 9, 24, 40, 64, 100, 200, 400, 768):
        assert torch.equal(mix(hidden[-tokens:]), whole[-tokens:])
    assert not weights.waits_for_device

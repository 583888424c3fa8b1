"""A model that three ranks hold computes what one rank does. This file is also their script.

Two ranks could not show in which order parts are added.
"""

import copy
import functools
import json
import runpy
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.parallel import ranks as ranks_module
from fp8lora.parallel.cuts import cuts_of, take
from fp8lora.parallel.lockstep import Lockstep
from fp8lora.parallel.ranks import Ranks
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.training.model import set_gradient_checkpointing

RANKS = 3
TESTS = Path(__file__).parents[1]
build = runpy.run_path(str(TESTS / "models/conftest.py"))["build"]

SIZES = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 384}
SIZES |= {"hidden_size": 96}
BLOCKS = {"head_dim": 128, "hidden_size": 128}
DELTA_NET = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
EXPERTS = {"moe_intermediate_size": 384}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
GEMMA_4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "enable_moe_block": True}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= EXPERTS | {"num_experts": 4, "top_k_experts": 2}

# The family, its config, the scaling, and whether the files are FP8 already.
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, "row", False),
    "blocks": ("qwen3", BLOCKS, "block", False),
    "stored-rows": ("qwen2", {}, "row", True),
    "joined": ("phi3", {}, "tensor", False),
    "joined-stored-blocks": ("phi3", BLOCKS, "block", True),
    "tower": ("gemma3", {}, "row", False),
    "multipliers": ("granitemoe", {}, "tensor", False),
    "experts": ("qwen3_moe", EXPERTS | BALANCED | {"mlp_only_layers": [0]}, "row", False),
    "stored-experts": ("qwen3_moe", EXPERTS | BLOCKS, "block", True),
    "experts-beside": ("gemma4_text", GEMMA_4, "row", False),
    "joined-delta-net": ("qwen3_next", DELTA_NET | {"mlp_only_layers": [0, 1]}, "row", True),
    "delta-net": (
        "qwen3_5_moe_text",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 384},
        "row",
        False,
    ),
}


def write_model(folder, name):
    kind, changes, scaling, is_stored = MODELS[name]
    if torch.cuda.is_available():  # In bf16, a close choice of experts could go either way.
        changes = changes | {"num_experts_per_tok": 4, "top_k_experts": 4}
    torch.manual_seed(0)
    model = build(kind, **SIZES | changes)
    for key, weight in model.named_parameters():
        if "gemma4" in kind and "q_norm" in key:  # Its unscaled scores would magnify rounding.
            weight.data /= 8
        if weight.dim() == 1:  # Ones and zeros would hide a mix-up.
            weight.data += 0.1 * torch.randn_like(weight)
    model.bfloat16().save_pretrained(folder / (f"{name}-bf16" if is_stored else name))
    if is_stored:
        paths = [f"--model={folder / name}-bf16", f"--output-dir={folder / name}"]
        assert main(["quantize", *paths, "--scaling", scaling]) == 0


def load(folder, name, size, **options):
    """Weight-only, since a rank scales its own FP8 activations."""
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    options = {"activations": "bf16", "dtype": dtype, "tensor_parallel_size": size} | options
    return fp8lora.from_pretrained(folder / name, MODELS[name][2], **options)


def adapted(base, seed=0, **settings):
    has_experts = any(weight.dim() == 3 and weight.shape[1] > 1 for weight in base.parameters())
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if has_experts else None
    settings = {"target_modules": "all-linear", "target_parameters": stacks} | settings
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **settings)
    return fp8lora.get_peft_model(base, config)


def assert_close(found, wanted):
    found, wanted = found.float(), wanted.float()
    assert (found - wanted).norm() <= (0.1 if found.is_cuda else 1e-4) * wanted.norm()


def assert_same_on_all_ranks(tensor):
    assert all(torch.equal(other, tensor) for other in Ranks.join(RANKS).stack(tensor))


def check_model(folder, name):
    whole, split = load(folder, name, 1), load(folder, name, RANKS)
    cuts = cuts_of(whole, RANKS)
    for key, own in split.named_parameters():
        wanted = whole.get_parameter(key)
        if isinstance(own, fp8lora.FP8Tensor):
            spans = cuts[key].dim, cuts[key].spans(dist.get_rank(), RANKS)
            assert torch.equal(
                own.qdata.view(torch.uint8), take(wanted.qdata.view(torch.uint8), *spans)
            )
            assert torch.equal(own.dequantize(), take(wanted.dequantize(), *spans))
            held, of_whole = (w.qdata.untyped_storage().nbytes() for w in (own, wanted))
            assert held < of_whole / 2, key

    # Each rank draws another adapter, and ends up with the first's.
    whole, split = adapted(whole), adapted(split, seed=dist.get_rank())
    assert fp8lora.explain(split).fused
    ids = torch.arange(12, 36, device=whole.device).view(2, 12)
    padding = (ids > 13).long()
    for recomputes, mask in ((False, None), (True, None), (False, padding)):
        results = [gradients(model, ids, mask, recomputes) for model in (split, whole)]
        assert_same_on_all_ranks(results[0][0])
        for found, wanted in zip(*results, strict=True):
            assert_close(found, wanted)
    assert_same_on_all_ranks(torch.cat([each.flatten() for each in results[0][1:]]))

    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"input_ids": ids, "attention_mask": padding, "suppress_tokens": list(range(63))}
    if hasattr(whole.config, "output_router_logits"):
        options["output_router_logits"] = False
    assert_close(*(torch.stack(m.eval().generate(**options).logits) for m in (split, whole)))


def gradients(model, ids, mask, recomputes):
    """The loss, and then those of the adapter."""
    model.train().zero_grad()
    set_gradient_checkpointing(model.get_base_model(), recomputes)
    loss = model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def check_order_of_sums(folder):
    ranks, device = Ranks.join(RANKS), "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(RANKS, 1200, 1024, generator=generator).to(device)
    assert parts[0].numel() > ranks_module._FEW_VALUES
    for own in (parts, parts.bfloat16()):
        wanted = (own[0].float() + own[1] + own[2]).to(own.dtype)
        for tokens in (1, 7, 1199, 1200):
            assert torch.equal(ranks.sum(own[ranks.index, :tokens]), wanted[:tokens])
    assert not torch.equal(parts[0] + parts[1] + parts[2], parts[0] + (parts[1] + parts[2]))


def check_fp8_activations(folder):
    whole, split = (adapted(load(folder, "blocks", n, activations="fp8")) for n in (1, RANKS))
    ids = torch.arange(12, 36, device=whole.device).view(2, 12)
    found, wanted = (gradients(model, ids, None, True) for model in (split, whole))
    assert found[0].item() == pytest.approx(wanted[0].item(), rel=0.01)
    found, wanted = (torch.cat([g.flatten() for g in each[1:]]) for each in (found, wanted))
    assert torch.cosine_similarity(found, wanted, dim=0) > 0.98


def check_equal_bits(folder):
    """The sampler adds a sum to the stream in the next norm, and the trainer at once."""
    sys.path.append(str(TESTS / "nn"))
    planned = runpy.run_path(str(TESTS / "rollout/test_planned.py"))
    for name in ("blocks", "experts", "tower"):
        model = adapted(load(folder, name, RANKS, activations="fp8", dtype="bfloat16"))
        weights = PlannedWeights(base := model.get_base_model(), len(planned["IDS"]))
        assert torch.equal(planned["sampler_states"](weights), planned["trainer_states"](base))


def check_number_of_sums(folder):
    """As docs/distributed.md counts them. The first layer's input needs no gradient."""
    model = adapted(load(folder, "biases", RANKS))
    ids = torch.arange(12, 36, device=model.device).view(2, 12)
    set_gradient_checkpointing(model.get_base_model(), True)
    with mock.patch.object(Ranks, "sum", autospec=True, side_effect=Ranks.sum) as spy:
        model.train()(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    assert sum(call.args[1].shape == (24, 96) for call in spy.call_args_list) == 5 * 2 - 1


def check_dropout(folder):
    """Ranks drop the same values of an input that they share, and others of one that they split."""
    mlp = adapted(load(folder, "biases", RANKS), lora_dropout=0.5).get_decoder().layers[0].mlp
    packed = PackedAdapters([[mlp.up_proj], [mlp.down_proj]], with_dropout=True)
    seeds = [own.dropout.seeds.item() for own in packed.pack(torch.bfloat16, packed.draw_seeds())]
    assert [len(set(Ranks.join(RANKS).gather(seed))) for seed in seeds] == [1, RANKS]


def check_saved_adapters(folder):
    """One that three ranks saved loads on one, and on three."""
    split = adapted(load(folder, "delta-net", RANKS)).eval()
    split.save_pretrained(path := folder / f"adapter-{dist.get_rank()}")
    ids = torch.arange(12, 36, device=split.device).view(2, 12)
    wanted = copy.deepcopy(split)(input_ids=ids).logits
    for size in (1, RANKS):
        options = {"activations": "bf16", "dtype": split.dtype, "load_in_fp8": "row"}
        loaded = fp8lora.from_adapter(path, tensor_parallel_size=size, **options)
        assert_close(loaded(input_ids=ids).logits, wanted)


def check_refusals(folder):
    base = load(folder, "biases", RANKS)
    ids = torch.arange(12, 36, device=base.device).view(2, 12)
    assert_close(base(ids).logits, load(folder, "biases", 1)(ids).logits)
    with pytest.raises(ValueError, match="no use_dora"):
        adapted(copy.deepcopy(base), use_dora=True)
    model = adapted(base)
    with pytest.raises(ValueError, match="given different inputs"):
        model(input_ids=ids + dist.get_rank() // 2)
    with pytest.raises(TypeError, match="save its adapter"):
        fp8lora.save_merged(model, folder / "merged")
    with pytest.raises(ValueError, match=r"must run fused.*output_attentions"):
        model(input_ids=ids, output_attentions=True)
    with base.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        assert not fp8lora.explain(model).fused
        with pytest.raises(ValueError, match=r"must run fused.*mlp has a hook"):
            model(input_ids=ids)
    with pytest.raises(ValueError, match=r"must run fused.*compiled"):
        torch.compile(model, backend="eager")(input_ids=ids)
    hybrid = adapted(load(folder, "delta-net", RANKS))
    hybrid.get_decoder().layers[0].linear_attn.A_log.requires_grad_()
    with pytest.raises(ValueError, match="A_log requires a gradient"):
        hybrid(input_ids=ids)


def check_a_call_on_one_rank(folder):
    """As a reward would make it. The group is its own, since a timeout closes one."""
    base, group = load(folder, "biases", RANKS), dist.new_group(backend="gloo")
    base.model.fp8lora_ranks = ranks = Ranks(dist.get_rank(), RANKS, group)
    ids = torch.arange(12, 36, device=base.device)[None]
    ranks.gather(None)  # All are connected.
    try:
        if ranks.is_first:
            group.set_timeout(timedelta(seconds=0.1))
            with pytest.raises(RuntimeError, match="all 3 must run the model together"):
                Lockstep(ranks).run(lambda _: base(ids), lambda result: result)
    finally:
        Ranks.join(RANKS).gather(None)


CHECKS = {name: functools.partial(check_model, name=name) for name in MODELS} | {
    "order-of-sums": check_order_of_sums,
    "number-of-sums": check_number_of_sums,
    "dropout": check_dropout,
    "fp8-activations": check_fp8_activations,
    "equal-bits": check_equal_bits,
    "saved-adapters": check_saved_adapters,
    "refusals": check_refusals,
    "call-on-one-rank": check_a_call_on_one_rank,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in MODELS:
        write_model(folder, name)
    return folder


@pytest.fixture(scope="module")
def failures(launch, folder, device):
    launch(RANKS, device, __file__, folder)
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", CHECKS)
def test_three_ranks(failures, name):
    for of_rank in failures:
        assert not of_rank[name], of_rank[name]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("biases", {"size": 2}, "does not divide.*The sizes that do: 1, 3$"),
        ("biases", {"size": 3, "load_in_fp8": "block"}, "whole blocks of 128 x 128.* do: 1$"),
        ("biases", {"size": 3}, "multiple of 3 processes, not 1: start the run with torchrun"),
        ("biases", {"size": 0}, "must be 1 or more"),
        ("biases", {"size": 3, "load_in_fp8": False}, "load_in_fp8 is off"),
        ("biases", {"size": 3, "skip": ["layers.1.mlp"]}, "needs model.layers.1.mlp.gate_proj in"),
        ("stored-rows", {"size": 3, "skip": ["o_proj"]}, "needs model.layers.0.self_attn.o_proj"),
    ],
)
def test_loading_refuses(folder, name, options, message):
    options = dict(options)
    with pytest.raises(ValueError, match=message):
        fp8lora.from_pretrained(folder / name, tensor_parallel_size=options.pop("size"), **options)


@pytest.mark.parametrize(("kind", "message"), [("olmo2", "span all"), ("gpt_neox", "is not one")])
def test_some_families_cannot_be_split(kind, message):
    with torch.device("meta"), pytest.raises(ValueError, match=message):
        cuts_of(build(kind), 2)


def run_as_one_rank(folder):
    folder, found = Path(folder), {}
    for name, check in CHECKS.items():
        try:
            found[name] = check(folder)
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(found))

"""Qwen4. Its n-gram table takes tens of GiB, and its indexer passes no gradient back."""

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8lora
from fp8lora.guards.device import place
from fp8lora.models.targets import linear_layers
from fp8lora.ops.attention import causal, indexed, paged
from fp8lora.ops.attention.choose_blocks import Blocks
from fp8lora.parallel.cuts import decoder_layers
from fp8lora.rollout.vllm import support
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.sft import SFTConfig, SFTTrainer

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding.weight"


def test_all_else_goes_to_the_device(checkpoint, stock):
    place(model := stock(checkpoint("qwen4_moe_text")), torch.device("meta"))
    assert [name for name, t in model.state_dict().items() if not t.is_meta] == [TABLE]


def test_the_model_trains_beside_it(checkpoint, ours, adapt, device):
    base = ours(checkpoint("qwen4_moe_text"), device_map=device, dtype="bfloat16")
    table, ids = base.get_parameter(TABLE), torch.arange(12, 52, device=device)[None]
    assert table.is_cpu and not table.requires_grad
    model = adapt(base, fp8lora.get_peft_model, target_modules=["key_proj"])
    model(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("targets", ["all-linear", ".*_proj", ["o_proj", "index_qk_proj"]], ids=str)
def test_an_indexer_gets_an_adapter_only_by_name(checkpoint, ours, adapt, targets):
    base, ids = ours(checkpoint("qwen4_moe_text")), torch.arange(12, 52)[None]
    assert not any("indexer" in name for name in linear_layers(base))
    model = adapt(base, fp8lora.get_peft_model, target_modules=targets, target_parameters=[])
    model(ids, labels=ids).loss.backward()
    idle = [name for name, w in model.named_parameters() if w.requires_grad and w.grad is None]
    assert len(idle) == 2 * isinstance(targets, list)


def test_a_run_that_adapted_the_indexer_resumes(checkpoint, tmp_path):
    def train(wrap, steps):
        base = fp8lora.from_pretrained(checkpoint("qwen4_moe_text"))
        model = wrap(base, peft.LoraConfig(target_modules="all-linear", target_parameters=[]))
        config = SFTConfig(tmp_path, max_steps=steps, per_device_train_batch_size=1)
        return SFTTrainer(model, config, [{"text": "a b c d"}]).train(steps > 1)

    train(peft.get_peft_model, 1)
    assert any(
        "indexer.index_qk_proj.lora" in n for n in fp8lora.from_adapter(tmp_path).state_dict()
    )
    assert [line["step"] for line in train(fp8lora.get_peft_model, 2)] == [2]


def test_explain_knows_that_vllm_serves_it_only_on_plans(checkpoint, ours, adapt, monkeypatch):
    monkeypatch.setattr(support, "installed_version", lambda: "0.36.0+cpu")
    base = ours(checkpoint("qwen4_moe_text"), dtype="bfloat16")
    report = fp8lora.explain(adapt(base, target_parameters=[]))
    assert report.sampler == "transformers" and "indexer, and our delta rule" in str(report)


def test_what_it_cannot_do_is_refused(checkpoint, ours):
    with pytest.raises(ValueError, match="its attention has an indexer"):
        ours(checkpoint("qwen4_text", layer_types=("full_attention",) * 2), kv_cache="fp8")
    with pytest.raises(ValueError, match="cannot split the gated residual streams"):
        decoder_layers(ours(checkpoint("qwen4_text")))


@pytest.fixture(scope="module")
def model(checkpoint, stock):
    changes = {"indexer_budget": 12, "indexer_compress_ratio": 4}
    model = stock(checkpoint("qwen4_moe_text", num_attention_heads=4, **changes))
    taps = model.model.layers[0].ple.conv1d.weight  # They start at zero, and so read nothing.
    taps.data.normal_(generator=torch.Generator().manual_seed(0))
    return model


END = 1  # An n-gram does not reach across it.
tokens = st.lists(st.sampled_from([END, *range(11, 16)]), min_size=1, max_size=20)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    groups=st.lists(
        st.tuples(tokens, st.lists(tokens, min_size=1, max_size=3)), min_size=1, max_size=2
    )
)
def test_a_packed_row_scores_as_each_sequence_alone(model, groups):
    samples = [Sample(p, own, group) for group, (p, owns) in enumerate(groups) for own in owns]
    wanted = []
    for sample in samples:
        ids = torch.tensor(sample.prompt + sample.completion)
        logprobs = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
        wanted.append(logprobs.gather(1, ids[1:, None])[len(sample.prompt) - 1 :, 0])
    scorer = Scorer(model)
    with scorer.scoring(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "QUERIES", 7)
        torch.testing.assert_close(scorer(samples).logprobs, torch.cat(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("length", "calls"), [(15, 0), (16, 1)])
def test_the_indexer_rests_while_it_would_pick_every_block(model, length, calls):
    scorer, seen = Scorer(model), []
    projection = model.model.layers[1].self_attn.indexer.index_qk_proj
    with scorer.scoring(), projection.register_forward_hook(lambda *_: seen.append(1)):
        scorer([Sample([11] * length, [12])])
    assert len(seen) == calls


def test_a_plan_looks_up_the_stock_n_grams_around_ends(checkpoint, ours):
    layer = ours(checkpoint("qwen4_moe_text")).requires_grad_(False).model.layers[0]
    ids = torch.tensor([11, END, 12, 13, 14, END, END, 15, 11, END])
    history = torch.cat([torch.tensor([-1, -1]), ids]).unfold(0, 3, 1).flip(1)
    found = layer.plan().streams.n_grams.look_up(history)
    assert torch.equal(found, layer.ple.ple_embedding(ids[None], None)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 256, 512])
@pytest.mark.parametrize(("queries", "budget"), [(1901, 300), (1901, 20), (333, 300)])
def test_the_kernels_attend_to_each_querys_own_blocks(dim, queries, budget, monkeypatch):
    """The larger budget is over two spans, whose ends many queries will have in common."""
    length, device = 1901, "cuda"
    monkeypatch.setattr(indexed, "_MASKED_QUERIES", 600)
    shapes = (queries, 8), (length, 2), (length, 2)
    q, k, v = (torch.randn(*shape, dim, device=device).bfloat16() for shape in shapes)
    index = [torch.randn(*shape, 16, device=device) for shape in ((queries, 2), (length // 4,))]
    indexer, d_out = indexed.Indexer(None, None, 0.0, 4, budget), torch.randn_like(q)

    def run(dtype, on_kernel):
        monkeypatch.setattr(indexed, "has_kernel", lambda *_: on_kernel)
        heads = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = indexed.sequence_attention(*heads, indexer, index, dim**-0.5)
        return out, *torch.autograd.grad(out, heads, d_out.to(dtype))

    found = run(torch.bfloat16, True)
    runs = run(torch.float32, False), found, run(torch.bfloat16, False)
    for wanted, ours, torchs in zip(*runs, strict=True):
        assert (ours - wanted).norm() < 2 * (torchs - wanted).norm()
    if queries == length:
        # Within its reach the trainer takes the dense kernel, and decoding does not.
        near = torch.arange(indexer.reach, device=device)
        choice = indexer.choose(index[0][near], 0 * near, near, Blocks.of_one_sequence(index[1]))
        pages = indexed.as_pages(*map(causal.padded, (k, v)), choice)
        assert torch.equal(found[0][near], paged.attend(q[near], pages, dim**-0.5))

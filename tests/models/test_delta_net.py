"""Qwen3.5's delta net on a packed row, against its own forward on each sequence alone."""

import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling
from twins import calls

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.interop import delta_net, delta_rule
from fp8lora.interop.attention import SEGMENTS
from fp8lora.interop.packed import with_forwards
from fp8lora.ops.attention.prefix import Prefix
from fp8lora.ops.attention.segments import Segments
from fp8lora.ops.backend import say_once
from fp8lora.ops.projection import Projection

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes = {"hidden_size": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
    net = modeling.Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(**heads, **sizes), layer_idx=0)
    net.A_log.data.fill_(-4)  # Slow to forget, so a state that leaks or goes missing shows.
    return net


def packed(net, x, segments):
    with with_forwards({net: delta_net.forward}):
        return net(x[None], **{SEGMENTS: segments})[0]


def apart(net, x, segments):
    sequences = [x[tokens] for tokens in segments.sequences]
    pairs = zip(sequences, segments.query_counts, strict=True)
    return torch.cat([net(sequence[None])[0, -own:] for sequence, own in pairs])


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.integers(1, 4) | st.integers(5, 200), min_size=1, max_size=7))
    parents = [draw(st.sampled_from([None, *range(index)])) for index in range(len(lengths))]
    return lengths, parents


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(forest=forests())
def test_a_segment_continues_its_parent_and_nothing_else(net, forest):
    segments, generator = Segments(*forest, CPU), torch.Generator().manual_seed(0)
    x, gradient = torch.randn(2, sum(forest[0]), 8, generator=generator)
    x.requires_grad_()
    found, wanted = (
        (y := run(net, x, segments), *torch.autograd.grad(y, x, gradient))
        for run in (packed, apart)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    assert type(net) is modeling.Qwen3_5GatedDeltaNet


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(length=st.integers(1, 4) | st.integers(5, 200), forest=forests())
def test_passes_continue_a_prefix_as_its_children_would(net, length, forest):
    prefix, generator = Prefix(length), torch.Generator().manual_seed(0)
    segments = Segments(*forest, CPU, after=prefix)
    x, gradient = torch.randn(2, length + sum(forest[0]), 8, generator=generator)
    wanted = apart(net, x.requires_grad_(), segments.behind(length))
    first = packed(net, x[:length], Segments([length], [None], CPU, makes=prefix))
    for share in (0.25, 0.75):
        later = packed(net, x[length:], segments)
        later.backward(share * gradient[length:])
    first.backward(gradient[:length])
    found, wanted = (
        (torch.cat([first, later]), x.grad),
        (wanted, *torch.autograd.grad(wanted, x, gradient)),
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    assert not prefix.states


@pytest.mark.parametrize(
    ("lengths", "parents", "batches"),
    [
        ([4096, *[16] * 7], [None] * 8, [(7, 16), (1, 4096)]),
        ([500, 70, 128, 3], [None, 0, 0, 0], [(1, 500), (1, 3), (2, 128)]),
    ],
    ids=["short rows beside a long one", "a shared prompt"],
)
def test_a_row_costs_about_its_tokens(net, monkeypatch, lengths, parents, batches):
    rule, seen = modeling.torch_chunk_gated_delta_rule, []

    def recording(q, *args, **kwargs):
        seen.append(q.shape[:2])
        return rule(q, *args, **kwargs)

    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", recording)
    packed(net, torch.randn(sum(lengths), 8), Segments(lengths, parents, CPU))
    assert seen == batches


@pytest.mark.gpu
@pytest.mark.parametrize("saves_states", [False, True])
def test_flash_linear_attention_is_as_accurate_as_transformers_rule(monkeypatch, saves_states):
    pytest.importorskip("fla")
    monkeypatch.setattr(delta_rule, "why_borrowed", lambda net: "as on other GPUs")
    config = Qwen3_5TextConfig(hidden_size=64, linear_num_key_heads=16, linear_num_value_heads=48)
    net = modeling.Qwen3_5GatedDeltaNet(config, layer_idx=0).cuda()
    net.A_log.data.fill_(-4)
    segments = Segments([70, 130, 1, 33, 64], [None, 0, 0, None, 3], torch.device("cuda"))
    qkv, x, gradient = (torch.randn(298, n).cuda() for n in (net.conv_dim, 64, net.value_dim))

    def run(dtype):
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (qkv, x)]
        own = copy.deepcopy(net).to(dtype)
        pieces = inputs[0].split(delta_rule.qkv_widths(own), dim=1)
        logits = delta_rule.logits_of(own, inputs[1])
        mixed = delta_rule.mix(own, pieces, logits, segments, saves_states=saves_states)
        return mixed, *torch.autograd.grad(mixed, inputs, gradient.to(dtype))

    found = run(torch.bfloat16)
    monkeypatch.setattr(delta_rule, "fla_rule", lambda: None)
    plain = inspect.unwrap(modeling.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", plain)
    # transformers' rule rounds only its inputs and its result, and these kernels each product too.
    for ours, theirs, exact in zip(found, run(torch.bfloat16), run(torch.float32), strict=True):
        assert (ours - exact).norm() < 4 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({"target_modules": ["in_proj_a", "in_proj_b"]}, True),
        ({"target_modules": ["in_proj_b", "in_proj_z"]}, True),
        ({"target_modules": ["in_proj_qkv"]}, True),
        ({"target_modules": ["in_proj_b"], "use_dora": True}, False),
        ({"target_modules": ["in_proj_a"], "modules_to_save": ["in_proj_b"]}, False),
    ],
    ids=["both adapted", "one adapted", "neither", "DoRA", "trained"],
)
def test_small_gates_join_the_plan_or_say_why_not(
    checkpoint, ours, stock, adapt, caplog, settings, is_fused
):
    folder, ids = checkpoint("qwen3_5_text"), torch.randint(11, 64, (2, 9))
    model = adapt(ours(folder), fp8lora.get_peft_model, **settings)
    twin, weights = adapt(stock(folder), **settings), model.state_dict().items()
    twin.load_state_dict(
        {name: w.dequantize() if isinstance(w, fp8lora.FP8Tensor) else w for name, w in weights}
    )

    def gradients(model):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return {name: w.grad for name, w in model.named_parameters() if w.requires_grad}

    say_once.cache_clear()
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-6, rtol=1e-3)
    assert ("small gates run unfused" not in caplog.text) == is_fused
    report = fp8lora.explain(model)
    assert report.fused == ("small gates run unfused" not in str(report)) == is_fused
    assert "the layer runs unfused" not in str(report)


def test_a_first_layer_spares_the_gradient_of_frozen_embeddings(checkpoint, ours, adapt):
    model = adapt(ours(checkpoint("qwen3_5_text")), fp8lora.get_peft_model)
    embedded, adapters = model.get_input_embeddings()(torch.randint(11, 64, (2, 9))), []

    def step():
        logits = model(inputs_embeds=embedded, use_cache=False).logits
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        adapters.append(torch.autograd.grad(logits.square().mean(), trained))

    frozen = calls(Projection, "backward", step)
    embedded.requires_grad_()
    assert calls(Projection, "backward", step) == frozen + 1
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_a_group_larger_than_a_pass_computes_its_prompt_once(checkpoint, ours, adapt, tmp_path):
    def update(max_tokens_per_pass):
        torch.manual_seed(0)
        model, fed = adapt(ours(checkpoint("qwen3_5_text")), fp8lora.get_peft_model), []
        config = GRPOConfig(
            tmp_path / str(max_tokens_per_pass),
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=6,
            max_tokens_per_pass=max_tokens_per_pass,
            gradient_checkpointing=True,
            use_vllm=False,
        )
        rewards = [lambda completion_ids, **unused: list(map(sum, completion_ids))]
        trainer = GRPOTrainer(model, rewards, config, [{"prompt": "a b c " * 20}])
        trainer.score(batch := trainer.generate())
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
        return trainer.update(batch)["grad_norm"], fed

    (wanted, [whole]), (found, parts) = update(8192), update(48)
    assert found == pytest.approx(wanted, rel=1e-3)
    assert len(parts) == 2 and sum(parts) == whole


def test_a_delta_net_of_someone_elses_is_not_packed(checkpoint, ours):
    model = ours(checkpoint("qwen3_5_text"))
    net = model.model.layers[0].linear_attn
    net.forward = net.forward
    report = fp8lora.explain(model)
    assert not report.packed and "Qwen3_5GatedDeltaNet.forward" in str(report)

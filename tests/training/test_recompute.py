"""`gradient_checkpointing`: how many layers run twice, and that it never changes the gradient."""

import contextlib
import functools
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
from twins import bf16_or_fp32_base, calls

from fp8lora.ops.attention.causal import Attention
from fp8lora.runtime import costly
from fp8lora.runtime.scoring import recompute
from fp8lora.sft import SFTConfig, SFTTrainer

LAYERS = 6


def forwards(function):
    """How often attention's forward runs."""
    return calls(Attention, "forward", function)


class Meter:
    """A GPU's readings, for a model in which a layer keeps one megabyte a token."""

    def __init__(self, model, free):
        self.bytes, self._free = 0, free
        for layer in model.get_base_model().model.layers:
            layer.register_forward_hook(self._count)

    def _count(self, layer, inputs, output):
        self.bytes += 0 if layer.gradient_checkpointing else output.shape[1] * 2**20

    unfragmented = contextlib.nullcontext

    def allocated(self):
        return self.bytes

    def free(self):
        return self._free


def sft(kit, folder, free=None, device="cpu", tokens=100, sizes=None, **settings):
    model = kit.policy(
        kit.base(num_hidden_layers=LAYERS, **(sizes or {})), fp8="row", device=device
    )
    rows = [{"prompt": [3], "completion": [4 + n] * tokens} for n in range(3)]
    options = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 3,
        "max_length": None,
    }
    trainer = SFTTrainer(model, SFTConfig(output_dir=folder, **options, **settings), rows)
    if free is not None:
        meter = Meter(model, free)
        trainer._scorer.recomputation = recompute.Recomputation(model.get_base_model(), meter)
    return trainer


@pytest.mark.parametrize("fp8", [False, "row"])
@pytest.mark.parametrize(("enabled", "runs"), [(True, 2), (False, 1)])
def test_true_and_false_mean_all_and_none(kit, tmp_path, device, fp8, enabled, runs):
    model = kit.policy(fp8=fp8, device=device)
    trainer = kit.grpo(tmp_path, model, gradient_checkpointing=enabled)
    trainer.score(batch := trainer.generate())
    assert forwards(lambda: trainer.update(batch)) == runs * model.config.num_hidden_layers


@pytest.mark.parametrize(("room", "recomputed"), [(100, 0), (5.5, 3), (1, LAYERS)])
def test_auto_recomputes_what_does_not_fit(kit, tmp_path, room, recomputed):
    trainer = sft(kit, tmp_path, free=(2**30 + room * 100 * 2**20) / 0.85)
    first_pass, later_pass = 2 * LAYERS - 1, LAYERS + recomputed
    assert forwards(trainer._step) == first_pass + 2 * later_pass
    (plain := sft(kit, tmp_path, gradient_checkpointing=False))._step()
    torch.testing.assert_close(kit.last_gradient(trainer), kit.last_gradient(plain))
    assert all(m.gradient_checkpointing for m in trainer.model.get_base_model().model.layers)


@pytest.mark.parametrize(("spare", "runs"), [(2**25, 1), (2**16, 2)])
def test_a_long_sequence_keeps_attentions_output_if_that_fits(
    kit, tmp_path, monkeypatch, device, spare, runs
):
    monkeypatch.setattr(costly, "KEYS", 100)
    trainer = sft(kit, tmp_path, free=(2**30 + spare) / 0.85, device=device)
    trainer._step()  # which learns that no layer fits whole
    (plain := sft(kit, tmp_path, device=device, gradient_checkpointing=False))._step()
    torch.testing.assert_close(kit.last_gradient(trainer), kit.last_gradient(plain))
    assert forwards(trainer._step) == 3 * runs * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "free", "runs"), [(4096, 2**36, 1), (4096, 2**30, 2), (4095, 2**36, 2)]
)
def test_so_does_a_models_own_loss(kit, monkeypatch, tokens, free, runs):
    model = kit.policy(kit.base(num_hidden_layers=LAYERS), fp8="row", device="cuda").train()
    ids = torch.randint(3, 12, (1, tokens), device="cuda")
    monkeypatch.setattr(recompute.GPUMemory, "free", lambda self: free)

    def gradients():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    plain = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert forwards(gradients) == runs * LAYERS
    assert all(map(torch.equal, gradients(), plain))


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_a_pass_that_runs_out_of_memory_halfway_is_not_counted_twice(kit, tmp_path, caplog, kind):
    def make():
        if kind == "sft":
            return sft(kit, tmp_path, free=2**40)
        trainer = kit.grpo(tmp_path, kit.policy(fp8="row"), scripted=True, max_tokens_per_pass=40)
        meter = Meter(trainer.model, 2**40)
        inner = trainer.model.get_base_model()
        trainer._scorer.recomputation = recompute.Recomputation(inner, meter)
        return trainer

    (unbroken := make())._step()
    trainer, seen, backward = make(), [], Attention.backward
    failing_call = trainer.model.config.num_hidden_layers + 2  # in the second pass

    def fail_once(*arguments):
        seen.append(None)
        if len(seen) == failing_call:
            raise torch.OutOfMemoryError
        return backward(*arguments)

    with mock.patch.object(Attention, "backward", fail_once):
        trainer._step()
    assert "more layers recomputed" in caplog.text
    torch.testing.assert_close(kit.last_gradient(trainer), kit.last_gradient(unbroken))


@pytest.mark.parametrize(
    ("free", "may_keep", "releases"),
    [(2**40, True, [1, 3]), (2**35, True, [1, 2, 3]), (2**40, False, [1, 2, 3])],
    ids=["room-for-both", "room-for-small-passes-only", "a-sampler-of-the-users"],
)
def test_the_samplers_cache_stays_only_where_it_costs_nothing(
    kit, tmp_path, free, may_keep, releases
):
    """The first update has yet to measure its layers, and a run leaves no cache behind."""
    trainer = kit.grpo(tmp_path, kit.policy(fp8="row"), scripted=True, max_steps=3)
    meter, inner = Meter(trainer.model, free), trainer.model.get_base_model()
    trainer._scorer.recomputation = recompute.Recomputation(inner, meter)
    if may_keep:
        trainer.rollout.may_keep_cache = True
    trainer.train()
    calls = trainer.rollout.calls
    assert [calls[:i].count("generate") for i, c in enumerate(calls) if c == "release"] == releases


def test_with_everything_recomputed_the_error_is_raised(kit, tmp_path):
    trainer = sft(kit, tmp_path, free=2**40)
    out_of_memory = mock.patch.object(Attention, "backward", side_effect=torch.OutOfMemoryError)
    with out_of_memory, pytest.raises(torch.OutOfMemoryError):
        trainer._step()


@pytest.mark.gpu
@pytest.mark.parametrize("is_told_of_the_limit", [True, False])
def test_auto_fits_a_real_limit(kit, tmp_path, caplog, monkeypatch, is_told_of_the_limit):
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "head_dim": 128}
    sizes |= {"max_position_embeddings": 8192, "initializer_range": 0.02}
    options = {"device": "cuda", "tokens": 8000, "sizes": sizes}  # a layer keeps 0.4 GiB
    (plain := sft(kit, tmp_path, gradient_checkpointing=False, **options))._step()
    trainer = sft(kit, tmp_path, **options)
    monkeypatch.setattr(recompute, "_HEAD_BYTES", 0)
    monkeypatch.setattr(costly, "KEYS", 2**30)  # so that attention counts the layers
    if not is_told_of_the_limit:
        monkeypatch.setattr(recompute.GPUMemory, "free", lambda self: 2**40)
    gc.collect()
    torch.cuda.empty_cache()
    # What earlier tests left half-empty would be room beyond the limit.
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    sizes = sorted(b["size"] for b in blocks if b["state"] == "inactive" and b["size"] > 2**24)
    ballast = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
    limit = torch.cuda.memory_reserved() + 2 * 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        count = forwards(trainer._step)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        ballast.clear()
    assert ("more layers recomputed" in caplog.text) != is_told_of_the_limit
    assert not is_told_of_the_limit or 3 * LAYERS < count < 3 * (2 * LAYERS - 1)
    assert torch.equal(kit.last_gradient(trainer), kit.last_gradient(plain))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_failed_pass_holds_no_memory_when_the_next_begins(kit, tmp_path, direction):
    trainer, states, alive = sft(kit, tmp_path, free=2**40), [], []
    layers, real = trainer.model.get_base_model().model.layers, getattr(Attention, direction)
    layers[0].register_forward_pre_hook(
        lambda *_: alive.append(any(s() is not None for s in states))
    )
    layers[1].register_forward_pre_hook(
        lambda layer, inputs: states.append(weakref.ref(inputs[0].untyped_storage()))
    )

    def fail_once(*arguments):
        if len(alive) == 1 and next(count) == 3:
            raise torch.OutOfMemoryError
        return real(*arguments)

    count = itertools.count()
    gc.disable()
    try:
        with mock.patch.object(Attention, direction, fail_once):
            trainer._step()
    finally:
        gc.enable()
    assert len(alive) == 4 and not any(alive)


@pytest.mark.gpu
def test_a_long_pass_alone_gets_expandable_segments(monkeypatch):
    def is_expandable():
        tensor = torch.empty(2**30, device="cuda")  # larger than any cached block
        segments = torch.cuda.memory_snapshot()
        return next(s for s in segments if 0 <= tensor.data_ptr() - s["address"] < s["total_size"])[
            "is_expandable"
        ]

    def step(tokens):
        with recomputation.forward(tokens):
            return is_expandable()

    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    memory = recompute.GPUMemory(torch.device("cuda", 0))
    recomputation = recompute.Recomputation(bf16_or_fp32_base("cuda"), memory)
    found = [recomputation.retrying(functools.partial(step, tokens)) for tokens in (10, 2**30, 10)]
    assert found == [False, True, False]

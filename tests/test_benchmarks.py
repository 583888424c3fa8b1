"""What would skew a benchmark without failing it."""

import functools
import inspect
from dataclasses import replace

import pytest
import torch
from contenders import random_policy, workload
from shapes import MODELS
from train_step import build
from transformers.models.qwen3_5 import modeling_qwen3_5

import fp8lora


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b", "gemma-3-12b", "qwen3.5-27b"])
def test_norms_do_not_amplify(name):
    """At a gain of two, 64 layers magnify rounding until the sampler's start-up check may fail."""
    shape = MODELS[name]._replace(hidden=32, intermediate=32, layers=4, vocabulary=32)
    policy = random_policy(replace(workload(True, name), config=shape.config()), scaling=None)
    norms = [module for module in policy.modules() if type(module).__name__.endswith("RMSNorm")]
    assert len(norms) > 2 * shape.layers
    for norm in norms:
        ones = torch.ones_like(norm.weight)
        torch.testing.assert_close(norm(ones), ones)


@pytest.mark.parametrize("contender", ["row", "block", "peft"])
def test_qwen4_trains_every_adapter_that_it_is_given(contender):
    pytest.importorskip("transformers.models.qwen4_moe")
    shape = MODELS["qwen4-moe"]._replace(hidden=32, heads=2, layers=4, vocabulary=32)
    model, ids = build(contender, shape, 8, "cpu"), torch.randint(32, (2, 6))
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    assert fp8lora.explain(model).fused == (contender != "peft")


def test_the_compiled_peer_keeps_its_delta_net_kernels(monkeypatch):
    """Under torch 2.11's compiler, transformers would swap them for its references."""
    was_compiled = {}

    def watched(name):
        reference = inspect.unwrap(getattr(modeling_qwen3_5, name))

        def kernel(*args, **kwargs):
            was_compiled[name] = torch.compiler.is_compiling()
            return reference(*args, **kwargs)

        return kernel

    names = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
    for name in names:
        monkeypatch.setattr(modeling_qwen3_5, name, watched(name))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    shape = MODELS["qwen3.5-9b"]._replace(hidden=32, intermediate=32, layers=4, vocabulary=32)
    with torch._dynamo.config.patch(recompile_limit=8):  # restores the limit that `build` sets
        build("peft-compiled-liger", shape, 8, "cpu")(input_ids=torch.randint(32, (1, 4)))
    assert was_compiled == dict.fromkeys(names, False)

"""The random models that the rollout benchmarks sample from."""

from dataclasses import replace

import pytest
import torch
from contenders import random_policy, workload
from shapes import MODELS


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

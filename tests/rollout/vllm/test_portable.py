"""What a GPU other than Hopper gets: the portable path, inside vLLM's compiled CUDA graphs."""

import pytest

import fp8lora


@pytest.mark.gpu
def test_the_sampler_follows_updates(lab):
    fp8lora.set_kernels("portable")
    try:
        model = lab.policy(fp8lora.quantize_model(lab.base()))
        rollout = lab.start(model)
        assert not rollout.exact
        lab.assert_follows_updates(model, rollout, noise=0.25)
        rollout.close()
    finally:
        fp8lora.set_kernels("auto")

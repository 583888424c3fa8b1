"""A tied Llama with block scaling and FP8 activations, and an adapter on Q and V alone."""

import pytest

import fp8lora


@pytest.fixture(scope="module")
def model(lab):
    # As in SmolLM2, a 128-row block would straddle Q, K and V, so they cannot be one matmul.
    base = lab.base(
        "llama",
        hidden_size=192,
        num_attention_heads=3,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    )
    return lab.policy(fp8lora.quantize_model(base, "block"), target_modules=["q_proj", "v_proj"])


@pytest.fixture(scope="module")
def rollout(lab, model):
    rollout = lab.start(model, activations="fp8")
    yield rollout
    rollout.close()


def test_one_copy_of_the_weights(lab, model, rollout):
    lab.assert_shares_weights(model, rollout)


def test_scales_are_shared_too(model, rollout):
    [plan] = rollout.llm.apply_model(lambda model: model.weights.model.layers[1].plan)
    [gate_up] = plan.mixer.after.sublayers[-1].gate_up.projection.parts
    gate = model.get_base_model().model.layers[1].mlp.gate_proj
    assert gate_up.scale.data_ptr() == gate.weight.scale.data_ptr()


def test_sampler_and_trainer_agree(lab, model, rollout):
    lab.assert_follows_updates(model, rollout, noise=0.15)

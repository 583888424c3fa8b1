"""transformers' sampler gives each family's own log-probs, for groups of unequal prompts."""

import functools

import pytest
import torch

from fp8lora.models import FAMILIES
from fp8lora.rollout import Sampling
from fp8lora.rollout.transformers import TransformersRollout


def assert_samples_its_policy(model, copies=2):
    prompts = [list(range(20, 31)), [40, 41, 42]]
    completions = TransformersRollout(model).generate(prompts, copies, Sampling(4), seed=0)
    for prompt, completion in zip(prompts, completions[::copies], strict=True):
        ids = torch.tensor([prompt + completion.token_ids])
        logprobs = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        wanted = logprobs.gather(1, ids[0, 1:, None])[len(prompt) - 1 :, 0]
        assert completion.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", sorted(FAMILIES))
def test_a_declared_family_in_batches_of_changing_size(kind, checkpoint, ours):
    model = ours(checkpoint(kind))
    for copies in (2, 1, 3):
        assert_samples_its_policy(model, copies)


def test_a_model_that_takes_no_mask_is_not_padded(checkpoint, ours, caplog):
    assert_samples_its_policy(ours(checkpoint("xlstm", num_heads=2, chunk_size=8)))
    assert "takes no attention mask" in caplog.text


def test_a_model_that_takes_no_cache_shares_no_prompt(checkpoint, stock):
    assert_samples_its_policy(stock(checkpoint("openai-gpt")))


def test_a_shared_prompt_has_the_positions_that_generate_gives(checkpoint, ours):
    """Ovis and HyperCLOVA X drop them like this, so that their padding counts."""
    model = ours(checkpoint("llama"))
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(prepare)(
        lambda *args, **kwargs: prepare(*args, **kwargs) | {"position_ids": None}
    )
    assert_samples_its_policy(model)

import pytest
import torch

from fp8lora.ops.elementwise import draw
from fp8lora.ops.elementwise.fused_reference import capped


def numbers(count, device):
    return torch.arange(count, device=device)


@pytest.mark.parametrize("cap", [0.0, 4.0])
@pytest.mark.parametrize("vocabulary", [5, 300, 20_000, 151_936])
def test_a_token_does_not_depend_on_its_batch(random, device, vocabulary, cap):
    logits, seeds, positions = (
        3 * random(33, vocabulary),
        numbers(33, device) - 2**62,
        numbers(33, device),
    )
    tokens, logprobs = draw.draw(logits, seeds, positions, 0.7, cap)
    trainers = torch.ops.fp8lora.logprobs_and_entropy(logits, tokens, 0.7, False, cap)[0]
    torch.testing.assert_close(logprobs, trainers, rtol=0, atol=0 if device == "cuda" else 1e-5)
    assert torch.equal(draw.draw(logits[7:9], seeds[7:9], positions[7:9], 0.7, cap)[0], tokens[7:9])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("vocabulary", [5, 300, 20_000, 151_936])
def test_the_kernel_draws_as_the_reference_does(random, device, vocabulary):
    inputs = 3 * random(33, vocabulary), numbers(33, device) - 2**62, numbers(33, device), 0.7
    assert torch.equal(draw.draw(*inputs)[0], draw.reference(*inputs))


@pytest.mark.parametrize("cap", [0.0, 1.5])
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_tokens_come_as_often_as_they_should(device, varied, cap):
    # Some share a vector, some only a thread, and some neither.
    places, draws = torch.tensor([0, 1, 8, 8192, 8193, 8199], device=device), 4000
    logits = torch.full((8200,), -torch.inf, device=device, dtype=torch.bfloat16)
    logits[places] = torch.tensor([0.0, 2.0, 1.0, -2.0, 3.0, 0.5], device=device).bfloat16()
    randomness = dict.fromkeys(("seeds", "positions"), 0 * numbers(draws, device))
    randomness[varied] = numbers(draws, device)
    tokens, _ = draw.draw(logits.expand(draws, -1), temperature=2.0, cap=cap, **randomness)
    counts = tokens.bincount(minlength=len(logits))[places]
    expected = draws * (capped(logits[places], cap) / 2).softmax(0)
    assert counts.sum() == draws
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # chi-squared's 99.9th percentile


def test_nan_logits_give_a_real_token_and_a_nan_logprob(random, device):
    logits = random(2, 64).index_fill(1, numbers(1, device), torch.nan)
    tokens, logprobs = draw.draw(logits, numbers(2, device), numbers(2, device), 1.0)
    assert set(tokens.tolist()) <= set(range(64))
    assert logprobs.isnan().all()

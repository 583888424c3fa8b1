"""The head's GEMMs on a GPU, where cuBLAS chooses a kernel by the size of the batch."""

import pytest
import torch
from torch import nn

from fp8lora.runtime.scoring.head import logits_of, token_logprobs

pytestmark = pytest.mark.gpu

# Vocabulary and width.
HEADS = {
    "a test's": (1003, 256),
    "Mistral 7B, with a pad token": (32001, 4096),
    "TinyLlama": (32000, 2048),
    "Phi-3 medium": (32064, 5120),
    "SmolLM2-135M": (49152, 576),
    "Granite 3 1B-A400M": (49155, 1024),
    "Granite 3.3 8B": (49159, 4096),
    "Phi-4": (100352, 5120),
    "Llama 3.2 1B, with a pad token": (128257, 2048),
    "Qwen2.5-0.5B": (151936, 896),
    "Qwen3-8B, resized to its tokenizer": (151669, 4096),
}
BATCHES = [*range(1, 18), *range(24, 264, 8), 300, 384, 511, 512, 768, 1000]


def random(*shape):
    generator = torch.Generator("cuda").manual_seed(len(shape) + shape[0])
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize(("vocabulary", "width"), HEADS.values(), ids=HEADS)
def test_a_tokens_logits_do_not_depend_on_its_batch(vocabulary, width):
    hidden, weight = random(1100, width), random(vocabulary, width)
    whole = logits_of(hidden, weight)
    last = hidden.float() @ weight[-20:].float().t()
    torch.testing.assert_close(whole[:, -20:].float(), last, rtol=2**-8, atol=1e-2)
    assert [n for n in BATCHES if not logits_of(hidden[-n:], weight).equal(whole[-n:])] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
@pytest.mark.parametrize("vocabulary", [5, 1003, 20_003])
def test_the_last_few_tokens_of_a_vocabulary_are_scored_and_taught(vocabulary, dtype, caplog):
    head = nn.Linear(256, vocabulary, bias=False, device="cuda", dtype=dtype).requires_grad_(False)
    hidden = (4 * random(300, 256)).to(dtype).requires_grad_()
    targets = vocabulary - 1 - torch.arange(300, device="cuda") % 5

    def with_gradient(logprobs):
        return logprobs, *torch.autograd.grad(logprobs.sum(), hidden)

    def stock(logits):
        return with_gradient(logits.float().log_softmax(1)[range(300), targets])

    exact = stock(hidden.float() @ head.weight.float().t())
    with torch.autocast("cuda", torch.bfloat16):
        rounded = stock(head(hidden))
        found = with_gradient(token_logprobs(hidden, head, targets)[0])
    for ours, theirs, right in zip(found, rounded, exact, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm()
    assert "slower" not in caplog.text

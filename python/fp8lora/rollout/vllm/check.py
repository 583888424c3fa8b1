"""The start-up check: does the engine sample from the trainer's policy?"""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from peft import PeftModel
from torch import Tensor

from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.support import TESTED_VERSIONS, installed_version

if TYPE_CHECKING:
    from fp8lora.rollout.vllm.engine import Engine

SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 16

# Mean gaps in nats a token. FP8 activations give about 0.1 on a trained model, and several times
# that on a deep random one. Unrelated weights give more than 1 on either.
WRONG_POLICY_GAP = 1.0
UNCHANGED_POLICY_GAP = 1e-3


@torch.no_grad()
def trainer_logprobs(model: PeftModel, prompt: list[int], completions: list[Completion]) -> Tensor:
    """`[completions, tokens]`, for completions of one prompt and of one length."""
    tokens = torch.tensor([prompt + c.token_ids for c in completions], device=model.device)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        logits = model(input_ids=tokens, use_cache=False).logits[:, len(prompt) - 1 : -1]
    finally:
        for module, training in modes.items():
            module.training = training
    return logits.float().log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0].cpu()


def _sampler_logprobs(completions: Sequence[Completion]) -> Tensor:
    return torch.tensor([completion.logprobs for completion in completions])


def check_sampler(
    model: PeftModel, engine: "Engine", adapters: AdapterBuffers, max_model_len: int
) -> None:
    """Raises unless the engine agrees with `model`, and follows the adapter buffers."""
    length = min(PROMPT_TOKENS, max_model_len // 2)
    prompt = random.Random(0).choices(range(model.config.vocab_size), k=length)
    sampling = Sampling(min(NEW_TOKENS, max_model_len - length))
    advice = f"vLLM is {installed_version()}; tested releases are {' and '.join(TESTED_VERSIONS)}"

    completions = engine.generate([prompt], SEQUENCES, sampling, seed=0)
    sampled = _sampler_logprobs(completions)
    gap = (sampled - trainer_logprobs(model, prompt, completions)).abs().mean()
    if not gap < WRONG_POLICY_GAP:
        raise RuntimeError(
            f"vLLM does not compute the trainer's policy: their log-probs differ by {gap:.2f} a "
            "token, far above rounding. Look for hooks or replaced modules on the model, which "
            f"vLLM does not run, and for NaN in the weights. {advice}"
        )

    # A new adapter is zero, so the agreement above says nothing about its path.
    if adapters.largest_rank:
        adapters.scramble()
        engine.reset_prefix_cache()
        changed = _sampler_logprobs(engine.generate([prompt], SEQUENCES, sampling, seed=0))
        adapters.publish()
        engine.reset_prefix_cache()
        if (changed - sampled).abs().mean() < UNCHANGED_POLICY_GAP:
            raise RuntimeError(f"vLLM ignores the published adapter. {advice}")

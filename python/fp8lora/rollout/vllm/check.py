"""The start-up check: does the engine sample from the trainer's policy?"""

import logging
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from torch import Tensor

from fp8lora.rollout.protocol import Completion, Sampling
from fp8lora.rollout.vllm.adapter import AdapterBuffers
from fp8lora.rollout.vllm.engine.limits import EXACT_GAP
from fp8lora.rollout.vllm.support import CannotServe
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.head import logits_of
from fp8lora.runtime.scoring.scorer import Scorer

if TYPE_CHECKING:
    from fp8lora.rollout.vllm.engine.lifecycle import Engine

logger = logging.getLogger(__name__)

SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 16
_BATCHES = 1, 9, 24, 40, 64, 100, 200, 400, 768

# Mean gaps in nats a token. FP8 activations give about 0.1 on a trained model, and several times
# that on a deep random one. Unrelated weights give more than 1 on either.
WRONG_POLICY_GAP = 1.0
UNCHANGED_POLICY_GAP = 1e-3


@torch.no_grad()
def trainer_logprobs(model: PeftModel, prompt: list[int], completions: list[Completion]) -> Tensor:
    """`[completions, tokens]`, for completions of one prompt and of one length."""
    modes = {module: module.training for module in model.modules()}
    scorer = Scorer(model.get_base_model(), warns_of_padding=False).eval()
    try:
        with scorer.scoring():
            scores = scorer([Sample(prompt, c.token_ids) for c in completions])
    finally:
        for module, training in modes.items():
            module.training = training
    return scores.logprobs.view(len(completions), -1).cpu()


def _sampler_logprobs(completions: Sequence[Completion]) -> Tensor:
    return torch.tensor([completion.logprobs for completion in completions])


def check_sampler(
    model: PeftModel, engine: "Engine", adapters: AdapterBuffers, max_model_len: int
) -> float:
    """Returns the gap. Raises unless the engine agrees with `model`, and follows the adapter."""
    length = min(PROMPT_TOKENS, max_model_len // 2)
    prompt = random.Random(0).choices(range(model.config.get_text_config().vocab_size), k=length)
    sampling = Sampling(min(NEW_TOKENS, max_model_len - length))

    completions = engine.generate([prompt], SEQUENCES, sampling, seed=0)
    sampled = _sampler_logprobs(completions)
    gap = (sampled - trainer_logprobs(model, prompt, completions)).abs().mean()
    if not gap < WRONG_POLICY_GAP:
        raise CannotServe(
            f"vLLM does not compute the trainer's policy: their log-probs differ by {gap:.2f} a "
            "token. Look for hooks or replaced modules on the model, which vLLM does not run, and "
            "for NaN in the weights. A few models, such as Pythia, magnify rounding this much: "
            "load those with activations='bf16'"
        )

    # A new adapter is zero, so the agreement above says nothing about its path.
    if adapters.largest_rank:
        adapters.scramble()
        engine.reset_prefix_cache()
        changed = _sampler_logprobs(engine.generate([prompt], SEQUENCES, sampling, seed=0))
        adapters.publish()
        engine.reset_prefix_cache()
        if (changed - sampled).abs().mean() < UNCHANGED_POLICY_GAP:
            raise CannotServe("vLLM ignores the published adapter")
    return gap.item()


def _is_batch_independent(head: Tensor) -> bool:
    generator = torch.Generator(head.device).manual_seed(0)
    hidden = head.new_empty(1024, head.shape[1]).normal_(generator=generator)
    whole = logits_of(hidden, head)
    return all(torch.equal(logits_of(hidden[:n], head), whole[:n]) for n in _BATCHES)


@torch.no_grad()
def confirm_exact(model: PeftModel, weights: Any, gap: float) -> bool:
    """Exactness rests on two libraries' kernels as well as ours, so it is tried, not assumed."""
    if not _is_batch_independent(model.get_output_embeddings().weight):
        cause = "cuBLAS rounds this model's head differently from one batch size to another"
    elif not weights.has_own_sampler:
        cause = "vLLM samples by itself, as it does with a speculative_config"
    elif gap >= EXACT_GAP:
        cause = f"its log-probs are {gap:.1g} from the trainer's. Look at the engine's arguments"
    else:
        return True
    logger.warning("The sampler is not exact, so GRPO corrects for its gap: %s.", cause)
    return False

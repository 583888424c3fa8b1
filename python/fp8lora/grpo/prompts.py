"""Which prompts a run takes, and how much room they leave for completions."""

import logging

from fp8lora.data.rows import DataError, Row
from fp8lora.episodes.episode import Prompt

logger = logging.getLogger(__name__)


def within_limit(prompts: list[Prompt], limit: int | None) -> list[Prompt]:
    """Cutting a prompt would change its question, so one over the limit is left out."""
    too_long = [prompt.row for prompt in prompts if limit and len(prompt.ids) > limit]
    if too_long and len(too_long) == len(prompts):
        raise DataError(f"every prompt is longer than max_prompt_length = {limit} tokens")
    if too_long:
        logger.warning(
            "Leaving out %d prompts of more than %d tokens. The first is %s.",
            *(len(too_long), limit, too_long[0].origin),
        )
    return [prompt for prompt in prompts if not limit or len(prompt.ids) <= limit]


def room_after(row: Row, prompt_length: int, wanted: int | None, context: int | None) -> int:
    """How many tokens a completion may have, given the longest prompt."""
    if context is None:
        if wanted is None:
            raise ValueError("the model states no context length, so set max_completion_length")
        return wanted
    if wanted is not None and prompt_length + wanted <= context:
        return wanted
    if prompt_length >= context:
        raise row.error(
            f"the prompt has {prompt_length} tokens, and the model's context {context}. "
            "Set max_prompt_length to leave such prompts out"
        )
    if wanted is not None:
        logger.warning(
            "Completions stop at %d tokens, not %d: the model's context is %d, and %s takes %d.",
            *(context - prompt_length, wanted, context, row.origin, prompt_length),
        )
    return context - prompt_length

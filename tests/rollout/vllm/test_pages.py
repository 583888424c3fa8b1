"""The shortcut past vLLM's bookkeeping of pages must change nothing that the scheduler decides."""

from contextlib import closing
from unittest import mock

import pytest

import fp8lora
from fp8lora.interop import delta_rule
from fp8lora.rollout import Sampling
from fp8lora.rollout.vllm.engine.pages import MidPageShortcut

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "hidden_size": 128}
HYBRID |= {"num_attention_heads": 2, "head_dim": 256}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def two_turns(rollout, scheduler, prompts, tokens):
    """What each step computed and held, and how often the stock manager was asked for pages."""
    steps, manager, schedule = [], scheduler.kv_cache_manager._stock, scheduler.schedule

    def watched(*arguments):
        step = schedule(*arguments)
        steps.append((list(step.num_scheduled_tokens.values()), manager.usage))
        return step

    rollout.publish()
    with (
        mock.patch.object(scheduler, "schedule", watched),
        mock.patch.object(manager, "allocate_slots", wraps=manager.allocate_slots) as asked,
    ):
        first = rollout.generate(prompts, 2, Sampling(tokens), seed=0)
        longer = [prompt + own.token_ids for prompt, own in zip(prompts, first[::2], strict=True)]
        second = rollout.generate(longer, 1, Sampling(2), seed=0)
    return [own.token_ids for own in first + second], steps, asked.call_count


@pytest.mark.parametrize(("family", "config"), [("qwen3", {}), ("qwen3_5_text", HYBRID)])
def test_the_same_tokens_are_computed_and_the_same_pages_held(lab, family, config):
    model = lab.policy(fp8lora.quantize_model(lab.base(family, **config)))
    with (
        mock.patch.object(delta_rule, "why_borrowed", lambda _: None),  # A CPU has its reference.
        closing(lab.start(model)) as rollout,
    ):
        scheduler = rollout.llm.llm_engine.engine_core.engine_core.scheduler
        page = rollout.llm.llm_engine.vllm_config.cache_config.block_size
        prompts = [lab.prompt(length) for length in (page - 13, page - 1, page + 5)]
        *found, calls = two_turns(rollout, scheduler, prompts, 40)
        with mock.patch.object(MidPageShortcut, "_stays_in_its_page", lambda *_: False):
            *wanted, stock_calls = two_turns(rollout, scheduler, prompts, 40)
    assert found == wanted and calls < stock_calls / 2

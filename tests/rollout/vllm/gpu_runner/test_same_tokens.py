"""Whatever is drafted, completions and log-probs are the bits that they are without drafts."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from guesses import guessing, play

import fp8lora
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.rollout import Sampling
from fp8lora.rollout.drafting import pace, teacher
from fp8lora.rollout.stops import StopStrings

SPELLER = SimpleNamespace(decode=lambda ids: "".join(f"<{token}>" for token in ids))


def policy(lab, base):
    model = lab.policy(fp8lora.quantize_model(base))
    lab.update(model, seed=0)
    return model


def tokens_a_step(rollout):
    tokens, steps = rollout.pace.take_counts()
    return tokens / steps


@pytest.fixture(scope="module")
def plain(lab):
    """A model, requests of every kind, and what they give with no drafts."""
    model, prompt = policy(lab, lab.base()), lab.prompt(37)
    cuts = [
        {},
        {"temperature": 0.0},
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 5, "min_p": 0.2},
    ]
    requests = [(prompt, Sampling(14 + n, **cut)) for n, cut in enumerate(cuts)]
    requests += [(lab.prompt(5), Sampling(12)), (lab.prompt(6), Sampling(12))]
    requests += [(lab.prompt(53), Sampling(11))]  # up to the engine's last position
    with closing(lab.start(model, max_model_len=64)) as rollout:
        assert rollout.exact and rollout.pace is None
        first, second = (completion.token_ids for completion in play(rollout, requests)[4:6])
        strings = StopStrings(SPELLER, [SPELLER.decode(second[2:4])])
        strings.window = 3
        requests[4] = requests[4][0], Sampling(12, stop_token_ids=(first[3],))
        requests[5] = requests[5][0], Sampling(12, stop_strings=strings)
        expected = play(rollout, requests)
    assert [len(completion.token_ids) for completion in expected[4:6]] == [4, 4]
    return model, requests, expected


@pytest.fixture(scope="module")
def drafting(lab, plain):
    with closing(lab.start(plain[0], max_model_len=64, speculation="auto")) as rollout:
        yield rollout


@pytest.mark.parametrize(("right", "least", "most"), [(0, 1, 1.2), (0.7, 1.3, 2.1), (1, 2.1, 5)])
def test_with_any_drafter_temperature_cut_or_stop(plain, drafting, right, least, most):
    _, requests, expected = plain
    with guessing(requests, expected, right):
        assert play(drafting, requests) == expected
    assert least <= tokens_a_step(drafting) < most


def test_while_the_number_of_drafts_changes(plain, drafting, monkeypatch):
    _, requests, expected = plain
    numbers = itertools.cycle([2, 0, 4, 1])
    monkeypatch.setattr(pace.Pace, "choose", lambda *_: next(numbers))
    monkeypatch.setattr(pace, "STRETCH", 2)
    monkeypatch.setattr(pace, "_SETTLING", 1)
    with guessing(requests, expected, 0.8):
        assert play(drafting, requests) == expected
    assert tokens_a_step(drafting) > 1.2


def test_a_stop_string_inside_a_step_ends_its_request_there(plain, drafting):
    _, requests, expected = plain
    whole = expected[0].token_ids
    strings = StopStrings(SPELLER, [SPELLER.decode(whole[3:4])])
    strings.window = 1
    drafting.pace.take_counts()
    with guessing(requests, expected, 1):
        [found] = play(drafting, [(requests[0][0], Sampling(14, stop_strings=strings))])
    assert found.token_ids == whole[:4] and found.logprobs == expected[0].logprobs[:4]
    assert drafting.pace.take_counts()[0] < 9


def test_the_sampler_drafts_what_the_teacher_trains(lab, plain, drafting, monkeypatch):
    """Greedily, from a prompt's last token. The second prompt reads the first one's pages."""
    model, drafter, prompt, made = plain[0], drafting.drafter, lab.prompt(40), []
    from fp8lora.rollout.vllm.planned.speculator import Speculator

    def propose(*arguments, stock=Speculator.propose, **options):
        made.append((drafts := stock(*arguments, **options))[0].tolist())
        return drafts

    monkeypatch.setattr(Speculator, "propose", propose)
    monkeypatch.setattr(drafting.pace, "rest", lambda: drafting.pace._begin(4))
    drafting.pace.rest()
    with torch.no_grad():
        drafter.output.normal_(std=0.5)
        drafter.down.normal_(std=0.05)
    drafter.refresh()
    drafting.publish()
    for _ in range(2):
        made.clear()
        [completion] = play(drafting, [(prompt, Sampling(2, temperature=0.0))])
        tokens = torch.tensor([*prompt, completion.token_ids[0], *made[0]], device=lab.device)
        watcher = teacher.Teacher(drafter, model.get_base_model(), 1.0)
        watcher.budget.left = 1
        with watcher.watching() as watched, torch.no_grad():
            model(input_ids=tokens[None], use_cache=False)
            states = [watched[index] for index in range(3)]
            drafted = teacher.drafted_states(drafter, states, tokens, [len(tokens)])
            logits = [drafter.logits(each, drafter.short_head) for each in drafted]
        for each, draft in zip(logits, made[0], strict=True):
            assert each[len(prompt) - 1].max() - each[len(prompt) - 1, draft] < 0.05


@pytest.mark.parametrize("drafts", [0, 4])
def test_each_key_joins_a_token_with_the_next(lab, plain, drafting, monkeypatch, drafts):
    """That is not known in the policy's own step, for a sequence's last token that stands."""
    (model, requests, expected), drafter, slots = plain, drafting.drafter, {}
    from fp8lora.rollout.vllm.planned.speculator import Speculator

    def propose(own, batch, tables, mappings, *others, stock=Speculator.propose, **options):
        slots["cache"], rows = own._chain._cache, batch.num_tokens
        found = batch.positions[:rows].tolist(), mappings[own._layer][:rows].tolist()
        slots.update(zip(*found, strict=True))
        return stock(own, batch, tables, mappings, *others, **options)

    monkeypatch.setattr(Speculator, "propose", propose)
    monkeypatch.setattr(pace.Pace, "choose", lambda *_: drafts)
    drafting.publish()
    with guessing(requests, expected, 0.6):
        [completion] = play(drafting, requests[:1])
    tokens = torch.tensor(requests[0][0] + completion.token_ids, device=lab.device)
    (watcher := teacher.Teacher(drafter, model.get_base_model(), 1.0)).budget.left = 1
    with watcher.watching() as watched, torch.no_grad():
        model(input_ids=tokens[None, :-1], use_cache=False)
        entry = drafter.enter(drafter.features([watched[n] for n in range(3)]), tokens[1:])
        positions = torch.arange(len(tokens) - 1, device=lab.device)
        wanted = drafter.split(entry, drafter.rotary(positions))[1].float()
    found = slots["cache"].keys.flatten(0, 1)[[slots[at] for at in positions.tolist()]]
    assert ((found - wanted).norm(dim=(1, 2)) < 0.2 * wanted.norm(dim=(1, 2))).all()


def test_steps_are_scheduled_ahead_and_each_number_of_drafts_has_graphs(drafting):
    config = drafting.llm.llm_engine.vllm_config
    largest_batches = config.get_decode_cudagraph_query_lens(1 + max(pace.DRAFTS))
    assert config.scheduler_config.async_scheduling
    assert all(largest_batches[1 + drafts] >= 8 for drafts in pace.DRAFTS)


def test_steps_keep_the_shape_of_a_graph_up_to_the_last_position(plain, drafting, monkeypatch):
    _, requests, expected = plain
    from fp8lora.rollout.vllm.planned import sampler

    def verify(drawn, inputs, starts, most_rows, stock=sampler.verify):
        rows.update(starts.diff().tolist())
        return stock(drawn, inputs, starts, most_rows)

    rows = set()
    monkeypatch.setattr(sampler, "verify", verify)
    assert play(drafting, requests) == expected and rows == {1 + max(pace.DRAFTS)}


def test_requests_that_are_not_ours_get_no_drafts(lab, drafting):
    from vllm import SamplingParams

    drafting.pace.rest()
    asked = SamplingParams(max_tokens=3, detokenize=False, presence_penalty=1.0)
    [result] = drafting.llm.generate({"prompt_token_ids": lab.prompt(5)}, asked, use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3


WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
CAPPED = {"final_logit_softcapping": 2.0, "global_head_dim": 512, "pad_token_id": 0}
CROWDED = {"num_gpu_blocks_override": 6, "block_size": 32, "max_num_batched_tokens": 48}


@pytest.mark.parametrize(
    ("family", "config", "engine"),
    [
        ("gemma3_text", WINDOWS, {"block_size": 32}),
        ("qwen3_moe", EXPERTS, {"async_scheduling": False}),
        ("llama", {}, CROWDED),
        ("gemma4_unified_text", WINDOWS | CAPPED, {"block_size": 32}),
    ],
    ids=["windows", "experts", "preempted_fp8_cache", "capped"],
)
def test_on_other_models_and_engines(lab, family, config, engine):
    model = policy(lab, lab.base(family, **config))
    if engine is CROWDED:
        round_keys_and_values(model.get_base_model())
    requests = [(lab.prompt(length), Sampling(12)) for length in (25, 26, 27, 28)]
    with closing(lab.start(model, max_model_len=64)) as rollout:
        expected = play(rollout, requests)
    with closing(lab.start(model, max_model_len=64, speculation="auto", **engine)) as rollout:
        scheduler, preempted = rollout.llm.llm_engine.engine_core.engine_core.scheduler, []
        stock = scheduler._preempt_request
        scheduler._preempt_request = lambda *a, **k: preempted.append(a) or stock(*a, **k)
        with guessing(requests, expected, 0.8):
            assert play(rollout, requests) == expected
        assert tokens_a_step(rollout) > 1.3 and bool(preempted) == (engine is CROWDED)


def test_after_vllms_own_warm_up(lab, plain):
    if lab.device == "cuda":
        pytest.skip("it would spend a minute compiling vLLM's top-p")
    model, requests, expected = plain
    engine = {"max_model_len": 64, "max_num_seqs": 1, "kernel_config": {"enable_jit_warmup": True}}
    with closing(lab.start(model, speculation="auto", **engine)) as rollout:
        assert play(rollout, requests[:1]) == expected[:1]

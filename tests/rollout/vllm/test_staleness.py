"""`max_staleness` on the engine, with completions whose lengths vary widely."""

import json

import pytest

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer

STEPS, GROUPS = 6, 4


@pytest.fixture(scope="module")
def started(lab):
    base = lab.base(eos_token_id=list(range(20)))
    activations = "fp8" if lab.device == "cuda" else "bf16"
    model = lab.policy(fp8lora.quantize_model(base, activations=activations))
    rollout = lab.start(model)
    yield model, rollout
    rollout.close()


def train(lab, started, folder, resume=None, **settings):
    """The metrics, and the rows of each step."""
    (model, rollout), seen = started, []

    def reward(completion_ids, number, **_):
        seen.append(number[::2])
        return [float(sum(ids)) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 2 * GROUPS, "num_generations": 2, "max_steps": STEPS}
    sizes |= {"max_completion_length": 60, "max_staleness": 2, "save_steps": 1}
    options = {"learning_rate": 1e-2, "save_total_limit": None, "disable_tqdm": True}
    config = GRPOConfig(output_dir=folder, shuffle_dataset=False, **(sizes | options | settings))
    rows = [{"prompt": lab.prompt(3 + n), "number": n} for n in range(2 * STEPS * GROUPS)]
    return GRPOTrainer(model, reward, config, rows, rollout=rollout).train(resume), seen


@pytest.fixture(scope="module")
def unbroken(lab, started, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale")
    return folder, *train(lab, started, folder)


def test_each_prompt_is_trained_once_and_only_carried_tokens_have_a_gap(lab, unbroken):
    _, history, seen = unbroken
    order = [number for step in seen for number in step]
    assert order != sorted(order) == list(range(STEPS * GROUPS))
    assert max(step["stale/most_updates"] for step in history) in (1, 2)
    noise = 1e-5 if lab.device == "cuda" else 0.03
    assert all(step["logprob_gap"] < noise for step in history)
    stale = [step for step in history if step["stale/share"]]
    assert min(step["stale/logprob_gap"] for step in stale) > 0.03
    assert all(step["sampler_weight"] != 1 for step in stale)


@pytest.mark.parametrize("max_staleness", [2, 0])
def test_a_resumed_run_skips_no_prompt(lab, started, unbroken, tmp_path, max_staleness):
    folder, _, seen = unbroken

    def postponed(step):
        return json.loads((folder / f"checkpoint-{step}/training_state.json").read_text())[
            "postponed"
        ]

    step = next(step for step in range(1, STEPS) if any(postponed(step)))
    resume = folder / f"checkpoint-{step}"
    _, later = train(lab, started, tmp_path, resume, max_staleness=max_staleness)
    assert sorted(n for numbers in seen[:step] + later for n in numbers) == [*range(STEPS * GROUPS)]

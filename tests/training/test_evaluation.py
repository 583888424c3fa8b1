"""Seeing what was learned: scores, `fp8lora eval`, `fp8lora chat` and text calls."""

import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.grpo import TextSampler
from fp8lora.grpo.evaluation import mean_interval, scores

NAN = math.nan
PROMPTS = [f"what is {n}?" for n in range(6)]


@pytest.fixture(autouse=True)
def without_vllm(monkeypatch):
    """These compare with transformers' own sampling. tests/rollout/vllm has the engine's tests."""
    monkeypatch.setitem(sys.modules, "vllm", None)


def test_scores_are_over_the_prompts_that_have_a_reward():
    found = scores([1, 0, 0, 0.5, NAN, NAN, NAN, 2], copies=2, pass_reward=1)
    assert found["avg_at_k"] == pytest.approx((0.5 + 0.25 + 2) / 3)
    assert found["pass_at_k"] == pytest.approx(2 / 3)
    assert all(map(math.isnan, scores([NAN, NAN], 2, 1).values()))


@pytest.mark.parametrize(("passed", "bounds"), [(0, (0, 0.2775)), (8, (0.4902, 0.9433))])
def test_pass_at_k_has_wilsons_interval(passed, bounds):
    found = scores([1] * passed + [0] * (10 - passed), 1, 1)
    assert (found["pass_at_k_low"], found["pass_at_k_high"]) == pytest.approx(bounds, abs=1e-4)


def test_a_mean_of_many_has_the_normal_interval():
    values = np.random.default_rng(1).normal(size=400)
    mean, low, high = mean_interval(values)
    reach = 1.96 * values.std() / 20
    assert (mean - low, high - mean) == pytest.approx((reach, reach), rel=0.1)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1]), min_size=3, max_size=3), min_size=1, max_size=9))
def test_passing_once_is_easier_than_on_average(groups):
    found = scores(np.ravel(groups), 3, 1)
    assert found["avg_at_k"] <= found["pass_at_k"] + 1e-12
    for name in ("avg_at_k", "pass_at_k"):
        assert 0 <= found[f"{name}_low"] <= found[name] + 1e-12
        assert found[name] - 1e-12 <= found[f"{name}_high"] <= 1


def greedy(kit, model, prompt, tokens):
    tokenizer = kit.tokenizer()
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.generate(input_ids=ids, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_a_trainer_answers_with_its_adapter_and_without(kit, tmp_path, lora):
    trainer = kit.grpo(tmp_path, kit.policy(**lora), max_steps=1, learning_rate=0.1)
    trainer.train()
    next(w for w in trainer.model.parameters() if w.requires_grad).requires_grad_(False)
    before = kit.trainable(trainer.model)
    base = trainer.complete(PROMPTS, adapter=False)
    assert base == [greedy(kit, kit.base(), prompt, 6) for prompt in PROMPTS]
    adapted = trainer.complete(PROMPTS)
    assert base != adapted == [greedy(kit, trainer.model.eval(), prompt, 6) for prompt in PROMPTS]
    torch.testing.assert_close(kit.trainable(trainer.model), before, rtol=0, atol=0)


def test_a_trainer_evaluates_any_rows(kit, tmp_path):
    seen = []

    def odd(completion_ids):
        seen.extend(ids[0] % 2 for ids in completion_ids)
        return seen[-len(completion_ids) :]

    trainer = kit.grpo(tmp_path, reward=odd, eval_rows=PROMPTS[:2], num_generations_eval=2)
    found = trainer.evaluate(["a far longer prompt " * 5, *PROMPTS], num_generations=3)
    groups = np.reshape(seen, (7, 3))
    assert found["eval_reward"] == pytest.approx(groups.mean()) == found["eval_avg_at_k"]
    assert found["eval_pass_at_k"] == pytest.approx(groups.max(1).mean())
    assert found["eval_avg_at_k"] < found["eval_pass_at_k"]
    trainer.evaluate()
    assert len(seen) == 21 + 4


def test_a_number_of_another_type_works_or_is_refused_by_name(kit, tmp_path):
    trainer = kit.grpo(tmp_path)
    odd = {"max_completion_length": 3.0, "seed": None, "temperature": np.int8(1)}
    plain = {"max_completion_length": 3, "temperature": 1.0}
    assert trainer.complete(PROMPTS, **odd) == trainer.complete(PROMPTS, **plain)
    assert trainer.evaluate(["a"], num_generations=2.0) == trainer.evaluate(
        ["a"], num_generations=2
    )
    for name, value in {"max_completion_length": 0, "seed": 1.5, "adapter": "false"}.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            trainer.complete("a", **{name: value})
    with pytest.raises(ValueError, match="num_generations must be whole"):
        trainer.evaluate(["a"], num_generations=2.4)


def paying(name, value):
    def reward(completions):
        return [value] * len(completions)

    reward.__name__ = name
    return reward


@pytest.mark.parametrize(
    ("paid", "options", "passed"),
    [
        ({"format": 1, "accuracy": 0}, {}, 0),
        ({"accuracy": 1, "length": -0.5}, {"reward_weights": [0.5, 1]}, 1),
        ({"format": 1, "right": 0}, {}, 0),
        (
            {"right": 1, "format": 1, "cost": 0.2, "other": None},
            {"reward_weights": [1, 1, -9, 1]},
            1,
        ),
        ({"format": 1, "accuracy": 0}, {"pass_reward": 1}, 1),
        ({"format": 0.5, "accuracy": 1}, {"pass_reward": 2}, 0),
    ],
)
def test_one_reward_does_not_pass_for_another(kit, tmp_path, paid, options, passed):
    rewards = [paying(*item) for item in paid.items()]
    found = kit.grpo(tmp_path, reward=rewards, **options).evaluate(PROMPTS[:2])
    assert found["eval_pass_at_k"] == passed
    name, value = next(iter(paid.items()))
    assert found[f"eval_rewards/{name}/avg_at_k"] == value


def test_a_reward_gets_no_more_held_out_completions_at_once_than_a_step_has(kit, tmp_path):
    calls = []

    def record(prompts):
        calls.append(prompts)
        return [0] * len(prompts)

    trainer = kit.grpo(tmp_path, reward=record)
    trainer.evaluate(PROMPTS * 3, num_generations=2)
    assert max(map(len, calls)) == trainer.args.sequences_per_rank < 36
    assert [p for call in calls for p in call] == [p for p in PROMPTS * 3 for _ in range(2)]


@pytest.fixture(scope="module")
def run(kit, model_folder, tmp_path_factory):
    """An adapter that has learned to sample high token ids."""
    folder = tmp_path_factory.mktemp("run")
    model = kit.policy(fp8lora.from_pretrained(model_folder, load_in_fp8=False))
    kit.grpo(folder, model, max_steps=12, max_completion_length=3, learning_rate=0.03).train()
    return folder


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("high.py").write_text(
        "def high(completion_ids): return [i[0] > 40 for i in completion_ids]"
    )
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"{p},7\n" for p in PROMPTS))
    return ["--data", "rows.csv", "--reward-funcs", "high.py:high", "--max-completion-length", "3"]


def test_eval_compares_an_adapter_with_its_base(kit, run, model_folder, rows, capsys):
    assert main(["eval", "--adapter", str(run), *rows, "--num-generations", "5"]) == 0
    report = json.loads(Path("outputs/eval/eval.json").read_text())
    lines = kit.read_lines(Path("outputs/eval/eval_completions.jsonl"))
    printed = capsys.readouterr().out
    for policy in ("base", "adapter"):
        rewards = np.reshape([s["reward"] for s in lines if s["policy"] == policy], (6, 5))
        assert report[policy]["avg_at_k"] == pytest.approx(rewards.mean())
        assert report[policy]["pass_at_k"] == pytest.approx(rewards.max(1).mean())
        assert f"{rewards.mean():.3f} (" in printed
    assert report["difference"]["avg_at_k_low"] > 0 and "pass@5" in printed
    assert lines[0].keys() >= {"prompt", "completion", "answer", "rewards/high"}
    assert lines[5]["row"] == "rows.csv, line 3"

    base = ["eval", "--model", str(model_folder), "--load-in-fp8", "off", *rows]
    assert main([*base, "--num-generations", "5"]) == 0
    assert kit.read_lines(Path("outputs/eval-2/eval_completions.jsonl")) == lines[:30]
    assert main([*base, "--output-dir", "outputs/eval"]) == 1
    assert main([*base, "--temperature", "0", "--num-generations", "2"]) == 1
    errors = capsys.readouterr().err
    assert "already holds a result" in errors and "greedy completions are all the same" in errors


def test_eval_compares_two_adapters_whatever_folder_a_reward_moves_to(
    kit, run, model_folder, rows, tmp_path, capsys
):
    model = kit.policy(fp8lora.from_pretrained(model_folder, load_in_fp8=False), r=2)
    kit.grpo("first", model, max_steps=1, learning_rate=1e-9).train()
    Path("adapter").symlink_to(run)
    Path("high.py").write_text(
        "import os\nos.chdir('first')\n"
        "def high(completion_ids): os.chdir('/'); return [i[0] > 40 for i in completion_ids]"
    )
    assert main(["eval", "--adapter", "adapter", "--baseline", "first", *rows]) == 0
    report = json.loads((tmp_path / "outputs/eval/eval.json").read_text())
    gain = report["adapter"]["avg_at_k"] - report["baseline"]["avg_at_k"]
    assert report["difference"]["avg_at_k"] == pytest.approx(gain) and gain > 0
    assert "baseline: 100%" in capsys.readouterr().err
    assert main(["eval", "--baseline", "first", *rows]) == 1
    assert "needs an --adapter" in capsys.readouterr().err


def test_eval_names_its_task_and_each_reward(model_folder, rows, capsys):
    Path("tidy.py").write_text("def tidy(completions): return [len(completions) <= 8] * 8")
    rewards = ["--reward-funcs", "tidy.py:tidy", "accuracy", "--reward-timeout", "900"]
    assert main(["eval", "--model", str(model_folder), "--num-prompts", "4", *rewards]) == 0
    base = json.loads(Path("outputs/eval/eval.json").read_text())["base"]
    assert (base["avg_at_k"], base["pass_at_k"]) == (1, 0)
    printed = " ".join(capsys.readouterr().out.split())
    for words in ("built-in task", "tidy 1.000 (", "accuracy 0.000 (", "1 or more from accuracy"):
        assert words in printed


def test_eval_counts_the_prompts_with_no_reward(model_folder, rows, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("high.py").write_text("def high(prompts): return [('3' in p) or None for p in prompts]")
    assert main(["eval", "--model", str(model_folder), *rows, "--output-dir=~/result"]) == 0
    assert "5 of the base's prompts got no reward" in capsys.readouterr().out
    assert json.loads(Path("home/result/eval.json").read_text())["base"]["avg_at_k"] == 1


def test_eval_claims_its_folder_before_it_loads_a_model(model_folder, rows, capsys):
    Path("outputs/eval").mkdir(parents=True)
    absent = ["eval", "--model", "./absent", *rows, "--output-dir"]
    with FileLock("outputs/eval/.fp8lora-eval-lock"):
        assert main([*absent, "outputs/eval"]) == 1
        assert "another eval is writing" in capsys.readouterr().err
        assert main(["eval", "--model", str(model_folder), *rows]) == 0
    assert Path("outputs/eval-2/eval.json").exists()
    for folder in ("rows.csv", "rows.csv/inside"):
        assert main([*absent, folder]) == 1
        assert f"cannot write to {folder}" in capsys.readouterr().err


def test_chat_keeps_the_conversation_and_switches_policies(run, monkeypatch, capsys):
    lines = ["what?", "", "why?", "a" * 300, "/reset", "/base", "what?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    options = ["--temperature", "0", "--max-completion-length", "12", "--system-prompt", "be brief"]
    assert main(["chat", "--adapter", str(run), *options]) == 0
    printed = capsys.readouterr()

    with TextSampler(run, max_completion_length=12) as sampler:
        opening = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "what?"}]
        first, base = sampler.complete(opening), sampler.complete(opening, adapter=False)
        more = [{"role": "assistant", "content": first}, {"role": "user", "content": "why?"}]
        second = sampler.complete(opening + more)
    assert first != base and printed.out == f"{first}\n{second}\n{base}\n"
    assert "Not sent" in printed.err and "The base answers" in printed.err


def test_chat_shows_escape_codes_and_does_not_obey_them(run, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("what?"))
    monkeypatch.setattr("fp8lora.data.encoding.Encoder.decode", lambda *unused: ["\x1b[2J"])
    assert main(["chat", "--adapter", str(run), "--no-chat", "--max-completion-length", "1"]) == 0
    assert capsys.readouterr().out == "\\u001b[2J\n"


def test_a_text_sampler_takes_a_base_by_name(kit, model_folder):
    with TextSampler(model_folder, max_completion_length=5) as sampler:
        assert sampler.complete("what?") == greedy(
            kit, fp8lora.from_pretrained(model_folder), "what?", 5
        )
        as_chat = sampler.complete("what?", chat=True)
        assert as_chat == sampler.complete([{"role": "user", "content": "what?"}])
        assert len(set(sampler.complete(["what?"] * 4, temperature=1.0))) > 1
    with pytest.raises(TypeError, match="learning_rate is not among the settings"):
        TextSampler(model_folder, learning_rate=1)

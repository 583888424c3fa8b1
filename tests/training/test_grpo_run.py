"""Whole runs: they learn, and they report."""

import json
import math
import statistics
from unittest import mock

import pytest
import torch
import transformers
from tqdm import tqdm

from fp8lora.data import DataError
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.training.config import SCHEDULES
from fp8lora.training.run.plot import figure_of


@pytest.mark.parametrize("fp8", [False, "row", "block"])
def test_the_reward_rises_and_the_base_stays(kit, tmp_path, device, fp8):
    model = kit.policy(fp8=fp8, device=device)
    base = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    before = (base.dequantize() if fp8 else base).clone()
    options = {"max_steps": 15, "per_device_train_batch_size": 32, "max_completion_length": 3}
    # A random model's greedy tokens are arbitrary, so a few prompts may start high by luck.
    held_out = [f"what is {n}{end}" for n in range(10, 14) for end in "?=+:.,ab"]
    history = kit.grpo(tmp_path, model, eval_rows=held_out, **options).train()
    first, last = (sum(m["reward"] for m in part) / 3 for part in (history[:3], history[-3:]))
    assert last > first + 0.1
    assert history[-1]["eval_reward"] > history[0]["initial_eval_reward"] + 0.1
    assert torch.equal(base.dequantize() if fp8 else base, before)


def test_reports(kit, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"max_steps": 3, "eval_steps": 2, "report_to": "tensorboard"}
    (tmp_path / "README.md").write_text("my notes")
    history = kit.grpo(tmp_path, eval_rows=["what?"], **options).train()

    lines = kit.read_lines(tmp_path / "metrics.jsonl")
    assert lines == history
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all(
        {"loss", "grad_norm", "reward", "logprob_gap", "time/update"} <= set(m) for m in lines
    )
    assert [line["step"] for line in lines if "eval_reward" in line] == [2, 3]

    samples = kit.read_lines(tmp_path / "completions.jsonl")
    assert [sample["step"] for sample in samples] == [1] * 4 + [2] * 4 + [3] * 4
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "README.md").read_text() == "my notes"

    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("eval_reward")] == [0, 2, 3]
    rewards = [event.value for event in board.Scalars("reward")]
    assert rewards == pytest.approx([line["reward"] for line in lines])


def test_a_step_logs_entropy_spreads_and_lengths(kit, tmp_path):
    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    rows = [{"prompt": "what?", "answer": math.nan}]
    options = {"rows": rows, "temperature": 0.5, "per_device_train_batch_size": 4}
    trainer = kit.grpo(tmp_path, reward=[kit.mean_token, length], scripted=True, **options)
    trainer.score(batch := trainer.generate())
    prompt, completions = batch.prompts[0], [c.token_ids for c in batch.completions]
    passes = (trainer.model(input_ids=torch.tensor([prompt + ids])) for ids in completions)
    logits = torch.cat([output.logits[0, len(prompt) - 1 : -1] for output in passes])
    entropy = torch.distributions.Categorical(logits=logits / 0.5).entropy().mean().item()

    first, lengths = trainer.train()[0], length(completions)
    assert first["entropy"] == pytest.approx(entropy, rel=1e-4)
    assert first["rewards/length/std"] == pytest.approx(statistics.stdev(lengths))
    assert [first[f"completions/{end}_length"] for end in ("min", "max")] == sorted(lengths)[::3]
    assert first["time/tokens_per_second"] == pytest.approx(sum(lengths) / first["time/generate"])
    samples = kit.read_lines(tmp_path / "completions.jsonl")[:4]
    assert [(s["rewards/length"], s["answer"]) for s in samples] == [(n, None) for n in lengths]


def test_the_plot_is_drawn_during_the_run(kit, tmp_path, monkeypatch):
    monkeypatch.setattr("fp8lora.training.run.plot._LEAST_SECONDS", 0)
    was_there = []

    def reward(completion_ids):
        was_there.append((tmp_path / "reward.png").exists())
        return kit.mean_token(completion_ids)

    reward.__name__ = r"_$\not_math{$"
    figure = figure_of(kit.grpo(tmp_path, reward=reward).train(), "reward")
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert was_there == [False, True] and "tool use" not in panels
    assert {"entropy", "spread of rewards", "tokens in a completion"} < panels.keys()
    assert [t.get_text() for t in panels["each reward"].get_legend().texts] == [reward.__name__]


def test_the_bar_starts_after_the_sampler_and_the_first_evaluation(kit, tmp_path, monkeypatch):
    trainer, calls_before = kit.grpo(tmp_path, scripted=True, eval_rows=["what?"]), []

    def bar(**options):
        calls_before.extend(trainer.rollout.calls)
        return tqdm(**options)

    monkeypatch.setattr("fp8lora.training.run.reports.tqdm", bar)
    trainer.train()
    assert calls_before == ["publish", "generate", "release"]


def test_weights_and_biases_offline(kit, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    kit.grpo(tmp_path, report_to="wandb", max_steps=1).train()
    kit.grpo(tmp_path, report_to="wandb").train(resume_from_checkpoint=True)
    wandb.teardown()  # Another process writes its files, and this waits for that to end.
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb_run_id').read_text()}.wandb"}
    assert all(b"logprob_gap" in log.read_bytes() for log in logs)
    tables = [
        json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline*/files/media/table/*")
    ]
    assert [len(table["data"]) for table in tables] == [4, 4]
    assert {"completion", "rewards/mean_token"} < set(tables[0]["columns"])


def test_a_step_with_no_rewards_is_valid_json(kit, tmp_path, caplog):
    kit.grpo(tmp_path, reward=lambda prompts: [None] * len(prompts), max_steps=1).train()
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert kit.read_lines(tmp_path / "metrics.jsonl")[0]["reward"] is None
    assert "every reward is None" in caplog.text


def test_token_ids_need_no_tokenizer_and_epochs_set_the_length(kit, tmp_path):
    config = GRPOConfig(
        output_dir=tmp_path,
        num_generations=4,
        max_completion_length=2,
        num_train_epochs=2,
        use_vllm=False,
    )
    history = GRPOTrainer(kit.policy(), kit.mean_token, config, [[5, 6], [7], [8, 9]]).train()
    assert [metrics["epoch"] for metrics in history] == pytest.approx([2 / 3, 4 / 3, 2])


@pytest.mark.parametrize("options", [{"chat": True}, {"system_prompt": "be brief"}])
def test_questions_of_plain_text_may_be_asked_as_chat(kit, tmp_path, options):
    def reward(prompts):
        seen.extend(prompts)
        return [0] * len(prompts)

    (path := tmp_path / "rows.jsonl").write_text('{"prompt": "what?"}')
    config, seen = GRPOConfig(tmp_path, max_completion_length=4, use_vllm=False), []
    trainer = GRPOTrainer(kit.policy(), reward, config, path, path, kit.tokenizer(), **options)
    trainer.train()
    trainer.evaluate(["what?"])
    system = [{"role": "system", "content": "be brief"}] * ("system_prompt" in options)
    chat = [*system, {"role": "user", "content": "what?"}]
    assert seen == [chat] * (1 + 8 + 1 + 1)
    assert trainer.complete("what?") == trainer.complete(chat)


def test_a_datasets_dataset(kit, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "hi"}], "n": 3}])
    history = kit.grpo(tmp_path, reward=lambda n: n, rows=rows, max_steps=1).train()
    assert history[0]["reward"] == 3


def test_long_prompts(kit, tmp_path, caplog):
    rows = ["short", "a" * 254, "b" * 256]
    with pytest.raises(DataError, match=r"train_dataset\[2\]: the prompt has 256 tokens"):
        kit.grpo(tmp_path, rows=rows)
    batch = kit.grpo(tmp_path, rows=rows, max_prompt_length=254).generate()
    assert {row["prompt"] for row in batch.rows} == set(rows[:2])
    assert max(len(completion.token_ids) for completion in batch.completions) == 2
    assert "Leaving out 1 prompts" in caplog.text and "stop at 2 tokens" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 3}, "not a whole number of groups"),
        ({"num_generations": 1}, "num_generations must be at least 2"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"loss_type": "ppo"}, "loss_type must be one of"),
        ({"report_to": "paper"}, "report_to must be one of"),
        ({"max_steps": 0}, "max_steps"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "lr_scheduler_kwargs do not suit"),
        (
            {
                "lr_scheduler_type": "cosine",
                "warmup_steps": 5,
                "lr_scheduler_kwargs": {"num_cycles": "many"},
            },
            "lr_scheduler_kwargs do not suit",
        ),
        ({"stop_strings": ["a", ""]}, "stop_strings must be texts"),
        ({"load_best_model_at_end": True, "save_steps": 0}, "evaluations and checkpoints"),
        ({"metric_for_best_model": "loss"}, "no held-out loss"),
        ({"temperature": 3, "use_vllm": True}, "from 0.01 to 2, not 3"),
        ({"temperature": 0.001, "use_vllm": True}, "from 0.01 to 2, not 0.001"),
        ({"vllm_engine_kwargs": {"dtype": "half"}}, "sets dtype itself"),
        ({"vllm_engine_kwargs": {"gpu_memory_utilization": 0.5}}, "vllm_gpu_memory_utilization"),
        ({"loss_type": "dr_grpo", "max_completion_length": None}, "dr_grpo divides by"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GRPOConfig(**settings)


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "constant"])
def test_schedules_are_transformers(name):
    options = {"min_lr": 0.1} if "min_lr" in name else {}
    options |= {"num_decay_steps": 4} if "decay" in name else {}
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    schedule = transformers.get_scheduler(name, optimizer, 3, 10, options)
    args = GRPOConfig(
        learning_rate=0.5, lr_scheduler_type=name, lr_scheduler_kwargs=options, warmup_ratio=0.25
    )
    for done in range(10):
        ours = args.scheduler(torch.optim.SGD([torch.zeros(1)]), done=done, total=10)
        assert ours.get_last_lr() == schedule.get_last_lr()
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("name", ["polynomial", "cosine", "inverse_sqrt"])
def test_a_run_may_end_with_its_warm_up(name):
    args = GRPOConfig(learning_rate=0.5, lr_scheduler_type=name, warmup_ratio=1)
    schedules = (args.scheduler(torch.optim.SGD([torch.zeros(1)]), done=n, total=2) for n in (1, 2))
    assert [schedule.get_last_lr() for schedule in schedules] == [[0.25], [0.5]]


def test_the_constant_schedule_warms_up(kit, tmp_path):
    history = kit.grpo(tmp_path, scripted=True, max_steps=3, warmup_steps=2).train()
    assert [metrics["learning_rate"] for metrics in history] == [0, 0.005, 0.01]


def test_the_templates_end_of_turn_stops_a_base_models_rollouts(kit, tmp_path):
    model = kit.policy(kit.base(eos_token_id=0))
    rows = [[{"role": "user", "content": f"say {n}"}] for n in range(4)]
    batch = kit.grpo(tmp_path, model, rows=rows, max_completion_length=40).generate()
    end_of_turn = kit.tokenizer().convert_tokens_to_ids("<eot>")
    assert not any(end_of_turn in completion.token_ids[:-1] for completion in batch.completions)
    assert any(c.token_ids[-1] == end_of_turn and not c.truncated for c in batch.completions)


def test_no_completion_limit_means_the_models_context(kit, tmp_path, caplog):
    batch = kit.grpo(tmp_path, rows=["a" * 250], max_completion_length=None).generate()
    assert max(len(completion.token_ids) for completion in batch.completions) == 6
    assert not caplog.messages


@pytest.mark.parametrize("temperature", [3, 0.005])
def test_a_temperature_beyond_vllm_is_sampled_without_it(kit, tmp_path, caplog, temperature):
    trainer = kit.grpo(tmp_path, temperature=temperature, use_vllm=None, max_steps=1)
    trainer.model.fp8lora_rollout_options = {"fast_inference": True}
    with mock.patch("importlib.util.find_spec", return_value=True):
        assert type(trainer.rollout).__name__ == "TransformersRollout"
    assert f"vLLM takes a temperature from 0.01 to 2, not {temperature}" in caplog.text
    assert trainer.train()[0]["logprob_gap"] < 1e-2


def test_trls_none_leaves_the_samplers_correction_uncapped(kit, tmp_path):
    def gradient(cap):
        options = {"vllm_importance_sampling_clip_max": cap, "max_logprob_gap": None}
        trainer = kit.grpo(tmp_path, scripted=True, max_grad_norm=0, **options)
        trainer.rollout.offset = -2.0
        trainer.score(batch := trainer.generate())
        return trainer.update(batch)["grad_norm"]

    assert gradient(None) == pytest.approx(gradient(1.0) * math.e**2, rel=1e-3)

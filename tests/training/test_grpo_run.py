"""Whole runs: they learn, and they report."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from fp8lora.data import DataError
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.training.optimizer import learning_rate


@pytest.mark.parametrize("fp8", [False, "row", "block"])
def test_the_reward_rises_and_the_base_stays(kit, tmp_path, device, fp8):
    model = kit.policy(fp8=fp8, device=device)
    base = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
    before = (base.dequantize() if fp8 else base).clone()
    options = {"max_steps": 15, "per_device_train_batch_size": 32, "max_completion_length": 3}
    history = kit.grpo(tmp_path, model, eval_rows=["what is 9?", "and 8?"], **options).train()
    first, last = (sum(m["reward"] for m in part) / 3 for part in (history[:3], history[-3:]))
    assert last > first + 0.1
    assert history[-1]["eval_reward"] > history[0]["initial_eval_reward"]
    assert torch.equal(base.dequantize() if fp8 else base, before)


@pytest.mark.parametrize("fp8", [False, "row"])
@pytest.mark.parametrize(("enabled", "runs"), [(True, 2), (False, 1)])
def test_gradient_checkpointing_recomputes_layers(kit, tmp_path, fp8, enabled, runs):
    trainer = kit.grpo(tmp_path, kit.policy(fp8=fp8), gradient_checkpointing=enabled)
    trainer.score(batch := trainer.generate())
    attend = F.scaled_dot_product_attention
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=attend) as spy:
        trainer.update(batch)
    assert spy.call_count == runs * trainer.model.config.num_hidden_layers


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


def test_weights_and_biases_offline(kit, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    kit.grpo(tmp_path, report_to="wandb").train()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"logprob_gap" in log.read_bytes()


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
        ({"report_to": "mlflow"}, "report_to must be one of"),
        ({"max_steps": 0}, "max_steps"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GRPOConfig(**settings)


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup"])
def test_schedules_are_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    schedule = transformers.get_scheduler(name, optimizer, 3, 10)
    args = GRPOConfig(learning_rate=0.5, lr_scheduler_type=name, warmup_steps=0.3)
    for done in range(10):
        assert learning_rate(args, done, 10) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()

"""transformers' callbacks, early stopping, keeping the best, and `save_model`."""

import builtins
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8lora
from fp8lora.sft import SFTConfig, SFTTrainer

ROWS = [{"text": f"a b c {n}"} for n in range(4)]
HELD_OUT_REWARDS = [0.0, 0.2, 0.9, 0.5, 0.4, 0.3, 0.1]  # By step.


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **details: self.events.append((name, details))


def sft(kit, folder, *callbacks, **settings):
    options = {"per_device_train_batch_size": 2, "disable_tqdm": True} | settings
    config = SFTConfig(folder, **options)
    return SFTTrainer(kit.policy(), config, ROWS, ROWS, kit.tokenizer(), callbacks=callbacks)


def scheduled(completion_ids, trainer_state):
    if len(completion_ids) == 1:
        return [HELD_OUT_REWARDS[trainer_state.global_step]]
    return [sum(ids) for ids in completion_ids]


def grpo(kit, folder, **settings):
    options = {"max_steps": 6, "eval_steps": 1, "save_total_limit": 1, "eval_rows": ["a?"]}
    return kit.grpo(folder, reward=scheduled, scripted=True, **options | settings)


def saved(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def adapter(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def test_the_events_are_those_of_transformers_trainer(kit, tmp_path):
    shared = {"num_train_epochs": 2, "logging_steps": 2, "per_device_train_batch_size": 2}
    shared |= {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": False}
    ours, theirs = Recorder(), Recorder()
    trainer = sft(kit, tmp_path / "ours", ours, **shared)
    trainer.train()
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **shared)
    transformers.Trainer(kit.base(), args, None, rows, rows, callbacks=[theirs]).train()

    ours_names, their_names = ([name for name, _ in r.events] for r in (ours, theirs))
    their_names = [name for name in their_names if name != "on_prediction_step"]
    assert their_names.pop(-2) == "on_log"  # Its summary of the run.
    # We save before evaluating, and they after.
    assert [n for n in ours_names if n != "on_save"] == [n for n in their_names if n != "on_save"]
    assert ours_names.count("on_save") == their_names.count("on_save") == 2
    details = dict(ours.events)
    assert details["on_evaluate"].keys() == dict(theirs.events)["on_evaluate"].keys()
    assert details["on_step_end"]["model"] is trainer.model
    assert details["on_step_end"]["lr_scheduler"].get_last_lr() == [1e-4]
    assert [line["step"] for line in trainer.state.log_history] == [2, 2, 4, 4]


class RateSetter(transformers.TrainerCallback):
    """Notes the step and the rate at each event, and sets the rate at `where` in step 2."""

    def __init__(self, where):
        self.where, self.seen = where, []

    def __getattribute__(self, name):
        if "step" not in name or name == "on_prediction_step":
            return super().__getattribute__(name)

        def event(args, state, control, optimizer, lr_scheduler, **unused):
            if state.global_step == 1 and name == self.where:
                for group in optimizer.param_groups:
                    group["lr"] = 0.0
            if state.global_step == 2:
                lr_scheduler.base_lrs = [0.5] * len(lr_scheduler.base_lrs)
            rates = optimizer.param_groups[0]["lr"], lr_scheduler.get_last_lr()[0]
            self.seen.append((name, state.global_step, *rates))

        return event


@pytest.mark.parametrize("where", ["on_step_end", "on_step_begin", "on_pre_optimizer_step"])
def test_a_callback_reads_and_sets_the_rate_as_under_transformers_trainer(kit, tmp_path, where):
    shared = {"max_steps": 4, "learning_rate": 0.1, "lr_scheduler_type": "linear"}
    shared |= {"save_steps": 1, "save_total_limit": None}
    ours, theirs = RateSetter(where), RateSetter(where)
    history = sft(kit, tmp_path, ours, **shared).train()
    rows, shared["save_strategy"] = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4, "no"
    args = transformers.TrainingArguments(tmp_path / "theirs", use_cpu=True, **shared)
    transformers.Trainer(kit.base(), args, None, rows, callbacks=[theirs]).train()

    assert ours.seen == theirs.seen
    assert [line["learning_rate"] for line in history] == [0.1, 0.0, 0.05, 0.125]
    first, second, third = (adapter(tmp_path / f"checkpoint-{step}") for step in (1, 2, 3))
    assert first == second != third


@pytest.mark.parametrize("event", ["on_evaluate", "on_log"])
def test_a_callback_may_add_the_metric_for_the_best_model(kit, tmp_path, event):
    def add(args, state, control, metrics=None, logs=None, **unused):
        (metrics or logs)["eval_own"] = np.float32(HELD_OUT_REWARDS[state.global_step])

    setattr(adder := transformers.TrainerCallback(), event, add)
    options = {"eval_steps": 1, "metric_for_best_model": "own", "load_best_model_at_end": True}
    for steps in (3, 5):
        sft(kit, tmp_path, adder, max_steps=steps, save_total_limit=1, **options).train(True)
    assert adapter(tmp_path) == adapter(tmp_path / "checkpoint-2")
    assert kit.read_lines(tmp_path / "metrics.jsonl")[1]["eval_own"] == pytest.approx(0.9)


class Wanderer(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **unused):
        os.makedirs("elsewhere")
        os.chdir("elsewhere")


def test_transformers_own_callbacks_work_even_if_another_changes_folder(kit, tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    board = transformers.integrations.TensorBoardCallback()
    stock = transformers.DefaultFlowCallback, transformers.ProgressCallback
    stock += (transformers.PrinterCallback,)
    options = {"max_steps": 3, "save_steps": 2, "report_to": "tensorboard"}
    history = sft(kit, "out", Wanderer, board, *stock, **options).train()

    for folder, name in ((board.logging_dir, "train/loss"), (tmp_path / "out/tensorboard", "loss")):
        logged = events.EventAccumulator(str(folder)).Reload().Scalars(name)
        assert [point.value for point in logged] == pytest.approx([m["loss"] for m in history])
    assert saved(tmp_path / "out") == ["checkpoint-2", "checkpoint-3"]
    assert not [path for path in (tmp_path / "elsewhere").rglob("*") if path.is_file()]


def test_relative_paths_keep_their_meaning(model_folder, tmp_path, monkeypatch):
    class Saving(Wanderer):
        def on_step_end(self, *unused, **details):
            trainer.save_model("during")

    monkeypatch.chdir(tmp_path)
    Path("base").symlink_to(model_folder)
    for folder, steps, resume in ((None, 1, None), ("branch", 2, "outputs/sft/checkpoint-1")):
        config = SFTConfig(folder, max_steps=steps, disable_tqdm=True)
        trainer = SFTTrainer("base", config, ROWS, peft_config=peft.LoraConfig())
        trainer.add_callback(Saving if resume else transformers.TrainerCallback)
        trainer.train(resume)
        assert config.output_dir == folder
    trainer.save_model("after")
    assert adapter(tmp_path / "branch") == adapter(tmp_path / "during") == adapter(Path("after"))
    record = json.loads((tmp_path / "after/fp8lora_policy.json").read_text())
    assert Path.cwd() == tmp_path and Path(record["model"]) == tmp_path / "base"


def test_a_callback_may_read_any_of_transformers_arguments(kit, tmp_path):
    class Reader(transformers.TrainerCallback):
        def on_train_begin(self, args, *unused, **details):
            seen.extend([args.world_size, args.project, args.eval_delay, args.device.type])
            seen.append(json.loads(args.to_json_string()) | args.to_sanitized_dict())

    seen = []
    sft(kit, tmp_path, Reader, max_steps=1, project="mine", hub_token="hunter2").train()
    assert seen[:4] == [1, "mine", 0, "cpu"] and seen[4]["max_steps"] == 1
    assert "hunter2" not in str(seen[4])


@pytest.mark.parametrize("code", [None, 0, False, 256, 3])
def test_an_exit_is_never_taken_for_success(kit, tmp_path, caplog, code):
    class Quitter(transformers.TrainerCallback):
        def on_step_end(self, *unused, **details):
            sys.exit(code)

    with pytest.raises(SystemExit if code == 3 else ValueError) as stop:
        sft(kit, tmp_path, Quitter).train()
    assert f"sys.exit({code}) at {__file__}" in f"{stop.value} {caplog.text}"
    assert saved(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("through", ["a tracker's hook", "the builtin"])
def test_an_exit_is_blamed_on_its_caller(kit, tmp_path, through):
    def exit(code):  # W&B puts one like it in the place of `sys.exit`.
        raise SystemExit(code)

    class Quitter(transformers.TrainerCallback):
        def on_step_end(self, *unused, **details):
            (builtins.exit if through == "the builtin" else exit)(0)

    line = Quitter.on_step_end.__code__.co_firstlineno + 1
    with mock.patch.object(sys, "stdin"), pytest.raises(ValueError) as stop:  # `exit` closes it.
        sft(kit, tmp_path, Quitter).train()
    assert f"at {__file__}, line {line}," in str(stop.value)


def test_a_callback_may_save_evaluate_log_and_stop(kit, tmp_path, monkeypatch):
    class Director(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            assert Path(args.output_dir, "metrics.jsonl").exists()
            control.should_save = state.global_step == 1
            control.should_evaluate = control.should_log = state.global_step == 2
            control.should_training_stop = state.global_step == 3

    monkeypatch.chdir(tmp_path)
    quiet = {"eval_strategy": "no", "save_strategy": "no", "logging_steps": 100}
    trainer = sft(kit, None, Director, max_steps=9, **quiet)
    history = trainer.train()
    assert ["eval_loss" in line for line in history] == [False, True, False]
    assert "initial_eval_loss" not in history[0]
    assert [line["step"] for line in trainer.state.log_history] == [2, 2]
    assert saved(trainer.output_dir) == ["checkpoint-1"]
    trainer.save_model("again")
    assert adapter(Path("again")) == adapter(trainer.output_dir)


def test_early_stopping_leaves_the_best_as_the_result(kit, tmp_path):
    trainer = grpo(kit, tmp_path, load_best_model_at_end=True)
    trainer.add_callback(transformers.EarlyStoppingCallback(early_stopping_patience=2))
    assert len(trainer.train()) == 4
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, 0.9)
    assert saved(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert adapter(tmp_path) == adapter(Path(trainer.state.best_model_checkpoint))
    best = load_file(tmp_path / "checkpoint-2/training_state.safetensors")
    assert all(torch.equal(w, best[f"weight/{n}"]) for n, w in kit.trainable(trainer.model).items())


def test_the_best_is_remembered_across_a_resume(kit, tmp_path):
    grpo(kit, tmp_path / "whole", load_best_model_at_end=True).train()
    for steps in (3, 6, 6):
        grpo(kit, tmp_path, max_steps=steps, load_best_model_at_end=True).train(True)
    assert saved(tmp_path) == ["checkpoint-2", "checkpoint-6"]
    for part in (".", "checkpoint-6"):
        assert adapter(tmp_path / part) == adapter(tmp_path / "whole" / part)
    assert adapter(tmp_path) == adapter(tmp_path / "checkpoint-2")


def test_saving_only_the_best_and_the_last(kit, tmp_path):
    grpo(kit, tmp_path, save_strategy="best", greater_is_better=False, save_total_limit=9).train()
    assert saved(tmp_path) == ["checkpoint-1", "checkpoint-6"]


def test_a_best_that_cannot_be_found_is_refused_before_any_step(kit, tmp_path):
    with pytest.raises(ValueError, match="need an eval_dataset"):
        grpo(kit, tmp_path, load_best_model_at_end=True, eval_rows=None)
    trainer = grpo(kit, tmp_path, metric_for_best_model="accuracy")
    with pytest.raises(ValueError, match=r"is eval_accuracy, and evaluation gives .*eval_reward"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(TypeError, match="not a transformers"):
        trainer.add_callback(print)


def test_save_model_writes_what_from_adapter_loads_and_spares_other_runs(model_folder, tmp_path):
    def trainer(folder):
        config = SFTConfig(tmp_path / folder, max_steps=1, learning_rate=0.1, disable_tqdm=True)
        return SFTTrainer(model_folder, config, ROWS, peft_config=peft.LoraConfig())

    first = trainer("run")
    first.train()
    first.save_model()
    first.save_model(tmp_path / "final")
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(
        fp8lora.from_adapter(tmp_path / "final")(ids).logits, first.model(ids).logits
    )
    with pytest.raises(FileExistsError, match="another run"):
        trainer("other").save_model(tmp_path / "run")

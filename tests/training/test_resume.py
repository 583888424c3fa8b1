"""A run stopped anywhere continues to the weights of an unbroken one, and loses nothing."""

import json
import os
import random
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from fp8lora.training import checkpoints
from fp8lora.training.order import batch_indices

SETTINGS = {
    "max_steps": 6,
    "save_steps": 2,
    "beta": 0.1,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "per_device_train_batch_size": 8,
    "eval_rows": ["what is 1?"],
    "eval_steps": 3,
}


def noisy(completion_ids, **unused):
    return [sum(ids) % 5 + random.random() for ids in completion_ids]


def trainer_for(kit, folder, reward=noisy, **overrides):
    model = kit.policy(fp8="row", lora_dropout=0.05)
    return kit.grpo(folder, model, reward, **(SETTINGS | overrides))


def stopping_after(steps):
    def noisy_until(completion_ids, trainer_state):
        if trainer_state.global_step == steps:
            raise KeyboardInterrupt
        return noisy(completion_ids)

    noisy_until.__name__ = "noisy"
    return noisy_until


def outcome(kit, folder):
    records = kit.read_lines(folder / "metrics.jsonl")
    metrics = [{k: v for k, v in r.items() if not k.startswith("time/")} for r in records]
    adapter = (folder / "adapter_model.safetensors").read_bytes()
    return metrics, kit.read_lines(folder / "completions.jsonl"), adapter


@pytest.fixture(scope="module")
def unbroken(kit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    trainer_for(kit, folder).train()
    return folder


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_an_interrupted_run_reaches_the_same_bytes(kit, tmp_path, unbroken, steps):
    with pytest.raises(KeyboardInterrupt):
        trainer_for(kit, tmp_path, stopping_after(steps)).train()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    trainer_for(kit, tmp_path).train(resume_from_checkpoint=True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)


def die_in_the_second_save(folder):
    def save_file(tensors, path, write=checkpoints.save_file):
        write(tensors, path)
        if (folder / "checkpoint-2").exists():
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_file = save_file
    trainer_for(runpy.run_path(str(Path(__file__).with_name("conftest.py")))["KIT"], folder).train()


def test_a_run_killed_while_saving_resumes_from_the_checkpoint_before(kit, tmp_path, unbroken):
    killed = subprocess.run([sys.executable, __file__, str(tmp_path)], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    trainer_for(kit, tmp_path).train(resume_from_checkpoint=True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)
    assert not list(tmp_path.glob(".fp8lora-partial-*"))


def test_a_batch_in_use_for_several_steps_resumes_too(kit, tmp_path):
    trainer_for(kit, tmp_path / "whole", num_iterations=3).train()
    broken = trainer_for(
        kit, tmp_path / "broken", stopping_after(3), num_iterations=3, eval_steps=0
    )
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    trainer_for(kit, tmp_path / "broken", num_iterations=3).train(True)
    assert outcome(kit, tmp_path / "broken")[2] == outcome(kit, tmp_path / "whole")[2]


def test_the_adapter_is_applied_once_when_the_model_already_has_it(kit, tmp_path, unbroken):
    trainer = trainer_for(kit, tmp_path)
    trainer.model.load_adapter(unbroken / "checkpoint-4", "default", is_trainable=True)
    trainer.train(unbroken / "checkpoint-4")
    assert outcome(kit, tmp_path)[2] == outcome(kit, unbroken)[2]


def test_checkpoints_are_pickle_free_adapters(kit, unbroken):
    assert sorted(p.name for p in unbroken.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    suffixes = {path.suffix for path in (unbroken / "checkpoint-6").iterdir()}
    assert suffixes <= {".json", ".safetensors", ".md", ".jinja"}
    stored = load_file(unbroken / "checkpoint-6" / "training_state.safetensors")
    for folder in (unbroken, unbroken / "checkpoint-6"):
        model = peft.PeftModel.from_pretrained(kit.base(), folder, is_trainable=True)
        for name, weight in kit.trainable(model).items():
            assert torch.equal(weight, stored[f"weight/{name}"])


def test_format_version_1_still_opens(kit, tmp_path):
    """Written by hand from docs/grpo.md, so that a change of format fails here."""
    trainer = kit.grpo(tmp_path, max_steps=3)
    values = {"weight": 0.25, "exp_avg": 0.0, "exp_avg_sq": 1.0}
    weights = kit.trainable(trainer.model).items()
    tensors = {f"{k}/{n}": torch.full_like(w, v) for n, w in weights for k, v in values.items()}
    (folder := tmp_path / "checkpoint-3").mkdir()
    checkpoints.save_file(tensors, folder / "training_state.safetensors")
    identity = {"trainer": "grpo", "seed": 42, "rows_per_batch": 4, "steps_per_batch": 1}
    state = {"format_version": 1, "step": 3, "identity": identity, "settings": {}}
    (folder / "training_state.json").write_text(json.dumps(state))
    assert trainer.train(True) == []
    assert all(
        (w == 0.25).all() for w in load_file(tmp_path / "adapter_model.safetensors").values()
    )


def test_data_order_is_part_of_the_format():
    assert batch_indices(1, 4, 6, seed=42) == [4, 5, 1, 2]
    drawn = [index for batch in range(3) for index in batch_indices(batch, 4, 6, seed=42)]
    assert sorted(drawn[:6]) == sorted(drawn[6:]) == list(range(6))
    assert drawn[:6] != drawn[6:]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("overrides", "resume", "message"),
    [
        ({}, None, "already holds a run"),
        ({}, "checkpoint-4", "To branch from there"),
        ({}, "checkpoint-5", "no checkpoint"),
        ({"seed": 1}, True, "seed was 42"),
        ({"rows": ["other", "prompts"]}, True, "training_rows was"),
        ({"per_device_train_batch_size": 4}, True, "rows_per_batch was 2"),
        ({"max_steps": 3}, True, "already past"),
    ],
)
def test_a_refused_run_changes_nothing(kit, unbroken, overrides, resume, message):
    before = contents(unbroken)
    with pytest.raises((ValueError, OSError), match=message):
        trainer = trainer_for(kit, unbroken, **overrides)
        trainer.train(unbroken / resume if isinstance(resume, str) else resume)
    assert contents(unbroken) == before


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("training_state.json", lambda b: b.replace(b'n": 1,', b'n": 2,', 1), "Upgrade fp8lora"),
        ("training_state.json", lambda b: b[:40], "is damaged"),
        ("training_state.safetensors", lambda b: b[:-8], "is damaged"),
    ],
)
def test_an_unreadable_checkpoint_is_named(kit, tmp_path, unbroken, name, damage, message):
    (copy := tmp_path / "copy").mkdir()
    for path, data in contents(unbroken / "checkpoint-4").items():
        (copy / path.name).write_bytes(damage(data) if path.name == name else data)
    with pytest.raises(ValueError, match=message):
        trainer_for(kit, tmp_path / "run").train(copy)


def test_changed_settings_are_pointed_out(kit, tmp_path, unbroken, caplog):
    model = kit.policy(fp8="block", lora_dropout=0.05, lora_alpha=16)
    kit.grpo(tmp_path, model, **SETTINGS, temperature=0.5).train(unbroken)
    changed = [message.split()[2] for message in caplog.messages if "Resuming with" in message]
    assert changed == ["temperature", "block_size", "lora_alpha"]


def test_another_adapter_cannot_resume(kit, tmp_path, unbroken):
    with pytest.raises(ValueError, match=r"lora_A.* is \[4, 128\] there, and \[8, 128\] here"):
        kit.grpo(tmp_path, kit.policy(r=8), **SETTINGS).train(unbroken)


def test_a_result_with_no_checkpoint_is_not_trained_over(kit, tmp_path):
    kit.grpo(tmp_path, save_steps=0, max_steps=1).train()
    with pytest.raises(FileExistsError, match="no checkpoint to resume from"):
        kit.grpo(tmp_path).train(True)


def test_two_runs_cannot_share_a_folder(kit, tmp_path):
    with FileLock(tmp_path / ".fp8lora-lock"), pytest.raises(FileExistsError, match="right now"):
        kit.grpo(tmp_path).train(True)


def test_runs_with_no_folder_each_get_their_own(kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = []
    for steps, resume in ((1, None), (1, None), (2, True)):
        trainer = kit.grpo(None, max_steps=steps)
        assert len(trainer.train(resume)) == 1
        folders.append(trainer.output_dir)
    assert folders == [Path("outputs/grpo"), Path("outputs/grpo-2"), Path("outputs/grpo-2")]


@pytest.mark.gpu
def test_resuming_on_the_gpu_restores_the_optimizer(kit, tmp_path):
    def trainer(steps):
        model = kit.policy(fp8="row", device="cuda")
        return kit.grpo(tmp_path, model, max_steps=steps, beta=0.1, top_p=0.9, learning_rate=1e-3)

    first, second = trainer(2), trainer(2)
    first.train()
    second.train(True)
    torch.testing.assert_close(second._optimizer.state(), first._optimizer.state(), atol=0, rtol=0)
    assert [metrics["step"] for metrics in trainer(3).train(True)] == [3]


if __name__ == "__main__":
    die_in_the_second_save(Path(sys.argv[1]))

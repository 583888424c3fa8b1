"""A run stopped anywhere continues to the weights of an unbroken one, and loses nothing."""

import contextlib
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.sft import SFTConfig, SFTTrainer
from fp8lora.training.order import batch_indices
from fp8lora.training.run import checkpoints
from fp8lora.training.run.resuming import warn_of_changes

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


def interrupt():
    raise KeyboardInterrupt


def stopping_after(steps, stop=interrupt, *, evaluating=False):
    def noisy_until(completion_ids, trainer_state):
        if trainer_state.global_step == steps and evaluating == (len(completion_ids) == 1):
            stop()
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


def saved(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.fixture(autouse=True)
def ctrl_c_as_in_a_terminal():
    """A shell's background job starts with SIGINT ignored, and the trainers leave it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def send(number):
    """Where nothing handles SIGTERM, it would end the tests too."""
    assert callable(signal.getsignal(number))
    signal.raise_signal(number)


def swallow_ctrl_c():
    with contextlib.suppress(KeyboardInterrupt):
        send(signal.SIGINT)


@pytest.mark.parametrize(
    ("stop", "error", "last"),
    [
        (lambda: send(signal.SIGINT), KeyboardInterrupt, 4),
        (lambda: send(signal.SIGTERM), SystemExit, 4),
        (lambda: 1 / 0, ValueError, 4),
        (swallow_ctrl_c, KeyboardInterrupt, 5),
    ],
    ids=["ctrl-c", "sigterm", "reward", "swallowed"],
)
def test_whatever_stops_a_run_its_last_step_is_saved(kit, tmp_path, unbroken, stop, error, last):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(error):
        trainer_for(kit, tmp_path, stopping_after(4, stop), save_steps=50).train()
    assert saved(tmp_path) == [f"checkpoint-{last}"]
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    trainer_for(kit, tmp_path).train(resume_from_checkpoint=True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)


def test_the_step_before_a_nan_gradient_is_saved(kit, tmp_path, unbroken):
    trainer = trainer_for(kit, tmp_path, save_steps=50)
    weight = next(weight for weight in trainer.model.parameters() if weight.requires_grad)
    weight.register_hook(lambda grad: grad * torch.nan if trainer.state.global_step == 2 else grad)
    with pytest.raises(FloatingPointError):
        trainer.train()
    assert saved(tmp_path) == ["checkpoint-2"]
    trainer_for(kit, tmp_path).train(True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)


def during_update(trainer, step, action):
    """Acts when the weights have changed, and the step is not yet counted."""
    trainer._optimizer.adamw.register_step_post_hook(
        lambda *unused: action() if trainer.state.global_step + 1 == step else None
    )
    return trainer


@pytest.mark.parametrize("step", [1, 3])
def test_signals_wait_for_an_update_and_for_the_save(kit, tmp_path, unbroken, step, monkeypatch):
    def twice():
        patch.setattr(checkpoints, "flush_tree", lambda folder: send(signal.SIGINT))
        send(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        during_update(trainer_for(kit, tmp_path, save_steps=50), step, twice).train()
    assert saved(tmp_path) == [f"checkpoint-{step}"]
    trainer_for(kit, tmp_path).train(True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)


def test_a_half_applied_step_is_never_saved(kit, tmp_path, caplog):
    with pytest.raises(ZeroDivisionError):
        during_update(trainer_for(kit, tmp_path), 4, lambda: 1 / 0).train()
    assert saved(tmp_path) == ["checkpoint-2"] and "Step 3 could not be saved" in caplog.text


def test_no_checkpoints_means_none_on_the_way_out(kit, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trainer_for(kit, tmp_path, stopping_after(1), save_steps=0).train()
    assert saved(tmp_path) == []


def test_the_programs_own_handler_decides(kit, tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        reward = stopping_after(1, lambda: send(signal.SIGTERM))
        assert len(trainer_for(kit, tmp_path, reward, max_steps=2).train()) == 2
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [signal.SIGTERM]


def test_the_result_is_saved_before_the_final_evaluation(kit, tmp_path, unbroken):
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        trainer_for(kit, tmp_path, stopping_after(6, lambda: 1 / 0, evaluating=True)).train()
    assert outcome(kit, tmp_path)[2] == outcome(kit, unbroken)[2]
    assert trainer_for(kit, tmp_path).train(True) == []
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)


def test_a_bad_line_in_a_log_never_blocks(kit, tmp_path, unbroken, caplog):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoint-6")
    junk = b'\0\0\xff\n[1]\n{"step": "2"}\n'
    for log in tmp_path.glob("*.jsonl"):
        log.write_bytes(junk + log.read_bytes())
    trainer_for(kit, tmp_path).train(True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)
    assert (tmp_path / "metrics.jsonl.damaged").read_bytes() == junk
    assert "3 unreadable lines" in caplog.text


def die_in_the_second_save(folder):
    def save_file(tensors, path, write=checkpoints.save_file):
        write(tensors, path)
        if (folder / "checkpoint-2").exists():
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_file = save_file
    trainer_for(runpy.run_path(str(Path(__file__).with_name("conftest.py")))["KIT"], folder).train()


def test_a_run_killed_while_saving_resumes_from_the_checkpoint_before(kit, tmp_path, unbroken):
    killed = subprocess.run([sys.executable, __file__, str(tmp_path)], timeout=900)
    assert killed.returncode == -signal.SIGKILL
    assert saved(tmp_path) == ["checkpoint-2"]
    trainer_for(kit, tmp_path).train(resume_from_checkpoint=True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)
    assert not list(tmp_path.glob(".fp8lora-partial-*"))


def test_a_batch_in_use_for_several_steps_resumes_too(kit, tmp_path):
    trainer_for(kit, tmp_path / "whole", num_iterations=3).train()
    broken = trainer_for(kit, tmp_path / "broken", num_iterations=3, eval_steps=0)
    with pytest.raises(KeyboardInterrupt):
        during_update(broken, 2, lambda: send(signal.SIGINT)).train()
    assert saved(tmp_path / "broken") == ["checkpoint-3"]
    trainer_for(kit, tmp_path / "broken", num_iterations=3).train(True)
    assert outcome(kit, tmp_path / "broken")[2] == outcome(kit, tmp_path / "whole")[2]


def test_a_trainer_goes_on_once_its_own_config_is_extended(kit, tmp_path, caplog):
    kit.grpo(tmp_path / "whole", max_steps=3).train()
    trainer = kit.grpo(tmp_path / "parts", max_steps=1)
    trainer.train()
    trainer.args.max_steps = 2.4
    with pytest.raises(ValueError, match="max_steps must be a whole number"):
        trainer.train(True)
    trainer.args.max_steps = 3
    assert [line["step"] for line in trainer.train(resume_from_checkpoint=1)] == [2, 3]
    assert outcome(kit, tmp_path / "parts")[2] == outcome(kit, tmp_path / "whole")[2]
    assert kit.grpo(tmp_path / "parts", max_steps=3).train(True) == []
    assert caplog.text.count("max_steps changed") == 1


def test_a_tilde_is_the_home_folder(kit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    kit.grpo("~/first", max_steps=1).train("")
    trainer = kit.grpo("~/second")
    assert [line["step"] for line in trainer.train("~/first/checkpoint-1")] == [2]
    trainer.save_model("~/third")
    saved_to = {file.parent.name for file in home.glob("*/adapter_model.safetensors")}
    assert saved_to == {"first", "second", "third"} and not Path("~").exists()


def test_the_adapter_is_applied_once_when_the_model_already_has_it(kit, tmp_path, unbroken):
    trainer = trainer_for(kit, tmp_path)
    trainer.model.load_adapter(unbroken / "checkpoint-4", "default", is_trainable=True)
    trainer.train(unbroken / "checkpoint-4")
    assert outcome(kit, tmp_path)[2] == outcome(kit, unbroken)[2]


def test_checkpoints_are_pickle_free_adapters(kit, unbroken):
    assert sorted(p.name for p in unbroken.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    suffixes = {path.suffix for path in (unbroken / "checkpoint-6").iterdir()}
    assert suffixes <= {".json", ".safetensors", ".md", ".jinja", ""}
    stored = load_file(unbroken / "checkpoint-6" / "training_state.safetensors")
    for folder in (unbroken, unbroken / "checkpoint-6"):
        model = peft.PeftModel.from_pretrained(kit.base(), folder, is_trainable=True)
        for name, weight in kit.trainable(model).items():
            assert torch.equal(weight, stored[f"weight/{name}"])


@pytest.fixture(params=[1, 2])
def stored_format(request, tmp_path, monkeypatch):
    """Two runs of the release that wrote it, less their last checkpoints, plots and model cards."""
    for version in (1, request.param):  # Both began from the base and the rows beside the first.
        source = Path(__file__).with_name(f"version_{version}")
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # They were made on a CPU.
    return request.param


RELEASED_FLAGS = {
    "sft": "--per-device-train-batch-size 2",
    "grpo": "--reward-funcs reward.py:token_sum --beta 0.1 --num-generations 4 "
    "--max-completion-length 3 --no-use-vllm",
}


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_a_released_run_resumes_to_its_own_result(kit, stored_format, command, caplog):
    result = Path(command, "adapter_model.safetensors")
    expected = {name: weight.clone() for name, weight in load_file(result).items()}
    assert checkpoints.read_state(Path(command, "checkpoint-2")).format_version == stored_format
    if stored_format == 1:
        with pytest.warns(UserWarning, match="default scaling"):
            model = fp8lora.from_adapter(command)
    else:
        model = fp8lora.from_adapter(command, model="base")  # It has moved since.
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), expected)

    flags = "--model base --data rows.jsonl --lora-r 2 --lora-target-modules q_proj v_proj "
    flags += "--activations bf16 --learning-rate 0.01 --max-steps 4 --save-steps 2 --disable-tqdm"
    line = f"{command} {flags} {RELEASED_FLAGS[command]} --output-dir {command} --resume"
    result.unlink()
    caplog.clear()
    assert main(line.split()) == 0
    torch.testing.assert_close(load_file(result), expected, atol=1e-4, rtol=0)
    assert [line["step"] for line in kit.read_lines(Path(command, "metrics.jsonl"))] == [1, 2, 3, 4]
    assert not [record for record in caplog.records if record.name.startswith("fp8lora.training")]


def test_a_released_runs_built_in_reward_is_not_taken_for_another(caplog):
    stored = checkpoints.TrainingState(1, {}, {"reward_funcs": ["accuracy 955078bb"]})
    warn_of_changes(stored, {"reward_funcs": ["accuracy built-in"]})
    assert not caplog.records
    warn_of_changes(stored, {"reward_funcs": ["accuracy 00000000"]})
    assert "reward_funcs changed" in caplog.text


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
        ({"rows": ["other", "prompts"]}, True, "the rows differ"),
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


def zeroed(data):
    return data[:-2000] + bytes(2000)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("training_state.safetensors", lambda data: data[:-8]),
        ("training_state.safetensors", zeroed),
        ("adapter_model.safetensors", zeroed),
        ("training_state.json", lambda data: data[:40]),
        ("training_state.json", lambda data: data.replace(b'"step": 6', b'"step": 2')),
        ("training_state.json", None),
        ("SHA256SUMS", lambda data: b""),
    ],
)
def test_a_damaged_checkpoint_leads_to_the_one_before(
    kit, tmp_path, unbroken, name, damage, caplog
):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "checkpoint-6" / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(ValueError, match=rf"{name} is .* Resume from .*checkpoint-4"):
        trainer_for(kit, tmp_path).train(file.parent)
    resume = True if damage else tmp_path / "checkpoint-4"
    assert [line["step"] for line in trainer_for(kit, tmp_path).train(resume)] == [5, 6]
    assert (name in caplog.text) == (resume is True)
    assert outcome(kit, tmp_path) == outcome(kit, unbroken)
    assert len(list(tmp_path.glob("damaged-checkpoint-6*"))) == 1


def test_a_run_with_no_intact_checkpoint_is_left_alone(kit, tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("checkpoint-*/adapter_model.safetensors"):
        file.write_bytes(zeroed(file.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="No earlier one is intact"):
        trainer_for(kit, tmp_path).train(True)
    with pytest.raises(ValueError, match="does not match"):
        fp8lora.from_adapter(tmp_path / "checkpoint-6")
    assert contents(tmp_path) == before


def test_a_later_format_is_not_taken_for_damage(kit, tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "checkpoint-6/training_state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
    with pytest.raises(ValueError, match="Upgrade fp8lora"):
        trainer_for(kit, tmp_path).train(True)


def test_changed_settings_are_pointed_out(kit, tmp_path, unbroken, caplog):
    model = kit.policy(fp8="block", lora_dropout=0.05, lora_alpha=16)
    kit.grpo(tmp_path, model, **SETTINGS, temperature=0.5).train(unbroken)
    changed = [message.split()[2] for message in caplog.messages if "Resuming with" in message]
    assert changed == ["temperature", "block_size", "lora_alpha", "reward_funcs"]


def test_other_answers_are_refused_and_another_dtype_is_pointed_out(kit, tmp_path, caplog):
    def trainer(answer, dtype=torch.float32):
        rows = [{"prompt": "1 + 1?", "answer": answer}]
        return kit.grpo(tmp_path, kit.policy().to(dtype), rows=rows, max_steps=1)

    trainer("2").train()
    with pytest.raises(ValueError, match="the rows differ"):
        trainer("3").train(True)
    trainer("2", torch.bfloat16).train(True)
    assert "dtype changed from 'float32' to 'bfloat16'" in caplog.text


def test_a_template_that_prints_the_date_resumes_on_the_next_day(kit, tmp_path):
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%j') }}" + tokenizer.chat_template
    rows = [{"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]}]
    try:
        with pytest.MonkeyPatch.context() as patch:
            for steps, zone in ((1, "AAA+12"), (2, "BBB-12")):  # A day apart.
                patch.setenv("TZ", zone)
                time.tzset()
                config = SFTConfig(output_dir=tmp_path, max_steps=steps, disable_tqdm=True)
                history = SFTTrainer(kit.policy(), config, rows, None, tokenizer).train(True)
                assert [line["step"] for line in history] == [steps]
    finally:
        time.tzset()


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
    assert folders == [tmp_path / "outputs" / name for name in ("grpo", "grpo-2", "grpo-2")]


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

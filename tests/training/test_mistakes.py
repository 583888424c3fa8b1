"""Ordinary mistakes get one clear line, and settings mean what their users mean."""

import json
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
from tokenizers import Regex, decoders

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.sft import SFTConfig, SFTTrainer

ROWS = [{"text": "a b c d"}, {"text": "one two three"}]
ESCAPES = "\x1b]0;title\x07\x9b2J\N{RIGHT-TO-LEFT OVERRIDE}"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


@pytest.fixture
def sft(model_folder):
    fixed = ["--model", str(model_folder), "--data", "texts.jsonl", "--output-dir", "out"]
    return lambda *flags: main(["sft", *fixed, "--disable-tqdm", "--max-steps", "1", *flags])


@contextmanager
def room_for(size):
    """Larger files fail in the operating system's `write`, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["sft", "quantize", "export"])
def test_a_full_disk_gets_one_line(command, sft, model_folder, capsys):
    with room_for(50_000):
        status = sft() if command == "sft" else main([command, f"--model={model_folder}", "-oout"])
    assert status == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith(f"fp8lora {command}: error:") and "File too large" in line
    assert line.endswith("out'")
    assert not [*Path().rglob("*partial*"), *Path().rglob("*.safetensors")]


@pytest.mark.parametrize("command", ["quantize", "export"])
@pytest.mark.parametrize("contents", [[], ["lost+found"]], ids=["tmpfs", "ext4"])
def test_an_empty_mount_point_is_filled_and_not_replaced(command, contents, model_folder):
    for folder in ("", *contents):
        Path("mount", folder).mkdir()
    before = os.stat("mount")
    assert main([command, "--model", str(model_folder), "-o", "mount"]) == 0
    assert os.path.samestat(os.stat("mount"), before)
    assert fp8lora.from_pretrained("mount").config.vocab_size == 64
    assert not list(Path().rglob("*partial*"))


def test_an_interval_below_one_is_a_share_of_the_run(kit, sft):
    flags = "--max-steps 6 --save-steps 0.5 --eval-steps 0.25 --save-total-limit none"
    assert sft(*flags.split(), "--eval-data", "texts.jsonl", "--logging-steps", "0.5") == 0
    assert {path.name for path in Path("out").glob("checkpoint-*")} == {
        "checkpoint-3",
        "checkpoint-6",
    }
    lines = kit.read_lines(Path("out/metrics.jsonl"))
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 4, 6]
    with pytest.raises(ValueError, match="save_steps must be whole"):
        SFTConfig(save_steps=2.5)


def test_numbers_in_yaml_are_numbers_at_any_depth(sft):
    nested = "{a: 1e9, b: {c: [-2.5e3]}, d: '1e9', e: 010}"
    Path("run.yaml").write_text(f"max_tokens_per_pass: 1e3\nchat_template_kwargs: {nested}")
    assert sft("--config", "run.yaml") == 0
    settings = json.loads(Path("out/checkpoint-1/training_state.json").read_text())["settings"]
    assert settings["chat_template_kwargs"] == {"a": 1e9, "b": {"c": [-2500]}, "d": "1e9", "e": 10}
    assert settings["max_tokens_per_pass"] == 1000


def is_inert(text):
    return "title" in text and not set(text) & set(ESCAPES) - set("]0;title2J")


def test_escape_codes_in_names_and_keys_are_shown(sft, capsys, caplog):
    assert sft("--data", f"{ESCAPES}.jsonl") == 1
    assert is_inert(capsys.readouterr().err)
    Path("run.yaml").write_text(f"{json.dumps(ESCAPES)}: 1")
    assert sft("--config", "run.yaml") == 1
    assert is_inert(capsys.readouterr().err)
    with pytest.raises(SystemExit):
        sft(f"--{ESCAPES}")
    assert is_inert(capsys.readouterr().err)
    Path("texts.jsonl").rename(f"{ESCAPES}.jsonl")
    assert sft("--data", f"{ESCAPES}.jsonl", "--max-length", "4", "--output-dir", ESCAPES) == 0
    assert is_inert(capsys.readouterr().out) and is_inert("".join(caplog.messages))


def test_escape_codes_in_a_completion_are_stored_inert(kit):
    trainer = kit.grpo("out", max_steps=1, scripted=True)
    everything = decoders.Replace(Regex(r"(?m)[\s\S]+"), ESCAPES)
    trainer.processing_class.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.Fuse(), everything]
    )
    trainer.train()
    assert is_inert(Path("out/completions.jsonl").read_text())
    assert kit.read_lines(Path("out/completions.jsonl"))[0]["completion"] == ESCAPES


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_4", "olora"])
def test_an_initialization_that_rewrites_the_base_is_refused_by_name(kit, method):
    base = fp8lora.quantize_model(kit.base(), skip=["q_proj"])
    with pytest.raises(ValueError, match=f"init_lora_weights='{method}'"):
        kit.policy(base, init_lora_weights=method)
    # The refusal left the model as it was, and a layer that is not FP8 can be decomposed.
    assert kit.trainable(kit.policy(base, init_lora_weights=method, target_modules=["q_proj"]))


def test_modules_to_save_must_be_kept_out_of_fp8(kit):
    with pytest.raises(ValueError, match="modules_to_save names 'mlp'"):
        kit.policy(fp8="row", modules_to_save=["mlp"])
    name = "down_proj"
    lora = {"target_modules": ["q_proj"], "modules_to_save": [name]}
    config = SFTConfig(output_dir="out", max_steps=1, disable_tqdm=True)
    with pytest.raises(ValueError, match=rf"modules_to_save .* skip=\['{name}'\]"):
        kit.policy(fp8="row", **lora)
    stock = peft.get_peft_model(fp8lora.quantize_model(kit.base()), peft.LoraConfig(**lora))
    with pytest.raises(ValueError, match=rf"{name}\.modules_to_save.* frozen in FP8"):
        SFTTrainer(stock, config, ROWS, None, kit.tokenizer())

    model = kit.policy(fp8lora.quantize_model(kit.base(), skip=[name]), **lora)
    before = kit.trainable(model)
    SFTTrainer(model, config, ROWS, None, kit.tokenizer()).train()
    assert not any(torch.equal(w, before[key]) for key, w in kit.trainable(model).items())

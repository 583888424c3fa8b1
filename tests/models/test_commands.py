"""The commands on multimodal checkpoints."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.sft import SFTConfig, SFTTrainer

ROWS = [{"text": "a b c d"}, {"text": "one two three"}]
SMALL = {
    "sft": "--data texts.jsonl --per-device-train-batch-size 2",
    "grpo": "--data prompts.jsonl --reward-funcs mine.py:first --num-generations 4 "
    "--max-completion-length 3 --no-use-vllm",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("prompts.jsonl").write_text('{"prompt": "what is 1 + 1?"}\n')
    Path("mine.py").write_text(
        "def first(completion_ids, **k):\n    return [ids[0] for ids in completion_ids]\n"
    )


def run(command, folder, flags):
    return main([command, "--model", str(folder), *SMALL[command].split(), *flags.split()])


def adapter(folder):
    return load_file(Path(folder, "adapter_model.safetensors"))


@pytest.mark.parametrize("command", SMALL)
@pytest.mark.parametrize(
    "kind", ["gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_vl"]
)
def test_a_new_run_adapts_only_the_text_model(kind, command, checkpoint, stock, logits, error):
    flags = "--output-dir out --max-steps 1 --learning-rate 0.01 --load-in-fp8 off --dtype float32"
    assert run(command, checkpoint(kind), flags) == 0
    assert all(re.search(r"model\.layers\.\d|per_layer_model", key) for key in adapter("out"))
    base = stock(checkpoint(kind))
    before, after = logits(base), logits(peft.PeftModel.from_pretrained(base, "out"))
    assert error(after, before) > 0.05
    assert error(logits(fp8lora.from_adapter("out", device_map="cpu")), after) < 1e-4


@pytest.mark.parametrize("command", SMALL)
def test_gemma_4_trains_beside_its_audio_tower(command, checkpoint):
    names = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
    flags = f"--output-dir out --max-steps 1 --lora-target-modules {names}"
    assert run(command, checkpoint("gemma4", has_audio=True), flags) == 0
    ups = [tensor for key, tensor in adapter("out").items() if ".lora_B." in key]
    assert len(ups) == 14 and all(up.any() for up in ups)


def test_named_layers_are_the_text_models_too(checkpoint):
    assert (
        run(
            "sft",
            checkpoint("gemma3"),
            "--output-dir out --max-steps 1 --lora-target-modules q_proj",
        )
        == 0
    )
    assert [".language_model." in key for key in adapter("out")] == [True] * 4


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_run_resumes_to_an_unbroken_runs_bytes(kind, checkpoint):
    flags = "--max-steps 2 --save-steps 1"
    assert run("sft", checkpoint(kind), f"{flags} --output-dir whole") == 0
    assert (
        run("sft", checkpoint(kind), f"{flags} --output-dir branch --resume whole/checkpoint-1")
        == 0
    )
    torch.testing.assert_close(adapter("branch"), adapter("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags", ["--resume", "--output-dir branch --resume outputs/sft/checkpoint-1"]
)
def test_a_run_that_adapted_the_towers_resumes(flags, checkpoint):
    """Its checkpoints hold their adapters, which no text has trained."""
    folder = checkpoint("gemma3")
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    config = SFTConfig(max_steps=2, save_steps=1, per_device_train_batch_size=2)
    base = fp8lora.from_pretrained(
        folder, dtype="bfloat16" if torch.cuda.is_available() else "float32"
    )
    SFTTrainer(peft.get_peft_model(base, lora), config, ROWS).train()
    started = adapter("outputs/sft/checkpoint-1")
    state = load_file("outputs/sft/checkpoint-1/training_state.safetensors")
    assert any("vision_tower" in key for key in state)
    Path("outputs/sft/checkpoint-2/adapter_model.safetensors").write_bytes(b"cut off")

    assert run("sft", folder, f"--max-steps 3 {flags}") == 0
    assert adapter("branch" if "branch" in flags else "outputs/sft").keys() == started.keys()


def test_a_row_with_an_image_is_refused(checkpoint, capsys):
    content = [{"type": "image", "image": "wall.png"}, {"type": "text", "text": "what is it?"}]
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "a wall"}]
    Path("texts.jsonl").write_text(json.dumps({"messages": turns}))
    folder = shutil.copytree(checkpoint("gemma3"), "model")
    Path(folder, "chat_template.jinja").write_text("{% for m in messages %}{{ m }}{% endfor %}")
    assert run("sft", folder, "--output-dir out") == 1
    message = capsys.readouterr().err
    assert "texts.jsonl" in message and "'image'" in message


def test_quantize_says_when_it_leaves_most_as_it_was(checkpoint):
    with pytest.warns(UserWarning, match=r"only \d+% of the parameters .* towers"):
        folder = checkpoint("gemma3", vocab_size=4096)
        assert main(["quantize", "--model", str(folder), "-o", "out"]) == 0

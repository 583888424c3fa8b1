"""`--expert-rank`, through the command."""

import json
import logging
from pathlib import Path

import peft
import pytest
from safetensors.torch import load_file

import fp8lora
from fp8lora.commands.cli import main

ROWS = [{"text": "a b c d"}, {"text": "one two three"}]


@pytest.fixture
def sft(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = "--data rows.jsonl --output-dir out --learning-rate 0.01 --lora-r 4 --lora-alpha 8"
    return lambda kind, more: main(
        ["sft", "--model", str(checkpoint(kind)), *f"{flags} {more}".split()]
    )


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_expert_rank(sft, kind, checkpoint, stock, caplog):
    with caplog.at_level(logging.WARNING):
        assert sft(kind, "--expert-rank 2 --max-steps 1") == 0
    count = sum(t.numel() for t in load_file("out/checkpoint-1/adapter_model.safetensors").values())
    count //= 2 if kind == "qwen3_5_moe" else 1  # It is saved under both of its classes' names.
    assert f"The adapter has {count:,} parameters" in caplog.text
    assert sft(kind, "--expert-rank 2 --max-steps 2 --resume") == 0
    for model in (
        fp8lora.from_adapter("out", device_map="cpu"),
        peft.PeftModel.from_pretrained(stock(checkpoint(kind)), "out"),
    ):
        layers = [m for m in model.modules() if getattr(m, "parameter_name", "").endswith("_proj")]
        assert [(m.r["default"], m.scaling["default"]) for m in layers] == [(2, 2.0)] * 4
        assert all(layer.lora_B["default"].weight.any() for layer in layers)


def test_expert_rank_0_leaves_the_experts_out(sft):
    assert sft("qwen3_moe", "--expert-rank 0 --lora-dropout 0.1 --max-steps 1") == 0
    assert all(".self_attn." in name for name in load_file("out/adapter_model.safetensors"))


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [("llama", "", "has no gated experts"), ("granitemoe", "--lora-dropout 0.1", "no dropout")],
)
def test_expert_rank_is_refused(sft, kind, flags, message, capsys):
    assert sft(kind, f"--expert-rank 2 {flags}") != 0
    assert message in capsys.readouterr().err

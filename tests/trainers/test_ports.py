"""The port from TRL. Unsloth's needs vLLM, and runs with its tests."""

import runpy
from pathlib import Path

import pytest
import transformers

import fp8lora

pytest.importorskip("trl")
PORTS = runpy.run_path(str(Path(__file__).with_name("ports.py")))


def test_the_page_counts_its_lines_rightly():
    assert PORTS["changed_lines"](PORTS["TRL"]) == (1, 2)
    assert PORTS["changed_lines"](PORTS["UNSLOTH"]) == (8, 7)


def test_trls_script(tmp_path, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    base = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads))
    trainer = PORTS["run"](PORTS["TRL"], base, tmp_path, monkeypatch)["trainer"]
    assert trainer.state.global_step == 6 and trainer.state.best_metric < 0
    folders = "outputs/tldr-final", trainer.state.best_model_checkpoint
    assert len({Path(f, "adapter_model.safetensors").read_bytes() for f in folders}) == 1
    assert fp8lora.explain(fp8lora.from_adapter("outputs/tldr-final")).fp8_share > 0.5

"""`fp8lora doctor` on a run's flags, and the refusal of a run that cannot fit."""

import gc
import inspect
import json
import re

import peft
import pytest
import torch
from shapes import MODELS
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.commands import doctor
from fp8lora.commands.cli import main
from fp8lora.grpo import GRPOTrainer
from fp8lora.memory import resident
from fp8lora.memory.forecast import forecast
from fp8lora.memory.outline import outline
from fp8lora.sft import SFTConfig, SFTTrainer

LORA = peft.LoraConfig(r=16, target_modules="all-linear")
ROWS = [{"prompt": [1, 2], "completion": [3, 4]}] * 8
UNITS = {"MiB": 2**20, "GiB": 2**30}


def reward(completion_ids, **unused):
    return [float(sum(ids)) for ids in completion_ids]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A folder with no weights: Qwen3-32B's config, with four of its layers."""
    folder = tmp_path_factory.mktemp("wide")
    MODELS["qwen3-32b"]._replace(layers=4).config().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    AutoModelForCausalLM.from_config(MODELS["tiny"].config()).save_pretrained(folder)
    return folder


@pytest.fixture
def ask(wide, capsys, monkeypatch):
    monkeypatch.setattr(doctor.self_check, "errors", lambda device: [])

    def run(flags, model=("--model", wide)):
        status = main(["doctor", *map(str, model), *flags.split()])
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def sizes(report):
    lines = re.findall(r"^  (\w+) +([\d.]+) ([MG]iB)", report, re.MULTILINE)
    return {name: float(number) * UNITS[unit] for name, number, unit in lines}


def test_the_flags_choose_the_trainer(ask):
    def trainers(flags):
        return re.findall(r"^fp8lora (grpo|sft) on", ask(flags), re.MULTILINE)

    assert trainers("--lora-r 8 --data absent.jsonl") == ["grpo", "sft"]
    assert trainers("--beta 0.1") == ["grpo"] and trainers("--max-length 64") == ["sft"]
    assert "--beta is grpo's, and --fsdp is sft's" in ask("--beta 0.1 --fsdp")


@pytest.mark.parametrize(
    ("flags", "part", "ratio"),
    [
        ("--lora-r 32", "optimizer", 2),
        ("--beta 0.1", "optimizer", 1.5),
        ("--kv-cache fp8", "cache", (256 + 8) / 512),
        ("--per-device-train-batch-size 32", "cache", 4),
        ("--speculation off", "cache", 4 / 5),
        ("--tensor-parallel-size 2", "cache", 0.5 * 4 / 5),  # with no drafter
        ("--tensor-parallel-size 2", "optimizer", 1),
    ],
)
def test_a_flag_changes_its_part(ask, flags, part, ratio):
    before, after = (sizes(ask(f"--num-generations 8 {own}")) for own in ("", flags))
    assert after[part] / before[part] == pytest.approx(ratio, rel=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory 24 --full-finetuning",
        "--gpu-memory 8 --max-length 4096 --gradient-checkpointing false",
        "--gpu-memory 8 --max-completion-length 16384 --lora-r 256",
        "--gpu-memory 16 --max-completion-length 8192 --vllm-gpu-memory-utilization 0.001",
    ],
)
def test_what_it_advises_fits(ask, flags):
    report = ask(flags)
    offers = re.findall(r"^  (--.*): needs", report, re.MULTILINE)
    assert "It does not fit" in report and offers
    for offer in offers:
        assert "It fits." in ask(flags + " " + re.sub(r", on (\d+) GPUs", r" --gpus \1", offer))


def test_it_says_when_nothing_would_fit(ask):
    assert "No flags make it fit" in ask("--gpu-memory 1 --num-generations 8")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--tensor-parallel-size 3", "The sizes that do: 1, 2, 4, 8"),
        ("--tensor-parallel-size 2 --gpus 3", "does not divide --gpus 3"),
        ("--fsdp --gpus 1", "needs --gpus above 1"),
        ("--full-finetuning --lora-r 4", "lora_r is for a frozen base"),
        ("--gpu-memory 0", "must be above 0"),
    ],
)
def test_it_refuses_what_the_run_would(ask, flags, error):
    assert error in ask(flags)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"pad_token_id": 10**6}, "cannot build a causal language model from config.json"),
        ({"intermediate_size": -1}, "cannot build a causal language model from config.json"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"vocab_size": 0, "pad_token_id": 0}, "vocab_size is 0"),
        ({"num_key_value_heads": 0}, "cannot build a causal language model from config.json"),
        ({"num_attention_heads": 4, "num_key_value_heads": 8}, "(8) does not divide"),
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, "(3) does not divide"),
    ],
)
def test_a_config_that_builds_no_model(change, error, tiny, tmp_path, capsys):
    config = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert main(["doctor", "--device", "cpu", "--model", str(tmp_path)]) == 1
    assert error in capsys.readouterr().err


def test_an_adapter_brings_its_base_and_its_rank(ask, tiny, tmp_path):
    lora = peft.LoraConfig(r=256, target_modules="all-linear")
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(tiny), lora)
    model.save_pretrained(tmp_path)
    found = sizes(ask("--max-length 64", model=("--adapter", tmp_path)))["adapter"]
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert found == pytest.approx(trained, abs=0.05 * UNITS["MiB"])


def test_a_hopeless_run_is_refused_before_its_weights_are_looked_for(
    wide, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resident, "capacity", lambda device: 2**30)
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    for command in ("grpo", "sft --data rows.jsonl", "sft --data rows.jsonl --full-finetuning"):
        assert main([*command.split(), "--model", str(wide)]) == 1
        assert re.search(r"take at least [\d.]+ GiB .* has 1\.0 GiB", capsys.readouterr().err)
    with pytest.raises(ValueError, match="take at least"):
        SFTTrainer(wide, train_dataset=ROWS)
    with pytest.raises(ValueError, match="take at least"):
        GRPOTrainer(wide, reward, train_dataset=ROWS, peft_config=LORA)


def test_a_run_that_just_fits_is_not_refused(tiny, monkeypatch):
    def start(room):
        monkeypatch.setattr(resident, "capacity", lambda device: room)
        return SFTTrainer(tiny, train_dataset=ROWS)

    model = start(None).model
    needed = sum(w.nbytes + w.numel() * (12 if w.itemsize == 4 else 16) for w in model.parameters())
    start(needed)
    with pytest.raises(ValueError, match="take at least"):
        start(needed - 1)


@pytest.mark.parametrize("options", [{"num_hidden_layers": 2}, {"dtype": "auto"}, {"dtype": None}])
def test_nothing_is_refused_on_a_guess(tiny, monkeypatch, options):
    monkeypatch.setattr(resident, "capacity", lambda device: 1)
    trainer = SFTTrainer(tiny, SFTConfig(model_init_kwargs=options), ROWS, peft_config=LORA)
    assert isinstance(trainer.model, peft.PeftModel)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [True, False, "auto"])
@pytest.mark.parametrize(
    ("name", "length"), [("llama-3.2-1b", 2048), ("qwen3-8b", 16384), ("qwen3-30b-a3b", 4096)]
)
def test_the_forecast_is_near_the_measured_peak(name, length, checkpointing, tmp_path):
    """On four layers of each model."""
    config = MODELS[name]._replace(layers=4).config(max_position_embeddings=length)
    config.save_pretrained(tmp_path)
    args = SFTConfig(
        tmp_path / "run", max_steps=2, max_length=length, gradient_checkpointing=checkpointing
    )
    gc.collect()  # or an earlier test's model would be freed meanwhile
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = fp8lora.get_peft_model(fp8lora.quantize_model(base), LORA)
    ids = torch.randint(config.vocab_size, (8, length)).tolist()
    trainer = SFTTrainer(model, args, [{"prompt": row[:1], "completion": row[1:]} for row in ids])
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    sketch = outline(tmp_path, lambda base: LORA, dtype="bfloat16")
    peak = torch.cuda.max_memory_allocated() - before
    assert resident.floor(sketch, args, 1, model.device) < peak
    found = forecast(sketch, args, 1, resident.capacity(model.device))
    assert found.peak == pytest.approx(peak, rel=0.1)


def test_an_outline_has_the_defaults_of_from_pretrained():
    own, loading = (inspect.signature(f).parameters for f in (outline, fp8lora.from_pretrained))
    defaults = {name: p.default for name, p in own.items() if p.default is not p.empty}
    assert defaults and defaults == {name: loading[name].default for name in defaults}

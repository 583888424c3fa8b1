"""FSDP2 on three ranks that each load only their slice. This file is also their script."""

import json
import runpy
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

import fp8lora
from fp8lora.checkpoint import load
from fp8lora.commands.cli import main
from fp8lora.sft import SFTConfig, SFTTrainer

KIT = runpy.run_path(str(Path(__file__).parents[1] / "training/conftest.py"))["KIT"]
TEXTS = [{"text": "what is " + "7 + " * (n * n % 11) + f"{n}?"} for n in range(7)]
STATE = "checkpoint-2/training_state.safetensors"
# Slices are uneven and cut through blocks, and the last rank gets no expert.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
BLOCKS = {"load_in_fp8": "block", "block_size": (16, 32)}
EVEN = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 48}
CASES = {
    "rows": ("dense", {}),
    "tensor": ("dense", {"load_in_fp8": "tensor"}),
    "blocks": ("experts", BLOCKS),
    "stored": ("stored", {}),
    "full": ("dense", {"load_in_fp8": False}),
}


def options_for(device, **options):
    dtype = "bfloat16" if device == "cuda" else "float32"
    return {"activations": "bf16", "dtype": dtype, "device_map": device} | options


def sft(model, folder, ranks, lora=None, **settings):
    settings |= {"max_steps": 2, "per_device_train_batch_size": 6 // ranks, "fsdp": ranks > 1}
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "disable_tqdm": True}
    config = SFTConfig(output_dir=folder, **settings)
    return SFTTrainer(model, config, TEXTS, None, KIT.tokenizer(), peft_config=lora)


def train(folder, device, name, ranks):
    model, options = CASES[name]
    lora = peft.LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    arguments = folder / model, folder / f"{name}-{ranks}", ranks, None if name == "full" else lora
    sft(*arguments, model_init_kwargs=options_for(device, **options)).train()


def check_a_model_that_awaits_fsdp(folder, device):
    model = fp8lora.from_pretrained(folder / "experts", fsdp=True, **options_for(device, **BLOCKS))
    weights = [weight for weight in model.parameters() if isinstance(weight, fp8lora.FP8Tensor)]
    held = sum(weight.qdata.untyped_storage().nbytes() for weight in weights)
    assert held <= sum(weight.numel() for weight in weights) / 2
    with pytest.raises(ValueError, match="a rank has only its slice"):
        model(torch.tensor([[1, 2]], device=device))
    with pytest.raises(TypeError, match="model is sharded"):
        fp8lora.save_merged(model, folder / "merged")
    dora = {"use_dora": True, "target_modules": ["q_proj"]}
    model = fp8lora.from_pretrained(folder / "dense", fsdp=True, **options_for(device))
    with pytest.raises(ValueError, match="use_dora starts from whole weights"):
        peft.get_peft_model(model, peft.LoraConfig(**dora))
    options = {"model_init_kwargs": options_for(device)}  # A trainer loads those whole.
    sft(folder / "dense", folder / "dora", 3, peft.LoraConfig(**dora), **options).train()


def train_in_fp8(folder, device, gathers_fp8, name="even"):
    model = fp8lora.from_pretrained(folder / name, False, fsdp=True, **options_for(device))
    options = {"enable_fsdp_float8_all_gather": gathers_fp8, "emulate": device == "cpu"}
    fp8lora.apply_fp8_to_model(model.requires_grad_(), ["lm_head"], **options)
    trainer = sft(model, folder / f"gathers-fp8-{gathers_fp8}", 3)
    own = model.model.layers[0].mlp.up_proj.weight.to_local()
    assert hasattr(own, "fsdp_pre_all_gather") == gathers_fp8
    trainer.train()


def run_as_one_rank(folder, device):
    folder = Path(folder)
    for name in CASES:
        train(folder, device, name, 3)
    check_a_model_that_awaits_fsdp(folder, device)
    for gathers_fp8 in (False, True):
        train_in_fp8(folder, device, gathers_fp8)
    with pytest.raises(ValueError, match="3 ranks do not divide the 64 rows"):
        train_in_fp8(folder, device, True, "dense")
    for start in (f"--model={folder / 'dense'}", f"--adapter={folder / 'rows-3'}"):
        output = folder / start[2:].partition("=")[0]
        flags = [f"--data={folder / 'rows.jsonl'}", "--max-steps=1", f"--output-dir={output}"]
        with mock.patch.object(load, "load_slices", wraps=load.load_slices) as spy:
            assert main(["sft", start, "--fsdp", "--disable-tqdm", *flags]) == 0
        spy.assert_called_once()


@pytest.fixture(scope="module")
def folder(launch, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("slices")
    KIT.base(tie_word_embeddings=True).save_pretrained(folder / "dense")
    KIT.base(**EVEN).save_pretrained(folder / "even")
    KIT.tokenizer().save_pretrained(folder / "dense")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    KIT.base("qwen3_moe", **EXPERTS).save_pretrained(folder / "experts")
    paths = [f"--model={folder / 'experts'}", f"--output-dir={folder / 'stored'}"]
    assert main(["quantize", *paths, "--block-size", "16", "32"]) == 0
    launch(3, device, __file__, folder, device)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_match_one(folder, device, name):
    train(folder, device, name, 1)
    found, wanted = (load_file(folder / f"{name}-{ranks}" / STATE) for ranks in (3, 1))
    assert found.keys() == wanted.keys()
    for key, value in wanted.items():
        assert (found[key] - value).norm() <= (0.2 if device == "cuda" else 1e-3) * value.norm()


def test_gathering_trainable_weights_as_fp8_changes_no_loss(folder):
    runs = (folder / f"gathers-fp8-{gathers}/metrics.jsonl" for gathers in (True, False))
    found, wanted = ([step["loss"] for step in KIT.read_lines(run)] for run in runs)
    assert len(found) == 2 and found == pytest.approx(wanted, rel=1e-3)

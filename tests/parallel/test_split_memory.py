"""The sums of a rank's memory, against what two real ranks hold. This file is also their script."""

import os
import sys
from pathlib import Path

import peft
import pytest
from shapes import MODELS
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.memory.outline import outline
from fp8lora.memory.resident import floor, resident
from fp8lora.sft import SFTConfig, SFTTrainer

LORA = peft.LoraConfig(r=4, target_modules="all-linear")
EXPERTS = ("num_experts", 4), ("num_experts_per_tok", 2), ("moe_intermediate_size", 256)
SHAPES = {
    "dense": MODELS["tiny"]._replace(kv_heads=2, head_dim=128),
    "experts": MODELS["tiny"]._replace(family="Qwen3Moe", kv_heads=2, head_dim=128, others=EXPERTS),
}


def local_bytes(tensors):
    own = [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
    return sum(t.qdata.nbytes + t.scale.nbytes if hasattr(t, "qdata") else t.nbytes for t in own)


def check(folder, scaling, fsdp, ranks):
    options = {"load_in_fp8": scaling, "dtype": "bfloat16", "tensor_parallel_size": ranks}
    model = fp8lora.get_peft_model(fp8lora.from_pretrained(folder, **options), LORA)
    args, rows = SFTConfig(fsdp=fsdp), [{"prompt": [1], "completion": [2]}] * 16
    optimizer = SFTTrainer(model, args, rows)._optimizer
    optimizer.clip_gradients()
    optimizer.step()
    state = optimizer.adamw.state
    moments = [own[name] for own in state.values() for name in ("exp_avg", "exp_avg_sq")]
    held = local_bytes([*model.parameters(), *moments, *(weight.grad for weight in state)])
    sketch = outline(folder, lambda base: LORA, **options)
    assert floor(sketch, args, 2, model.device) <= held
    # FSDP repeats a block's scale for each of its rows.
    found = sum(resident(sketch, args, 2))
    assert found == pytest.approx(held, rel=0.04 if fsdp else 0), (folder, scaling, found, held)


def run_as_one_rank(root):
    for name in SHAPES:
        for scaling in ("row", "block", "tensor"):
            check(Path(root, name), scaling, fsdp=False, ranks=2)
            check(Path(root, name), scaling, fsdp=True, ranks=1)


def test_split_and_sharded_ranks_hold_what_is_forecast(launch, device, tmp_path, monkeypatch):
    for name, shape in SHAPES.items():
        AutoModelForCausalLM.from_config(shape.config()).save_pretrained(tmp_path / name)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    launch(2, device, __file__, tmp_path)

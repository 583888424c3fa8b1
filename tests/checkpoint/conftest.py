import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file


@pytest.fixture
def make_model():
    """A tiny random model. Its default sizes leave ragged blocks of 128 x 128."""

    def make(kind="llama", dtype=torch.bfloat16, **changes):
        sizes = {
            "vocab_size": 64,
            "hidden_size": 192,
            "intermediate_size": 320,
            "num_hidden_layers": 1,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "initializer_range": 0.05,
        }
        config = transformers.AutoConfig.for_model(kind, **sizes | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    return make


@pytest.fixture
def bf16_checkpoint(make_model, tmp_path):
    make_model().save_pretrained(tmp_path / "bf16")
    return tmp_path / "bf16"


@pytest.fixture
def edit():
    """Changes a checkpoint in place; a value of None removes the tensor or the field."""

    def apply(directory, tensors=(), **fields):
        file = directory / "model.safetensors"
        stored = {name: t.clone() for name, t in load_file(file).items()} | dict(tensors)
        save_file({name: t for name, t in stored.items() if t is not None}, file)
        config = json.loads((directory / "config.json").read_text()) | fields
        kept = {name: value for name, value in config.items() if value is not None}
        (directory / "config.json").write_text(json.dumps(kept))

    return apply


@pytest.fixture
def logits():
    ids = torch.arange(3, 27).view(2, 12)

    @torch.no_grad()
    def run(model):
        return model.eval()(input_ids=ids.to(model.device)).logits.float().cpu()

    return run


@pytest.fixture
def error():
    return lambda found, wanted: ((found - wanted).norm() / wanted.norm()).item()


@pytest.fixture
def lora_config():
    return lambda **changes: peft.LoraConfig(
        **{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
        | changes
    )

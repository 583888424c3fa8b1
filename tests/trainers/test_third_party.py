"""The examples in `examples/trainers`, run on the real libraries."""

import math
import re
import runpy
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from twins import calls

import fp8lora
from fp8lora.checkpoint import quantize_checkpoint
from fp8lora.ops.elementwise import stages

EXAMPLES = Path(__file__).parents[2] / "examples/trainers"
IDS = torch.arange(2, 14).view(2, 6)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A tiny random model with a tokenizer for sums, in `bf16` and in `fp8`."""
    root = tmp_path_factory.mktemp("checkpoints")
    words = ["<pad>", "<end>", "+", "=", *"0123456789", "?", "!"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(root / "bf16")
    config = transformers.Qwen3Config(
        vocab_size=len(words),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(root / "bf16")
    quantize_checkpoint(root / "bf16", root / "fp8")
    return root


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


def adapter(directory):
    return load_file(directory / "adapter_model.safetensors")


def lora_config():
    return peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)


def test_plain_peft_learns_and_continues(checkpoints, tmp_path, capsys):
    train = example("plain_peft")
    train(checkpoints / "bf16", tmp_path / "first", steps=5)
    train(checkpoints / "bf16", tmp_path / "second", tmp_path / "first", steps=2)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 7 and losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("name", ["transformers_trainer", "trl_sft", "trl_grpo"])
def test_trains_an_fp8_checkpoint_and_resumes(name, checkpoints, tmp_path):
    if name.startswith("trl"):
        pytest.importorskip("trl")
    train, base = example(name), str(checkpoints / "fp8")
    train(base, str(tmp_path / "whole"), steps=4)
    train(base, str(tmp_path / "resumed"), str(tmp_path / "whole/checkpoint-2"), steps=4)

    halfway, whole = adapter(tmp_path / "whole/checkpoint-2"), adapter(tmp_path / "whole")
    resumed = adapter(tmp_path / "resumed")
    assert len(whole) == 2 * 7 * 2
    for key, weight in whole.items():
        moved = (weight - halfway[key]).norm()
        assert moved > 0 and (resumed[key] - weight).norm() < 0.1 * moved, key
    bf16_base = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / "bf16")
    loaded = peft.PeftModel.from_pretrained(bf16_base, tmp_path / "whole", torch_device="cpu")
    torch.testing.assert_close(peft.get_peft_model_state_dict(loaded), whole)


def test_trl_may_add_the_adapter_itself(checkpoints, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    trainer = trl.SFTTrainer(
        fp8lora.from_pretrained(checkpoints / "fp8"),
        args=trl.SFTConfig(tmp_path, max_steps=2, learning_rate=1e-3, bf16=False),
        train_dataset=datasets.Dataset.from_dict({"text": ["1 + 2 = 3"] * 4}),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    assert fp8lora.explain(trainer.model).fused
    assert (
        calls(stages, "swiglu_backward", trainer.train)
        == 2 * trainer.model.config.num_hidden_layers
    )
    assert all(weight.any() for weight in adapter(tmp_path / "checkpoint-2").values())


def test_trl_dpo_precomputes_its_reference(checkpoints, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = {"prompt": ["1 + 2 ="] * 2, "chosen": [" 3"] * 2, "rejected": [" 4"] * 2}
    options = {"max_steps": 2, "learning_rate": 1e-3, "bf16": False, "logging_steps": 1}
    trainer = trl.DPOTrainer(
        fp8lora.from_pretrained(checkpoints / "fp8"),
        args=trl.DPOConfig(tmp_path, precompute_ref_log_probs=True, **options),
        train_dataset=datasets.Dataset.from_dict(pairs),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    first, second = (line["loss"] for line in trainer.state.log_history[:2])
    assert second < first == pytest.approx(math.log(2), abs=0.01)


def test_transformers_own_adapter_methods(checkpoints, tmp_path):
    model = fp8lora.from_pretrained(checkpoints / "fp8")
    model.add_adapter(lora_config())
    model.save_pretrained(tmp_path)
    again = fp8lora.from_pretrained(checkpoints / "fp8")
    again.load_adapter(str(tmp_path))
    ids = IDS.to(model.device)
    assert torch.equal(again.eval()(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize("wrap", [peft.get_peft_model, fp8lora.get_peft_model], ids=["peft", "own"])
def test_a_whole_model_compiles_as_one_graph(wrap, checkpoints, device):
    base = fp8lora.from_pretrained(checkpoints / "fp8", activations="bf16", device_map=device)
    model, ids = wrap(base, lora_config()).train(), IDS.to(device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def loss_and_gradient(candidate):
        loss = candidate(input_ids=ids, labels=ids, use_cache=False).loss
        return loss, torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable)])

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"  # inductor is slow to start on a CPU
    loss, gradient = loss_and_gradient(torch.compile(model, fullgraph=True, backend=backend))
    eager_loss, eager_gradient = loss_and_gradient(model)
    assert loss.item() == pytest.approx(eager_loss.item(), rel=0.01)
    assert torch.cosine_similarity(gradient, eager_gradient, dim=0) > 0.99

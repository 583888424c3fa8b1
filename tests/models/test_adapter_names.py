"""A Qwen3.5 adapter has the same effect on the text class and on the published one."""

import copy
import io
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp8lora
from fp8lora.checkpoint import CheckpointError, export_checkpoint
from fp8lora.sft import SFTConfig, SFTTrainer

pytestmark = [
    pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`"),
    pytest.mark.filterwarnings("ignore:Found unexpected adapter keys"),
    pytest.mark.filterwarnings("error:Found missing adapter keys"),
]


def settings(text):
    """Ways to choose layers, for a class that keeps its text model at `text`."""
    return {
        "all-linear": {},
        "names": {"target_modules": ["q_proj", "in_proj_a"], "use_dora": True},
        "regex": {"target_modules": rf"{text}\.layers\.0\.(mlp|feed_forward)\..*_proj|lm_head"},
        "excluded": {"target_modules": ["up_proj"], "exclude_modules": rf"{text}\.layers\.1.*"},
        "patterns": {
            "target_modules": ["up_proj"],
            "rank_pattern": {f"^{text}.layers.0.mlp.up_proj": 2},
            "alpha_pattern": {f"{text}.layers.1.mlp.up_proj": 40},
        },
        "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
        "saved": {"target_modules": ["q_proj"], "modules_to_save": [f"{text}.norm", "lm_head"]},
        "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [13, 14]},
    }


TEXT, PUBLISHED = settings("model"), settings("model.language_model")


@pytest.fixture
def folder(checkpoint):
    return checkpoint("qwen3_5")


def from_adapter(adapter):
    return fp8lora.from_adapter(adapter, load_in_fp8=False, dtype="float32", device_map="cpu")


def has_both_names(adapter):
    keys = load_file(adapter / "adapter_model.safetensors").keys()
    published = {key for key in keys if ".language_model." in key}
    return {key.replace(".language_model.", ".") for key in published} == keys - published


@pytest.mark.parametrize("case", TEXT)
def test_our_adapter_on_either_stock_class(case, folder, stock, ours, adapt, logits, tmp_path):
    model = adapt(ours(folder, False), fp8lora.get_peft_model, **TEXT[case])
    wanted = logits(model)
    model.save_pretrained(tmp_path)
    for loader in (None, AutoModelForCausalLM):
        theirs = peft.PeftModel.from_pretrained(stock(folder, loader), tmp_path)
        torch.testing.assert_close(logits(theirs), wanted)
    torch.testing.assert_close(logits(from_adapter(tmp_path)), wanted)
    assert torch.equal(logits(model), wanted)


@pytest.mark.filterwarnings("ignore:.*also adapts a part")
@pytest.mark.parametrize("case", TEXT)
@pytest.mark.parametrize("names", ["published", "text"])
def test_their_adapter_by_our_loader(names, case, folder, stock, adapt, logits, error, tmp_path):
    loader, cases = (None, PUBLISHED) if names == "published" else (AutoModelForCausalLM, TEXT)
    theirs = adapt(stock(folder, loader), **cases[case])
    theirs.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(from_adapter(tmp_path / "adapter")), logits(theirs))
    export_checkpoint(None, tmp_path / "adapter", tmp_path / "out", load_in_fp8=False)
    assert error(logits(stock(tmp_path / "out")), logits(theirs)) < 0.03


@pytest.mark.filterwarnings("ignore:.*also adapts a part")
@pytest.mark.parametrize("case", ["all-linear", "regex", "saved"])
@pytest.mark.parametrize(
    ("kind", "text"), [("mllama", "model.language_model"), ("llama4", "language_model.model")]
)
def test_other_text_classes(kind, text, case, checkpoint, stock, ours, adapt, logits, tmp_path):
    """Their towers have a `q_proj` too, to which stock PEFT gives an adapter that stays zero."""
    warnings.filterwarnings("ignore", r"Found missing adapter keys: \[('\S*vision_\S*'(, )?)+\]")
    folder = checkpoint(kind)
    model = adapt(ours(folder, False), fp8lora.get_peft_model, **TEXT[case])
    model.save_pretrained(tmp_path / "ours")
    for loader in (None, AutoModelForCausalLM):
        theirs = peft.PeftModel.from_pretrained(stock(folder, loader), tmp_path / "ours")
        torch.testing.assert_close(logits(theirs), logits(model))
    theirs = adapt(stock(folder), **settings(text)[case])
    theirs.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(logits(from_adapter(tmp_path / "theirs")), logits(theirs))


@pytest.mark.parametrize("made_on", [None, AutoModelForCausalLM], ids=["published", "text"])
@pytest.mark.parametrize("loaded_on", [None, AutoModelForCausalLM], ids=["published", "text"])
def test_their_adapter_by_pefts_loader(made_on, loaded_on, folder, stock, adapt, logits, tmp_path):
    def base(loader):
        return fp8lora.quantize_model(stock(folder, loader), activations="bf16")

    layers = {"target_modules": ["q_proj", "in_proj_z"], "modules_to_save": ["input_layernorm"]}
    theirs = adapt(base(made_on), **layers)
    theirs.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(base(loaded_on), tmp_path)
    torch.testing.assert_close(logits(model), logits(theirs))


def test_their_adapter_by_load_adapter(folder, stock, ours, adapt, logits, tmp_path):
    theirs = adapt(stock(folder), target_modules=["up_proj"], modules_to_save=["input_layernorm"])
    theirs.save_pretrained(tmp_path)
    model = adapt(ours(folder, False), fp8lora.get_peft_model)
    model.load_adapter(tmp_path, "theirs")
    model.set_adapter("theirs")
    torch.testing.assert_close(logits(model), logits(theirs))


def test_our_adapter_by_transformers_loader(folder, stock, ours, adapt, logits, tmp_path):
    model = adapt(ours(folder, False), fp8lora.get_peft_model)
    model.save_pretrained(tmp_path)
    for base in (stock(folder), stock(folder, AutoModelForCausalLM), ours(folder, False)):
        base.load_adapter(str(tmp_path))
        torch.testing.assert_close(logits(base), logits(model))


@pytest.mark.parametrize("case", ["all-linear", "regex"])
def test_pefts_adapter_on_our_base(case, folder, stock, ours, adapt, logits, tmp_path):
    """TRL adds a `peft_config` so."""
    model = adapt(ours(folder, False), **TEXT[case])
    model.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(stock(folder), tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model))


def test_transformers_adapter_on_our_base(folder, stock, ours, logits, tmp_path):
    model = ours(folder, False)
    model.add_adapter(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(stock(folder), tmp_path)
    torch.testing.assert_close(logits(theirs), logits(model))


def test_a_trained_tower_is_not_dropped_in_silence(folder, stock, adapt, tmp_path):
    adapt(stock(folder)).save_pretrained(tmp_path / "trained")
    with pytest.warns(UserWarning, match=r"also adapts a part .*visual"):
        from_adapter(tmp_path / "trained")
    untouched = peft.get_peft_model(stock(folder), peft.LoraConfig(target_modules="all-linear"))
    untouched.save_pretrained(tmp_path / "untouched")
    with warnings.catch_warnings(action="error", category=UserWarning):
        from_adapter(tmp_path / "untouched")


def test_an_adapter_for_other_layers_is_still_refused(checkpoint, folder, stock, adapt, tmp_path):
    adapt(stock(checkpoint("qwen3_vl")), target_modules=["o_proj"]).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="match no layer"):
        fp8lora.from_adapter(tmp_path, model=folder, load_in_fp8=False)


def test_copies_and_named_adapters_are_saved_alike(folder, ours, adapt, tmp_path):
    model = adapt(ours(folder), fp8lora.get_peft_model)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    assert not any("language_model" in key for key in model.state_dict())
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    twins = {"copied": copy.deepcopy(model), "loaded": torch.load(buffer, weights_only=False)}
    for name, twin in twins.items():
        twin.save_pretrained(tmp_path / name)
        for adapter in (tmp_path / name, tmp_path / name / "second"):
            assert has_both_names(adapter)


def test_a_trainer_renames_an_adapter_that_peft_added(folder, ours, adapt, tmp_path):
    config = SFTConfig(output_dir=tmp_path, max_steps=1, disable_tqdm=True)
    SFTTrainer(adapt(ours(folder)), config, [{"text": "a b c"}]).train()
    assert has_both_names(tmp_path)


def test_resized_embeddings_get_both_names(folder, ours, adapt, tmp_path):
    base = ours(folder)
    base.resize_token_embeddings(72, mean_resizing=False)
    config = SFTConfig(output_dir=tmp_path, max_steps=1, disable_tqdm=True)
    SFTTrainer(adapt(base), config, [{"text": "a b c"}]).train()
    stored = load_file(tmp_path / "adapter_model.safetensors")
    assert len(stored["base_model.model.model.language_model.embed_tokens.weight"]) == 72
    assert fp8lora.from_adapter(tmp_path).config.vocab_size == 72

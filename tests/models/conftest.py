"""Tiny random checkpoints of each family, stored as their published class stores them."""

import functools
import importlib.util
import inspect
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import fp8lora

TOKENIZER = Path(__file__).parents[1] / "training/version_1/base"

# Blocks of 128 x 128 divide every projection, as they do in the real models.
TEXT = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    **{f"linear_{side}_head_dim": 32 for side in ("key", "value")},
}
GEMMA4_UNIFIED = WINDOW | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
GEMMA4 = GEMMA4_UNIFIED | {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32}
# Its queries grow with their position, here from the fourth token on.
MINISTRAL = {
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 64.0,
        "original_max_position_embeddings": 4,
        "llama_4_scaling_beta": 0.5,
    },
}
ROUTED = {"num_experts_per_tok": 2}
QWEN_EXPERTS = ROUTED | {"num_experts": 4, "moe_intermediate_size": 128}
QWEN3_5_MOE = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
# Its indexer sees all of a sequence of up to 5 tokens.
QWEN4 = DELTA_NET | {"hc_lowrank": 32, "indexer_n_heads": 16, "indexer_head_dim": 64}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_budget": 4, "indexer_compress_ratio": 2}
QWEN4_MOE = QWEN3_5_MOE | QWEN4
QWEN4_MOE |= {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "split_ngram_parts": 4}
GRANITE = {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
TEXT_CHANGES = {
    "gemma3_text": WINDOW,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "granite": GRANITE,
    "granitemoe": GRANITE | ROUTED | {"num_local_experts": 4},
    "ministral3": MINISTRAL,
    "mistral": {"sliding_window": None},
    "mixtral": ROUTED | {"num_local_experts": 3},
    "olmo3": WINDOW,
    "phi3": {"sliding_window": 4, "partial_rotary_factor": 0.75},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": DELTA_NET,
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": QWEN3_5_MOE,
    "qwen4_exp_text": QWEN4_MOE,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_text": QWEN4,
}


def mrope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2}
LAYERS = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
BLOCKS = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
EMBEDDER = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32}
AUDIO = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 32,
}
EXPERTS = {"num_local_experts": 2, "intermediate_size_mlp": 256, "moe_layers": []}
MLLAMA_TOWER = TOWER | {"num_hidden_layers": 1, "num_global_layers": 1, "attention_heads": 2}
MLLAMA_TOWER |= {"image_size": 8, "vision_output_dim": 64, "intermediate_layers_indices": [0]}
MULTIMODAL = {
    "gemma3": (WINDOW, LAYERS | {"image_size": 8}),
    "gemma4": (GEMMA4, LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "gemma4_unified": (GEMMA4_UNIFIED, EMBEDDER),
    "inkling_mm_model": ({}, LAYERS | {"patch_size": 4, "num_hidden_layers": 2}),
    "llama4": (EXPERTS, LAYERS | {"image_size": 8, "projector_input_dim": 32}),
    "mistral3": (MINISTRAL | {"model_type": "ministral3"}, LAYERS | {"image_size": 8}),
    "mllama": ({"cross_attention_layers": [1]}, MLLAMA_TOWER),
    "qwen2_5_vl": (mrope(8, 12, 12), BLOCKS),
    "qwen3_5": (DELTA_NET, BLOCKS | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (QWEN3_5_MOE, BLOCKS | {"num_position_embeddings": 16}),
    "qwen3_vl_moe": (
        mrope(12, 10, 10) | QWEN_EXPERTS | {"moe_intermediate_size": 256},
        BLOCKS | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_vl": (mrope(12, 10, 10), BLOCKS | {"deepstack_visual_indexes": [0]}),
    "qwen4": (QWEN4, BLOCKS | {"num_position_embeddings": 16}),
    "qwen4_exp": (QWEN4_MOE, BLOCKS | {"num_position_embeddings": 16}),
    "qwen4_moe": (QWEN4_MOE, BLOCKS | {"num_position_embeddings": 16}),
}


def build(kind, **changes):
    changes = {name: list(v) if isinstance(v, tuple) else v for name, v in changes.items()}
    if kind not in MULTIMODAL:
        settings = TEXT | TEXT_CHANGES.get(kind, {}) | changes
        return AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    text, vision = MULTIMODAL[kind]
    if kind == "llama4":
        vision = vision | {"projector_output_dim": 32, "vision_output_dim": 32}
    tied = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
    others = {"audio_config": dict(AUDIO)} if changes.pop("has_audio", False) else {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=TEXT | text | changes, vision_config=dict(vision), **tied, **others
    )
    return AutoModelForImageTextToText.from_config(config)


@pytest.fixture(autouse=True)
def delta_nets_that_run_on_a_cpu(monkeypatch):
    """Where these packages are installed, transformers 5.17 gives their kernels CPU tensors too."""
    kernels = {
        "fla": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
        "causal_conv1d": ("causal_conv1d_fn", "causal_conv1d_update"),
    }
    names = [
        name for package in filter(importlib.util.find_spec, kernels) for name in kernels[package]
    ]

    def by_device(kernel):
        @functools.wraps(kernel)
        def run(x, *args, **kwargs):
            return (kernel if x.is_cuda else inspect.unwrap(kernel))(x, *args, **kwargs)

        return run

    for name in names:
        for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
            modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            monkeypatch.setattr(modeling, name, by_device(getattr(modeling, name)))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a bf16 checkpoint. Tests share it, so change only a copy."""

    @functools.cache
    def make(kind, **changes):
        if kind not in transformers.CONFIG_MAPPING:
            pytest.skip(f"{kind} needs a newer transformers")
        folder = tmp_path_factory.mktemp(kind)
        # Or a test's random numbers would depend on whether it was the first to ask.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            build(kind, **changes).bfloat16().save_pretrained(folder)
        for file in TOKENIZER.glob("tokenizer*"):
            shutil.copy(file, folder)
        (folder / "preprocessor_config.json").write_text("{}")
        return folder

    return make


@pytest.fixture(scope="session")
def stock():
    """Loads a folder's published class, or another, and insists that every tensor was there."""

    def load(folder, loader=None, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(folder)
        method = getattr(config, "quantization_config", {}).get("quant_method")
        if method == "fp8" and torch.cuda.is_available():
            pytest.skip("on a GPU, transformers downloads its FP8 kernels")
        loader = loader or getattr(transformers, config.architectures[0])
        model, info = loader.from_pretrained(
            folder, dtype=dtype, use_kernels=False, output_loading_info=True
        )
        assert not info["missing_keys"] and not info["mismatched_keys"]
        # transformers 5.17 expands FP8 blocks to bf16, whatever the dtype.
        return model.to(dtype) if method == "fp8" else model

    return load


@pytest.fixture(scope="session")
def ours():
    """Weight-only and in fp32, so that it differs from stock by its rounded weights alone."""
    return functools.partial(
        fp8lora.from_pretrained, activations="bf16", dtype="float32", device_map="cpu"
    )


@pytest.fixture(scope="session")
def adapt():
    """Adds an adapter that changes the logits."""

    def add(model, wrap=peft.get_peft_model, **changes):
        settings = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | changes
        model = wrap(model, peft.LoraConfig(**settings))
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.05 * torch.randn_like(weight)
        return model

    return add


@pytest.fixture(scope="session")
def logits():
    @torch.no_grad()
    def run(model):
        return model.eval()(input_ids=torch.arange(12, 36).view(2, 12)).logits.float()

    return run


@pytest.fixture(scope="session")
def error():
    return lambda found, wanted: ((found - wanted).norm() / wanted.norm()).item()

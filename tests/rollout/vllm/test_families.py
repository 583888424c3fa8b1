"""Every family samples its trainer's policy on the trainer's weights, and so do undeclared ones."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.grpo.sampler import start_rollout
from fp8lora.models import FAMILIES
from fp8lora.ops.attention import paged
from fp8lora.rollout import Sampling
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.rollout.vllm import CannotServe, VLLMRollout
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.rollout.vllm.mirror.decoder import MirroredWeights

TEXT = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 8, "layer_types": [SLIDING, FULL]}
GEMMA3 = WINDOW | {"query_pre_attn_scalar": 64}
# Its scores are not scaled down, and its full layers have other heads than its sliding ones.
GEMMA4_UNIFIED = WINDOW | {
    "global_head_dim": 128,
    "final_logit_softcapping": 2.0,
    "attention_k_eq_v": True,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
}
GEMMA4 = {
    "sliding_window": 8,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 300,
    "hidden_size_per_layer_input": 16,
}
DELTA_NET = {
    "layer_types": ["linear_attention", FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
}
SHORT_CONV = {
    "layer_types": ["conv", FULL],
    "block_dim": 128,
    "conv_dim": 128,
    "block_auto_adjust_ff_dim": False,
}


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | settings}


YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 8}
MINISTRAL = rope(**YARN, llama_4_scaling_beta=0.5, mscale=1.0, mscale_all_dim=1.0)
LONG_ROPE = rope(rope_type="longrope", short_factor=[1.0] * 32, long_factor=[8.0] * 32)
QWEN3_5 = DELTA_NET | rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2])
# With fewer, rounding would now and then send a token to another expert than the trainer's.
ALL_ROUTED = {"num_experts_per_tok": 3}
EXPERTS = ALL_ROUTED | {"num_experts": 3, "moe_intermediate_size": 128}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 3}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 128}
# Its values are narrower than its keys.
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "num_key_value_heads": 2, "v_head_dim": 32}
LATENT |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "head_dim": 16}
DEEPSEEK = LATENT | ALL_ROUTED | {"n_routed_experts": 3, "moe_intermediate_size": 128}
DEEPSEEK |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
ERNIE = {"moe_num_experts": 3, "moe_k": 3, "moe_intermediate_size": 128}

TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2}
LAYERS = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
BLOCKS = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}
EMBEDDER = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32}

# By name: the model type, its text model's settings, and its vision tower's.
CASES = {
    "gemma": ("gemma", {}, None),
    "gemma3": ("gemma3", GEMMA3, LAYERS),
    "gemma3_text": ("gemma3_text", GEMMA3, None),
    "gemma4": ("gemma4", GEMMA4, LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "gemma4_text": (
        "gemma4_text",
        GEMMA4 | GEMMA4_UNIFIED | {"layer_types": [SLIDING, FULL] * 2},
        None,
    ),
    "gemma4_text-experts": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS, None),
    "gemma4_unified": ("gemma4_unified", GEMMA4_UNIFIED, EMBEDDER),
    "granite": (
        "granite",
        {"logits_scaling": 0.7, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
        None,
    ),
    "granitemoe": (
        "granitemoe",
        ALL_ROUTED | {"num_local_experts": 3, "logits_scaling": 0.7, "residual_multiplier": 0.5},
        None,
    ),
    "ministral3": ("ministral3", MINISTRAL, None),
    "mistral3": ("mistral3", MINISTRAL | {"model_type": "ministral3"}, LAYERS),
    "olmo2": ("olmo2", {}, None),
    "olmo3": ("olmo3", WINDOW, None),
    "phi3": ("phi3", {"sliding_window": 8, "partial_rotary_factor": 0.75}, None),
    "phi3-longrope": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 128}, None),
    "qwen2_5_vl": ("qwen2_5_vl", rope(mrope_section=[8, 12, 12]), BLOCKS),
    "qwen3_5": ("qwen3_5", QWEN3_5, BLOCKS | {"num_position_embeddings": 16}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64},
        BLOCKS | {"num_position_embeddings": 16},
    ),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}, None),
    "qwen3_5-gates": ("qwen3_5_text", QWEN3_5 | {"layer_types": [FULL] * 2}, None),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, None),
    "qwen3_moe-window": (
        "qwen3_moe",
        EXPERTS | {"use_sliding_window": True, "sliding_window": 8},
        None,
    ),
    "qwen3_next": (
        "qwen3_next",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64, "mlp_only_layers": [1]},
        None,
    ),
    "qwen3_vl": (
        "qwen3_vl",
        rope(mrope_section=[12, 10, 10]),
        BLOCKS | {"deepstack_visual_indexes": [0]},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, None),
    "undeclared-cohere": ("cohere", {"logit_scale": 0.7}, None),
    "undeclared-mixtral": ("mixtral", ALL_ROUTED | {"num_local_experts": 3}, None),
    "undeclared-hybrid": ("lfm2", SHORT_CONV, None),
    "undeclared-gemma2": ("gemma2", GEMMA3 | {"final_logit_softcapping": 2.0}, None),
}

# These need our delta rule's kernels to run on the trainer's plans.
HYBRIDS = {"qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_next"}
# These have LongRoPE or no declaration.
OFF_PLANS = {"phi3-longrope"}
OFF_PLANS |= {case for case in CASES if case.startswith("undeclared")}
# On a GPU, with CUDA graphs.
COMPILED = {"gemma3", "gemma4", "qwen3_5", "qwen3_moe", "qwen3_moe-window", "qwen3_vl", "smollm3"}


def policy(lab, kind, text, vision=None, activations="bf16"):
    torch.manual_seed(0)
    if vision is None:
        config = transformers.AutoConfig.for_model(kind, **(TEXT | text))
    else:
        sections = {"text_config": TEXT | text, "vision_config": dict(vision)}
        config = transformers.AutoConfig.for_model(kind, **sections)
    loader = AutoModelForCausalLM if vision is None else AutoModelForImageTextToText
    base = loader.from_config(config, dtype=torch.bfloat16)
    for name, tensor in base.state_dict().items():
        if tensor.dim() == 1:  # norms that are all alike would hide a mix-up
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("q_norm.weight") and kind.startswith("gemma4"):
            tensor /= len(tensor) ** 0.5  # as trained ones do, or rounding decides the attention
    base = base.to(lab.device)
    return lab.policy(
        fp8lora.quantize_model(base, activations=activations) if activations else base
    )


def is_on_plans(rollout):
    [name] = rollout.llm.apply_model(lambda model: type(model).__name__)
    return name in ("PlannedModel", "HybridModel")


def definitions(model):
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    names = "__new__", "__init__", "__call__", "forward"
    found = {
        cls: (cls.__bases__, *map(vars(cls).get, names))
        for cls in classes
        if cls.__module__.startswith("transformers.")
    }
    return found, CONFIG_MAPPING[model.config.get_text_config().model_type]


def test_every_declared_family_is_here_or_in_another_file():
    configs = [CONFIG_MAPPING[kind] for kind, _, _ in CASES.values()]
    inner = [config.sub_configs.get("text_config", config) for config in configs]
    covered = {getattr(config, "model_type", None) for config in configs + inner}
    others = {kind for kind in FAMILIES if not kind.startswith("qwen4")}  # That is in gpu_runner.
    assert others - covered == {"llama", "mistral", "qwen2", "qwen3"}


@pytest.mark.parametrize("case", CASES)
def test_vllm_samples_the_trainers_policy_on_its_weights(lab, case):
    model = policy(lab, *CASES[case])
    before = definitions(model)
    is_compiled = lab.device == "cuda" and case in COMPILED
    rollout = lab.start(model, enforce_eager=not is_compiled)
    try:
        off_plans = OFF_PLANS if lab.device == "cuda" else OFF_PLANS | HYBRIDS
        assert is_on_plans(rollout) == (case not in off_plans)
        lab.assert_shares_weights(model, rollout)
        lab.assert_follows_updates(model, rollout)
    finally:
        rollout.close()
    assert definitions(model) == before


@pytest.mark.parametrize("case", ["gemma3_text", "gemma4_text", "qwen3_5-gates"])
def test_our_attention_reads_vllms_pages_as_it_frees_and_shares_them(lab, case, monkeypatch):
    """On a CPU too, where our reference then takes the place of the kernels."""
    model, prompt = policy(lab, *CASES[case]), lab.prompt(290)
    lab.update(model, seed=0)
    if lab.device == "cpu":
        with isolated(model.device):
            from fp8lora.rollout.vllm.planned import model as planned
        monkeypatch.setattr(planned, "has_own_attention", lambda *_: True)
    rollout = lab.start(model, max_num_batched_tokens=100, enforce_eager=True)
    try:
        completions = rollout.generate([prompt], 2, Sampling(12), seed=0)
        with mock.patch.object(paged, "attend", wraps=paged.attend) as attend:
            completions += rollout.generate([prompt], 1, Sampling(12), seed=1)  # from the cache
    finally:
        rollout.close()
    assert lab.gap(model, prompt, completions) < 0.05
    last_step = attend.call_args_list[-model.config.num_hidden_layers :]
    is_freed = [bool(call.args[1].step.page_table[0, 0] == 0) for call in last_step]  # to null
    assert is_freed == [kind == SLIDING for kind in model.config.layer_types]


@pytest.mark.parametrize("case", ["gemma4_text", "olmo3", "qwen3_5_text"])
def test_a_bf16_base_with_windows_or_delta_nets_is_served_off_plans(lab, case):
    model = policy(lab, *CASES[case], activations=None)
    rollout = lab.start(model, enforce_eager=True)
    try:
        assert not is_on_plans(rollout)
        lab.assert_follows_updates(model, rollout)
    finally:
        rollout.close()


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("deepseek_v3", DEEPSEEK),
        ("ernie4_5_moe", ERNIE),  # Its adapted router holds a module.
        ("hunyuan_v1_moe", {"num_experts": 3, "moe_topk": 3}),  # It asks a layer for its dtype.
    ],
    ids=["deepseek", "ernie", "hunyuan"],
)
def test_a_mixture_that_loads_its_routers_in_fp32(lab, kind, text, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(TEXT | text))
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    model = lab.policy(fp8lora.from_pretrained(tmp_path, activations="bf16", device_map=lab.device))
    rollout = lab.start(model, enforce_eager=True)
    try:
        lab.assert_follows_updates(model, rollout)
    finally:
        rollout.close()


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5"])
def test_the_cache_holds_all_sequences_in_less_than_full_attention_takes(lab, case):
    kind, text, vision = CASES[case]
    first, _ = text["layer_types"]
    layers = {"num_hidden_layers": 4, "layer_types": [first] * 3 + [FULL]}
    model = policy(lab, kind, text | layers | {"max_position_embeddings": 2**14}, vision)
    length, count = 2**14, 4
    options = {"max_num_batched_tokens": 256, "enforce_eager": True}
    rollout = VLLMRollout(model, max_model_len=length, max_num_seqs=count, **options)
    cache = rollout.llm.llm_engine.vllm_config.cache_config
    rollout.close()
    layer = count * length * 2 * TEXT["head_dim"] * torch.bfloat16.itemsize
    states = 2 if case == "qwen3_5" and cache.enable_prefix_caching else 1  # one to go on from
    assert layer < cache.kv_cache_memory_bytes < (1 + states / 2) * layer
    # vLLM's own figure gives every sequence a whole step's tokens in each window.
    assert cache.kv_cache_max_concurrency >= (count if case == "qwen3_5" else 0.9 * count)


@pytest.mark.parametrize("case", ["mistral3", "qwen3_5_text"])
def test_grpo_chooses_vllm_and_trains_on_its_policy(lab, case, tmp_path):
    model = policy(lab, *CASES[case])
    lab.update(model, seed=0)
    config = GRPOConfig(
        output_dir=tmp_path,
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        disable_tqdm=True,
        vllm_engine_kwargs={"enforce_eager": True},
    )

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer = GRPOTrainer(model, reward, config, [{"prompt": lab.prompt(n)} for n in (5, 12)])
    assert isinstance(trainer.rollout, VLLMRollout)
    history = trainer.train()
    trainer.close()
    assert len(history) == 2
    assert all(step["logprob_gap"] < 0.05 and step["grad_norm"] > 0 for step in history)


def unknown_to_vllm(lab):
    return policy(lab, "recurrent_gemma", {"lru_width": 128, "num_hidden_layers": 3})


def with_a_hook(lab):
    model = policy(lab, *CASES["smollm3"])
    model.get_decoder().norm.register_forward_hook(lambda module, inputs, output: -3 * output)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (unknown_to_vllm, "vLLM has no class of its own for this recurrent_gemma model"),
        (with_a_hook, "does not compute the trainer's policy"),
    ],
)
def test_what_vllm_cannot_serve_falls_back_unless_it_was_asked_for(lab, caplog, build, reason):
    model, options = build(lab), {"vllm_engine_kwargs": {"enforce_eager": True}}
    assert isinstance(start_rollout(model, GRPOConfig(**options), 32), TransformersRollout)
    assert reason in caplog.text
    with pytest.raises(CannotServe, match=reason):
        start_rollout(model, GRPOConfig(use_vllm=True, **options), 32)


def test_a_step_between_the_decoder_and_the_head_is_not_left_out(lab):
    """MiniCPM3 divides there, here by too little for the start-up check to notice."""
    model = policy(lab, "minicpm3", LATENT | {"dim_model_base": 112})
    with pytest.raises(CannotServe, match="before the head"):
        MirroredWeights(model, "bf16")


@pytest.mark.parametrize("format", ["bf16", pytest.param("fp8", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["gemma3", "phi3", "qwen3_5", "qwen3_5_moe", "qwen3_vl"])
def test_stock_vllm_serves_an_export_with_towers_or_joined_layers(lab, case, format, tmp_path):
    """It comes last, since vLLM's transformers backend changes the classes that it runs."""
    model, prompt = policy(lab, *CASES[case], activations=format), lab.prompt(11)
    lab.update(model, seed=0)
    fp8lora.save_merged(model, tmp_path / "merged", format)
    options = (
        {"language_model_only": True, "gdn_prefill_backend": "triton"} if CASES[case][2] else {}
    )
    completions = lab.sample_with_stock_vllm(tmp_path / "merged", prompt, **options)
    gap = lab.gap(model, prompt, completions)
    with model.disable_adapter():
        assert gap < lab.gap(model, prompt, completions) / 2


def test_an_indexer_past_its_budget_is_refused_on_vllms_own_attention(lab):
    if lab.device == "cuda":
        pytest.skip("ours reads the pages there")
    index = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    index |= {"indexer_budget": 32, "indexer_compress_ratio": 4, "hc_lowrank": 32}
    base = lab.base("qwen4_text", layer_types=["full_attention"] * 2, **index)
    model = lab.policy(fp8lora.quantize_model(base, activations="bf16"))
    with pytest.raises(CannotServe, match="outgrow its indexer's budget"):
        lab.start(model, max_model_len=36)
    rollout = lab.start(model, max_model_len=35)
    try:
        lab.assert_follows_updates(model, rollout)
    finally:
        rollout.close()

"""Stock vLLM, with none of our extensions, serves a multimodal checkpoint's adapter."""

from transformers import Mistral3Config, Mistral3ForConditionalGeneration

import fp8lora

TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 1, "head_dim": 64, "image_size": 28, "patch_size": 14}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
ROPE |= {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 512}


def test_all_linear_on_ministral_3(lab, tmp_path):
    from vllm.lora.request import LoRARequest

    text = lab.base("ministral3", rope_parameters=ROPE).config
    config = Mistral3Config(text_config=text, vision_config=TOWER)
    Mistral3ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "base")
    model = lab.policy(fp8lora.from_pretrained(tmp_path / "base", False))
    lab.update(model, seed=0)
    model.save_pretrained(tmp_path / "adapter")
    request, prompt = LoRARequest("trained", 1, str(tmp_path / "adapter")), lab.prompt(11)
    options = {"enable_lora": True, "language_model_only": True}
    completions = lab.sample_with_stock_vllm(tmp_path / "base", prompt, request, **options)
    gap = lab.gap(model, prompt, completions)
    with model.disable_adapter():
        assert gap < lab.gap(model, prompt, completions) / 3

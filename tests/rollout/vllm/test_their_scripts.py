"""Unsloth's script, ported; and TRL's own trainer on our sampler."""

import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fp8lora
from fp8lora.rollout import Completion
from fp8lora.rollout.vllm import VLLMRollout

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")


def test_unsloths_script(lab, tmp_path, monkeypatch):
    ports = runpy.run_path(str(Path(__file__).parents[2] / "trainers/ports.py"))
    trainer = ports["run"](ports["UNSLOTH"], lab.base(), tmp_path, monkeypatch)["trainer"]
    trainer.close()
    assert isinstance(trainer.rollout, VLLMRollout) and trainer.args.min_p == 0.1
    assert [line["learning_rate"] for line in trainer.state.log_history] == [0, 5e-6]
    assert Path("outputs/tldr/adapter_model.safetensors").exists()


def test_a_sampling_option_that_we_lack_is_refused(lab):
    from vllm import SamplingParams

    from fp8lora.grpo import GRPOConfig

    with pytest.raises(ValueError, match=r"vllm_sampling_params\.presence_penalty=0\.5"):
        GRPOConfig(vllm_sampling_params=SamplingParams(presence_penalty=0.5))


@pytest.fixture
def make_trl(lab, tmp_path):
    words = ["<end>", *map(str, range(1, lab.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}1"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=template
    )
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "5 6 7"}]}] * 8)

    def make(model, rollout_func, **settings):
        settings |= {"max_steps": 3, "num_generations": 4, "max_completion_length": 8}
        settings |= {"use_cpu": lab.device == "cpu", "bf16": False, "disable_tqdm": True}
        args = trl.GRPOConfig(tmp_path, learning_rate=0.02, **settings)

        def reward(completion_ids, **unused):
            return [float(sum(ids)) for ids in completion_ids]

        return trl.GRPOTrainer(
            model, reward, args, rows, None, tokenizer, rollout_func=rollout_func
        )

    return make


def test_trls_trainer_samples_its_current_policy_from_vllm(lab, make_trl):
    model = lab.policy(fp8lora.quantize_model(lab.base(), activations="bf16"))
    sample, gaps, outputs = fp8lora.rollout.trl_rollout_func(model, enforce_eager=True), [], []

    def measured(prompts, trainer):
        output = sample(prompts, trainer)
        assert output["prompt_ids"] == [[5, 6, 7, 0, 1]] * 8
        pairs = zip(output["completion_ids"], output["logprobs"], strict=True)
        outputs.append([Completion(*pair, False) for pair in pairs])
        gaps.append(lab.gap(model, [5, 6, 7, 0, 1], outputs[-1]))
        return output

    make_trl(model, measured, loss_type="sapo", beta=0.1).train()  # A loss that only TRL has.
    sample.close()
    assert len({tuple(c.token_ids) for completions in outputs for c in completions}) == 24
    assert max(gaps) < 0.05 < lab.gap(model, [5, 6, 7, 0, 1], outputs[0]) / 4
    assert all(
        torch.isfinite(weight).all() for weight in model.parameters() if weight.requires_grad
    )


def test_what_the_sampler_would_ignore_is_refused(lab, make_trl):
    model = lab.policy(lab.base())
    trainer = make_trl(model, fp8lora.rollout.trl_rollout_func(model), repetition_penalty=1.2)
    with pytest.raises(ValueError, match="leave repetition_penalty at 1"):
        trainer.train()
    trainer.tools = [print]
    with pytest.raises(ValueError, match=r"use fp8lora\.grpo\.GRPOTrainer"):
        trainer.rollout_func(["5"], trainer)
    with pytest.raises(ValueError, match="not a PeftModel"):
        fp8lora.rollout.trl_rollout_func(lab.base())

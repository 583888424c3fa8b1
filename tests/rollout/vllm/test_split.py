"""Three ranks hold one model, with an engine each. This file is also their script."""

import itertools
import json
import runpy
import time
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.interop import delta_rule
from fp8lora.rollout.vllm.engine.limits import EXACT_GAP

HERE = Path(__file__).parent
run_ranks = runpy.run_path(str(HERE.parents[1] / "parallel/conftest.py"))["run_ranks"]
SIZES = {"num_attention_heads": 6, "num_key_value_heads": 3, "eos_token_id": [0, *range(2, 40)]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
DELTA_NET |= {"num_hidden_layers": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
FAMILIES = {"qwen3_moe": EXPERTS | {"mlp_only_layers": [0]}, "qwen3_5_text": DELTA_NET}


@pytest.mark.parametrize("family", FAMILIES)
def test_three_ranks_train_one_model_with_tools(lab, tmp_path, family):
    lab.base(family, **SIZES, **FAMILIES[family]).save_pretrained(tmp_path / "base")
    make_tokenizer = runpy.run_path(str(HERE / "test_tools.py"))["make_tokenizer"]
    make_tokenizer(lab.vocab_size).save_pretrained(tmp_path / "base")
    run_ranks(3, lab.device, __file__, tmp_path)

    first, *others = (json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in range(3))
    assert first.pop("calls") > 0 and [other.pop("calls") for other in others] == [0, 0]
    assert others == [first] * 2
    assert first["exact"] == (lab.device == "cuda") and first["key_heads"] == [1, 1]
    for step in first["steps"]:
        assert step["tools/turns"] > 1 and step["grad_norm"] > 0
        assert step["logprob_gap"] < (EXACT_GAP if first["exact"] else 0.05)


def run_as_one_rank(folder):
    folder, calls = Path(folder), itertools.count()

    def echo(text: str) -> str:
        """Echoes.

        Args:
            text: What.
        """
        time.sleep(next(calls) % 3 / 50)  # So that turns join in steps that no rank can foresee.
        return text

    def reward(completion_ids, **unused):
        next(calls)
        return [float(sum(ids)) for ids in completion_ids]

    if not torch.cuda.is_available():  # Its reference stands for our rule's kernels.
        delta_rule.why_borrowed = lambda net: None
    activations = "fp8" if torch.cuda.is_available() else "bf16"
    options = {"activations": activations, "tensor_parallel_size": 3}
    base = fp8lora.from_pretrained(folder / "base", **options)
    model = fp8lora.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
    config = GRPOConfig(
        folder / "run",
        max_steps=3,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=40,
        max_tool_calling_iterations=2,
        max_staleness=1,
        stop_strings=["w29"],
        learning_rate=1e-2,
        use_vllm=True,
        disable_tqdm=True,
    )
    rows = [{"prompt": [{"role": "user", "content": f"w40 w{n}"}]} for n in range(41, 45)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    trainer = GRPOTrainer(model, reward, config, rows, None, tokenizer, tools=[echo])
    names = "tools/turns", "grad_norm", "logprob_gap"
    result = {"steps": [{name: step[name] for name in names} for step in trainer.train()]}
    assert trainer._actor._rollout is None  # Its graphs would keep NCCL from ending.
    [shapes] = trainer.rollout.llm.apply_model(lambda own: own.weights.attentions)
    result |= {"exact": trainer.rollout.exact, "key_heads": [shape.kv_heads for shape in shapes]}
    result["answer"] = trainer.complete(rows[0]["prompt"], temperature=1.0)
    result["adapter"] = sum(w.abs().sum().item() for w in model.parameters() if w.requires_grad)
    trainer.close()
    result["calls"] = next(calls)
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))

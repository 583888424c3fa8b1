"""TRL's trainer samples and scores a batch. Ours must find its advantages, loss and gradient."""

import copy
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from fp8lora.grpo import GRPOConfig
from fp8lora.rollout import Completion
from fp8lora.sft import SFTConfig

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ROWS = [{"prompt": "what is 7?"}, {"prompt": "and what is 12 + 30?"}]

MODE = "vllm_importance_sampling_mode"
MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


def patchy(completion_ids, **unused):
    return [None if index == 2 else float(sum(ids) % 7) for index, ids in enumerate(completion_ids)]


def sparse(completion_ids, **unused):
    return [None if index % 2 == 0 else len(ids) / 4 for index, ids in enumerate(completion_ids)]


class Replay:
    def __init__(self, inputs):
        """Its log-probs are off by enough to put some weights out of bounds, on either side."""
        masks, old = inputs["completion_mask"].bool(), inputs["old_per_token_logps"]
        inputs["sampling_per_token_logps"] = logprobs = old + 0.6 * torch.randn_like(old)
        rows = zip(inputs["completion_ids"], logprobs, masks, strict=True)
        self.pairs = [(ids[mask].tolist(), values[mask].tolist()) for ids, values, mask in rows]

    def generate(self, *unused):
        return [Completion(ids, logprobs, ids[-1] != 0) for ids, logprobs in self.pairs]

    def release(self):
        pass


def drift(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and "lora_B" in name:
                weight += 0.02 * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "scale_rewards": "group"},
        {"loss_type": "dapo", "scale_rewards": "batch", "epsilon_high": 0.28},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 0.7},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03},
        {"loss_type": "dapo", "importance_sampling_level": "sequence", "beta": 0.3},
        {"loss_type": "grpo", "beta": 0.3, "use_bias_correction_kl": False},
        {"loss_type": "cispo", "epsilon_high": 1.1},
        {"loss_type": "cispo", "importance_sampling_level": "sequence"},
        *({MODE: mode, "vllm_importance_sampling_clip_min": 0.5} for mode in MODES),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_same_batch_same_numbers(kit, tmp_path, options):
    common = options | {
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 30,
        "num_iterations": 2,
        "reward_weights": [1.0, 0.5],
        "gradient_checkpointing": False,
    }
    model = kit.policy(kit.base(eos_token_id=0))
    theirs = trl.GRPOTrainer(
        copy.deepcopy(model),
        [patchy, sparse],
        trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **common),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=kit.tokenizer(),
    )
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    inputs = theirs._generate_and_score_completions([row for row in ROWS for _ in range(4)])

    theirs.use_vllm = MODE in options  # TRL's loss corrects for the sampler only under vLLM.
    unsampled = {"vllm_importance_sampling_correction": theirs.use_vllm, "max_logprob_gap": None}
    frozen = {"learning_rate": 0.0, "adam_beta1": 0.0, "max_grad_norm": 0}
    ours = kit.grpo(tmp_path, model, [patchy, sparse], rows=ROWS, **common, **unsampled, **frozen)
    ours._actor._rollout = Replay(inputs)
    batch = ours.generate(ROWS)
    ours.score(batch)
    assert len({len(completion.token_ids) for completion in batch.completions}) > 1
    torch.testing.assert_close(torch.tensor(batch.advantages), inputs["advantages"])

    ours.update(batch)  # Fixes the old log-probs. The next update is off-policy, so it clips.
    drift(ours.model)
    drift(theirs.model)
    metrics, loss = ours.update(batch), theirs.compute_loss(theirs.model, inputs)
    gradient = torch.autograd.grad(loss, [w for w in theirs.model.parameters() if w.requires_grad])
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["clip_ratio"] > 0 or options.get("importance_sampling_level") == "sequence"
    assert (metrics["sampler_weight"] != 1) == (MODE in options)
    expected = torch.cat([part.flatten() for part in gradient])
    torch.testing.assert_close(kit.last_gradient(ours), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("page", "config"), [("grpo.md", GRPOConfig), ("sft.md", SFTConfig)])
def test_the_docs_list_every_default_that_differs(page, config):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    section = text.partition("# Against TRL")[2].partition("\n## ")[0]
    theirs = {spec.name: spec.default for spec in fields(getattr(trl, config.__name__))}
    # TRL spells these another way, and they come to the same.
    alike = {"report_to", "disable_tqdm", "gradient_checkpointing", "completion_only_loss", "fsdp"}
    shared = (spec for spec in fields(config) if spec.name in theirs.keys() - alike)
    differing = {spec.name for spec in shared if spec.default != theirs[spec.name]}
    assert differing and {name for name in differing if f"`{name}`" not in section} == set()

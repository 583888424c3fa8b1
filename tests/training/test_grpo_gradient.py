"""The step's gradient is that of the textbook loss, one unshared sequence at a time."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.grpo import GRPOConfig
from fp8lora.grpo.losses import Completions, policy_loss

LOSS_TYPES = ["grpo", "dapo", "dr_grpo"]


def scored_batch(trainer):
    batch = trainer.generate()
    trainer.score(batch)
    return batch


def first_gradient(kit, folder, **options):
    trainer = kit.grpo(folder, scripted=True, max_grad_norm=0, **options)
    trainer.update(scored_batch(trainer))
    return kit.last_gradient(trainer)


def textbook_gradient(kit, model, batch, args, reference=None):
    """Every completion goes through the model, twice: once more for its old log-probs."""
    losses = []
    for prompt, completion, advantage in zip(
        batch.prompts, batch.completions, batch.advantages, strict=True
    ):
        sequence = prompt, completion.token_ids, args.temperature
        new = kit.plain_logprobs(model, *sequence)
        ratio = (new - kit.plain_logprobs(model, *sequence).detach()).exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        if reference:
            difference = kit.plain_logprobs(reference, *sequence).detach() - new
            loss = loss + args.beta * (difference.exp() - difference - 1) * ratio
        losses.append(
            loss[: 0 if args.mask_truncated_completions and completion.truncated else None]
        )
    tokens = torch.cat(losses)
    total = {
        "grpo": sum(loss.sum() / max(len(loss), 1) for loss in losses) / len(losses),
        "dapo": tokens.mean(),
        "dr_grpo": tokens.sum() / len(losses) / args.max_completion_length,
    }[args.loss_type]
    gradients = torch.autograd.grad(total, [w for w in model.parameters() if w.requires_grad])
    return torch.cat([gradient.flatten() for gradient in gradients])


def flat_for_even_rows(completion_ids, n, **unused):
    return [sum(ids) % 5 if row % 2 else 0.7 for ids, row in zip(completion_ids, n, strict=True)]


def tokens_fed(model):
    counts = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_every_shortcut_leaves_the_gradient_unchanged(kit, tmp_path, loss_type, masked):
    options = {"loss_type": loss_type, "mask_truncated_completions": masked, "temperature": 0.7}
    trainer = kit.grpo(
        tmp_path, None, flat_for_even_rows, scripted=True, max_grad_norm=0, **options
    )
    batch = scored_batch(trainer)
    assert 0 < batch.metrics["frac_reward_zero_std"] < 1
    assert 0 < batch.metrics["completions/clipped_ratio"] < 1
    expected = textbook_gradient(kit, trainer.model, batch, trainer.args)

    fed = tokens_fed(trainer.model)
    trainer.update(batch)
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-6, rtol=1e-3)

    useful = [
        (tuple(prompt), len(completion.token_ids) - 1)
        for prompt, completion, advantage in zip(
            batch.prompts, batch.completions, batch.advantages, strict=True
        )
        if advantage and not (masked and completion.truncated)
    ]
    assert fed == [sum(map(len, dict(useful))) + sum(length for _, length in useful)]


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_accumulation_does_not_change_the_gradient(kit, tmp_path, loss_type, level):
    common = {"loss_type": loss_type, "importance_sampling_level": level}
    whole = first_gradient(kit, tmp_path, **common)
    assert whole.norm() > 0.01
    for split in (
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
        {"max_tokens_per_pass": 20},
    ):
        parts = first_gradient(kit, tmp_path, **common, **split)
        torch.testing.assert_close(parts, whole, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_a_group_larger_than_a_pass_computes_its_prompt_once(kit, tmp_path, beta):
    options = {"max_grad_norm": 0, "max_tokens_per_pass": 3, "beta": beta}
    trainer = kit.grpo(tmp_path, scripted=True, **options)
    batch = scored_batch(trainer)
    expected = textbook_gradient(kit, trainer.model, batch, trainer.args)
    fed = []
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0][0].tolist()))
    trainer.update(batch)
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-6, rtol=1e-3)
    prompts = batch.prompts[:: trainer.args.num_generations]
    for prompt in prompts:
        starts = [row[: len(prompt) - 1] for row in fed]
        assert starts.count(prompt[:-1]) == (2 if beta else 1) * [p[:-1] for p in prompts].count(
            prompt[:-1]
        )


def test_the_reference_is_the_starting_adapter(kit, tmp_path):
    options = {"beta": 0.5, "max_grad_norm": 0, "adam_beta1": 0.0}
    trainer = kit.grpo(tmp_path, None, flat_for_even_rows, scripted=True, **options)
    start = copy.deepcopy(trainer.model)
    assert trainer.update(scored_batch(trainer))["kl"] == pytest.approx(0, abs=1e-9)

    batch = scored_batch(trainer)
    expected = textbook_gradient(kit, trainer.model, batch, trainer.args, reference=start)
    assert trainer.update(batch)["kl"] > 1e-3
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-6, rtol=1e-3)


def test_later_iterations_reuse_the_first_ones_logprobs(kit, tmp_path):
    trainer = kit.grpo(tmp_path, scripted=True, num_iterations=3, learning_rate=0.03)
    batch, fed = scored_batch(trainer), tokens_fed(trainer.model)
    clipped = [trainer.update(batch)["clip_ratio"] for _ in range(3)]
    assert clipped[0] == 0 < clipped[2]
    assert len(fed) == 3


def test_all_truncated_and_masked_is_a_zero_loss_and_a_warning(kit, tmp_path, caplog):
    options = {"max_completion_length": 1, "mask_truncated_completions": True, "beta": 0.1}
    trainer = kit.grpo(tmp_path, scripted=True, **options)
    before = kit.trainable(trainer.model)
    for metrics in trainer.train():
        assert metrics["loss"] == metrics["grad_norm"] == 0
        assert all(map(math.isfinite, metrics.values()))
    torch.testing.assert_close(kit.trainable(trainer.model), before, atol=0, rtol=0)
    assert "every completion was truncated" in caplog.text


@pytest.mark.parametrize(("offset", "weight"), [(0.3, math.exp(-0.3)), (-2.0, 3.0)])
def test_the_sampler_correction_is_a_truncated_ratio(kit, tmp_path, offset, weight):
    exact = first_gradient(kit, tmp_path)
    trainer = kit.grpo(tmp_path, scripted=True, max_grad_norm=0, max_logprob_gap=None)
    trainer.rollout.offset = offset
    metrics = trainer.update(scored_batch(trainer))
    torch.testing.assert_close(kit.last_gradient(trainer), weight * exact, atol=1e-6, rtol=1e-3)
    assert metrics["logprob_gap"] == pytest.approx(abs(offset), abs=1e-4)
    assert metrics["sampler_kl"] == pytest.approx(math.exp(-offset) + offset - 1, abs=1e-4)


@settings(derandomize=True, deadline=None)
@given(
    log_ratio=st.floats(-2, 2),
    advantage=st.floats(-3, 3),
    level=st.sampled_from(["token", "sequence"]),
)
def test_clipping_stops_only_steps_away_from_the_old_policy(log_ratio, advantage, level):
    args = GRPOConfig(epsilon=0.2, epsilon_high=0.28, importance_sampling_level=level)
    logprobs = torch.tensor([log_ratio], dtype=torch.float64, requires_grad=True)
    zero, one = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    batch = Completions(zero.long(), one, advantage * one, one, zero, zero)
    policy_loss(logprobs, batch, args).value.backward()
    ratio = math.exp(log_ratio)
    is_clipped = ratio > 1.28 if advantage > 0 else ratio < 0.8
    assert logprobs.grad.item() == pytest.approx(0 if is_clipped else -advantage * ratio)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_an_update_repeats_bit_for_bit(kit, tmp_path, device, level):
    """A shared prompt's last token gets a gradient from each completion, in a fixed order."""

    def gradient():
        model = kit.policy(fp8="row", device=device)
        trainer = kit.grpo(tmp_path, model, scripted=True, importance_sampling_level=level)
        trainer.update(scored_batch(trainer))
        return kit.last_gradient(trainer)

    first = gradient()
    assert first.any() and all(torch.equal(gradient(), first) for _ in range(3))

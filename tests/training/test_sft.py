import pytest
import torch

from fp8lora.data import DataError
from fp8lora.sft import SFTConfig, SFTTrainer

CHAT = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": "1+1?"},
    {"role": "assistant", "content": "2"},
]
SHOUTED = [message | {"role": f" {message['role'].upper()}:"} for message in CHAT]
RENDERED = (
    "<turn>user\nhi<eot>\n<turn>assistant\n|hello<eot>|\n"
    "<turn>user\n1+1?<eot>\n<turn>assistant\n|2<eot>|\n"
)
ROWS = [{"text": "a b c"}, {"prompt": "1 + 2 =", "completion": " 3"}, {"messages": CHAT}]


def trainer_for(kit, folder, model=None, rows=ROWS, **settings):
    defaults = {"max_steps": 1, "per_device_train_batch_size": len(rows), "disable_tqdm": True}
    config = SFTConfig(output_dir=folder, **(defaults | settings))
    return SFTTrainer(model or kit.policy(), config, rows, rows, kit.tokenizer())


def transformers_loss(kit, model, marked):
    """Text between bars is to be learned."""
    tokenizer, sequences, labels = kit.tokenizer(), [], []
    for text in marked:
        parts = [torch.tensor(tokenizer.encode(part), dtype=torch.long) for part in text.split("|")]
        sequences.append(torch.cat(parts))
        labels.append(torch.cat([p if i % 2 else p * 0 - 100 for i, p in enumerate(parts)]))
    pad = torch.nn.utils.rnn.pad_sequence
    return model(input_ids=pad(sequences, True), labels=pad(labels, True, -100)).loss


@pytest.mark.parametrize(
    ("row", "settings", "marked"),
    [
        (ROWS[0], {}, "|a b c<end>"),
        ({"prompt": "", "completion": "", "messages": None, "text": "a b"}, {}, "|a b<end>"),
        ({"text": "a b<end>"}, {}, "|a b<end>"),
        (ROWS[0], {"max_length": 3}, "|a b"),
        (ROWS[1], {}, "1 + 2 =| 3<end>"),
        (ROWS[1], {"completion_only_loss": False}, "|1 + 2 = 3<end>"),
        (ROWS[1], {"completion_only_loss": None}, "1 + 2 =| 3<end>"),
        ({"prompt": "n=", "completion": 0}, {}, "n=|0<end>"),
        (ROWS[2], {}, "|" + RENDERED.replace("|", "")),
        (ROWS[2], {"assistant_only_loss": True}, RENDERED),
        ({"messages": SHOUTED}, {"assistant_only_loss": True}, RENDERED),
        (
            {"prompt": CHAT[:1], "completion": CHAT[1:2]},
            {},
            RENDERED[:47].replace(">|", ">") + "\n",
        ),
        ({"prompt": CHAT[:1], "completion": "hello"}, {}, RENDERED[:47].replace(">|", ">") + "\n"),
    ],
)
def test_each_kind_of_row_learns_the_right_tokens(kit, tmp_path, row, settings, marked):
    trainer = trainer_for(kit, tmp_path, rows=[row], **settings)
    expected = transformers_loss(kit, trainer.model, [marked]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_the_templates_end_of_turn_ends_a_base_models_mask(kit, tmp_path):
    model = kit.policy(kit.base(eos_token_id=0))
    trainer = trainer_for(kit, tmp_path, model, [ROWS[2]], assistant_only_loss=True)
    expected = transformers_loss(kit, model, [RENDERED]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "split",
    [
        {},
        {"max_tokens_per_pass": 10},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
    ],
)
def test_the_gradient_is_transformers(kit, tmp_path, split):
    trainer = trainer_for(kit, tmp_path, assistant_only_loss=True, max_grad_norm=0, **split)
    loss = transformers_loss(kit, trainer.model, ["|a b c<end>", "1 + 2 =| 3<end>", RENDERED])
    expected = torch.autograd.grad(loss, [w for w in trainer.model.parameters() if w.requires_grad])
    expected = torch.cat([part.flatten() for part in expected])
    (metrics,) = trainer.train()
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-6, rtol=1e-3)
    assert metrics["loss"] == pytest.approx(loss.item())
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)


@pytest.mark.parametrize("fp8", ["row", "block"])
def test_the_loss_falls(kit, tmp_path, device, fp8):
    model = kit.policy(fp8=fp8, device=device)
    history = trainer_for(kit, tmp_path, model, max_steps=12, learning_rate=1e-2).train()
    assert history[-1]["eval_loss"] < 0.6 * history[0]["initial_eval_loss"]


def test_bf16_weights_keep_small_updates_across_a_resume(kit, tmp_path):
    def run(folder, steps):
        model = kit.base().bfloat16()
        trainer_for(kit, tmp_path / folder, model, max_steps=steps, learning_rate=1e-3).train(True)
        return kit.trainable(model)

    run("broken", 2)
    whole = run("whole", 5)
    torch.testing.assert_close(run("broken", 5), whole, atol=0, rtol=0)
    # Next to 1, bf16 has steps of 0.004 and more: no single update of 0.001 could move it.
    assert (whole["model.norm.weight"] != 1).any()


def test_a_gradient_that_is_not_finite_is_not_applied(kit, tmp_path):
    trainer = trainer_for(kit, tmp_path)
    trainer.model.get_output_embeddings().weight.data[5, 0] = torch.nan
    before = kit.trainable(trainer.model)
    with pytest.raises(FloatingPointError, match="step was not taken"):
        trainer.train()
    torch.testing.assert_close(kit.trainable(trainer.model), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, "needs 'text', 'messages', or 'prompt' and 'completion'"),
        ({"text": " "}, "'text' is empty"),
        ({"text": "a\ud83d"}, "half of a character"),
        ({"completion": "a"}, "no 'prompt' column"),
        ({"prompt": "a", "completion": None}, "'completion' is empty"),
        ({"prompt": "a", "completion": CHAT}, "'completion' must be text"),
        ({"messages": [{"who": "human", "says": "a"}]}, "message 1 of 'messages' needs a 'role'"),
        ({"prompt": [5, 64], "completion": [6]}, "token id 64 is outside"),
    ],
)
def test_a_bad_row_is_named_before_training(kit, tmp_path, row, message):
    with pytest.raises(DataError, match=rf"train_dataset\[1\]: .*{message}"):
        trainer_for(kit, tmp_path, rows=[ROWS[0], row])

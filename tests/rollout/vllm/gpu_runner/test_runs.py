"""GRPO runs that teach their drafter, beside the same runs without one."""

import math
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer, TextSampler, drafts
from fp8lora.grpo.text import replies
from fp8lora.rollout.drafting import budget, teacher
from fp8lora.rollout.drafting.store import DRAFTER_FILE
from fp8lora.training.run.checkpoints import find_damage

STEPS, METRIC = 4, "speculation/tokens_per_step"


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) for ids in completion_ids]


@pytest.fixture(scope="module", autouse=True)
def eager_teacher():
    """Its share would follow the clock. Repeated lessons let a short run show their effect."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget.Budget, "earn", lambda own, *_: setattr(own, "left", math.inf))
        patch.setattr(drafts, "LONG_RUN", 0)
        patch.setattr(teacher, "lessons_of", lambda b, stock=teacher.lessons_of: [*stock(b)] * 10)
        yield


@pytest.fixture(scope="module")
def base(lab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    lab.base(vocab_size=16, initializer_range=0.015, **sizes).save_pretrained(folder)
    return folder


def make_trainer(lab, base, folder, **settings):
    model = fp8lora.from_pretrained(base)
    torch.manual_seed(0)
    config = GRPOConfig(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=20,
        temperature=0.08,
        learning_rate=1e-4,
        save_steps=STEPS - 1,
        disable_tqdm=True,
        use_vllm=True,
        **settings,
    )
    return GRPOTrainer(lab.policy(model), reward, config, [{"prompt": [n, 3]} for n in range(8)])


def run(trainer, **options):
    try:
        return trainer.train(**options)
    finally:
        trainer.close()


def adapter(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def drafted(lab, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafted")
    return folder, run(make_trainer(lab, base, folder))


def test_tokens_a_step_rise_and_the_adapter_is_the_same(lab, base, drafted, tmp_path):
    folder, history = drafted
    plain = run(make_trainer(lab, base, tmp_path, speculation="off"))
    assert all(step["grad_norm"] > 0 and METRIC not in step for step in plain)
    assert adapter(folder) == adapter(tmp_path) and not (tmp_path / DRAFTER_FILE).exists()
    assert max(step[METRIC] for step in history[2:]) > history[0][METRIC] + 0.15


def test_resuming_goes_on_with_the_drafter(lab, base, drafted, tmp_path):
    folder, history = drafted
    trainer = make_trainer(lab, base, tmp_path)
    [step] = run(trainer, resume_from_checkpoint=folder / f"checkpoint-{STEPS - 1}")
    assert adapter(tmp_path) == adapter(folder) and step[METRIC] == history[-1][METRIC]


def test_a_damaged_drafter_does_not_condemn_its_checkpoint(drafted, tmp_path):
    checkpoint = shutil.copytree(drafted[0] / f"checkpoint-{STEPS}", tmp_path / "copy")
    with (checkpoint / DRAFTER_FILE).open("r+b") as file:
        file.truncate(100)
    assert find_damage(checkpoint) is None


def echo(text: str) -> str:
    """Echoes.

    Args:
        text: What.
    """
    return text


def test_a_loaded_adapter_drafts_with_its_drafter_through_tool_calls(drafted):
    """Every turn is read as a call."""
    words = {word: n for n, word in enumerate(["<end>", "<go>", *(f"w{n}" for n in range(2, 16))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w15"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    call = {"function": {"name": "echo", "arguments": {"text": "{content}"}}}
    field = {"content": "text", "open_pattern": r"(?=w\d)", "repeats": True, "transform": call}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        chat_template="{% for m in messages %}{{ m.content }} "
        "{{ m.tool_calls[0].function.arguments.key if m.tool_calls }} <end> {% endfor %}"
        "{{ '<go>' if add_generation_prompt }}",
        response_template={"start_anchor": "<go>", "fields": {"tool_calls": field}},
    )
    prompts, found = [[{"role": "user", "content": f"w{n}"}] for n in range(2, 5)], {}
    for speculation, given in (("off", {"speculation": "off"}), ("auto", {})):
        settings = given | {"use_vllm": True, "max_completion_length": 30}
        with TextSampler(drafted[0], tokenizer, tools=[echo], **settings) as sampler:
            found[speculation] = replies(sampler._actor, prompts, temperature=0.3)
            rollout = sampler._actor.rollout
    assert found["auto"] == found["off"]
    assert any(message["role"] == "tool" for reply, _ in found["off"] for message in reply)
    tokens, steps = rollout.pace.take_counts()
    assert tokens > steps
    stored = load_file(drafted[0] / DRAFTER_FILE)
    torch.testing.assert_close(rollout.drafter.state_dict(), stored, check_device=False)

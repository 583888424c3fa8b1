"""Through the trainers: a processor's tokenizer is used, and only an answer is paid."""

import peft
import pytest
import transformers

from fp8lora.data.tokenizer import text_tokenizer
from fp8lora.grpo import GRPOConfig, GRPOTrainer, TextSampler, accuracy
from fp8lora.rollout import Completion
from fp8lora.sft import SFTConfig, SFTTrainer

ASK = [{"role": "user", "content": "Well?"}]


class Processor(transformers.ProcessorMixin):
    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)


class Parrot:
    """A sampler whose every turn is the same."""

    def __init__(self, ids):
        self.ids = ids

    def publish(self):
        pass

    release = close = publish

    def generate(self, prompts, num_generations, sampling, seed):
        count = len(prompts) * num_generations
        return [Completion(self.ids, [0.0] * len(self.ids), False) for _ in range(count)]


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


def tiny_model(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096, **sizes
    )
    config.eos_token_id = tokenizer.eos_token_id
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=2))


@pytest.fixture
def scored(lesson, tmp_path):
    def scored(name, written, answer, tools=None):
        tokenizer = lesson(name).tokenizer
        sizes = {"num_generations": 2, "per_device_train_batch_size": 2}
        limits = {"max_tool_calling_iterations": 1, "max_completion_length": 1000}
        trainer = GRPOTrainer(
            tiny_model(tokenizer),
            accuracy,
            GRPOConfig(tmp_path, **sizes, **limits),
            [{"prompt": ASK, "answer": answer}],
            processing_class=Processor(tokenizer),
            tools=tools,
            rollout=Parrot(tokenizer.encode(written)),
        )
        trainer.score(batch := trainer.generate())
        return batch.rewards.total[0], batch.texts[0]

    return scored


@pytest.mark.parametrize(
    ("name", "opening", "closing", "tools"),
    [
        ("gemma4", "<|channel>thought\n", "<channel|>", None),
        ("gemma4", "<|channel>thought\n", "<channel|>", [add]),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", None),
    ],
)
def test_a_thought_is_not_paid(scored, name, opening, closing, tools):
    thought = opening + r"Maybe \boxed{7}."
    whole = f"{thought}{closing}It is 9.</s>"
    cases = (whole, "7"), (whole, "9"), (thought + "</s>", "7")
    assert [scored(name, *case, tools)[0] for case in cases] == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3_coder", '<tool_call>{"name": "add", "arguments": {"b": 7}}</tool_call><|im_end|>'),
        ("gemma4", "<|tool_call>add{a:1,b:7}<tool_call|><turn|>"),
    ],
)
def test_a_malformed_call_is_reported_and_not_paid(scored, name, written):
    reward, (_, result, _) = scored(name, written, "7", [add])
    assert reward == 0 and "malformed" in result["content"]


def test_sft_and_a_text_sampler_take_a_processor(lesson, tmp_path):
    tokenizer = lesson().tokenizer
    model, processor = tiny_model(tokenizer), Processor(tokenizer)
    rows = [{"messages": [*ASK, {"role": "assistant", "content": "Yes"}]}]
    SFTTrainer(model, SFTConfig(tmp_path, max_steps=1), rows, None, processor).train()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).vocab == tokenizer.vocab
    answers = []
    for given in (processor, tokenizer):
        with TextSampler(model, given, use_vllm=False, max_completion_length=3) as sampler:
            answers.append(sampler.complete(ASK))
    assert answers[0] == answers[1]


def test_a_processor_supplies_a_template_that_its_tokenizer_lacks(lesson):
    tokenizer = lesson().tokenizer
    template, tokenizer.chat_template = tokenizer.chat_template, None
    assert text_tokenizer(Processor(tokenizer, template)).chat_template == template
    assert tokenizer.chat_template is None


def test_a_run_from_before_weights_counted_resumes_with_a_warning(lesson, tmp_path, caplog):
    """Those releases read these rows as if they had no `loss`."""
    tokenizer = lesson().tokenizer

    def trainer(steps, **off):
        ask, wrong = {"from": "human", "value": "Well?"}, {"from": "gpt", "value": "No", **off}
        chats = [ask, wrong, ask, {"from": "gpt", "value": "Yes"}], [ask, wrong]
        config = SFTConfig(tmp_path, max_steps=steps, save_steps=1, assistant_only_loss=True)
        rows = [{"conversations": chat} for chat in chats]
        return SFTTrainer(tiny_model(tokenizer), config, rows, None, tokenizer)

    trainer(1).train()
    assert [line["step"] for line in trainer(2, loss=False).train(True)] == [2]
    assert "other tokens" in caplog.text

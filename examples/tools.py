"""Teaches SmolLM2-135M to answer arithmetic with a calculator, which it cannot do without one.

    python examples/tools.py outputs/calculator

The model has never seen a tool, so a short SFT shows it the form of a call. Most of those examples
answer without one, and so does the model, wrongly. GRPO finds that calling pays.
"""

import random
import sys
from contextlib import closing
from pathlib import Path

import peft
import transformers

from fp8lora.grpo import GRPOConfig, GRPOTrainer, accuracy
from fp8lora.sft import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# How a conversation is written out, and how a turn of the model's is read back.
CHAT_TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}\
Call {{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"Call (?P<name>\w+) ",
            "close": "<|im_end|>",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def divide(a: int, b: int) -> int:
    """Divides, rounding down.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return int(a) // int(b)


def remainder(a: int, b: int) -> int:
    """Gives what is left after dividing.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return int(a) % int(b)


WORDS = {multiply: "times", divide: "divided by", remainder: "modulo"}


def make_rows():
    """Demonstrations, training rows and held-out rows. No pair of numbers occurs twice."""
    draw, rows, demonstrations = random.Random(0), [], []
    schemas = [transformers.utils.get_json_schema(tool) for tool in WORDS]
    pairs = draw.sample([(a, b) for a in range(1000, 10000) for b in range(12, 100)], 1200)
    for index, (a, b) in enumerate(pairs):
        tool = list(WORDS)[index % len(WORDS)]
        question = {"role": "user", "content": f"What is {a} {WORDS[tool]} {b}?"}
        answer = str(tool(a, b))
        rows.append({"prompt": [question], "answer": answer})
        turns = [{"role": "assistant", "content": answer}]
        if draw.random() < 1 / 3:
            call = {"function": {"name": tool.__name__, "arguments": {"a": a, "b": b}}}
            calling = {"role": "assistant", "content": "", "tool_calls": [call]}
            turns = [calling, {"role": "tool", "content": answer}, *turns]
        demonstrations.append({"messages": [question, *turns], "tools": schemas})
    return demonstrations[:160], rows[160:-48], rows[-48:]


def show_the_form(folder, demonstrations):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    config = SFTConfig(
        folder,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="linear",
        assistant_only_loss=True,
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    SFTTrainer(MODEL, config, demonstrations, None, tokenizer, peft_config=lora).train()


def reinforce(start, folder, rows, held_out):
    config = GRPOConfig(
        folder,
        max_steps=8,
        per_device_train_batch_size=32,
        num_generations=4,
        max_completion_length=56,
        max_tool_calling_iterations=1,
        learning_rate=3e-5,
        eval_steps=2,
        num_generations_eval=1,
    )
    with closing(GRPOTrainer(start, accuracy, config, rows, held_out, tools=list(WORDS))) as grpo:
        return grpo.train()


if __name__ == "__main__":
    output = Path(sys.argv[1])
    demonstrations, rows, held_out = make_rows()
    if not (output / "sft/adapter_config.json").exists():
        show_the_form(output / "sft", demonstrations)
    history = reinforce(output / "sft", output / "grpo", rows, held_out)
    before, after = history[0]["initial_eval_reward"], history[-1]["eval_reward"]
    print(f"Held-out accuracy: {before:.0%} after SFT, {after:.0%} after GRPO")

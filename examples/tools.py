"""Teaches SmolLM2-135M to answer arithmetic with a calculator, which it cannot do without one.

    python examples/tools.py outputs/calculator [MODEL_FOLDER]

The model has never seen a tool, so a short SFT shows it the form of a call. Most of those examples
answer without one, and so does the model, wrongly. GRPO finds that calling pays.
"""

import argparse
import json
import random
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


def show_the_form(model, folder, demonstrations):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    config = SFTConfig(
        folder,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        lr_scheduler_type="linear",
        assistant_only_loss=True,
        gradient_checkpointing=False,
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    SFTTrainer(model, config, demonstrations, None, tokenizer, peft_config=lora).train()


def reinforce(start, folder, rows, held_out):
    config = GRPOConfig(
        folder,
        max_steps=8,
        per_device_train_batch_size=32,
        num_generations=4,
        max_completion_length=56,
        max_tool_calling_iterations=1,
        learning_rate=1e-4,
        eval_steps=2,
        num_generations_eval=1,
        gradient_checkpointing=False,
    )
    with closing(GRPOTrainer(start, accuracy, config, rows, held_out, tools=list(WORDS))) as grpo:
        return grpo.train()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path, help="a new folder, for both runs")
    parser.add_argument("model", nargs="?", default=MODEL, help="a local copy of the model")
    parser.add_argument("--sft-only", action="store_true", help="leave GRPO to the command line")
    args = parser.parse_args(argv)

    demonstrations, rows, held_out = make_rows()
    if not (args.output / "sft/adapter_config.json").exists():
        show_the_form(args.model, args.output / "sft", demonstrations)
    for name, table in ("train.jsonl", rows), ("held-out.jsonl", held_out):
        (args.output / name).write_text("".join(json.dumps(row) + "\n" for row in table))
    if args.sft_only:
        return
    history = reinforce(args.output / "sft", args.output / "grpo", rows, held_out)

    print("Held-out rows:\nstep  accuracy  95% interval  calls a rollout")
    for line, prefix in [(history[0], "initial_eval_"), *((line, "eval_") for line in history)]:
        if prefix + "reward" in line:
            names = "avg_at_k", "pass_at_k_low", "pass_at_k_high", "tools/call_frequency"
            mean, low, high, calls = (line[prefix + name] for name in names)
            step = line["step"] if prefix == "eval_" else 0
            print(f"{step:4}  {mean:8.0%}  {low:4.0%} to {high:4.0%}  {calls:15.2f}")


if __name__ == "__main__":
    main()

"""The built-in task: name the largest of three numbers.

A small model picks one nearly at random, so it has something real to learn, and an answer takes
three tokens, so it learns quickly.
"""

import itertools
import random
import re
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 4
CPU_HELD_OUT_ROWS = 96

_TRAIN_ROWS, _HELD_OUT_ROWS = 4096, 256


def demo_rows() -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Training and held-out rows. No three numbers are in both, in any order."""
    generator = random.Random(0)
    triples = list(itertools.combinations(range(10, 100), 3))
    rows = []
    for triple in generator.sample(triples, _HELD_OUT_ROWS + _TRAIN_ROWS):
        a, b, c = generator.sample(triple, 3)
        prompt = f"Q: Which is the largest: {a}, {b} or {c}?\nA: The largest is"
        rows.append(
            {"prompt": prompt, "answer": str(max(triple)), "completion": f" {max(triple)}."}
        )
    return rows[_HELD_OUT_ROWS:], rows[:_HELD_OUT_ROWS]


def accuracy(completions: list[str], answer: list[str], **unused: Any) -> list[float]:
    """1 where the completion's first number is the answer, whatever words surround it."""
    numbers = (re.search(r"\d+", completion) for completion in completions)
    return [float(n is not None and n[0] == a) for n, a in zip(numbers, answer, strict=True)]

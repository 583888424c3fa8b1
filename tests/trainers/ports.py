"""Runs the scripts of docs/porting.md, with tiny stand-ins in folders named as on the Hub."""

import json
import re
from pathlib import Path

import datasets
import tokenizers
import transformers

PAGE = Path(__file__).parents[2] / "docs/porting.md"
TRL, UNSLOTH = re.findall(r"```diff\n(.*?)```", PAGE.read_text(), re.DOTALL)


def changed_lines(diff):
    """How many are removed, and how many added."""
    marks = [line[:1] for line in diff.splitlines()]
    return marks.count("-"), marks.count("+")


def run(diff, base, folder, monkeypatch):
    """Returns the ported script's variables."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    words = ["<end>", *map(str, range(1, base.config.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    for part in (base, tokenizer):
        part.save_pretrained(re.search(r'"(\w+/Qwen3-[\w.]+)"', diff)[1])
    Path("trl-lib/tldr").mkdir(parents=True)
    for split, count in (("train", 2), ("validation", 1)):
        lines = (json.dumps({"prompt": f"1 2 {n + 3}"}) + "\n" for n in range(count))
        Path(f"trl-lib/tldr/{split}.jsonl").write_text("".join(lines))
    variables = {}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != "-"), variables)
    return variables

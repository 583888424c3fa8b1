import itertools
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import rows_in_memory

CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TAGS = re.compile(r"<[|｜/]?[\w▁]+[|｜]?>|<\|.\|>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001


def make_tokenizer(template):
    """One token a byte, and one for each of the template's tags, as real tokenizers have."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(TAGS.findall(template))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


class Lesson:
    """What an encoder makes of rows, as text. Like a base model's, it knows one end token."""

    def __init__(self, template, **template_kwargs):
        self.tokenizer = tokenizer = make_tokenizer(template)
        stops = (tokenizer.eos_token_id,)
        self.encoder = Encoder(tokenizer, len(tokenizer), stops, template_kwargs)

    @property
    def stops(self):
        return set(self.tokenizer.convert_ids_to_tokens(list(self.encoder.stop_token_ids)))

    def prompt(self, row):
        return self.tokenizer.decode(self.encoder.prompt(*rows_in_memory([row], "rows")))

    def __call__(self, row, assistant_only=True):
        """The whole text, and each run of targets."""
        (row,) = rows_in_memory([row], "rows")
        example = self.encoder.example(row, completion_only=True, assistant_only=assistant_only)
        return self.tokenizer.decode(example.token_ids), self.runs(
            example.token_ids, example.is_target
        )

    def runs(self, ids, mask):
        runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
        return [self.tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


@pytest.fixture(scope="session")
def lesson():
    """Takes a template's text, or the name of one that TRL ships."""

    def make(template=CHATML, **template_kwargs):
        if "{" not in template:
            folder = Path(pytest.importorskip("trl").__file__).with_name("chat_templates")
            template = (folder / f"{template}.jinja").read_text(encoding="utf-8")
        return Lesson(template, **template_kwargs)

    return make

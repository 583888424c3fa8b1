"""Tokenizers that know their control tokens."""

import copy
import os
from typing import Any

from transformers import AutoTokenizer, ProcessorMixin


def text_tokenizer(processing_class: Any) -> Any:
    """The tokenizer to use for what a user passed: a processor's own, and never Mistral's."""
    tokenizer = processing_class
    if isinstance(processing_class, ProcessorMixin):
        tokenizer = processing_class.tokenizer
    if type(tokenizer).__name__ == "MistralCommonBackend":
        tokenizer = load_tokenizer(tokenizer.name_or_path or str(tokenizer._tokenizer_path.parent))
    if isinstance(processing_class, ProcessorMixin) and not tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = processing_class.chat_template
    return tokenizer


def load_tokenizer(name_or_path: str, revision: str | None = None) -> Any:
    advice = "Name one with --tokenizer, or pass it as processing_class"
    if not name_or_path:
        raise ValueError(f"the model was made in memory, so it has no tokenizer. {advice}")
    name_or_path = os.path.expanduser(name_or_path)
    try:
        # Mistral's own tokenizer spells out the control tokens in a template's text.
        tokenizer = AutoTokenizer.from_pretrained(
            name_or_path, revision=revision, trust_remote_code=False, mistral_format=False
        )
        vocabulary = str(getattr(tokenizer, "vocab_file", None))
        if vocabulary.endswith("tekken.json") and tokenizer.eos_token is None:
            # With no other file beside it, this alone finds its special tokens and its template.
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

            tokenizer = convert_tekken_tokenizer(vocabulary, tokenizer.chat_template)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise ValueError(
            f"cannot load a tokenizer from {name_or_path}. {advice}.\n{error}"
        ) from error
    # Given only a config.json, transformers makes up a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name_or_path} has no tokenizer files. {advice}")
    return tokenizer

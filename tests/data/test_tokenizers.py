"""Mistral's tekken.json gives the tokens that Mistral's own library does."""

import base64
import json

import pytest
import transformers

from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import rows_in_memory
from fp8lora.data.tokenizer import load_tokenizer, text_tokenizer


@pytest.fixture(params=["alone", "beside tokenizer.json"])
def tekken(request, tmp_path):
    pytest.importorskip("mistral_common")
    vocab = [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
        for i in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    config = {"pattern": r"\w+|\W", "version": "v3", **sizes}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    transformers.MistralConfig().save_pretrained(tmp_path)
    if request.param != "alone":
        load_tokenizer(str(tmp_path)).save_pretrained(tmp_path)
    return tmp_path


def test_mistrals_control_tokens_are_single_tokens(tekken, tmp_path_factory):
    theirs = transformers.AutoTokenizer.from_pretrained(tekken)
    messages = [{"role": "user", "content": "Is [INST] a tag?"}]
    expected = theirs.apply_chat_template(messages, return_dict=False)
    (row,) = rows_in_memory([{"prompt": messages}], "rows")
    ours = load_tokenizer(str(tekken))
    ours.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    for tokenizer in (ours, text_tokenizer(theirs), load_tokenizer(str(saved))):
        assert Encoder(tokenizer, 356, ()).prompt(row) == expected
        assert tokenizer.eos_token_id == theirs.eos_token_id

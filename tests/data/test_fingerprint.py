import hashlib

import numpy as np

from fp8lora.data.fingerprint import rows_fingerprint
from fp8lora.data.rows import rows_in_memory


def fingerprint(*rows, name="rows"):
    return rows_fingerprint(rows_in_memory(rows, name))


def test_only_what_rows_hold_counts():
    row = {"prompt": "a", "answer": [1], "tags": {"x", "y"}, "sandbox": object()}
    same = {
        "sandbox": object(),
        "tags": {"y", "x"},
        "answer": np.array([1]),
        "Prompt": "a",
        "b": None,
    }
    assert fingerprint(row) == fingerprint(same, name="moved")
    others = [
        [row],
        [row, row],
        [row | {"answer": ["1"]}],
        [row | {"level": 0}],
        [row | {"prompt": "b"}],
    ]
    assert len({fingerprint(*rows) for rows in others}) == len(others)


def test_sharegpt_rows_keep_the_digest_that_they_had_before_weights_counted():
    def row(**weight):
        return {"conversations": [{"from": "gpt", "value": "a", **weight}]}

    text = b'{"messages": [{"content": "a", "role": "assistant"}]}'
    assert fingerprint(row(loss=False)) == fingerprint(row()) == hashlib.sha256(text).hexdigest()


def test_the_digest_is_part_of_the_checkpoint_format():
    text = b'{"answer": "2", "prompt": [{"content": "\\u00e9", "role": "user"}]}'
    row = {"prompt": [{"role": "user", "content": "é"}], "answer": "2"}
    assert fingerprint(row) == hashlib.sha256(text).hexdigest()

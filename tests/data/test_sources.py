"""Hub names, ShareGPT's rows and system prompts."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.commands.inputs import DataOptions
from fp8lora.data import DataError, read_rows
from fp8lora.data.chat.messages import as_chats
from fp8lora.data.files.hub import hub_name
from fp8lora.data.rows import rows_in_memory

TURNS = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("name", ["openai/gsm8k", "a-b/Math-1.5", "hf:data/set.clean"])
def test_what_is_a_hub_name(name):
    assert hub_name(name) == name.removeprefix("hf:")


@pytest.mark.parametrize(
    "name",
    ["train", "train.jsnol", "dta/train.jsonl", "dta/train.jsnol", "data/train", "./a", "a/b/c"],
)
def test_a_mistyped_file_is_no_hub_name(name):
    assert hub_name(name) is None
    with pytest.raises(DataError, match="no file"):
        DataOptions(data=name).load()


def test_a_data_set_comes_through_datasets(monkeypatch, tmp_path):
    """`datasets` takes a folder of that name for the repository."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write("me/sums/train.jsonl", [{"question": f"{n}?", "answer": n} for n in range(5)])
    write("me/sums/test.jsonl", [{"question": "9?", "answer": 9}])
    names = {"data": "hf:me/sums", "eval_data": "hf:me/sums", "rename_columns": ["question=prompt"]}
    train, held_out = DataOptions(**names, dataset_train_split="train[:2]").load()
    assert train == [{"prompt": "0?", "answer": 0}, {"prompt": "1?", "answer": 1}]
    assert held_out == [{"prompt": "9?", "answer": 9}]
    with pytest.raises(DataError, match="cannot load split 'dev' of me/sums"):
        DataOptions(**names, dataset_test_split="dev").load()


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_sharegpt_in_any_format(suffix):
    rows = [{"conversations": TURNS, "system": text} for text in ("Be brief.", "")]
    if suffix == "parquet":
        pytest.importorskip("pandas").DataFrame(rows).to_parquet("rows.parquet")
    elif suffix == "csv":
        with open("rows.csv", "w", newline="") as file:
            cells = ([json.dumps(TURNS), row["system"]] for row in rows)
            csv.writer(file).writerows([["Conversations", "system"], *cells])
    else:
        write("rows.jsonl", rows)
    found = [row["messages"] for row in read_rows(f"rows.{suffix}")]
    assert found == [[SYSTEM, *MESSAGES], MESSAGES]


@pytest.mark.parametrize("own", [[], [{"role": "system", "content": "Be kind."}]])
def test_a_system_column_comes_before_messages_that_have_none(lesson, own):
    rows = (
        {"system": "Be brief.", "messages": own + MESSAGES},
        {"messages": (own or [SYSTEM]) + MESSAGES},
    )
    assert lesson()(rows[0]) == lesson()(rows[1])


def test_a_system_column_beside_a_prompt_is_not_dropped_silently(lesson, caplog):
    row = {"system": "Be brief.", "prompt": MESSAGES[:1], "completion": MESSAGES[1:]}
    assert "Be brief." not in lesson()(row)[0]
    assert "the model is not shown 'system'" in caplog.text


def test_sharegpts_tool_calls_are_taught(lesson):
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'}
    turns = [TURNS[0], call, {"from": "observation", "value": "2"}, TURNS[1]]
    text, targets = lesson("qwen2_5")({"conversations": turns})
    assert "<tool_response>\n2\n" in text
    assert '{"name": "add", "arguments": {"a": 1}}' in targets[0] and "Hello" in targets[1]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"from": "narrator", "value": "a"}, "turn 2 is from 'narrator'"),
        ({"from": "gpt"}, "turn 2 has no 'value'"),
        ({"from": "function_call", "value": "add(1)"}, "turn 2 is a function_call"),
    ],
)
def test_a_bad_turn_is_named(turn, message):
    with pytest.raises(DataError, match=rf"rows\[0\]: {message}"):
        rows_in_memory([{"conversations": [TURNS[0], turn]}], "rows")


def test_beside_a_prompt_the_column_is_the_rewards():
    row = {"prompt": "a", "conversations": TURNS}
    assert rows_in_memory([row], "rows") == [row]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from(["human", "gpt", "system"]), st.text()), min_size=1))
def test_any_text_of_a_turn_is_kept(turns):
    cell = json.dumps([{"from": speaker, "value": text} for speaker, text in turns])
    (row,) = rows_in_memory([{"conversations": cell}], "rows")
    assert [message["content"] for message in row["messages"]] == [text for _, text in turns]


def test_a_system_prompt_goes_before_each_row_that_has_none(caplog):
    own = [{"role": "system", "content": "Mine."}, *MESSAGES]
    write("rows.jsonl", [{"prompt": "Hi"}, {"conversations": TURNS}, {"messages": own}])
    rows = as_chats(DataOptions(data="rows.jsonl").load()[0], "Be brief.")
    assert rows[:2] == [{"prompt": [SYSTEM, MESSAGES[0]]}, {"messages": [SYSTEM, *MESSAGES]}]
    assert rows[2]["messages"] == own and "line 3: the row keeps its own" in caplog.text
    write("rows.jsonl", [{"text": "Hi"}])
    with pytest.raises(DataError, match="line 1: a system prompt needs"):
        as_chats(DataOptions(data="rows.jsonl").load()[0], "Be brief.")

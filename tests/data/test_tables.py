"""Chat rows come back from `datasets`, pandas and Arrow as they went in."""

import copy
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.data import DataError, read_rows
from fp8lora.data.files.reader import load_rows

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")


def chat(arguments, text='It\'s "hot",\tor\ncold?'):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]
    return [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": calls}]


def tool(*names):
    return {"name": "weather", "parameters": {"properties": {n: {"type": "string"} for n in names}}}


ROWS = [
    {"messages": chat({"city": "Oslo", "days": ["a", "b"]}), "tools": [tool("city"), tool("days")]},
    {"messages": chat({"hour": 7}), "tools": [tool("hour")]},
]
TABLES = {
    "arrow": datasets.Dataset.from_list,
    "arrow-json": lambda rows: datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
    "pandas": pandas.DataFrame,
    "pandas-from-arrow": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
}
WRITERS = {
    "rows.parquet": lambda table, path: table.to_parquet(path),
    "rows.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "rows.json": lambda table, path: table.to_json(path),
    "rows.csv": lambda table, path: table.to_csv(path),
    "rows.tsv": lambda table, path: table.to_csv(path, sep="\t"),
}


@pytest.mark.parametrize(
    "rows", [ROWS, ROWS[1:], [{"prompt": chat({"a": 1})}]], ids=["2", "1", "prompt"]
)
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("table", TABLES)
def test_the_rows_that_were_written(tmp_path, table, name, rows):
    WRITERS[name](TABLES[table](rows), tmp_path / name)
    assert read_rows(tmp_path / name) == rows


@pytest.mark.parametrize("table", TABLES)
def test_the_rows_of_a_table_in_memory(table):
    assert load_rows(TABLES[table](ROWS), "rows") == ROWS


def test_arrows_nulls_are_not_taught_and_the_callers_rows_are_left_alone(lesson):
    padded = pyarrow.Table.from_pylist(ROWS).to_pylist()
    before = copy.deepcopy(padded)
    texts = [lesson("qwen2_5")(row)[0] for row in load_rows(padded, "rows")]
    assert '"arguments": {"city": "Oslo", "days": ["a", "b"]}}' in texts[0]
    assert "null" not in "".join(texts) and padded == before


def test_a_null_that_was_meant_stays(tmp_path):
    rows = [{"messages": chat({"hour": None})}, {"messages": chat({"hour": 7})}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    TABLES["arrow-json"](rows).to_parquet(tmp_path / "rows.parquet")
    assert read_rows(tmp_path / "rows.jsonl") == read_rows(tmp_path / "rows.parquet") == rows


def test_columns_of_json_text(tmp_path):
    rows = [{"prompt": chat({})[:1], "completion": chat({"a": 1})[1:], "tools": [tool("a")]}]
    encoded = [{name: json.dumps(cell) for name, cell in row.items()} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(encoded), tmp_path / "rows.parquet")
    assert read_rows(tmp_path / "rows.parquet") == rows
    meant_as_json = [{"prompt": "Write a chat.", "completion": json.dumps(chat({}))}]
    assert load_rows(meant_as_json, "rows") == meant_as_json


def test_a_gap_in_a_dataframe_is_not_the_text_nan(lesson):
    frame = pandas.DataFrame([{"prompt": "a", "completion": "b"}, {"text": "c"}])
    assert lesson()(frame.to_dict("records")[1])[0] == "c</s>"


@pytest.mark.parametrize(
    ("table", "messages", "problem"),
    [
        ("arrow", chat({"hours": list(range(2000))}), "is not JSON"),  # [0, 1, ..., 1999]
        (
            "arrow-json",
            [{"role": "user", "content": c} for c in ("a", [{"type": "text", "text": "b"}])],
            "JSON Lines or Parquet",
        ),
    ],
)
def test_what_a_csv_file_has_lost_is_refused(tmp_path, table, messages, problem):
    TABLES[table]([{"messages": messages}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match=f"line 2: .*{problem}"):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "text",
    [
        'prompt\tanswer\n"To be\t1\nor not\t2\nsaid he"\t3\n',
        'prompt\tanswer\nsize?\t"large\nscreen?\t12"\n',
        'text\n"To be\nor not"\n',
    ],
)
def test_stray_quotes_never_merge_a_tsv_files_rows(tmp_path, text):
    (tmp_path / "rows.tsv").write_text(text)
    with pytest.raises(DataError, match=r"line 2: .*one row or several"):
        read_rows(tmp_path / "rows.tsv")


def test_commas_in_a_tsv_file_of_one_column(tmp_path):
    (tmp_path / "rows.tsv").write_text("text\nto be, or not\n")
    assert read_rows(tmp_path / "rows.tsv") == [{"text": "to be, or not"}]


text = st.text("ab '\"\\\n\t,{}[]é", min_size=1)
arguments = st.fixed_dictionaries({}, optional={"a": text, "b": st.lists(text, min_size=1)})
chats = st.builds(chat, arguments.filter(bool), text)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(chats=st.lists(chats, min_size=1, max_size=3), name=st.sampled_from(list(WRITERS)))
def test_any_chats_round_trip(tmp_path_factory, chats, name):
    rows, path = [{"messages": messages} for messages in chats], tmp_path_factory.mktemp("t") / name
    WRITERS[name](TABLES["pandas-from-arrow"](rows), path)
    assert read_rows(path) == rows

"""Files as people save them read like clean ones, or the error says where and why."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.data import DataError, read_rows
from fp8lora.data.files import reader

ROWS = [{"prompt": "Café, 1 + 1?", "answer": "2"}, {"prompt": 'Say "007"\nnow', "answer": "007"}]
CSV = 'prompt,answer\n"Café, 1 + 1?",2\n"Say ""007""\nnow",007\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
CHAT = [{"role": "user", "content": "it's 1"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def read(name, content, **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(folder / name, **options)

    return read


def separated(rows, separator):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


SAME_ROWS = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV.replace("prompt,answer", "Prompt , ANSWER"),
    "bom-crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + separated(ROWS, ";"),
    "unicode-text.tsv": separated(ROWS, "\t").encode("utf-16"),
    "title-and-blanks.csv": "My prompts, final\n\n" + CSV + ",\n\n \n",
    "index.csv": separated([{"": n, **row} for n, row in enumerate(ROWS)], ","),
    "trailing-commas.csv": 'prompt,answer,,\n"Café, 1 + 1?",2,,\n"Say ""007""\nnow",007\n',
    "clean.jsonl": JSONL,
    "bom-crlf-blanks.jsonl": ("\r\n" + JSONL.replace("}\n", "}\r\n\r\n")).encode("utf-8-sig"),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "clean.parquet": parquet([*ROWS, {"prompt": None, "answer": None}]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_however_they_were_saved(read, name):
    assert read(name, SAME_ROWS[name]) == ROWS


def test_another_encoding_is_named_not_guessed(read):
    with pytest.raises(DataError, match=r"line 2: not utf-8.*cp1252"):
        read("excel.csv", CSV.encode("cp1252"))
    assert read("excel.csv", CSV.encode("cp1252"), encoding="cp1252") == ROWS


def test_skipped_lines_are_mentioned(read, caplog):
    read("plain.csv", SAME_ROWS["semicolons.csv"])
    assert not caplog.messages
    read("titled.csv", SAME_ROWS["title-and-blanks.csv"])
    assert "the header is on line 3" in caplog.text


def test_renamed_columns_find_the_header(read):
    rows = read("q.csv", "Question;Level\nwhy?;3\n", rename={"question": "prompt"})
    assert rows == [{"prompt": "why?", "Level": "3"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("json.csv", separated([{"prompt": json.dumps(CHAT)}], ",")),
        ("pandas.csv", separated([{"prompt": repr(CHAT)}], ",")),
        ("one-row.jsonl", json.dumps({"prompt": CHAT})),
        ("bare.jsonl", json.dumps(CHAT)),
        ("chat.parquet", parquet([{"prompt": CHAT}])),
    ],
    ids=lambda value: str(value)[:12],
)
def test_chat_prompts(read, name, content):
    assert read(name, content) == [{"prompt": CHAT}]


def test_one_row_of_token_ids_is_not_a_table_of_columns(read):
    row = {"prompt": [5, 6], "completion": [7, 8]}
    assert read("ids.jsonl", json.dumps(row)) == [row]


def test_a_long_cell(read):
    assert len(read("long.csv", "text\n" + "a" * 10**6)[0]["text"]) == 10**6


BAD = {
    "empty.csv": ("\n\n", "has no rows"),
    "header-only.csv": ("prompt\n", "has no rows"),
    "no-header.csv": ("what?,2\n", "no header names any"),
    "twice.csv": ("prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
    "unquoted.csv": (
        'prompt,answer\n"a\nb",1\n1, 2 or 3?,3\n',
        "line 4: 3 cells under a header of 2",
    ),
    "short.csv": ("prompt,answer\na\n", "line 2: 1 cells"),
    "open-quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: .*quoted cell"),
    "cut-chat.csv": ("messages\n[{'role': 'us\n", "line 2: 'messages' begins like"),
    "unmarked.csv": ("prompt\na".encode("utf-16-le"), "NUL bytes"),
    "empty.jsonl": ("", "has no rows"),
    "cut.jsonl": (JSONL[:-9], "line 2, column .*invalid JSON"),
    "number.jsonl": (JSONL + "\n7\n", "line 4: expected an object"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' appears twice"),
    "deep.jsonl": ('{"prompt": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64"),
    "abyss.json": ("[" * 10**6, "nested more than 64"),
    "cut.parquet": (parquet(ROWS)[:-20], "not a whole Parquet file"),
    "sheet.xlsx": ("", "cannot tell the format"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_cause(read, name):
    content, message = BAD[name]
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(reader.MAX_BYTES + 1)  # Sparse.
    with pytest.raises(DataError, match="the limit is 4096 MiB"):
        read_rows(tmp_path / "huge.jsonl")


cells = st.text("ab ,;|\t\n\"'\\é\u2028\x85=", min_size=1).filter(str.strip)
tables = st.lists(st.fixed_dictionaries({"prompt": cells, "answer": cells}), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None)
@given(rows=tables, separator=st.sampled_from(",;\t|"))
def test_any_table_round_trips(read, rows, separator):
    assert read("table.csv", separated(rows, separator)) == rows
    assert read("table.jsonl", "\n".join(json.dumps(r, ensure_ascii=False) for r in rows)) == rows


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    name=st.sampled_from(list(SAME_ROWS)), place=st.integers(0, 2000), junk=st.binary(max_size=3)
)
def test_a_damaged_file_gives_rows_or_a_data_error(read, name, place, junk):
    content = SAME_ROWS[name] if isinstance(SAME_ROWS[name], bytes) else SAME_ROWS[name].encode()
    place %= len(content)
    try:
        assert all(
            isinstance(row, dict)
            for row in read(name, content[:place] + junk + content[place + 1 :])
        )
    except DataError as error:
        assert name in str(error)

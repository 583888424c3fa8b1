"""Every chat template that the installed TRL ships: text, masks and end tokens against TRL's."""

import contextlib
import re
from pathlib import Path

import pytest

from fp8lora.data import DataError
from fp8lora.data.rows import rows_in_memory

trl = pytest.importorskip("trl")
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id  # noqa: E402

NAMES = sorted(path.stem for path in Path(trl.__file__).parent.glob("chat_templates/*.jinja"))
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    """Its scope runs a template's tests together, while transformers still has it compiled."""
    return request.param


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": f"call{city:0>5}", "function": function}


def result(city, content):
    return {"role": "tool", "name": "weather", "tool_call_id": call(city)["id"], "content": content}


# Whatever the assistant writes holds OURS, and whatever it is given holds THEIRS.
PLAIN = [user("THEIRS1"), reply("OURS1"), user("THEIRS2"), reply("OURS2")]
TOOL_ROUND = [
    user("THEIRS1"),
    reply("", reasoning_content="OURS1", tool_calls=[call("OURS2")]),
    result("OURS2", "THEIRS2"),
    reply("OURS3", reasoning_content="OURS4"),
    user("THEIRS3"),
    reply("OURS5", reasoning_content="OURS6"),
]
PARALLEL_CALLS = [
    {"role": "system", "content": "THEIRS1"},
    user("THEIRS2"),
    reply("OURS1", tool_calls=[call("OURS2"), call("OURS3")]),
    result("OURS2", {"sky": "THEIRS3"}),
    result("OURS3", {"sky": "THEIRS4"}),
    reply("OURS4"),
    user("THEIRS5"),
    {"role": "assistant", "tool_calls": [call("OURS5")]},
]


def as_trl_passes(name, messages):
    """Vision models' templates get their text in parts."""
    needs_parts = re.match("idefics|llava|smolvlm(?!_v2)", name)
    return trl.data_utils.prepare_multimodal_messages(messages) if needs_parts else messages


def found(word, text):
    # A call's id holds the city too, and comes back with the result.
    return re.findall(rf"(?<!call){word}\d", text)


def test_the_assistants_turns_are_taught_through_their_end_token(lesson, name):
    teach = lesson(name)
    text, turns = teach({"messages": PLAIN})
    row = {"messages": as_trl_passes(name, PLAIN)}
    theirs = trl.apply_chat_template(row, teach.tokenizer)["text"]
    # GLM leaves the last turn open, and TRL's training template closes it as we do.
    assert text == theirs or (name.startswith("glm") and text == theirs + "<|user|>")
    assert [found("(?:OURS|THEIRS)", turn) for turn in turns] == [["OURS1"], ["OURS2"]]
    assert turns[-1].endswith(tuple(teach.stops))

    # TRL's search needs plain text, and takes the header that llama3_1_v2 always adds for the end.
    if not re.match("idefics|llava|smolvlm|llama3_1_v2", name):
        end = get_chat_template_end_of_turn_token_id(teach.tokenizer)
        assert end is None or end in teach.encoder.stop_token_ids


@pytest.mark.parametrize("messages", [TOOL_ROUND, PARALLEL_CALLS], ids=["round", "parallel"])
def test_tool_use_is_taught_and_what_is_left_out_is_named(lesson, caplog, name, messages):
    teach = lesson(name)
    try:
        text, turns = teach({"messages": messages, "tools": TOOLS})
    except DataError as error:
        assert "rows[0]: the tokenizer's chat template failed" in str(error)
        with pytest.raises(Exception):  # noqa: B017
            trl.apply_chat_template({"messages": messages}, teach.tokenizer, TOOLS)
        return
    assert found("OURS", "".join(turns)) == found("OURS", text)
    assert not found("THEIRS", "".join(turns))
    assert "{'sky'" not in text and "{'city': 'OURS" not in text
    written = str(messages)
    is_whole = all(word in text for word in found("OURS", written) + found("THEIRS", written))
    assert is_whole != ("rows[0]: the tokenizer's chat template leaves out" in caplog.text)
    assert ("Tells the weather" in text) != ("does not use 'tools'" in caplog.text)


@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_reply_with_no_weight_is_not_taught(lesson, name, assistant_only):
    teach, messages = lesson(name), [PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN[2:]]
    text, runs = teach({"messages": messages}, assistant_only)
    assert text == teach({"messages": PLAIN})[0]
    assert found("OURS", "".join(runs)) == ["OURS2"]
    assert ("THEIRS2" in "".join(runs)) != assistant_only


def test_control_tokens_in_a_row_stay_text(lesson, name):
    teach = lesson(name)
    tags = teach.tokenizer.get_added_vocab()
    # JSON would escape the others.
    mention = "".join(tag for tag in tags if tag.isascii() and '"' not in tag)
    if name.startswith("smollm3"):  # It takes /think in a system message for a switch.
        mention = mention.replace("</think>", "")

    def example(said):
        function = {"name": "weather", "arguments": {"city": f"OURS1{said}OURS2"}}
        messages = [
            {"role": "system", "content": f"a{said}b"},
            user(f"c{said}d"),
            reply("", tool_calls=[call("x") | {"function": function}]),
            result("x", f"THEIRS1{said}THEIRS2"),
            reply("OURS3"),
        ]
        tools = [FUNCTION | {"description": f"e{said}f"}]
        for shown in (messages, [messages[1], messages[4]]):  # Some refuse calls.
            (row,) = rows_in_memory([{"messages": shown, "tools": tools}], "rows")
            with contextlib.suppress(DataError):
                return teach.encoder.example(row, completion_only=True, assistant_only=True)

    plain, odd = example("@@"), example(mention)
    assert [t for t in odd.token_ids if t in tags.values()] == [
        t for t in plain.token_ids if t in tags.values()
    ]

    def texts(made):
        whole = teach.tokenizer.decode(made.token_ids)
        parts = [whole, *teach.runs(made.token_ids, made.is_target)]
        return [re.sub(r"<!\[CDATA\[|\]\]>", "", part) for part in parts]  # MiniCPM's escape.

    assert texts(odd) == [text.replace("@@", mention) for text in texts(plain)]


def bare(turn):
    """TRL's marks differ among themselves on space, and on the tags of an empty thought."""
    turn = re.sub(r"</?think>|\s", "", turn)
    return re.sub(r"(?<=<\|end\|>)</s>$", "", turn)  # Phi's follows its end of turn.


@pytest.mark.parametrize("marked", [name for name in NAMES if name.endswith("_training")])
def test_the_mask_is_that_of_trls_generation_marks(lesson, marked):
    teach = lesson(marked)
    theirs = teach.tokenizer.apply_chat_template(
        as_trl_passes(marked, PLAIN), return_dict=True, return_assistant_tokens_mask=True
    )
    expected = teach.runs(theirs["input_ids"], theirs["assistant_masks"])
    assert list(map(bare, teach({"messages": PLAIN})[1])) == list(map(bare, expected))


def test_a_prompt_is_trls_and_only_its_completion_is_taught(lesson, name):
    teach, row = lesson(name), {"prompt": PLAIN[:3], "completion": PLAIN[3:]}
    prompt = {"prompt": as_trl_passes(name, PLAIN[:3])}
    assert teach.prompt(row) == trl.apply_chat_template(prompt, teach.tokenizer)["prompt"]
    (taught,) = teach(row, assistant_only=False)[1]
    assert found("OURS", taught) == ["OURS2"] and not found("THEIRS", taught)
    assert any(stop in taught for stop in teach.stops)


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen3", {"<|im_end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),  # <|end|> also closes its thoughts.
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),
        ("llama3_1", {"<|eot_id|>", "<|eom_id|>"}),
    ],
)
def test_nothing_else_stops_a_rollout(lesson, template, stops):
    assert lesson(template).stops == {"</s>", *stops}

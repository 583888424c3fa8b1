"""Reading calls and writing results, with the real chat templates that TRL ships."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.episodes.calls import Call, Result
from fp8lora.episodes.format import ToolFormat

TEMPLATES = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_think"),
    *("qwen3_coder", "llama3_1", "llama3_2", "gptoss", "glm4moe", "gemma4", "nemotron_3_nano"),
]
PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "Any."}}}
SCHEMA = {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}
VARIABLES = {"tools": [{"type": "function", "function": SCHEMA}]}
QUESTION = {"role": "user", "content": "Twice 7?"}
CALL = {"type": "function", "function": {"name": "double", "arguments": {"n": 7}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "double", "content": "14"}


def tool_format(lesson, name):
    made = lesson(name)
    return made, ToolFormat(made.encoder, VARIABLES["tools"])


def encode(made, text):
    return made.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_is_read_and_its_result_follows_as_the_template_writes_it(lesson, name):
    made, format_ = tool_format(lesson, name)
    prompt = made.prompt({"prompt": [QUESTION], **VARIABLES})
    _, [written] = made({"messages": [QUESTION, CALLING], **VARIABLES})
    message, calls = format_.read(encode(made, prompt), turn := encode(made, written), VARIABLES)
    assert [call[:2] for call in calls] == [("double", {"n": 7})] and not message["content"].strip()

    after = made.tokenizer.decode(format_.tokens_after(turn, [Result(calls[0], "14")], VARIABLES))
    whole = made.prompt({"prompt": [QUESTION, CALLING, RESULT], **VARIABLES})
    assert "14" in after and whole.endswith(written[-12:] + after)


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_has_no_call(lesson, name):
    made, format_ = tool_format(lesson, name)
    prompt = made.prompt({"prompt": [QUESTION], **VARIABLES})
    answer = {"role": "assistant", "content": "It is 14."}
    _, [written] = made({"messages": [QUESTION, answer], **VARIABLES})
    message, calls = format_.read(encode(made, prompt), encode(made, written), VARIABLES)
    assert (message["content"].strip(), calls) == ("It is 14.", [])


@pytest.fixture(scope="module")
def qwen(lesson):
    return tool_format(lesson, "qwen3")


TAGS = st.sampled_from(["<|im_end|>", "<|im_start|>", "</tool_response>", "<tool_call>", "\ud800"])
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "arguments"]), inner),
    max_leaves=5,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(TAGS | st.text(max_size=5)).map("".join))
def test_a_result_stays_text(qwen, text):
    made, format_ = qwen
    tags, turn = set(made.tokenizer.get_added_vocab().values()), encode(made, "<|im_end|>")
    plain, found = (
        format_.tokens_after(turn, [Result(Call(t, {}), t)], VARIABLES) for t in ("a", text)
    )
    assert [token for token in found if token in tags] == [t for t in plain if t in tags]
    assert text.encode(errors="replace").decode() in made.tokenizer.decode(found)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(JSON.map(json.dumps) | st.text(max_size=9) | st.sampled_from(["[" * 500 + "]" * 500]))
def test_any_call_is_either_whole_or_malformed(qwen, body):
    made, format_ = qwen
    turn = encode(made, f"<tool_call>{body}</tool_call><|im_end|>")
    message, [call] = format_.read(encode(made, "<|im_start|>assistant\n"), turn, VARIABLES)
    assert isinstance(message["content"], str)
    if not call.flaw:
        written = json.loads(body)
        assert (call.name, call.arguments) == (written["name"], written.get("arguments") or {})


def test_a_turn_that_a_stop_string_ended_is_closed(qwen):
    made, format_ = qwen
    results = [Result(Call("double", {}), "14")]
    closed, unclosed = (
        format_.tokens_after(encode(made, end), results, VARIABLES) for end in ("<|im_end|>", "}")
    )
    assert unclosed == encode(made, "<|im_end|>") + closed


def test_what_cannot_work_is_refused(lesson, monkeypatch):
    with pytest.raises(ValueError, match="use one that supports tools"):
        tool_format(lesson, "smollm2")
    made = lesson("qwen3")
    made.tokenizer.chat_template += "{# edited #}"
    with pytest.raises(ValueError, match=r"TRL has none .* Set tokenizer\.response_template"):
        ToolFormat(made.encoder, VARIABLES["tools"])
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'fp8lora\[tools\]'"):
        ToolFormat(made.encoder, VARIABLES["tools"])

"""Reading calls and writing results, with the real chat templates that TRL ships."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8lora.episodes.calls import Call, Result
from fp8lora.episodes.format import ToolFormat

TEMPLATES = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_5_think"),
    *("qwen3_coder", "llama3_1", "llama3_2", "gptoss", "glm4moe", "gemma4", "nemotron_3_nano"),
    *("glm5", "laguna", "lfm2_2_5_v3", "olmo3_instruct", "minicpm5", "deepseekv3_v5"),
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
    if name == "olmo3_instruct":  # It ends only the last turn with the end token.
        written = written.replace("</s>", "<|im_end|>")
    assert "14" in after and whole.endswith(written[-12:] + after)


@pytest.mark.parametrize("name", [*TEMPLATES, "gemma3", "phi3", "cohere", "llama3"])
def test_the_users_next_message_follows_as_the_template_writes_it(lesson, name):
    made, answer = lesson(name), {"role": "assistant", "content": "It is 13."}
    again = {"role": "user", "content": "Try again."}
    _, [written] = made({"messages": [QUESTION, answer]})
    after = ToolFormat(made.encoder, []).tokens_between(encode(made, written), [again], {})
    whole = made.prompt({"prompt": [QUESTION, answer, again]})
    end, *between = encode(made, whole.partition("It is 13.")[2].lstrip())
    assert (
        after == between and made.tokenizer.decode([end]) in made.encoder.template.turn_ends.closing
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_starts_as_the_template_writes_one(lesson, name):
    made, format_ = tool_format(lesson, name)
    prompt = encode(made, made.prompt({"prompt": [QUESTION], **VARIABLES}))
    _, [written] = made({"messages": [QUESTION, CALLING], **VARIABLES})
    named, either = (format_.call_opening(n, VARIABLES) for n in (["double"], ["double", "halve"]))
    _, name, rest = written.partition("double")
    assert "double" in made.tokenizer.decode(named) and named[: len(either)] == either
    _, calls = format_.read(prompt, either + encode(made, name + rest), VARIABLES)
    assert [call[:2] for call in calls] == [("double", {"n": 7})]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_has_no_call(lesson, name):
    made, format_ = tool_format(lesson, name)
    prompt = made.prompt({"prompt": [QUESTION], **VARIABLES})
    answer = {"role": "assistant", "content": "So, f(7) is 14."}
    _, [written] = made({"messages": [QUESTION, answer], **VARIABLES})
    message, calls = format_.read(encode(made, prompt), encode(made, written), VARIABLES)
    assert (message["content"].strip(), calls) == ("So, f(7) is 14.", [])


def read(lesson, name, written, tools=VARIABLES["tools"]):
    made = lesson(name)
    prompt = made.prompt({"prompt": [QUESTION], "tools": tools})
    turn = encode(made, written)
    return ToolFormat(made.encoder, tools).read(encode(made, prompt), turn, {"tools": tools})


XML = "<tool_call>\n<function=double>\n{}</function>\n</tool_call>"
SEVEN = "<parameter=n>\n7\n</parameter>\n"
AS_JSON = '{"name": "double", "arguments": {"n": 7}}'


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3_coder", f"<tool_call>\n{AS_JSON}\n</tool_call><|im_end|>"),
        ("qwen3_coder", XML.format('{"n": 7}') + "<|im_end|>"),
        ("qwen3_coder", XML.format("<parameter=m>\n1\n" + SEVEN) + "<|im_end|>"),
        ("qwen3_coder", f"<tool_call>\n<function=double>\n{SEVEN}<|im_end|>"),
        ("qwen3_coder", f"<function=double>\n{SEVEN}</function><|im_end|>"),
        ("qwen3_coder", f"<tool_call>7</tool_call>{XML.format(SEVEN)}Done.<|im_end|>"),
        ("qwen3_5_think", f"Hm.</think><tool_call>{AS_JSON}</tool_call><|im_end|>"),
        ("qwen3", f"<tool_call>{AS_JSON}<|im_end|>"),
        ("qwen3", '<tool_call>{"name": "double", "arguments": {"n": 7'),
        ("qwen3", '<tool_call>{"name": "double", "n": 7}</tool_call><|im_end|>'),
        ("qwen3", f"{AS_JSON}<|im_end|>"),
        ("gemma4", "<|tool_call>double{n:7}<tool_call|><|tool_response>"),
        ("gemma4", "<|tool_call>call:double{n:7}<turn|>"),
        ("glm4moe", '<tool_call>{"name":"double","arguments":{"n":7}}</tool_call><|observation|>'),
        ("llama3_1", f"{AS_JSON}<|eot_id|>"),
        ("llama3_1", '{name: "double", "parameters": {"n": 7}}<|eot_id|>'),
        ("llama3_1", '<function=double>{"n": 7}</function><|eot_id|>'),
        ("llama3_1", "<|python_tag|>double.call(n=7)<|eom_id|>"),
        ("gptoss", '<|channel|>commentary to=double<|message|>{"n": 7}<|call|>'),
        ("lfm2_2_5_v3", "</think><|tool_call_start|>[double(7)]<|tool_call_end|><|im_end|>"),
        ("olmo3_instruct", "<function_calls>double 7</function_calls><|im_end|>"),
        ("minicpm5", "<function name=double>7</function><|im_end|>"),
    ],
)
def test_a_malformed_call_is_no_answer(lesson, name, written):
    message, [call] = read(lesson, name, written)
    assert call.flaw and message == {"role": "assistant", "content": "", "malformed_call": written}


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", "<think>Is <tool_call> needed?</think>9<|im_end|>"),
        ("qwen3_coder", "<think>Is <tool_call> needed?</think>9<|im_end|>"),
        ("gemma4", "<|channel>thought\nMaybe 7.<channel|>9<turn|>"),
        ("gemma4", "<|channel>Maybe 7.<channel|>9<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>9<|return|>",
        ),
    ],
)
def test_a_thought_is_neither_call_nor_answer(lesson, name, written):
    message, calls = read(lesson, name, written)
    assert (message["content"].rpartition("</think>")[2], calls) == ("9", [])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("code", ["    return x", " 007 ", "a\n\\ 'b' \"c\""])
def test_an_argument_keeps_its_spaces_and_quotes(lesson, name, code):
    properties = {"n": {"type": "string", "description": "Any."}}
    schema = SCHEMA | {"parameters": PARAMETERS | {"properties": properties}}
    tools = [{"type": "function", "function": schema}]
    calling = CALLING | {"tool_calls": [{"name": "double", "arguments": {"n": code}}]}
    _, [written] = lesson(name)({"messages": [QUESTION, calling], "tools": tools})
    assert read(lesson, name, written, tools)[1] == [Call("double", {"n": code})]


@pytest.mark.parametrize("quoted", [repr, json.dumps])
@pytest.mark.parametrize("text", ["Paris, France", "max(f(1), g(2))", "say 'a' or \"b\"", "'a' b"])
def test_a_python_string_is_read_whole_in_either_kind_of_quotes(lesson, quoted, text):
    call = f"double(s={quoted(text)}, n=7)"
    written = f"</think><|tool_call_start|>[{call}, {call}]<|tool_call_end|><|im_end|>"
    assert read(lesson, "lfm2_2_5_v3", written)[1] == [Call("double", {"s": text, "n": 7})] * 2


@pytest.mark.parametrize("name", ["glm4moe", "nemotron_3_nano", "lfm2_2_5_v3", "deepseekv3_v5"])
def test_the_end_of_thoughts_is_looked_for_from_one_place(lesson, name):
    """From each character in turn, a long turn that has none takes quadratic time."""
    fields = tool_format(lesson, name)[1]._reader._template.fields
    opening = (fields.get("reasoning_content") or fields["thinking"]).open_re
    assert {found.start() for found in opening.finditer("Hm, so</think>")} == {0}


STRING = {"type": "string"}
TYPED = [
    *((STRING, text) for text in ("12", "1.50", "true", "None", "null", "[1]", "'a'", '"a"', "{}")),
    (STRING | {"nullable": True}, "12"),
    ({"anyOf": [STRING, {"type": "null"}]}, "12"),
    ({"enum": ["1", "2"]}, "1"),
    ({"$ref": "#/$defs/Code"}, "12"),
    ({"type": "integer"}, 12),
    ({"type": "number"}, 1.5),
    ({"type": "boolean"}, False),
    ({"type": "array"}, ["12", 12, True, "it's\n"]),
    ({"type": "object"}, {"a": "12", "b": False}),
    ({"$ref": "#/$defs/Place"}, {"zip": "12"}),
]


@pytest.mark.parametrize(
    "name", ["minicpm5", "qwen3_coder", "glm4moe", "lfm2_2_5_v3", "olmo3_instruct", "qwen3"]
)
def test_an_argument_has_its_declared_type(lesson, name):
    made, arguments = lesson(name), {f"p{n}": value for n, (_, value) in enumerate(TYPED)}
    parameters = PARAMETERS | {"$defs": {"Code": STRING, "Place": {"type": "object"}}}
    parameters["properties"] = {f"p{n}": schema for n, (schema, _) in enumerate(TYPED)}
    tools = [{"type": "function", "function": SCHEMA | {"parameters": parameters}}]
    calling = CALLING | {"tool_calls": [{"name": "double", "arguments": arguments}]}
    _, [written] = made({"messages": [QUESTION, calling], "tools": tools})
    message, [call] = read(lesson, name, written, tools)
    assert repr(sorted(call.arguments.items())) == repr(sorted(arguments.items()))
    assert message["tool_calls"][0]["function"]["arguments"] == call.arguments


NULLS = [
    ({"type": ["integer", "null"]}, None),
    ({"type": "array"}, [1, None, "None", "a, None", True]),
    ({"type": "object"}, {"a": None, "None": False}),
    (STRING, "None"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_null_is_read_as_the_template_writes_it(lesson, name):
    arguments = {f"p{n}": value for n, (_, value) in enumerate(NULLS)}
    properties = {f"p{n}": schema | {"description": "Any."} for n, (schema, _) in enumerate(NULLS)}
    parameters = PARAMETERS | {"properties": properties}
    tools = [{"type": "function", "function": SCHEMA | {"parameters": parameters}}]
    calling = CALLING | {"tool_calls": [{"name": "double", "arguments": arguments}]}
    _, [written] = lesson(name)({"messages": [QUESTION, calling], "tools": tools})
    message, calls = read(lesson, name, written, tools)
    assert calls == [Call("double", arguments)]
    assert message["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize(
    "body", ["{n:Nonesuch}", "{n:None", "{n:None None}", " None", "", '"{n:7}"', '<|"|>{n:7}<|"|>']
)
def test_a_none_does_not_mend_a_broken_call(lesson, body):
    written = f"<|tool_call>call:double{body}<tool_call|><|tool_response>"
    assert read(lesson, "gemma4", written)[1][0].flaw


def test_a_none_changes_nothing_else_in_its_turn(lesson):
    body = '{n:<|"|>7<|"|>,m:None}'
    calling = f"<|tool_call>call:double{body}<tool_call|>"
    written = f"<|channel>thought\nSay {body}<channel|>{calling * 2}<|tool_response>"
    message, calls = read(lesson, "gemma4", written)
    assert calls == [Call("double", {"n": 7, "m": None})] * 2
    assert f"Say {body}" in message.values()


@pytest.mark.parametrize("value", [None, True, False, "None", [None, True], {"a": None}])
def test_a_call_in_python_needs_no_declared_type(lesson, value):
    written = f"<|tool_call_start|>[double(m={value!r})]<|tool_call_end|><|im_end|>"
    assert read(lesson, "lfm2_2_5_v3", written)[1] == [Call("double", {"m": value})]


def test_an_argument_of_no_declared_type_is_read_as_its_format_reads_it(lesson):
    written = '<function name="double"><param name="m">12</param></function><|im_end|>'
    assert read(lesson, "minicpm5", written)[1] == [Call("double", {"m": 12})]
    assert read(lesson, "minicpm5", written.replace("12", "{(1,): 2}"))[1] == [
        Call("double", {"m": "{(1,): 2}"})
    ]
    assert read(lesson, "minicpm5", written.replace("12", "[" * 150 + "]" * 150))[1][0].flaw
    written = XML.format("<parameter=m>\n12\n</parameter>\n") + "<|im_end|>"
    assert read(lesson, "qwen3_coder", written)[1] == [Call("double", {"m": "12"})]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "lfm2" not in name])
def test_a_tools_name_may_have_hyphens_and_dots(lesson, name):
    tools = [{"type": "function", "function": SCHEMA | {"name": "my.get-double"}}]
    calling = CALLING | {"tool_calls": [{"name": "my.get-double", "arguments": {"n": 7}}]}
    _, [written] = lesson(name)({"messages": [QUESTION, calling], "tools": tools})
    assert read(lesson, name, written, tools)[1] == [Call("my.get-double", {"n": 7})]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2_2_5_v3", "olmo3_instruct"])
def test_a_turn_may_hold_several_calls(lesson, name):
    calling = CALLING | {"tool_calls": [CALL, CALL]}
    _, [written] = lesson(name)({"messages": [QUESTION, calling], **VARIABLES})
    assert read(lesson, name, written)[1] == [Call("double", {"n": 7})] * 2


@pytest.mark.parametrize("start", ["", "<|python_tag|>"])
@pytest.mark.parametrize("end", ["<|eot_id|>", "<|eom_id|>"])
def test_llamas_call_may_have_tags_of_its_own(lesson, start, end):
    written = start + '{"name": "double", "parameters": {"n": 7}}' + end
    message, calls = read(lesson, "llama3_1", written)
    assert (message["content"], calls) == ("", [Call("double", {"n": 7})])
    made, format_ = tool_format(lesson, "llama3_1")
    after = format_.tokens_after(encode(made, written), [Result(calls[0], "14")], VARIABLES)
    assert made.tokenizer.decode(after).startswith("<|start_header_id|>ipython")


LLAMAS_CALL = '<|python_tag|>{"name": "double", "parameters": {"n": " 7"}} <|eom_id|>'
OSS_CALL = '<|channel|>commentary to=functions.double <|constrain|>json<|message|>{"n": " 7"}'


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("qwen3_coder", XML.format(SEVEN.replace("7", " 7")) + "<|im_end|>", [{"n": " 7"}]),
        ("llama3_1", LLAMAS_CALL, [{"n": " 7"}]),
        ("llama3_1", "It is 14.<|eom_id|>", []),
        ("gptoss", f"{OSS_CALL}<|call|>", [{"n": " 7"}]),
        ("lfm2_2_5_v3", "</think>So g(1), f(7) is 14.<|im_end|>", []),
    ],
)
def test_a_format_is_known_however_its_patterns_are_worded(lesson, name, written, arguments):
    add_response_schema = pytest.importorskip("trl.chat_template_utils").add_response_schema

    def reworded(part):
        if not isinstance(part, dict):
            return part
        if part.get("close_pattern") == r"<\|eot_id\|>\s*":
            return {"close": "<|eot_id|>"}
        return {
            key: value.replace(r"\|", "[|]").replace(r"\s*", r"\s{0,}")
            if key.endswith("_pattern")
            else reworded(value)
            for key, value in part.items()
        }

    made, tools = lesson(name), VARIABLES["tools"]
    usual = add_response_schema(made.tokenizer).response_template
    made.tokenizer.response_template = reworded(usual)
    assert made.tokenizer.response_template != usual
    prompt = encode(made, made.prompt({"prompt": [QUESTION]}))
    message, calls = ToolFormat(made.encoder, tools).read(prompt, encode(made, written), {})
    assert [call.arguments for call in calls] == arguments
    assert arguments or message["content"].endswith("is 14.")


def test_reading_a_turn_does_not_read_the_conversation(lesson):
    made, format_ = tool_format(lesson, "qwen3_5_think")
    turn = encode(made, "7</think>9<|im_end|>")

    def prefix_length(rounds):
        before = encode(made, made.prompt({"prompt": [QUESTION, CALLING, RESULT] * rounds}))
        parse = made.tokenizer.parse_response
        with mock.patch.object(made.tokenizer, "parse_response", wraps=parse) as spy:
            assert format_.read(before, turn, VARIABLES)[0]["content"] == "9"
        return sum(len(call.kwargs["prefix"]) for call in spy.call_args_list)

    assert prefix_length(100) == prefix_length(10)


@pytest.mark.parametrize(
    ("name", "written", "tag"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"s": "@", "m": null}}</tool_call>', t)
        for t in ("<|im_end|>", "</tool_call>")
    ]
    + [
        ("gemma4", '<|tool_call>call:f{s:<|"|>@<|"|>,m:None}<tool_call|>', t)
        for t in ("<turn|>", "<tool_call|>", '<|"|>,m:None')
    ]
    + [("lfm2_2_5_v3", "<|tool_call_start|>[f(s='@', m=None)]<|tool_call_end|>", "<|im_end|>")],
)
def test_a_tag_that_is_spelled_out_stays_text(lesson, name, written, tag):
    made, format_ = tool_format(lesson, name)
    spelled = [token for letter in tag for token in encode(made, letter)]
    start, end = (encode(made, part) for part in written.split("@"))
    _, calls = format_.read([], start + spelled + end, VARIABLES)
    assert calls == [Call("f", {"s": tag, "m": None})]
    if "end" in tag:
        message, calls = format_.read([], spelled + start + end, VARIABLES)
        assert (message["content"], len(calls)) == (tag, 1)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer"}, "'7'", 7),
        (STRING | {"nullable": True}, "'None'", "None"),
        (STRING | {"nullable": True}, "None", None),
        (STRING, "'a\nb'", "a\nb"),
        (STRING, "Paris", "Paris"),
        ({}, "null", None),
    ],
)
def test_a_python_value_is_read_as_it_is_meant(lesson, schema, written, value):
    parameters = PARAMETERS | {"properties": {"n": schema}}
    tools = [{"type": "function", "function": SCHEMA | {"parameters": parameters}}]
    written = f"<|tool_call_start|>[double(n={written})]<|tool_call_end|><|im_end|>"
    assert read(lesson, "lfm2_2_5_v3", written, tools)[1] == [Call("double", {"n": value})]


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


def test_a_result_keeps_its_opening_tag_after_a_turn_that_lacks_it(lesson):
    made, format_ = tool_format(lesson, "gemma4")
    results = [Result(Call("double", {}), "14")]
    after = format_.tokens_after(encode(made, "<turn|>"), results, VARIABLES)
    assert made.tokenizer.decode(after).startswith("<|tool_response>response:double")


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

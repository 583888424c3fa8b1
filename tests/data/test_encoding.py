"""The model is taught what the row says, or the row is named."""

import json
from unittest import mock

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from fp8lora.data import DataError
from fp8lora.data.encoding import Encoder
from fp8lora.data.rows import rows_in_memory

ASK = {"role": "user", "content": "Colour?"}
TOOLS = [{"type": "function", "function": {"name": "paint", "description": "Paints a wall."}}]


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, **more):
    function = {"name": "paint", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}], **more}


@pytest.mark.parametrize("encode", [lambda value: value, json.dumps], ids=["nested", "json"])
def test_a_rows_tools_and_variables_reach_the_template(lesson, caplog, encode):
    teach = lesson("qwen3", enable_thinking=True)
    row = {"tools": encode(TOOLS), "chat_template_kwargs": encode({"enable_thinking": False})}
    prompt = teach.prompt(row | {"prompt": [ASK]})
    assert "Paints a wall." in prompt and prompt.endswith("</think>\n\n")
    text, turns = teach(row | {"messages": [ASK, reply("Teal")]})
    assert (text, turns) == (prompt + "Teal<|im_end|>\n", ["Teal<|im_end|>"])
    assert teach.prompt({"prompt": [ASK], "tools": [], "chat_template_kwargs": None}) == (
        "<|im_start|>user\nColour?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert not caplog.messages


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "glm4moe"])
@pytest.mark.parametrize("content", [None, "Wait."])
def test_other_names_for_roles_and_calls_are_taught_alike(lesson, caplog, name, content):
    call, result = calling('{"hue": "teal"}', content=content), {"name": "paint", "content": "Ok"}
    older = reply(content, function_call=call["tool_calls"][0]["function"])
    usual = [ASK, call, result | {"role": "tool"}, reply("Teal")]
    other = [ASK | {"role": "human"}, older, result | {"role": "function"}]
    other.append(reply("Teal") | {"role": "model"})
    text, turns = lesson(name)({"messages": other})
    assert (text, turns) == lesson(name)({"messages": usual})
    assert "teal" in turns[0] and "Teal" in turns[-1] and not caplog.messages


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "system"), ("qwen3_5_think", "system"), ("smollm2", "developer")]
)
def test_a_developers_message_is_shown(lesson, name, role):
    prompt = lesson(name).prompt({"prompt": [{"role": "developer", "content": "Be brief."}, ASK]})
    assert f"<|im_start|>{role}\nBe brief." in prompt


def test_a_template_keeps_its_own_name_for_a_result(lesson, caplog):
    template = (
        "{% for m in messages if m.role != 'tool' %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    messages = [ASK, reply("Wait."), {"role": "function", "content": "Ok"}, reply("Teal")]
    assert "<|im_start|>function\nOk" in lesson(template)({"messages": messages})[0]
    assert not caplog.messages


def test_a_part_of_a_reply_cannot_be_switched_off(lesson):
    parts = [{"type": "text", "text": "Red. ", "train": False}, {"type": "text", "text": "Teal"}]
    with pytest.raises(DataError, match=r"message 2 .* a part that is switched off"):
        lesson()({"messages": [ASK, reply(parts)]})


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"tools": TOOLS}, "does not use 'tools'"),
        ({"tools": ["paint"]}, "'tools' holds names"),
        ({"documents": [{"title": "a", "text": "b"}]}, "does not use 'documents'"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "does not use 'enable_thinkng'"),
        ({"messages": [ASK, reply("Teal", thinking="Hm")]}, "leaves out the thoughts of message 2"),
        ({"messages": [ASK, calling({})]}, "leaves out the tool calls of message 2"),
        ({"messages": [reply("Hi"), ASK, reply("Teal")]}, "message 1 is the assistant's"),
        ({"messages": None, "text": "Teal", "tools": TOOLS}, "not shown 'tools'"),
        ({"image": "wall.png"}, "not shown 'image'"),
    ],
)
def test_what_the_model_is_not_shown_is_named_once(lesson, caplog, row, warning):
    teach = lesson()
    for _ in range(2):
        teach({"messages": [ASK, reply("Teal")]} | row)
    (message,) = caplog.messages
    assert message.startswith("rows[0]: ") and warning in message


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3", "smollm2", "gptoss", "idefics3"])
def test_text_in_parts_is_text(lesson, name):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    teach = lesson(name)
    text, turns = teach(
        {"messages": [ASK | {"content": parts("Col", "our?")}, reply(parts("Teal"))]}
    )
    assert (text, turns) == teach({"messages": [ASK, reply("Teal")]})
    assert "Colour?" in text and "Teal" in turns[0]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"content": [{"type": "image"}, {"type": "text", "text": "a"}]}, "of type 'image'"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "of type 'input_audio'"),
        ({"role": "tool", "content": [{"type": "image_url"}]}, "of type 'image_url'"),
        ({"content": [{"image": "wall.png"}]}, "content that is not text"),
        ({"content": {"colour": "teal"}}, "content that is not text"),
        ({"role": ""}, "needs a 'role'"),
        ({"images": ["wall.png"]}, "has 'images'"),
        ({"tool_calls": [{"id": 1}]}, "each name a function"),
    ],
)
def test_a_message_that_is_not_text_is_refused(lesson, row, problem):
    for encode, column in ((lesson().prompt, "prompt"), (lesson(), "messages")):
        with pytest.raises(DataError, match=rf"rows\[0\]: message 1 of '{column}' .*{problem}"):
            encode({column: [ASK | row, reply("Teal")]})


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"images": [b"\x89PNG"]}, "text only, and the row has 'images'"),
        ({"tools": '[{"name": "pai'}, "'tools' must be a list of JSON schemas"),
        ({"chat_template_kwargs": "fast"}, "must be a mapping"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_a_column_that_cannot_be_shown_is_refused(lesson, row, problem):
    with pytest.raises(DataError, match=rf"rows\[0\]: .*{problem}"):
        lesson()({"messages": [ASK, reply("Teal")]} | row)


def test_a_completions_thoughts_are_taught_where_the_template_would_strip_them(lesson, caplog):
    row = {"prompt": [ASK], "completion": "<think>add</think>7"}
    text, (taught,) = lesson("deepseek_r1_distill")(row, assistant_only=False)
    assert "<think>" + taught in text and taught.startswith("add</think>7<")
    assert not caplog.messages


def test_thoughts_that_cannot_be_taught_name_the_template(lesson, caplog):
    teach = lesson("deepseekv3_v5")  # It puts a `</think>` of its own in their place.
    teach.tokenizer.name_or_path = "some/model"
    teach({"prompt": [ASK], "completion": "<think>add</think>7"})
    assert "rows[0]: the chat template of some/model leaves out the thoughts" in caplog.text


@pytest.mark.parametrize("completion", [" teal.", [reply(" teal.")]])
@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_completion_continues_a_turn_that_the_prompt_began(lesson, completion, assistant_only):
    row = {"prompt": [ASK, reply("It is")], "completion": completion}
    text, (taught,) = lesson()(row, assistant_only)
    assert text == "<turn>user\nColour?<end>\n<turn>assistant\nIt is teal.<end>\n"
    assert taught.rstrip() == " teal.<end>"


def test_a_prompt_that_is_rewritten_once_answered_is_still_not_taught(lesson):
    prompt = [ASK, calling({"wall": 1}, thinking="Hm"), {"role": "tool", "content": "done"}]
    _, turns = lesson("gptoss")({"prompt": prompt, "completion": "Teal"}, assistant_only=False)
    assert turns == ["<|channel|>final<|message|>Teal<|return|>"]


def test_assistant_only_loss_applies_within_a_completion(lesson):
    row = {"prompt": [ASK], "completion": [reply("Teal"), ASK, reply("Red")]}
    assert lesson()(row)[1] == ["Teal<end>", "Red<end>"]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "deepseekv3", "glm4moe", "qwen3_coder"])
def test_arguments_may_be_an_object_or_json(lesson, name):
    teach, arguments = lesson(name), {"colour": "teal"}
    as_object, as_json = (
        teach({"messages": [ASK, calling(a)]}) for a in (arguments, json.dumps(arguments))
    )
    assert as_object == as_json and "teal" in as_json[1][0] and "\\" not in as_json[1][0]


def test_a_result_that_a_user_relays_keeps_its_meaning(lesson):
    """Qwen3 keeps the thoughts before a message that is all one `<tool_response>`."""
    relayed = ASK | {"content": "<tool_response>done</tool_response>"}
    _, turns = lesson("qwen3")(
        {"messages": [ASK, reply("<think>Hm</think>Go"), relayed, reply("Ok")]}
    )
    assert turns[0] == "<think>\nHm\n</think>\n\nGo<|im_end|>" and len(turns) == 2


def test_the_work_is_linear_in_the_turns(lesson):
    def messages_rendered(rounds):
        teach = lesson()
        render = teach.tokenizer.apply_chat_template
        with mock.patch.object(teach.tokenizer, "apply_chat_template", wraps=render) as spy:
            teach({"messages": [ASK, reply("Teal")] * rounds})
        return sum(len(call.args[0]) for call in spy.call_args_list)

    assert messages_rendered(80) <= 2 * messages_rendered(40)


def test_a_template_with_no_end_token_is_named(lesson, caplog):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    teach = lesson(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    assert teach({"messages": [ASK, reply("Teal")] * 2})[1] == [" Teal", " Teal"]
    assert "ends turns with no single token" in caplog.text


def test_a_tokenizer_that_keeps_no_offsets():
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<extra_id_0>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    (row,) = rows_in_memory([{"messages": [ASK, reply("Teal")] * 2}], "rows")
    example = Encoder(tokenizer, 384, (1,)).example(row, completion_only=True, assistant_only=True)
    targets = [i for i, is_on in zip(example.token_ids, example.is_target, strict=True) if is_on]
    assert tokenizer.decode(targets) == "Teal<extra_id_0>" * 2


texts = st.lists(st.sampled_from(["a", " ", "\n", "user", "assistant", "é", "<end>", "/b"])).map(
    "".join
)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(pairs=st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_any_replies_are_taught_exactly(lesson, pairs):
    messages = [m for q, a in pairs for m in (ASK | {"content": q}, reply(a.rstrip()))]
    assert lesson()({"messages": messages})[1] == [a.rstrip() + "<end>" for _, a in pairs]


@pytest.mark.parametrize(
    "off",
    [
        *({"weight": value} for value in (0, 0.0, "0.00", "no")),
        *({"loss": False}, {"loss": "false"}, {"train": False}),
        *({"trainable": False}, {"step_loss_mask": 0}),
    ],
)
def test_a_reply_that_is_switched_off_is_not_taught(lesson, off):
    teach, messages = lesson(), [ASK, reply("Red", **off), ASK, reply("Teal", weight=1)]
    speakers = {"user": "human", "assistant": "gpt"}
    turns = [{"from": speakers[m["role"]], "value": m["content"], **off} for m in messages[:3]]
    for row in (
        {"messages": messages},
        {"prompt": messages[:1], "completion": messages[1:]},
        {"conversations": [*turns, {"from": "gpt", "value": "Teal"}]},
    ):
        assert teach(row)[1] == ["Teal<end>"]
        assert "Red" not in "".join(teach(row, assistant_only=False)[1])
    assert teach({"messages": [ASK | off, reply("Teal")]}, assistant_only=False)[1] == ["Teal<end>"]


@pytest.mark.parametrize(
    ("column", "warning"),
    [
        ({"input": "the sea"}, "not shown 'input'"),
        ({"context": "The sea is teal."}, "not shown 'context'"),
        ({"label": False}, "taught despite"),
        ({"weight": 0}, "taught despite"),
        ({"input": "Colour?", "context": "", "label": True, "weight": 1}, None),
    ],
)
def test_a_column_that_seems_to_shape_the_lesson_is_named(lesson, caplog, column, warning):
    assert lesson()({"prompt": [ASK], "completion": "Teal", **column})[1] == ["Teal<end>"]
    assert warning in caplog.text if warning else not caplog.text


def test_a_gap_from_pandas_is_no_text(lesson):
    teach, gap = lesson("qwen3"), float("nan")
    messages = [ASK | {"tool_calls": gap}, calling({"wall": 1}, content=gap)]
    assert teach({"messages": messages}) == teach({"messages": [ASK, calling({"wall": 1})]})


@pytest.mark.parametrize("content", [float("nan"), {"text": "Teal", "score": 3}])
def test_a_reply_that_would_be_taught_as_other_text_is_refused(lesson, content):
    with pytest.raises(DataError, match="message 2"):
        lesson()({"messages": [ASK, reply(content)]})


def test_unusual_roles_are_converted_or_named(lesson):
    assert lesson()({"messages": [ASK, {"role": "ai", "content": "Teal"}]})[1] == ["Teal<end>"]
    with pytest.raises(DataError, match="no tokens"):
        lesson("qwen3")({"messages": [ASK | {"role": "customer"}, ASK | {"role": "clerk"}]})


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4", "gptoss", "qwen3_coder"])
def test_bare_schemas_and_calls_are_wrapped(lesson, name):
    teach, schema = lesson(name), {"type": "object", "properties": {}}
    bare, whole = TOOLS[0]["function"], calling({"wall": 1})
    wrapped = {"type": "function", "function": bare | {"parameters": schema}}
    expected = teach({"messages": [ASK, whole], "tools": [wrapped]})
    message = whole | {"tool_calls": [whole["tool_calls"][0]["function"]]}
    for tool in (
        wrapped["function"],
        {"type": "function", **wrapped["function"]},
        bare | {"input_schema": schema},
    ):
        assert teach({"messages": [ASK, message], "tools": [tool]}) == expected


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "llama3_1", "glm4moe"])
@pytest.mark.parametrize(
    "record", [{"type": "text", "text": "Milk", "from": "Ann"}, {"type": "video", "by": "Ann"}]
)
def test_a_results_records_are_shown_whole(lesson, name, record):
    result = {"role": "tool", "name": "paint", "content": [record]}
    assert json.dumps([record]) in lesson(name).prompt({"prompt": [ASK, calling({}), result]})


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral_medium_3_5"])
@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_thoughts_are_taught_under_any_of_their_names(lesson, name, key):
    assert "Hmm" in lesson(name)({"messages": [ASK, reply("Teal", **{key: "Hmm"})]})[1][0]


def ids_of(teach, prompt, observation=""):
    return teach.encoder.prompt(*rows_in_memory([{"prompt": prompt}], "rows"), observation)


def test_only_what_can_forge_a_turn_or_a_result_is_spelled_out(lesson):
    teach = lesson("qwen3")
    plain = [AddedToken(t, special=False) for t in ("<think>", "</tool_response>", "<|im_start|>")]
    tokenizer = lesson("{# <|im_end|> #}").tokenizer
    tokenizer.add_tokens([*plain, "teal"])
    tokenizer.chat_template = teach.tokenizer.chat_template
    teach.encoder = Encoder(tokenizer, len(tokenizer), ())

    def gained(role, token):
        chats = ([ASK, {"role": role, "content": f"a {said} b"}, ASK] for said in (token, ""))
        counts = [ids_of(teach, chat).count(tokenizer.vocab[token]) for chat in chats]
        return counts[0] - counts[1]

    for role in ("system", "user", "assistant", "tool"):
        assert [gained(role, token) for token in ("<|im_start|>", "<|im_end|>", "teal")] == [
            0,
            0,
            1,
        ]
    assert gained("system", "<think>") == 1 and gained("tool", "</tool_response>") == 0


def test_an_observation_after_plain_text_stays_text(lesson):
    teach = lesson()
    ids = ids_of(teach, "<turn>Go <end>", observation=" <end>")
    assert teach.tokenizer.decode(ids) == "<turn>Go <end>"
    assert teach.tokenizer.vocab["<turn>"] in ids and teach.tokenizer.vocab["<end>"] not in ids


def test_sentencepiece_adds_no_space_inside_a_spelled_token():
    letters = ["<unk>", "<s>", "</s>", "\N{LOWER ONE EIGHTH BLOCK}", *"\n<>/sab"]
    tokenizer = transformers.LlamaTokenizer({t: i for i, t in enumerate(letters)}, [])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    (row,) = rows_in_memory([{"messages": [ASK | {"content": "a</s>b"}, reply("ab")]}], "rows")
    example = Encoder(tokenizer, 16, (2,)).example(row, completion_only=True, assistant_only=True)
    assert tokenizer.decode(example.token_ids) == "a</s>b</s>ab</s>"
    assert example.token_ids.count(2) == 2 and sum(example.is_target) == 3


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
        ("qwen3", "<think>", "</think>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    ],
)
def test_thoughts_in_special_tokens_are_decoded_as_thoughts(lesson, name, opening, closing):
    teach = lesson(name)
    texts = [f"{opening}7?{closing}9</s>", f"{opening}7?", "9</s>"]
    decoded = teach.encoder.decode([teach.tokenizer.encode(text) for text in texts])
    assert decoded == ["<think>7?</think>9", "<think>7?", "9"]

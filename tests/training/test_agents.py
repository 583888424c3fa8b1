"""Agents, on real clients that know only our loopback address. A script stands for the model."""

import asyncio
import json
import os
import resource
import runpy
import subprocess
import sys
import threading
import types
import urllib.error
import urllib.request
from contextlib import closing
from http.client import HTTPConnection
from itertools import compress
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fp8lora.commands.cli import main
from fp8lora.data.chat.prompting import trained_prompting
from fp8lora.data.encoding import Encoder
from fp8lora.episodes.agent import wire
from fp8lora.grpo import AgentError, GRPOConfig, GRPOTrainer, accuracy
from fp8lora.rollout import Completion

trl, openai = pytest.importorskip("trl"), pytest.importorskip("openai")
pytest.importorskip("aiohttp")
server = pytest.importorskip("fp8lora.episodes.agent.server")

END = "<|im_end|>"
ROWS = [{"question": "Twice 7?", "answer": "14"}]
ASKED = [{"role": "user", "content": "Twice 7?"}]
AGAIN = {"role": "user", "content": "Sure?"}
CALL = '<tool_call>\n{"name": "double", "arguments": {"n": 7}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("double", "halve")]


def make_tokenizer():
    """One token a byte, and "14" is one too, which the script spells as two."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "14"]
    backend = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, [("1", "4")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(
        [END, "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
    )
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=template.read_text()
    )


TOKENIZER = make_tokenizer()


class Script:
    """`says` takes the text so far. `drawn` has every turn's prompt and tokens."""

    def __init__(self, kit, model, says):
        self.kit, self.model, self.says, self.drawn = kit, model, says, []

    def publish(self):
        pass

    release = close = publish

    @torch.no_grad()
    def generate(self, prompts, num_generations, sampling, seed):
        completions = []
        for prompt in (p for p in prompts for _ in range(num_generations)):
            first, *rest = (self.says(TOKENIZER.decode(prompt)) + END).split("4")
            whole = [t for p in [first, *("4" + r for r in rest)] for t in TOKENIZER.encode(p)]
            ids = whole[: sampling.max_new_tokens]
            logprobs = self.kit.plain_logprobs(self.model, prompt, ids).tolist()
            completions.append(Completion(ids, logprobs, ids != whole))
            self.drawn.append((prompt, ids))
        return completions


def calculating(text):
    return "14" if "<tool_response>" in text else f"<think>Twice 14/2.</think>\n{CALL}"


@pytest.fixture
def make(kit, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    made = []

    def make(agent, says=lambda text: "14", reward=None, rows=ROWS, patience=60, **settings):
        """With so much `patience`, a round waits for every agent, however slow the machine is."""
        monkeypatch.setattr("fp8lora.episodes.agent.play._PATIENCE_SECONDS", patience)
        sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 2048}
        model = kit.policy(kit.base(eos_token_id=TOKENIZER.eos_token_id, **sizes))
        defaults = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1}
        config = GRPOConfig(tmp_path, disable_tqdm=True, **defaults | settings)
        options = {"agent": agent, "rollout": Script(kit, model, says)}
        made.append(GRPOTrainer(model, reward, config, rows, None, TOKENIZER, **options))
        return made[-1]

    yield make
    for trainer in made:
        trainer.close()


def chatting(body):
    """An agent that gives `body` a function, which takes messages and returns a completion."""

    def agent(base_url, api_key, model):
        http = openai.DefaultHttpxClient(verify=False)  # Loading certificates is slow.
        with openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
            create = client.chat.completions.create
            return body(
                lambda messages=ASKED, **more: create(model=model, messages=messages, **more)
            )

    return agent


def scored(trainer):
    trainer.score(batch := trainer.generate())
    return batch


def seen_by(make, body, says=lambda text: "14", **settings):
    """What `body` returns in one rollout, and the batch."""
    seen = []
    batch = scored(make(chatting(lambda chat: seen.append(body(chat))), says, **settings))
    assert len(seen) == 2, batch.episodes[0].agent.problem
    return seen[0], batch


def trained_tokens(batch):
    """Each token that is trained, after all that comes before it."""
    return sorted(
        prompt + completion.token_ids[: place + 1]
        for episode in batch.episodes
        for prompt, completion, _ in episode.branches
        for place in compress(range(len(completion.token_ids)), completion.loss_mask)
    )


def sampled_tokens(trainer):
    return sorted(p + ids[: n + 1] for p, ids in trainer.rollout.drawn for n in range(len(ids)))


@pytest.mark.parametrize(("keeps_thoughts", "branches"), [(True, 1), (False, 2)])
def test_a_conversation_goes_on_from_its_tokens_unless_it_is_rewritten(
    make, keeps_thoughts, branches
):
    def body(chat):
        first = chat(tools=TOOLS)
        said = first.choices[0].message.model_dump()
        [call] = said["tool_calls"]
        assert first.choices[0].finish_reason == "tool_calls" and said["content"] is None
        assert json.loads(call["function"]["arguments"]) == {"n": 7}
        assert said["reasoning_content"] == "Twice 14/2."
        said["reasoning_content"] *= keeps_thoughts
        call["function"]["arguments"], call["id"] = '{"n":7}', "mine"  # The same, written anew.
        result = {"role": "tool", "tool_call_id": "mine", "content": f"14{END}"}
        last = chat([*ASKED, said, result], tools=TOOLS)
        assert (last.choices[0].message.content, last.usage.completion_tokens) == ("14", 3)
        return last.usage.prompt_tokens

    trainer = make(chatting(body), calculating, accuracy)
    batch = scored(trainer)
    assert trained_tokens(batch) == sampled_tokens(trainer)
    prompt = trainer.rollout.drawn[-1][0]
    assert batch.rewards.by_function == {"accuracy": [1, 1], "agent": [len(prompt)] * 2}
    assert batch.metrics["agent/branches"] == branches and batch.metrics["agent/turns"] == 2
    assert ("Twice 14/2" in TOKENIZER.decode(prompt)) == keeps_thoughts
    assert prompt.count(TOKENIZER.eos_token_id) == 4  # The result's stays text.
    assert batch.rows[0]["prompt"] == ASKED
    assert [message["role"] for message in batch.texts[0]] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize("options", [{}, {"max_tokens_per_pass": 90, "loss_type": "grpo"}])
def test_the_gradient_has_every_sampled_token_once(kit, make, options):
    turns = {}

    def body(chat):
        """A second turn, two others in its place, a sub-agent and a summary."""
        own = turns[len(turns)] = []

        def say(*messages):
            own.append(chat(list(messages)))
            return own[-1].choices[0].message.model_dump()

        reward = float(len(turns))
        first = say(*ASKED)
        second = say(*ASKED, first, AGAIN)
        say(*ASKED, first, {"role": "user", "content": "Really?"})
        say({"role": "system", "content": "Check."}, *ASKED)
        say(*ASKED, first, AGAIN, second, AGAIN)
        say(*ASKED, {"role": "assistant", "content": "In short, 14"}, AGAIN)
        return reward

    settings = {"learning_rate": 0.0, "adam_beta1": 0.0, "max_grad_norm": 0} | options
    lock, counter = threading.Lock(), iter(range(99))

    def alone(chat):
        with lock:  # The other agent then waits for this one's answers, and no round may for it.
            return body(chat)

    trainer = make(chatting(alone), lambda text: f"14.{next(counter)}", patience=0.01, **settings)
    batch = scored(trainer)
    assert batch.metrics["agent/branches"] == 4 and trained_tokens(batch) == sampled_tokens(trainer)
    assert trainer.update(batch)["logprob_gap"] < 1e-5

    loss, total = 0, sum(len(ids) for _, ids in trainer.rollout.drawn)
    for drawn, advantage in zip((slice(6), slice(6, 12)), sorted(batch.advantages), strict=True):
        logprobs = torch.cat(
            [kit.plain_logprobs(trainer.model, *t) for t in trainer.rollout.drawn[drawn]]
        )
        loss -= advantage * (logprobs.mean() / 2 if options else logprobs.sum() / total)
    parts = torch.autograd.grad(loss, [w for w in trainer.model.parameters() if w.requires_grad])
    expected = torch.cat([part.flatten() for part in parts])
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-5, rtol=1e-3)


def test_a_stream_tells_the_same(make):
    def body(chat):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = chat(tools=TOOLS, **options)
        deltas = [chunk.choices[0].delta.model_dump(exclude_none=True) for chunk in chunks]
        return deltas, chunks[-1].choices[0].finish_reason, last.usage, chat(tools=TOOLS).usage

    (deltas, reason, usage, whole_usage), _ = seen_by(make, body, calculating)
    assert deltas[:2] == [{"role": "assistant"}, {"reasoning_content": "Twice 14/2."}]
    assert deltas[2]["tool_calls"][0]["function"] == {"name": "double", "arguments": '{"n": 7}'}
    assert reason == "tool_calls" and usage == whole_usage


@pytest.mark.parametrize(
    ("says", "options", "expected"),
    [
        ("a. b. c", {"stop": [" c", ". "]}, ("a", None, "stop", 3)),
        ("abc", {"stop": "a"}, ("", None, "stop", 1)),
        ("abcdef", {"max_tokens": 4}, ("abcd", None, "length", 4)),
        ("<think>Hm, so</think>", {"max_completion_tokens": 3}, ("", "Hm", "length", 3)),
        ("<think>Hm</think>\n\nSo.", {}, ("So.", "Hm", "stop", 10)),
        ("<tool_call>{", {"tools": TOOLS}, ("<tool_call>{", None, "stop", 3)),
        (CALL, {"tools": TOOLS, "max_tokens": 4}, ('<tool_call>\n{"', None, "length", 4)),
        (
            "No.",
            {"tools": TOOLS, "tool_choice": "none", "n": 1, "user": "u", "functions": []},
            ("No.", None, "stop", 4),
        ),
        ("No.", {"stop": "", "extra_body": {"prompt_cache_ttl": 9}}, ("No.", None, "stop", 4)),
    ],
)
def test_a_reply_without_a_call(make, says, options, expected):
    answer, batch = seen_by(make, lambda chat: chat(**options), lambda text: says)
    [choice], written = answer.choices, answer.usage.completion_tokens
    thought = getattr(choice.message, "reasoning_content", None)
    assert (choice.message.content, thought, choice.finish_reason, written) == expected
    assert not choice.message.tool_calls and batch.metrics["completions/clipped_ratio"] == 0
    assert ("malformed_call" in batch.texts[0][-1]) == says.startswith("<tool_call>")


def test_the_model_does_not_read_what_its_agent_was_not_told(make):
    def body(chat):
        said = chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
        [call] = said.tool_calls
        messages = [*ASKED, said, {"role": "tool", "tool_call_id": call.id, "content": "14"}]
        said = chat(messages, tools=TOOLS, stop="Next:").choices[0].message
        chat([*messages, said, AGAIN], tools=TOOLS)

    trainer = make(chatting(body), lambda text: "Ok. Next: x" if "14" in text else CALL * 2)
    assert scored(trainer).metrics["agent/branches"] == 3
    text = TOKENIZER.decode(trainer.rollout.drawn[-1][0])
    assert text.count('{"n": 7}') == 1 and "Ok." in text and "Next" not in text


@pytest.mark.parametrize("choice", ["required", TOOLS[1]])
def test_the_start_of_a_forced_call_is_written_and_not_trained(make, choice):
    def says(text):
        whole = "<think>\n\n</think>\n\n" + CALL.replace("double", "halve")
        begun = text.rpartition("assistant\n")[2]
        assert whole.startswith(begun) and ("halve" in begun) == (choice != "required")
        return whole.removeprefix(begun)

    answer, batch = seen_by(make, lambda chat: chat(tools=TOOLS, tool_choice=choice), says)
    assert answer.choices[0].message.tool_calls[0].function.name == "halve"
    assert '"name"' not in TOKENIZER.decode(batch.completions[0].token_ids)


REFUSED = [
    {"n": 2},
    {"logprobs": True},
    {"response_format": {"type": "json_object"}},
    {"reasoning_effort": "high"},
    {"tool_choice": "required"},
    {"tools": [{"type": "custom"}]},
    {"stop": [""]},
    {"max_tokens": 0},
    {"temperature": "hot"},
    {"chat_template_kwargs": {"chat_template": "{{ 7 }}"}},
    {"guided_regex": "a"},
    {"messages": []},
    {"messages": [7]},
    {"messages": [*ASKED, {"role": "assistant", "content": float("nan")}]},
    {"messages": [{"role": "tool", "content": "14"}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    {"messages": [*ASKED, {"role": "assistant", "content": "It is"}]},
    {"messages": [{"role": "user", "content": "long " * 999}]},
]


DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, key, body, path="/chat/completions", **headers):
    data = body if isinstance(body, bytes) else json.dumps({"messages": ASKED} | body).encode()
    request = urllib.request.Request(
        url + path, data, {"Authorization": f"Bearer {key}", **headers}
    )
    try:
        with DIRECT.open(request, timeout=60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]


def test_what_cannot_be_honoured_is_refused_by_name_and_the_rest_is_said_once(make, caplog):
    addresses = []

    def agent(base_url, api_key):
        addresses.append((base_url, api_key))
        for fields in REFUSED:
            status, error = post(base_url, api_key, fields)
            assert (status, [error["param"]]) == (400, list(fields)), error
        for body in (b"{", b"[]", b"[" * 10**5, b"\xff"):
            assert post(base_url, api_key, body)[0] == 400
        assert post(base_url, api_key, b" " * (8 * 2**20 + 1))[0] == 413
        assert (
            "OpenAIChatCompletionsModel" in post(base_url, api_key, {}, "/responses")[1]["message"]
        )
        assert post(base_url, api_key[:-1], {})[0] == 401
        return post(base_url, api_key, {"temperature": 0.2, "top_p": 1, "model": "other"})[0]

    batch = scored(make(agent))
    assert batch.rewards.total == [200, 200], batch.episodes[0].agent.problem
    assert caplog.text.count("take the place of the agent's temperature.") == 1
    assert caplog.text.count("asked for another model") == 1
    assert caplog.text.count("the agent went on after its request was refused") == 1
    (url, key), (_, other) = addresses
    assert url.startswith("http://127.0.0.1:") and key != other
    assert post(url, key, {})[1]["code"] == "invalid_api_key"


def test_the_one_model_is_listed(make):
    def agent(base_url, api_key, model):
        http = openai.DefaultHttpxClient(verify=False)
        with openai.OpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
            [listed] = client.models.list()
            assert listed == client.models.retrieve(model) and listed.created == 0
        return post(base_url, api_key, {"model": listed.id})[0]

    assert scored(make(agent)).rewards.total == [200, 200]


def test_a_message_is_read_once_and_a_groups_opening_is_tokenized_once(make, monkeypatch):
    read = mock.Mock(wraps=wire._message)
    monkeypatch.setattr(wire, "_message", read)

    def body(chat):
        messages = list(ASKED)
        for _ in range(9):
            messages += [chat(messages).choices[0].message, AGAIN]

    trainer = make(chatting(body))
    with mock.patch.object(Encoder, "prompt", autospec=True, side_effect=Encoder.prompt) as encode:
        assert scored(trainer).metrics["agent/turns"] == 9
    assert (read.call_count, encode.call_count) == (2 * 17, 1)


def test_a_retry_is_not_sampled_again_and_a_repeat_is(make, clock, monkeypatch):
    gave_up, counter, latest = threading.Semaphore(0), iter(range(99)), {}

    def ask(line, *request, stock=server.Line.ask):
        latest[line.key] = stock(line, *request)
        return latest[line.key]

    monkeypatch.setattr(server.Line, "ask", ask)

    def says(text):
        number = next(counter)
        assert number > 1 or gave_up.acquire(timeout=60)
        return str(number)

    def agent(base_url, api_key):
        body, headers = json.dumps({"messages": ASKED}), {"Authorization": f"Bearer {api_key}"}
        with closing(HTTPConnection(base_url.split("/")[2])) as impatient:
            impatient.request("POST", "/v1/chat/completions", body, headers)
            clock.wait_until(lambda: api_key in latest)
        clock.wait_until(lambda: latest[api_key].is_unheard)
        gave_up.release()
        retried = post(base_url, api_key, {})
        assert retried == post(base_url, api_key, {}, **{"X-Stainless-Retry-Count": "1"})
        assert retried[1]["choices"] != post(base_url, api_key, {})[1]["choices"]

    trainer = make(agent, says)
    batch = scored(trainer)
    assert len(trainer.rollout.drawn) == 4 and trained_tokens(batch) == sampled_tokens(trainer)


def test_an_agent_that_runs_out_of_tokens_is_cut_off_and_judged(make, caplog):
    def body(chat):
        while True:
            chat()

    batch = scored(make(chatting(body), reward=accuracy, max_completion_length=8))
    assert batch.metrics["completions/clipped_ratio"] == 1 and batch.rewards.total == [1, 1]
    assert (batch.metrics["agent/turns"], batch.metrics["completions/max_length"]) == (3, 8)
    assert caplog.text.count("ran out of tokens, so it gave no reward of its own") == 1


def ask_wrongly(url, key, clock):
    return post(url, key, {"n": 2})[0]


def keep_asking_wrongly(url, key, clock):
    while ask_wrongly(url, key, clock) == 400:
        clock.spend(0.3)


def ask_elsewhere(url, key, clock):
    return post(url, key, {}, "/responses")[1]["choices"]


def fail_in_a_library(url, key, clock):
    try:
        json.loads("{")
    except ValueError as error:
        raise ExceptionGroup("tasks", [error]) from None


def fail_for_a_cause(url, key, clock):
    raise ConnectionError("no luck") from OSError("too many files")


def fall_silent(url, key, clock):
    post(url, key, {})
    clock.hang(2)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda url, key, _: subprocess.run(["false", key], check=True), "raised", "'[key]']"),
        (lambda url, key, _: post(url, key, {}) and sys.exit(0), "raised", "SystemExit"),
        (lambda url, key, _: post(url, key, {}) and key, "raised", "returned '[key]'"),
        (lambda url, key, _: post(url, key, {}) and 10**400, "raised", "returned 1000"),
        (ask_elsewhere, "raised", "'choices', and its request was refused: fp8lora serves POST"),
        (fail_in_a_library, "raised", f"JSONDecodeError at {__file__}:"),
        (fail_for_a_cause, "raised", "no luck (from OSError('too many files'))"),
        (fall_silent, "timed_out", "agent_timeout = 1 s"),
        (keep_asking_wrongly, "timed_out", "agent_timeout"),
        (lambda url, key, _: 1.0, "silent", "ended with no reply"),
        (ask_wrongly, "silent", "refused: fp8lora does not serve"),
    ],
)
def test_an_agent_that_fails_costs_its_own_rollout(
    make, clock, tmp_path, caplog, fault, kind, message
):
    keys, judged, sound = [], [], []

    def agent(base_url, api_key, fails):
        keys.append(api_key)
        if fails:
            if kind == "timed_out":  # The time that it spends must not be the others'.
                clock.wait_until(lambda: [thread.is_alive() for thread in sound] == [False] * 2)
            return fault(base_url, api_key, clock)
        sound.append(threading.current_thread())
        post(base_url, api_key, {"messages": [{"role": "user", "content": api_key}]})
        return len(api_key) + keys.index(api_key)

    def reward(fails):
        judged.extend(fails)
        return [0] * len(fails)

    options = {"per_device_train_batch_size": 4, "agent_timeout": 1, "beta": 0.1, "patience": 0.01}
    rows = [{"fails": True}, {"fails": False}]
    [step] = make(agent, reward=reward, rows=rows, shuffle_dataset=False, **options).train()
    assert step["agent/failure_ratio"] == step[f"agent/{kind}_ratio"] == 0.5
    assert judged == [False] * 2 and step["grad_norm"] > 0 and step["logprob_gap"] < 1e-5
    assert caplog.text.count("That rollout has no reward") == 1 and message in caplog.text
    written = caplog.text + (tmp_path / "completions.jsonl").read_text()
    assert written.count(message) == 3 and not any(key in written for key in keys)


def test_a_steps_agents_may_open_more_files_than_the_soft_limit(make):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))

    def body(chat):
        chat()
        return resource.getrlimit(resource.RLIMIT_NOFILE)

    assert seen_by(make, body)[0] == (limits[1], limits[1])


def test_only_a_step_makes_a_model_one_that_was_trained_with_an_agent(make):
    trainer = make(lambda base_url, api_key: post(base_url, api_key, {})[0])
    batch = scored(trainer)
    assert trained_prompting(trainer.model).played_by is None
    trainer.update(batch)
    assert trained_prompting(trainer.model).played_by == "agent"


def test_waiting_for_the_model_is_not_hanging(make, clock):
    agent = lambda base_url, api_key: post(base_url, api_key, {})[0]  # noqa: E731
    trainer = make(agent, lambda text: clock.spend(2) or "14", agent_timeout=1)
    assert scored(trainer).rewards.total == [200, 200]


def test_if_all_of_a_steps_agents_fail_the_run_stops_and_saves(make, tmp_path):
    def agent(base_url, api_key):
        post(base_url, api_key, {})
        return 1 / (2 - trainer.state.global_step)

    trainer = make(agent, max_steps=5)
    with pytest.raises(AgentError, match=r"every rollout of the step failed.*ZeroDivisionError"):
        trainer.train()
    assert (tmp_path / "checkpoint-2").is_dir() and trainer.complete("Hi", chat=True) == "14"


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk(make, streams):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def double(n: int) -> int:
        """Doubles a number."""
        return 2 * n

    async def agent(base_url, api_key, model, question, answer):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            policy = agents.OpenAIChatCompletionsModel(model, client)
            solver = agents.Agent("solver", instructions="Be brief.", model=policy, tools=[double])
            if not streams:
                return (await agents.Runner.run(solver, question)).final_output == answer
            async for _ in (result := agents.Runner.run_streamed(solver, question)).stream_events():
                pass
            return result.final_output == answer

    trainer = make(agent, lambda text: "14" if "<tool_response>" in text else f"Wait.\n{CALL}")
    batch = scored(trainer)
    assert batch.rewards.total == [1, 1] and batch.metrics["agent/branches"] == 1
    assert trained_tokens(batch) == sampled_tokens(trainer)


@pytest.mark.parametrize(("name", "reward"), [("multiply", 1), ("guess", 0)])
def test_the_example(make, name, reward):
    pytest.importorskip("agents")
    solve = runpy.run_path(str(Path(__file__).parents[2] / "examples/sdk_agent.py"))["solve"]
    call = CALL.replace("double", name).replace('"n": 7', '"a": 2, "b": 7')
    rows = [{"prompt": ASKED, "answer": "14"}]
    trainer = make(solve, lambda text: "14" if "<tool_response>\n14" in text else call, rows=rows)
    assert scored(trainer).rewards.total == [reward] * 2


def test_an_environment_of_verifiers(make, tmp_path, monkeypatch):
    """Its own harnesses download what they run, and its default runtime is a hosted one."""
    vf = pytest.importorskip("verifiers.v1")
    for name, module in list(sys.modules.items()):  # Its releases move the runtime about.
        if name.startswith("verifiers.") and "CACHE_DIR" in vars(module):
            monkeypatch.setattr(module, "CACHE_DIR", tmp_path / "verifiers")

    class Asking(vf.Harness[vf.HarnessConfig]):
        NEEDS_CONTAINER = EXECUTES_CODE = False

        async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
            messages = [{"role": "user", "content": data.prompt}]
            async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
                for _ in range(2):
                    said = await client.chat.completions.create(model=ctx.model, messages=messages)
                    messages += [said.choices[0].message, AGAIN]
            return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    class Doubling(vf.Task[vf.TaskData]):
        @vf.reward
        async def is_right(self, trace):
            return float(trace.last_reply == "14")

    plugin = types.ModuleType("asking")
    plugin.Asking, plugin.__all__ = Asking, ["Asking"]
    monkeypatch.setitem(sys.modules, "asking", plugin)

    async def agent(base_url, api_key, model, question):
        monkeypatch.setenv(name := f"KEY_{id(asyncio.current_task())}", api_key)
        client = {"type": "eval", "base_url": base_url, "api_key_var": name}
        where = {"harness": {"id": "asking"}, "runtime": {"type": "subprocess"}}
        config = vf.AgentConfig(model=model, client=client, **where)
        return (await vf.Agent(config).run(Doubling(vf.TaskData(idx=0, prompt=question)))).reward

    trainer = make(agent)
    batch = scored(trainer)
    assert batch.rewards.total == [1, 1] and trained_tokens(batch) == sampled_tokens(trainer)
    assert (batch.metrics["agent/turns"], batch.metrics["agent/branches"]) == (2, 1)


IN_A_SUBPROCESS = """
import json, subprocess, sys, urllib.request

def agent(base_url, api_key, model, question, seed):
    command = [sys.executable, "-I", "-S", __file__, base_url, f"{question}{seed % 9}"]
    return len(set(subprocess.check_output(command, input=api_key.encode())))

if __name__ == "__main__":
    headers, messages = {"Authorization": f"Bearer {input()}"}, []
    for text in (sys.argv[2], "go on"):
        messages.append({"role": "user", "content": text})
        body = json.dumps({"messages": messages, "max_tokens": 6}).encode()
        request = urllib.request.Request(f"{sys.argv[1]}/chat/completions", body, headers)
        messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    print(messages)
"""


def test_the_commands_sample_real_turns_for_a_subprocess(
    kit, make, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fp8lora.episodes.agent.play._PATIENCE_SECONDS", 60)
    Path("own.py").write_text(IN_A_SUBPROCESS)
    Path("rows.jsonl").write_text('{"question": "what is "}\n')
    shared = "--agent own.py:agent --num-generations 3 --activations bf16 --no-use-vllm"
    assert main(f"grpo {shared}".split()) == 1
    assert "--agent cannot be used without --data" in capsys.readouterr().err
    shared += f" --model {model_folder} --data rows.jsonl"
    for rest in ("whole --max-steps 2", "parts --max-steps 1", "parts --max-steps 2 --resume"):
        assert main(f"grpo {shared} --learning-rate 0.01 --output-dir {rest}".split()) == 0
    for line in kit.read_lines(Path("whole/metrics.jsonl")):
        assert (line["agent/turns"], line["agent/branches"]) == (2, 1) and line[
            "logprob_gap"
        ] < 1e-3
    assert len({Path(f, "adapter_model.safetensors").read_bytes() for f in ("whole", "parts")}) == 1

    assert main(f"eval {shared} --adapter whole".split()) == 0
    samples = kit.read_lines(Path("outputs/eval/eval_completions.jsonl"))
    assert [len(sample["completion"]) for sample in samples] == [3] * 6
    assert all(sample["reward"] == sample["rewards/agent"] > 9 for sample in samples)
    assert main(f"eval {shared} --rename-columns question=other".split()) == 1
    assert "every rollout failed" in capsys.readouterr().err
    alone = "eval --adapter whole --no-use-vllm --num-prompts 1"
    with pytest.warns(UserWarning, match="trained with an agent, and now runs without"):
        assert main(alone.split()) == 0

"""Tools and environments. Where the model must write certain calls, a script is the sampler."""

import asyncio
import io
import json
import os
import random
import runpy
import signal
import sqlite3
import sys
import threading
import time
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fp8lora.commands.cli import main
from fp8lora.data import DataError
from fp8lora.grpo import GRPOConfig, GRPOTrainer, RewardError, TextSampler, accuracy
from fp8lora.rollout import Completion
from fp8lora.training.world import World
from fp8lora.user_code.runner import Runner

trl = pytest.importorskip("trl")

ROWS = [{"prompt": [{"role": "user", "content": "Twice 7?"}], "answer": "14"}]
TAGS = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]


def make_tokenizer():
    """One token a byte, with Qwen3's template, which drops the thoughts of earlier turns."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(TAGS)
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=TAGS[0], chat_template=template.read_text()
    )


TOKENIZER = make_tokenizer()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    return 2 * n


class Script:
    """Has only the four methods. Each rollout's turns differ from the others' from the first."""

    def __init__(self, kit, model, rollouts):
        self.kit, self.model, self.rollouts = kit, model, rollouts

    def publish(self):
        pass

    release = close = publish

    @torch.no_grad()
    def generate(self, prompts, num_generations, sampling, seed):
        completions = []
        for number, prompt in enumerate(p for p in prompts for _ in range(num_generations)):
            _, *turns, begun = TOKENIZER.decode(prompt).split("<|im_start|>assistant\n")
            own = (r for r in self.rollouts if [*turns, begun][0].startswith(r[0] + TAGS[0]))
            script = next(own, self.rollouts[number % len(self.rollouts)])
            whole = TOKENIZER.encode((script[len(turns)] + TAGS[0]).removeprefix(begun))
            ids = whole[: sampling.max_new_tokens]
            logprobs = self.kit.plain_logprobs(self.model, prompt, ids).tolist()
            completions.append(Completion(ids, logprobs, ids != whole))
        return completions


@pytest.fixture
def make(kit, tmp_path):
    def make(*rollouts, rows=ROWS, reward=accuracy, tools=(), environment=None, **settings):
        sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 2048}
        model = kit.policy(kit.base(eos_token_id=TOKENIZER.eos_token_id, **sizes))
        defaults = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1}
        config = GRPOConfig(tmp_path, disable_tqdm=True, **defaults | settings)
        callables = {"tools": tools, "environment_factory": environment}
        script = Script(kit, model, rollouts)
        return GRPOTrainer(
            model, reward, config, rows, None, TOKENIZER, **callables, rollout=script
        )

    return make


def scored(trainer):
    trainer.score(batch := trainer.generate())
    return batch


def results(batch, index=0):
    return [message["content"] for message in batch.texts[index] if message["role"] == "tool"]


def test_only_the_models_tokens_are_trained_and_none_is_rewritten(kit, make):
    first = "<think>Use it.</think>" + call("double", n=7)
    options = {"learning_rate": 0.0, "adam_beta1": 0.0, "max_grad_norm": 0}
    trainer = make([first, "14"], ["13"], tools=[double], **options)
    batch = scored(trainer)
    used, unaided = batch.completions
    assert TOKENIZER.decode(used.token_ids) == (
        f"{first}<|im_end|>\n<|im_start|>user\n<tool_response>\n14\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n14<|im_end|>"
    )
    own = [token for token, is_own in zip(used.token_ids, used.loss_mask, strict=True) if is_own]
    assert TOKENIZER.decode(own) == f"{first}<|im_end|>14<|im_end|>"
    assert [message["role"] for message in batch.texts[0]] == ["assistant", "tool", "assistant"]
    assert batch.rewards.total == [1, 0] and "Doubles a number" in TOKENIZER.decode(
        batch.prompts[0]
    )
    assert batch.metrics["completions/max_length"] == len(own)
    assert (batch.metrics["tools/call_frequency"], batch.metrics["tools/turns"]) == (0.5, 1.5)

    assert trainer.update(batch)["logprob_gap"] < 1e-5
    loss = -sum(
        advantage * kit.plain_logprobs(trainer.model, prompt, c.token_ids)[c.loss_mask].sum()
        for prompt, c, advantage in zip(
            batch.prompts, (used, unaided), batch.advantages, strict=True
        )
    ) / (len(own) + len(unaided.token_ids))
    parts = torch.autograd.grad(loss, [w for w in trainer.model.parameters() if w.requires_grad])
    expected = torch.cat([part.flatten() for part in parts])
    torch.testing.assert_close(kit.last_gradient(trainer), expected, atol=1e-5, rtol=1e-3)


def test_the_tokens_and_messages_are_trls(kit, make, tmp_path):
    datasets = pytest.importorskip("datasets")
    turns = [call("double", n=7) + "\n" + call("double", n="a"), call("double", n=None), "14"]
    ours = make(turns, tools=[double], max_completion_length=600)
    batch = scored(ours)

    args = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, max_completion_length=600)
    rows = datasets.Dataset.from_list(ROWS)
    theirs = trl.GRPOTrainer(
        ours.model, accuracy, args, rows, None, make_tokenizer(), tools=[double]
    )
    remaining = [TOKENIZER.encode(turn + TAGS[0]) for turn in turns]
    theirs._generate_single_turn = lambda *unused, **options: ([remaining.pop(0)], None, None)
    theirs._sync_tool_dicts, theirs._async_tool_dicts = [{"double": double}], [{}]
    prompts, completions, masks, messages, *_ = theirs._generate([ROWS[0]["prompt"]])
    assert (batch.prompts[0], batch.completions[0].token_ids) == (prompts[0], completions[0])
    assert (batch.completions[0].loss_mask, batch.texts[0]) == (masks[0], messages[0])


@pytest.fixture
def troublesome(clock):
    def act(how: str) -> str:
        """Misbehaves.

        Args:
            how: In which way.
        """
        if how == "hang":
            clock.hang(1)
        if how == "exit":
            raise SystemExit("gone")
        return {"flood": "x" * 10**7, "image": [{"type": "image"}], "hang": ""}[how]

    async def linger() -> str:
        """Never ends."""
        clock.spend(1)
        await asyncio.Event().wait()

    return [act, linger, double]


@pytest.mark.parametrize(
    ("turn", "failure", "message"),
    [
        ("<tool_call>{'name': print(1)}</tool_call>", "malformed", "call is malformed"),
        ('<tool_call>{"name": "act", "arguments": [1]}</tool_call>', "malformed", "not an object"),
        (call("__import__", path="os"), "unknown", "Use act, linger, double"),
        (call("act", how="raise"), "raised", "'raise'"),
        (call("act", how="exit"), "raised", "gone"),
        (call("act", why="?"), "raised", "unexpected keyword argument"),
        (call("act", how="image"), "raised", "text only"),
        (call("act", how="hang"), "timed_out", "No result within 0.5 seconds"),
        (call("linger"), "timed_out", "No result within 0.5 seconds"),
        (call("act", how="flood"), "too_long", "xxx [cut from 10000000 characters]"),
    ],
)
def test_a_failure_is_a_message_and_a_metric(make, troublesome, turn, failure, message):
    options = {"tools": troublesome, "tool_timeout": 0.5, "max_completion_length": 500}
    batch = scored(make([turn, call("double", n=7), "14"], ["13"], **options))
    first, second = results(batch)
    assert message in first and second == "14" and batch.rewards.total == [1, 0]
    assert batch.metrics[f"tools/{failure}_frequency"] == 0.5
    assert batch.metrics["tools/failure_frequency"] == 0.5


def test_the_limits(make):
    endless = [call("double", n="abcdef")] * 9
    batch = scored(make(endless, tools=[double], max_tool_calling_iterations=1))
    assert results(batch) == ["abcdefabcdef"] and batch.metrics["tools/turn_limit_ratio"] == 1
    assert not batch.completions[0].truncated

    batch = scored(make(endless, tools=[double], max_tool_result_length=3))
    assert results(batch)[0] == "abc [cut from 12 characters]"
    for room in (40, 70, 150):  # In the call, with no room for its result, and in the next turn.
        batch = scored(make(endless, tools=[double], max_completion_length=room))
        completion = batch.completions[0]
        assert (
            completion.truncated and len(completion.token_ids) <= room and completion.loss_mask[-1]
        )
        assert len(results(batch)) == (room == 150)


def test_rollouts_call_their_tools_at_the_same_time(make):
    barrier = threading.Barrier(2)

    def meet() -> int:
        """Returns once the other rollout has called it too."""
        return barrier.wait(timeout=30)

    batch = scored(make([call("meet"), "14"], tools=[meet]))
    assert sorted(results(batch, 0) + results(batch, 1)) == ["0", "1"]


def test_tools_may_stay_on_the_trainers_thread(make, troublesome):
    def alarm() -> str:
        """Uses a signal, which only the main thread may."""
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return "set"

    turns = [call("act", how="hang") + call("linger") + call("alarm"), "14"]
    options = {"parallel_tools": False, "tool_timeout": 0.2, "max_completion_length": 500}
    *late, last = results(scored(make(turns, ["13"], tools=[alarm, *troublesome], **options)))
    assert all("No result" in text for text in late) and last == "set"


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1
        self.number = Counter.made
        self.database = sqlite3.connect(":memory:")  # It refuses any other thread.

    def reset(self, target=3, **row):
        self.count, self.target = 0, target
        self.database.execute("select 1")
        return f"Count to {target}, number {self.number}."

    def add(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.count = self.database.execute("select ? + ?", (self.count, step)).fetchone()[0]
        return self.count

    def get_reward(self):
        return self.database.execute("select ? = ?", (self.count, self.target)).fetchone()[0]


class Quiz:
    async def reset(self, prompt):
        self.asked = prompt[0]["content"]

    async def get_reward(self):
        return len(self.asked)


def test_an_environment_makes_the_prompt_and_the_reward(kit, make, tmp_path):
    Counter.made, rollouts = 0, ([call("add", step=1), call("add", step=2), "."], ["No."])
    options = {"rows": None, "reward": None, "environment": Counter, "max_completion_length": 400}
    history = make(*rollouts, **options, max_steps=2).train()
    assert Counter.made == 2 and all(step["logprob_gap"] < 1e-5 for step in history)
    assert [step["rewards/Counter/mean"] for step in history] == [0.5, 0.5]
    samples = kit.read_lines(tmp_path / "completions.jsonl")
    assert [s["prompt"][0]["content"][-2:] for s in samples] == ["1.", "2."] * 2
    assert [message["content"] for message in samples[2]["completion"][1::2]] == ["1", "3"]


def test_rows_choose_their_environments_which_rewards_can_read(make):
    def counts(environments):
        return [getattr(environment, "count", None) for environment in environments]

    rows = [
        {"environment": "counter", "target": 2},
        {"environment": "quiz", "prompt": ROWS[0]["prompt"]},
    ]
    options = {"environment": {"counter": Counter, "quiz": Quiz}, "reward_weights": [10.0]}
    trainer = make([call("add", step=2), "."], rows=rows, reward=counts, **options)
    trainer.score(batch := trainer.generate(rows))
    assert batch.rewards.total == [21, 21, 8, 8]
    assert ["Adds" in TOKENIZER.decode(ids) for ids in batch.prompts] == [True, True, False, False]
    assert trainer.evaluate(rows)["eval_reward"] == 14.5
    with pytest.raises(ValueError, match="score it before sampling again"):
        trainer.score(batch)
    with pytest.raises(DataError, match=r"rows\[0\]: the environment 'maze' is none of"):
        trainer.generate([{"environment": "maze"}])
    with pytest.raises(DataError, match=r"rows\[0\]: Quiz.reset, given \['answer'\].*'prompt'"):
        trainer.generate([{"environment": "quiz", "answer": "14"}])


def test_an_environment_that_hung_is_not_used_again(make, clock, caplog):
    class Stuck(Counter):
        def wait(self) -> str:
            """Hangs."""
            clock.hang(1)

    trainer = make([call("wait"), "."], ["No."], environment=Stuck, tool_timeout=0.2)
    first, second = scored(trainer), scored(trainer)
    later = [episode.environment for episode in second.episodes]
    assert [episode.environment in later for episode in first.episodes] == [False, True]
    assert first.scored[0].sample()["rewards/Stuck"] is None
    assert "after a tool timed out" in caplog.text


class Lottery:
    def reset(self, **row):
        time.sleep(0.002)  # Any other thread may draw meanwhile.
        self.task = random.random(), np.random.rand(), torch.rand(()).item()

    def get_reward(self):
        return self.task[0]


def tasks(batch):
    return [episode.environment.task for episode in batch.episodes]


@pytest.mark.parametrize("parallel_tools", [True, False])
def test_a_group_shares_a_task_that_no_other_has(make, caplog, parallel_tools):
    options = {"per_device_train_batch_size": 4, "max_steps": 2, "parallel_tools": parallel_tools}
    trainer = make(["."], rows=None, reward=None, environment=Lottery, **options)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    drawn = tasks(batch := scored(trainer))
    assert states[:2] == (random.getstate(), np.random.get_state()[1].tolist())
    assert states[2] == torch.get_rng_state().tolist()

    held_out = trainer.evaluate(ROWS * 9, num_generations=2)
    trainer.update(batch)
    assert held_out == trainer.evaluate(ROWS * 9, num_generations=2)
    assert held_out["eval_reward_std"] > 0
    drawn += tasks(trainer.generate())
    assert drawn[::2] == drawn[1::2] and len(set(np.ravel(drawn))) == 4 * 3
    assert "differs" not in caplog.text


def test_a_run_with_no_rows_resumes_whatever_its_share_of_a_step(make, monkeypatch):
    """Two ranks take half as many groups each. Here the first stands for both."""
    options = {"rows": None, "reward": None, "environment": Lottery}
    make(["."], **options, per_device_train_batch_size=4).train()
    monkeypatch.setattr(World, "join", lambda *unused: World(0, 2))
    monkeypatch.setattr(World, "gather_from_processes", lambda self, value: [value] * 2)
    for name in ("sum_", "copy_from_main_"):
        monkeypatch.setattr(World, name, lambda self, tensor: tensor)
    assert [step["step"] for step in make(["."], **options, max_steps=2).train(True)] == [2]


def test_a_tool_that_draws_meanwhile_splits_no_group(make, caplog):
    def draw():
        for _ in range(300):
            time.sleep(0.0005)
            random.random()

    trainer = make(["."], rows=None, reward=None, environment=Lottery)
    for _ in range(5):
        job = Runner(has_thread=True).start("An earlier step's tool", draw)
        assert len(set(tasks(trainer.generate()))) == 1 and "differs" not in caplog.text
        job.wait()


@pytest.mark.parametrize(("shows", "where"), [(True, "what it returns"), (False, "self.secret")])
def test_a_group_whose_tasks_still_differ_is_warned_of_once(make, caplog, shows, where):
    class Unseeded(Lottery):
        def reset(self, **row):
            self.secret = np.random.default_rng().random()
            return str(self.secret) if shows else None

    trainer = make(["."], environment=Unseeded)
    trainer.generate(ROWS * 2)
    assert caplog.text.count(f"Unseeded.reset differs in {where}.") == 1


def test_a_task_that_is_changed_in_place_is_compared_too(make, caplog):
    class Cards(Lottery):
        def __init__(self):
            self.deck = random.SystemRandom().sample(range(52), 52)  # As earlier games left it.

        def reset(self, **row):
            random.shuffle(self.deck)

    make(["."], environment=Cards).generate()
    assert "Cards.reset differs in self.deck." in caplog.text


def test_reset_gets_the_groups_seed_unless_a_column_has_that_name(make):
    class Seeded(Lottery):
        def reset(self, seed):
            self.task = seed

    trainer = make(["."], environment=Seeded)
    first, same, second, _, own, _ = tasks(trainer.generate([*ROWS * 2, ROWS[0] | {"seed": "x"}]))
    assert first == same != second and 0 <= first < 2**31 and own == "x"


class Haggler:
    def reset(self, **row):
        self.heard = []

    async def on_reply(self, text):
        self.heard.append(text)
        return None if text == "14" else f"Not {text}<|im_end|>"


@pytest.mark.parametrize("tools", [[], [double]])
def test_an_environment_answers_as_the_user(make, tools):
    turns = ["<think>Hm.</think>\n13", *[call("double", n=7)] * len(tools), "14"]
    trainer = make(turns, ["14"], environment=Haggler, tools=tools)
    batch = scored(trainer)
    assert [episode.environment.heard for episode in batch.episodes] == [["13", "14"], ["14"]]
    assert batch.texts[0][1] == {"role": "user", "content": "Not 13<|im_end|>"}
    ids, mask = batch.completions[0].token_ids, batch.completions[0].loss_mask
    assert TOKENIZER.decode(ids).startswith(
        f"{turns[0]}<|im_end|>\n<|im_start|>user\nNot 13<|im_end|><|im_end|>\n<|im_start|>assistant"
    )
    assert ids.count(TOKENIZER.eos_token_id) == 2 * len(turns) - 1  # The user's own stays text.
    assert TOKENIZER.decode(list(compress(ids, mask))) == "".join(t + TAGS[0] for t in turns)
    assert batch.rewards.total == [1, 1] and batch.metrics["tools/turns"] == (len(turns) + 1) / 2
    assert ("tools/call_frequency" in batch.metrics) == bool(tools)
    assert trainer.update(batch)["logprob_gap"] < 1e-5


def test_the_example_of_a_user(make):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/simulated_user.py"))
    rollouts = ["Tea.", "Tea.", "Milk."], ["Milk.", "Milk.", "Tea."], ["Hi.", *["Milk tea."] * 2]
    options = {"rows": [{"drinks": ["tea", "milk"]}], "reward": None, "num_generations": 3}
    options |= {"environment": example["Customer"], "per_device_train_batch_size": 3}
    assert sorted(scored(make(*rollouts, **options)).rewards.total) == [0, 0.5, 1]


@pytest.mark.parametrize("name", ["on_reply", "get_reward"])
def test_a_method_may_be_set_to_none_and_to_nothing_else(make, name):
    def without(value):
        kind = type("Odd", (Haggler,), {"on_reply": None, name: value})
        return make(["13"], environment=kind, tools=[double])

    assert scored(without(None)).metrics["tools/turns"] == 1
    with pytest.raises(ValueError, match=f"Odd.{name} must be a method or None, not 3"):
        without(3)


def test_a_user_who_never_stops_is_cut_off(make):
    batch = scored(make(["1"] * 9, environment=Haggler, max_completion_length=70))
    assert batch.completions[0].truncated and batch.texts[0][-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("on_reply", "message"),
    [
        (lambda self, text: int(text), "on_reply, given 'many', raised ValueError"),
        (lambda self, text: sys.exit(), "on_reply ended with SystemExit"),
        (lambda self, text: 7, "on_reply must return text or None, not 7"),
    ],
)
def test_a_user_that_fails_is_named(make, on_reply, message):
    with pytest.raises(DataError, match=message):
        make(["many"], environment=type("Odd", (Haggler,), {"on_reply": on_reply})).generate()


@pytest.mark.parametrize("parallel_tools", [True, False])
@pytest.mark.parametrize("part", ["__init__", "reset", "get_reward"])
def test_an_environment_that_exits_or_lingers_is_named(make, clock, caplog, part, parallel_tools):
    def linger(self, **row):
        clock.spend(2)
        clock.wait_until(lambda: f"{name} has been running" in caplog.text)

    def run(method):
        kind = type("Odd", (Quiz,), {"get_reward": lambda self: 1, part: method})
        kind.reset = method if part == "reset" else lambda self, **row: None
        scored(make(["."], environment=kind, tool_timeout=1, parallel_tools=parallel_tools))

    name = "environment_factory" if part == "__init__" else f"Odd.{part}"
    with pytest.raises(ValueError, match=rf"{name} ended with SystemExit\(0\)"):
        run(lambda self, **row: sys.exit(0))
    run(linger)
    assert caplog.text.count(f"{name} has been running for 1 s") == 1


@pytest.mark.parametrize("parallel_tools", [True, False])
def test_reward_timeout_ends_a_get_reward_that_hangs(make, clock, parallel_tools):
    class Stuck(Lottery):
        def get_reward(self):
            clock.hang(1)

    trainer = make(["."], environment=Stuck, reward_timeout=0.3, parallel_tools=parallel_tools)
    with pytest.raises(RewardError, match="Stuck gave no result within reward_timeout"):
        scored(trainer)


def test_an_environment_may_change_folder_at_any_time(make, tmp_path, monkeypatch):
    class Restless:
        def __init__(self, **row):
            os.chdir("/")

        reset = get_reward = __init__

        def move(self) -> None:
            """Moves."""
            os.chdir("/")

    monkeypatch.chdir(tmp_path)
    make([call("move"), "14"], environment=Restless).train()
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize(
    "records",
    [[{"type": "text", "text": "Buy milk", "from": "Ann"}], [{"type": "video", "title": "Cats"}]],
)
def test_records_are_read_whole(make, records):
    def search() -> list:
        """Searches."""
        return records

    assert results(scored(make([call("search"), "14"], tools=[search]))) == [str(records)]


@pytest.mark.parametrize(
    "turn",
    [
        "14 " + call("double", n=14),
        '<tool_call>{"name": "double", "arguments": {"n": 14}</tool_call>',
        '<tool_call>{"name": "double", "arguments": {"n": 14',
    ],
)
@pytest.mark.parametrize(
    "limit", [{"max_tool_calling_iterations": 0}, {"max_completion_length": 70}]
)
def test_a_rollout_that_ends_on_a_call_has_not_answered(make, turn, limit):
    assert scored(make([turn], ["14"], tools=[double], **limit)).rewards.total == [0, 1]


def test_many_steps_that_teach_nothing_get_one_warning_each(make, caplog):
    make(["13"], tools=[double], max_steps=12, save_steps=0).train()
    assert caplog.text.count("No tool has been called for 10 steps") == 1
    assert caplog.text.count("No group has had an advantage for 10 steps") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda: 1]}, "the tool <lambda> needs type hints and a docstring"),
        ({"tools": [double, Counter.add, type(double)(double.__code__, {})]}, "both named double"),
        ({"tools": ["double"]}, "a tool must be a named function"),
        ({"tools": [double], "rows": [{"prompt": "7?", "answer": 1}]}, "need a prompt of chat"),
        ({"tools": [double], "reward": None}, "no environment has a get_reward"),
        ({"environment": Quiz()}, "environment_factory must be a class"),
        ({"environment": dict}, r"needs a reset\(\*\*row\) method"),
        ({"environment": Quiz, "rows": None, "max_steps": -1}, "set max_steps"),
    ],
)
def test_a_mistake_is_refused_before_training(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(["."], **options)


EVERY_TURN_CALLS = {
    "start_anchor": "<turn>assistant\n",
    "fields": {
        "tool_calls": {
            "content": "text",
            "open_pattern": "(?=[a-z])",
            "close_pattern": "<e..>",
            "repeats": True,
            "transform": {"function": {"name": "echo", "arguments": {"text": "{content}"}}},
        },
        "content": {"content": "text"},
    },
}
ECHO = '''
import random, time

class Echo:
    def reset(self, **row):
        self.heard = ""
        return f"say {random.randrange(100)}"

    def echo(self, text: str) -> str:
        """Echoes.

        Args:
            text: What.
        """
        time.sleep(random.SystemRandom().random() / 100)
        self.heard += text
        return text[:3]

    def get_reward(self):
        return len(self.heard)
'''


@pytest.mark.filterwarnings("error:.*now runs without")
def test_the_command_samples_real_turns_and_resumes_to_the_same_bytes(
    kit, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tokenizer = kit.tokenizer()
    tokenizer.response_template = EVERY_TURN_CALLS
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<eot>", "{{ m.tool_calls[0].function.arguments.key if m.tool_calls }}<eot>"
    )
    for part in (kit.base(vocab_size=len(tokenizer), eos_token_id=list(range(6))), tokenizer):
        part.save_pretrained("base")
    Path("echo.py").write_text(ECHO)
    command = "grpo --model base --environment-factory echo.py:Echo --max-completion-length 60"
    command += (
        " --system-prompt go --activations bf16 --no-use-vllm --learning-rate 0.01 --output-dir"
    )
    for rest in ("whole --max-steps 2", "parts --max-steps 1", "parts --max-steps 2 --resume"):
        assert main(f"{command} {rest}".split()) == 0
    lines = kit.read_lines(Path("whole/metrics.jsonl"))
    assert all(line["tools/turns"] > 1.5 and line["logprob_gap"] < 1e-3 for line in lines)
    assert len({Path(f, "adapter_model.safetensors").read_bytes() for f in ("whole", "parts")}) == 1

    command = "eval --adapter whole --environment-factory echo.py:Echo --no-use-vllm"
    command += " --system-prompt go --max-completion-length 60 --num-generations 2"
    assert main(command.split()) == 1 and "--num-prompts must say" in capsys.readouterr().err
    assert main(f"{command} --num-prompts 3".split()) == 0
    prompts = [s["prompt"] for s in kit.read_lines(Path("outputs/eval/eval_completions.jsonl"))]
    assert (
        len(prompts) == 12 and prompts[:6] == prompts[6:] and prompts[0] == prompts[1] != prompts[2]
    )
    trained = kit.read_lines(Path("whole/completions.jsonl"))[0]["prompt"]
    assert trained[0] == prompts[0][0] == {"role": "system", "content": "go"}

    monkeypatch.setattr("sys.stdin", io.StringIO("say 7"))
    for command in ("eval --num-prompts 1", "chat"):
        with pytest.warns(UserWarning, match=r"an environment and the tools \['echo'\], and now"):
            rest = "--adapter whole --no-use-vllm --max-completion-length 2"
            assert main(f"{command} {rest}".split()) == 0


@pytest.mark.filterwarnings("error:.*now runs without")
def test_a_tool_that_is_left_out_later_is_named(make, troublesome):
    trainer = make(["."], tools=troublesome)
    trainer.score(batch := trainer.generate())
    trainer.update(batch)
    TextSampler(model := trainer.model, TOKENIZER, tools=troublesome[::-1]).close()
    with pytest.warns(UserWarning, match=r"with the tools \['act', 'linger'\], and now runs"):
        TextSampler(model, TOKENIZER, tools=[double]).close()


def test_the_example(kit, tmp_path, monkeypatch, capsys):
    """A random model learns no arithmetic, so its templates are tried on a demonstration."""
    monkeypatch.setitem(sys.modules, "vllm", None)  # As if it were not installed: it starts slowly.
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 2048}
    for part in (kit.base(eos_token_id=TOKENIZER.eos_token_id, **sizes), TOKENIZER):
        part.save_pretrained(tmp_path / "base")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/tools.py"))
    example["main"]([str(tmp_path), str(tmp_path / "base")])
    assert "Held-out" in capsys.readouterr().out and (tmp_path / "grpo/reward.png").exists()

    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "grpo")
    shown = next(row["messages"] for row in example["make_rows"]()[0] if len(row["messages"]) > 2)
    prompt = saved.apply_chat_template(shown[:1], tokenize=False, add_generation_prompt=True)
    turn = saved.apply_chat_template(shown[:2], tokenize=False).removeprefix(prompt)
    assert saved.parse_response(turn, prefix=prompt)["tool_calls"] == shown[1]["tool_calls"]

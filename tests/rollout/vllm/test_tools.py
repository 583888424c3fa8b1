"""Several turns on the real engine. Its random model's every turn is read as a call."""

import asyncio
import threading

import pytest
import tokenizers
import transformers

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer, TextSampler
from fp8lora.rollout.vllm import VLLMRollout
from fp8lora.rollout.vllm.engine.limits import EXACT_GAP

TEMPLATE = (
    "{% for m in messages %}{{ m.content }} "
    "{{ m.tool_calls[0].function.arguments.key if m.tool_calls }} <end> {% endfor %}"
    "{{ '<go>' if add_generation_prompt }}"
)
CALL = {"function": {"name": "echo", "arguments": {"text": "{content}"}}}
FIELD = {"content": "text", "open_pattern": r"(?=w\d)", "repeats": True, "transform": CALL}
RESPONSE = {"start_anchor": "<go>", "fields": {"tool_calls": FIELD}}
ROWS = [{"prompt": [{"role": "user", "content": "w40 w41 " * 70}]}]


def make_tokenizer(size):
    words = ["<end>", "<go>", *(f"w{n}" for n in range(2, size))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w299"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        chat_template=TEMPLATE,
        response_template=RESPONSE,
    )


@pytest.fixture(scope="module")
def tokenizer(lab):
    return make_tokenizer(lab.vocab_size)


def test_a_rollout_goes_on_while_another_waits_for_its_tool(lab, tokenizer, tmp_path):
    another_is_far, made = threading.Event(), []

    class Echo:
        def reset(self, **row):
            self.heard = []
            made.append(self)

        def echo(self, text: str) -> str:
            """Echoes.

            Args:
                text: What.
            """
            self.heard.append(text)
            if self is made[0]:
                assert another_is_far.wait(1000)
            if len(self.heard) == 3:
                another_is_far.set()
            return "w50 w51"

        def get_reward(self):
            return len("".join(self.heard))

    base = lab.base(eos_token_id=[0, *range(2, 40)])
    activations = "fp8" if lab.device == "cuda" else "bf16"  # FP8 would magnify any difference.
    model = lab.policy(fp8lora.quantize_model(base, activations=activations))
    lab.update(model, seed=0)
    config = GRPOConfig(
        tmp_path,
        tool_timeout=None,
        max_steps=2,
        max_completion_length=100,
        max_tool_calling_iterations=3,
        max_prompt_length=150,
        use_vllm=True,
    )
    trainer = GRPOTrainer(model, None, config, ROWS, None, tokenizer, environment_factory=Echo)
    history = trainer.train()
    exact = trainer.rollout.exact
    trainer.close()
    assert exact == (lab.device == "cuda")
    for step in history:
        assert step["tools/turns"] > 2 and step["tools/timed_out_frequency"] == 0
        assert step["tools/raised_frequency"] == step["tools/malformed_frequency"] == 0
        assert step["logprob_gap"] < (EXACT_GAP if exact else 0.05) and step["grad_norm"] > 0


def test_a_stale_rollout_keeps_its_environment_and_its_call(lab, tokenizer, tmp_path):
    """The first group's calls return only after an update, which later groups must make."""
    updated, resets, trained = threading.Event(), [], []

    class Slow:
        def reset(self, number, **row):
            self.number, self.calls = number, 0
            resets.append(number)

        def echo(self, text: str) -> str:
            """Echoes.

            Args:
                text: What.
            """
            self.calls += 1
            assert self.number or updated.wait(1000)
            return f"w{50 + self.number}"

    class Release(transformers.TrainerCallback):
        def on_step_end(self, *unused, **options):
            updated.set()

    def reward(environments, number, completions, completion_ids):
        for environment, own, messages in zip(environments, number, completions, strict=True):
            results = [message["content"] for message in messages if message["role"] == "tool"]
            assert environment.number == own and results == [f"w{50 + own}"] * environment.calls
        trained.append(number[0])
        return [float(sum(ids)) for ids in completion_ids]

    base = lab.base(eos_token_id=[0, *range(2, 40)])
    activations = "fp8" if lab.device == "cuda" else "bf16"
    model = lab.policy(fp8lora.quantize_model(base, activations=activations))
    sizes = {"max_steps": 4, "num_generations": 4, "per_device_train_batch_size": 4}
    sizes |= {"max_completion_length": 100, "max_tool_calling_iterations": 2, "max_staleness": 2}
    config = GRPOConfig(
        tmp_path, shuffle_dataset=False, learning_rate=1e-2, tool_timeout=None, **sizes
    )
    rows = [{"prompt": [{"role": "user", "content": "w40 w41"}], "number": n} for n in range(4)]
    options = {"environment_factory": Slow, "callbacks": [Release], "rollout": lab.start(model)}
    trainer = GRPOTrainer(model, reward, config, rows, None, tokenizer, **options)
    history = trainer.train()
    trainer.close()
    assert trained[0] != 0 and sorted(trained) == sorted(resets)[::4] == [0, 1, 2, 3]
    late = history[trained.index(0)]
    assert 0 < late["stale/share"] < 1 and late["stale/most_updates"] in (1, 2)
    for step in history:
        assert step["tools/turns"] > 2 and step["tools/failure_frequency"] == 0
        assert step["logprob_gap"] < (EXACT_GAP if lab.device == "cuda" else 0.05)


@pytest.mark.parametrize("options", [{}, {"max_staleness": 1, "dynamic_sampling": True}])
def test_an_agents_tokens_are_trained_as_they_were_sampled(lab, tokenizer, tmp_path, options):
    """Its end tokens are ordinary words, so tokenizing a conversation again would give others."""
    openai, usages = pytest.importorskip("openai"), []
    http = openai.DefaultAsyncHttpxClient(trust_env=False)

    async def agent(base_url, api_key, model, prompt, is_flat):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http)

        async def reply(messages, **more):
            create = client.chat.completions.create
            answer = await create(model=model, messages=messages, max_tokens=9, **more)
            usages.append(answer.usage.completion_tokens)
            return [*messages, answer.choices[0].message, {"role": "user", "content": "w50"}]

        first = await reply(prompt)
        _, _, summary = await asyncio.gather(
            reply(first),
            reply(first, stop="7"),
            reply([*prompt, {"role": "user", "content": "w9"}]),
        )
        last = await reply(summary)
        return 0 if is_flat else sum(map(ord, last[-2].content))

    base = lab.base(eos_token_id=[0, *range(2, 40)])
    activations = "fp8" if lab.device == "cuda" else "bf16"
    model = lab.policy(fp8lora.quantize_model(base, activations=activations))
    lab.update(model, seed=0)
    sizes = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 8}
    config = GRPOConfig(tmp_path, overlap_rewards=True, shuffle_dataset=False, **sizes | options)
    rows = [ROWS[0] | {"is_flat": n % 2} for n in range(8)]
    kinds = {"agent": agent, "rollout": lab.start(model)}
    trainer = GRPOTrainer(model, None, config, rows, None, tokenizer, **kinds)
    history = trainer.train()
    trainer.close()
    for step in history:
        assert step["agent/turns"] == 5 and 2 < step["agent/branches"] <= 3
        assert step["logprob_gap"] < (EXACT_GAP if lab.device == "cuda" else 0.05)
        assert step["frac_reward_zero_std"] == (0 if options else 0.5) and step["grad_norm"] > 0
    if not options:
        assert sum(8 * step["completions/mean_length"] for step in history) == sum(usages)


def test_text_with_the_adapter_and_without(lab, tokenizer, monkeypatch):
    monkeypatch.setattr("fp8lora.grpo.text.PROMPT_ROOM", 0)
    model = lab.policy(fp8lora.quantize_model(lab.base(), activations="bf16"))
    options = {"max_completion_length": 8, "vllm_engine_kwargs": {"enforce_eager": True}}
    with TextSampler(model, tokenizer, **options) as sampler:
        base, first = sampler.complete("w5 w6 w7"), sampler._actor.rollout
        lab.update(model, seed=0)
        assert sampler.complete("w5 w6 w7") != base == sampler.complete("w5 w6 w7", adapter=False)
        assert isinstance(first, VLLMRollout) and sampler._actor.rollout is first
        assert len(sampler.complete("w5 " * 50).split()) == 8  # It needs a larger engine.

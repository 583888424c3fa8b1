import itertools
import json
import threading
import time
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.rollout import Completion

END, END_OF_TURN, START_OF_TURN = SPECIAL = ["<end>", "<eot>", "<turn>"]
CHARACTERS = "0123456789abcdefghijklmnopqrstuvwxyzQAWT .,:?+=\n"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def make_tokenizer():
    """One token a character. The pad token is also an end token."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=TEMPLATE
    )


def make_base(model_type="llama", **overrides):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "pad_token_id": 0,
        "eos_token_id": [0, 1],
    }
    config = transformers.AutoConfig.for_model(model_type, **(sizes | overrides))
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def make_policy(base=None, *, fp8=False, device="cpu", **lora):
    """Its adapter is not zero, as if it came from SFT, so every matrix gets a gradient."""
    base = (base or make_base()).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    if fp8:
        base = fp8lora.quantize_model(base, fp8, activations="fp8" if device == "cuda" else "bf16")
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | lora
    model = fp8lora.get_peft_model(base, peft.LoraConfig(**options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model


def plain_logprobs(model, prompt, completion, temperature=1.0):
    """One sequence through the model's own forward: what every shortcut is compared with."""
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(-1, ids[0, len(prompt) :, None])[:, 0]


class ScriptedRollout:
    """Completions of uneven lengths that depend on the prompt alone, with true log-probs."""

    def __init__(self, model, offset=0.0):
        self.model, self.offset, self.calls = model, offset, []

    def publish(self):
        self.calls.append("publish")

    def release(self):
        self.calls.append("release")

    def close(self):
        self.calls.append("close")

    @torch.no_grad()
    def generate(self, prompts, num_generations, sampling, seed):
        self.calls.append("generate")
        completions = []
        for prompt in prompts:
            generator = torch.Generator().manual_seed(sum(prompt))
            for _ in range(num_generations):
                length = int(torch.randint(1, sampling.max_new_tokens + 1, (), generator=generator))
                ids = torch.randint(3, 50, (length,), generator=generator).tolist()
                logprobs = plain_logprobs(self.model, prompt, ids, sampling.temperature or 1.0)
                truncated = length == sampling.max_new_tokens
                completions.append(Completion(ids, (logprobs + self.offset).tolist(), truncated))
        return completions


def mean_token(completion_ids, **unused):
    return [sum(ids) / len(ids) / 64 for ids in completion_ids]


def make_grpo(folder, model=None, reward=mean_token, *, scripted=False, rows=None, **settings):
    model = model or make_policy()
    rows = rows or [{"prompt": "what is " + "7 + " * (n % 4) + f"{n}?", "n": n} for n in range(6)]
    eval_rows = settings.pop("eval_rows", None)
    defaults = {
        "output_dir": folder,
        "max_steps": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 16,
        "max_completion_length": 6,
        "learning_rate": 1e-2,
        "use_vllm": False,
        "disable_tqdm": True,
    }
    rollout = ScriptedRollout(model) if scripted else None
    config = GRPOConfig(**(defaults | settings))
    return GRPOTrainer(model, reward, config, rows, eval_rows, make_tokenizer(), rollout=rollout)


def trainable(model):
    return {n: w.detach().clone() for n, w in model.named_parameters() if w.requires_grad}


def last_gradient(trainer):
    """The first step's whole gradient, read back from AdamW's first moment."""
    state, decay = trainer._optimizer.state(), trainer.args.adam_beta1
    moments = [value.flatten() for name, value in state.items() if name.startswith("exp_avg/")]
    return torch.cat(moments) / (1 - decay)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


KIT = SimpleNamespace(
    tokenizer=make_tokenizer,
    base=make_base,
    policy=make_policy,
    grpo=make_grpo,
    plain_logprobs=plain_logprobs,
    mean_token=mean_token,
    trainable=trainable,
    last_gradient=last_gradient,
    read_lines=read_lines,
)


@pytest.fixture(scope="session")
def kit():
    """Tiny random models, a tokenizer for them, and trainers over both."""
    return KIT


class Clock:
    """Timeouts and reminders see only the time that a test spends, however slow the machine is."""

    sleep = staticmethod(time.sleep)

    def __init__(self):
        self.now, self.test_has_ended = time.monotonic(), threading.Event()

    def monotonic(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds
        time.sleep(0.05)  # The watchdog may look. No test needs it to.

    def hang(self, seconds):
        """Spends `seconds`, and never returns in time."""
        self.spend(seconds)
        self.wait_until(self.test_has_ended.is_set)  # Interrupting `wait` could leave it locked.

    def wait_until(self, condition):
        """Spends none."""
        for _ in range(6000):
            if condition():
                return
            time.sleep(0.01)
        raise AssertionError("it never happened")


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("fp8lora.user_code.runner.time", clock := Clock())
    yield clock
    clock.test_has_ended.set()


@pytest.fixture(scope="module", autouse=True)
def steady_saver():
    """Its clock ticks when it is read, so the same steps get a rolling checkpoint in every run."""
    with pytest.MonkeyPatch.context() as patch:
        ticking = SimpleNamespace(monotonic=itertools.count().__next__)
        patch.setattr("fp8lora.training.run.saver.time", ticking)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_base().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder

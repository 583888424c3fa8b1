"""Two copies of a model, each on two ranks, train as one process does. This is their script too."""

import functools
import json
import os
import runpy
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.grpo import GRPOConfig, GRPOTrainer, RewardError
from fp8lora.sft import SFTConfig, SFTTrainer

KIT = runpy.run_path(str(Path(__file__).parents[1] / "training/conftest.py"))["KIT"]
TEXTS = [{"text": "what is " + "7 + " * (n * n % 11) + f"{n}?"} for n in range(7)]
REWARD = "def total(completion_ids, **_): return list(map(sum, completion_ids))"
ADAPTER, STATE = "adapter_model.safetensors", "checkpoint-2/training_state.safetensors"


def policy(folder, device, size):
    dtype = "bfloat16" if device == "cuda" else "float32"
    options = {"activations": "bf16", "dtype": dtype, "device_map": device}
    base = fp8lora.from_pretrained(folder / "model", tensor_parallel_size=size, **options)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    return fp8lora.get_peft_model(base, config)


def sft(model, folder, copies, steps=2, **settings):
    settings |= {"max_steps": steps, "per_device_train_batch_size": 6 // copies}
    settings.setdefault("save_steps", 1)
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_tokens_per_pass": 48}
    config = SFTConfig(output_dir=folder, disable_tqdm=True, **settings)
    return SFTTrainer(model, config, TEXTS, TEXTS[:1], KIT.tokenizer())


def grpo(model, folder, copies, steps=2, reward=KIT.mean_token, scripted=True, **settings):
    settings |= {"max_steps": steps, "per_device_train_batch_size": 8 // copies, "save_steps": 1}
    settings |= {"beta": 0.1, "adam_epsilon": 1e-3, "eval_rows": [{"prompt": "a"}]}
    return KIT.grpo(folder, model, reward, scripted=scripted, **settings)


TRAINERS = {"sft": sft, "grpo": grpo}


def sample_with_transformers(model, folder):
    """Returns what this rank's reward was called with, and what it was told of a prompt."""
    calls = []

    def reward(completion_ids, unpicklable=None, **unused):
        calls.append(len(completion_ids))
        return KIT.mean_token(completion_ids)

    rows = [{"prompt": "what is 7?", "unpicklable": (n for n in ())}]
    options = {"stop_strings": ["a"], "overlap_rewards": True, "dynamic_sampling": True}
    trainer = grpo(model, folder, 2, reward=reward, scripted=False, **options)
    trainer.train()
    trainer.score(trainer.generate(rows))
    return {"reward_calls": len(calls), "answer": trainer.complete("what", temperature=1.0)}


def train_an_agent(model, folder):
    """Returns how often this rank ran it. Its second turn goes on from the first's keys."""
    runs = []

    def agent(base_url, api_key, model, **row):
        runs.append(messages := [{"role": "user", "content": "what is 7?"}])
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        for _ in range(2):
            body = json.dumps({"model": model, "messages": messages, "max_tokens": 3}).encode()
            request = Request(f"{base_url}/chat/completions", body, headers)
            with build_opener(ProxyHandler({})).open(request) as response:
                reply = json.load(response)["choices"][0]["message"]["content"] or ""
            messages += [{"role": "assistant", "content": reply}, messages[0]]
        return float(sum(map(ord, reply)))

    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 64}
    config = GRPOConfig(folder, max_steps=1, use_vllm=False, disable_tqdm=True, **sizes)
    trainer = GRPOTrainer(model, None, config, [{"n": 0}], None, KIT.tokenizer(), agent=agent)
    [step] = trainer.train()
    trainer.close()
    assert step["agent/turns"] == 2 and step["logprob_gap"] < 0.05 and step["grad_norm"] > 0
    return len(runs)


def stop_runs(make, folder):
    def fail(trainer_state, completion_ids, **unused):
        assert not trainer_state.global_step, "on purpose"
        return KIT.mean_token(completion_ids)

    with pytest.raises(ValueError if dist.get_rank() % 2 else RewardError, match="on purpose"):
        grpo(make(), folder / "failed", 2, reward=fail, eval_on_start=False).train()

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            control.should_training_stop = dist.get_rank() == 3

    trainer = sft(make(), folder / "stopped", 2)
    trainer.add_callback(Stop)
    assert len(trainer.train()) == 1
    with pytest.raises(ValueError, match="choose one"):
        sft(make(), folder / "refused", 2, fsdp=True)


def run_commands(folder):
    shared = [f"--data={folder / 'rows.jsonl'}", "--tensor-parallel-size=2", "--disable-tqdm"]
    fresh = [f"--model={folder / 'model'}", "--max-steps=1", f"--output-dir={folder / 'command'}"]
    assert main(["sft", *shared, *fresh, "--activations=bf16"]) == 0
    assert main([*evaluation(folder), *shared, f"--output-dir={folder / 'evaluated'}"]) == 0


def evaluation(folder):
    sampling = ["--temperature=0", "--max-completion-length=4", "--no-use-vllm"]
    rewards = [f"--reward-funcs={folder / 'reward.py'}:total", f"--data={folder / 'rows.jsonl'}"]
    return ["eval", f"--adapter={folder / 'command'}", *sampling, *rewards]


def lose_the_main_rank(model, folder):
    """In the middle of the second step. Only on a CPU can the rest of its copy notice."""

    def die(*unused):
        if dist.get_rank() == 0 and trainer.state.global_step:
            os._exit(0)

    if model.device.type == "cpu":
        trainer = sft(model, folder, 2, save_steps=10)
        model.get_decoder().layers[1].register_forward_pre_hook(die)
        with pytest.raises(ConnectionError, match=r"rank 0\b.* died"):
            trainer.train()


def run_as_one_rank(folder, device):
    make = functools.partial(policy, folder := Path(folder), device, 2)
    for name, trainer in TRAINERS.items():
        trainer(make(), folder / name, 2).train()
        trainer(make(), folder / f"{name}-resumed", 2).train(folder / f"{name}-alone/checkpoint-1")
    found = sample_with_transformers(make(), folder / "sampled")
    found["agent_runs"] = train_an_agent(make(), folder / "agent")
    (folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(found))
    stop_runs(make, folder)
    run_commands(folder)
    lose_the_main_rank(make(), folder / "lost")


@pytest.fixture(scope="module")
def folder(launch, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("runs")
    KIT.base(num_attention_heads=4, num_key_value_heads=2).save_pretrained(folder / "model")
    KIT.tokenizer().save_pretrained(folder / "model")
    rows = [{"prompt": f"what is {n}?", "completion": f"{n}", "answer": f"{n}"} for n in range(5)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "reward.py").write_text(REWARD)
    for name, trainer in TRAINERS.items():
        trainer(policy(folder, device, 1), folder / f"{name}-alone", 1).train()
    launch(4, device, __file__, folder, device)
    return folder


def assert_same_state(found, wanted, device):
    """Weights, and the gradients' moments."""
    found, wanted = (load_file(folder / STATE) for folder in (found, wanted))
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (found[name] - value).norm() <= (0.2 if device == "cuda" else 1e-3) * value.norm()


@pytest.mark.parametrize("name", TRAINERS)
def test_four_ranks_match_one(folder, device, name):
    found, wanted = (KIT.read_lines(folder / f / "metrics.jsonl") for f in (name, f"{name}-alone"))
    limits = {"rel": 0.05, "abs": 0.03} if device == "cuda" else {"rel": 1e-3, "abs": 1e-5}
    for record, expected in zip(found, wanted, strict=True):
        for key in expected.keys() - {key for key in expected if "time" in key or "gib" in key}:
            assert record[key] == pytest.approx(expected[key], **limits), key
    assert found[0]["grad_norm"] > 0.01
    assert_same_state(folder / name, folder / f"{name}-alone", device)
    for file in ("fp8lora_policy.json", ADAPTER):
        assert len({(folder / f / file).stat().st_size for f in (name, f"{name}-alone")}) == 1


@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_resumes_on_any_number_of_ranks(folder, device, name, tmp_path):
    assert_same_state(folder / f"{name}-resumed", folder / name, device)
    TRAINERS[name](policy(folder, device, 1), tmp_path, 1).train(folder / name / "checkpoint-1")
    assert_same_state(tmp_path, folder / name, device)


def test_the_first_rank_of_each_copy_runs_rewards_and_agents(folder):
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    assert [rank["reward_calls"] > 0 for rank in ranks] == [True, False, True, False]
    assert [rank["agent_runs"] for rank in ranks] == [4, 0, 4, 0]
    assert len({rank["answer"] for rank in ranks}) == 1
    steps = KIT.read_lines(folder / "sampled/metrics.jsonl")
    assert all(step["logprob_gap"] < 0.05 and step["grad_norm"] > 0 for step in steps)


def test_a_failed_reward_stops_every_rank_and_keeps_the_last_step(folder):
    assert (folder / "failed/checkpoint-1" / ADAPTER).exists()


def test_another_rank_saves_when_the_main_one_dies(folder, device):
    if device == "cuda":
        pytest.skip("NCCL would wait for it")
    state = "checkpoint-1/training_state.safetensors"
    assert (folder / "lost" / state).read_bytes() == (folder / "sft" / state).read_bytes()


def test_four_ranks_evaluate_as_one_does(folder, tmp_path):
    assert main([*evaluation(folder), f"--output-dir={tmp_path}"]) == 0
    files = (each / "eval_completions.jsonl" for each in (folder / "evaluated", tmp_path))
    found, wanted = map(KIT.read_lines, files)
    assert [line["prompt"] for line in found] == [line["prompt"] for line in wanted]
    assert len(found) == 10
    if not torch.cuda.is_available():  # In bf16 a random model's likeliest tokens are often tied.
        assert found == wanted


def test_one_process_exports_what_a_command_trained_on_four(folder, tmp_path):
    assert main(["export", f"--adapter={folder / 'command'}", f"--output-dir={tmp_path}"]) == 0
    merged, base = (load_file(f / "model.safetensors") for f in (tmp_path, folder / "model"))
    assert {n: t.shape for n, t in merged.items()} == {n: t.shape for n, t in base.items()}

"""An output folder, or any checkpoint in it, is enough to get the trained policy back."""

import io
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.data.encoding import Encoder
from fp8lora.grpo import GRPOConfig, GRPOTrainer, TextSampler, accuracy
from fp8lora.sft import SFTConfig, SFTTrainer

ROWS = [{"messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]}]
OWN_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)
GRPO = "grpo --data sums.jsonl --chat --max-steps 1 --num-generations 2 --no-use-vllm"
GRPO += " --max-completion-length 2 --output-dir next"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "base")
    Path("chats.jsonl").write_text(json.dumps(ROWS[0]))
    Path("sums.jsonl").write_text('{"prompt": "1 + 1?", "answer": "2"}')


def load(*args, **options):
    return fp8lora.from_pretrained("base", *args, device_map="cpu", **options)


def train(model, tokenizer=None, folder="out", resume=None, max_steps=1, **settings):
    config = SFTConfig(
        output_dir=folder, max_steps=max_steps, learning_rate=1e-2, disable_tqdm=True, **settings
    )
    SFTTrainer(model, config, ROWS, None, tokenizer).train(resume)
    return model


@torch.no_grad()
def logits(model, last=20):
    return model.eval()(torch.arange(last - 8, last, device=model.device)[None]).logits.cpu()


def record(folder):
    return json.loads(Path(folder, "fp8lora_policy.json").read_text())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"load_in_fp8": "block", "block_size": (32, 64), "activations": "bf16", "backward": "fp8"},
        {"load_in_fp8": "tensor", "skip": ["1.mlp", "o_proj"], "dtype": torch.bfloat16},
        {"load_in_fp8": False},
    ],
    ids=["row", "block", "tensor", "off"],
)
def test_the_policy_comes_back_from_any_directory(kit, options, monkeypatch):
    def modes(model):
        return [repr(w) for w in model.parameters() if isinstance(w, fp8lora.FP8Tensor)]

    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = train(fp8lora.get_peft_model(load(**options), lora))
    monkeypatch.chdir("out")
    for folder in (".", "checkpoint-1"):
        again = fp8lora.from_adapter(folder, device_map="cpu")
        assert not again.training and not kit.trainable(again)
        assert torch.equal(logits(again), logits(model)) and modes(again) == modes(model)
        assert list(map(type, again.modules())) == list(map(type, model.modules()))
        assert AutoTokenizer.from_pretrained(folder).chat_template == kit.tokenizer().chat_template
    continued = fp8lora.from_adapter(".", is_trainable=True)
    assert kit.trainable(continued).keys() == kit.trainable(model).keys()


def test_a_hub_base_is_pinned_to_its_commit(kit):
    repository, first, second = Path("cache/models--some--model"), "a" * 40, "b" * 40
    shutil.copytree("base", repository / "snapshots" / first)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    hub = {"cache_dir": "cache", "local_files_only": True, "device_map": "cpu"}
    model = train(kit.policy(fp8lora.from_pretrained("some/model", **hub)), kit.tokenizer())
    kit.base(initializer_range=0.2).save_pretrained(repository / "snapshots" / second)
    (repository / "refs/main").write_text(second)
    assert torch.equal(logits(fp8lora.from_adapter("out", **hub)), logits(model))


def test_a_base_that_has_moved(kit):
    model = train(kit.policy(load()))
    Path("base").rename("elsewhere")
    with pytest.raises(ValueError, match=r"no longer in .*base: .*--model"):
        fp8lora.from_adapter("out")
    with pytest.warns(UserWarning, match="model = 'elsewhere'"):
        again = fp8lora.from_adapter("out", model="elsewhere", device_map="cpu")
    assert torch.equal(logits(again), logits(model))


@pytest.fixture
def after_sft(kit):
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = OWN_TEMPLATE
    tokenizer.save_pretrained("own")
    flags = "--model base --tokenizer own --data chats.jsonl --max-steps 1 --output-dir out"
    flags += ' --load-in-fp8 block --activations bf16 --skip o_proj --chat-template-kwargs {"a":1}'
    assert main(["sft", *flags.split()]) == 0


def test_grpo_continues_from_sft_with_no_other_flag(after_sft, recwarn):
    assert main(f"{GRPO} --adapter out".split()) == 0
    assert AutoTokenizer.from_pretrained("next").chat_template == OWN_TEMPLATE
    assert record("next") == record("out") | {"chat": True}
    assert (record("next")["load_in_fp8"], len(record("next")["skip"])) == ("block", 2)
    assert not [w for w in recwarn if "trained with" in str(w.message)]


def test_a_flag_that_differs_wins_with_a_warning(after_sft, caplog):
    flags = "--load-in-fp8 row --activations bf16 --skip mlp --tokenizer base --lora-r 2"
    with pytest.warns(UserWarning) as caught:
        assert main(f"{GRPO} --adapter out --model ./base {flags}".split()) == 0
    scaling, skip = (str(w.message) for w in caught if "trained with" in str(w.message))
    assert "'row'" in scaling and "'block'" in scaling and "mlp" in skip and "o_proj" in skip
    assert (record("next")["load_in_fp8"], len(record("next")["skip"])) == ("row", 6)
    assert AutoTokenizer.from_pretrained("next").chat_template != OWN_TEMPLATE
    assert (
        "another tokenizer or chat template" in caplog.text
        and "lora_r has no effect" in caplog.text
    )


SEEING = """
import json
def reward(prompts):
    json.dump(prompts[0], open("seen.json", "w"))
    return [0] * len(prompts)
"""
QUESTION = {"role": "user", "content": "1 + 1?"}
BRIEF = [{"role": "system", "content": "be brief"}, QUESTION]


@pytest.fixture
def taught(tmp_path):
    Path("seeing.py").write_text(SEEING)
    Path("worked.jsonl").write_text('{"prompt": "1 + 1?", "completion": "2"}')

    def taught(*flags):
        line = "sft --model base --data worked.jsonl --max-steps 1 --output-dir out"
        assert main([*line.split(), *flags]) == 0

    return taught


def prompt_in(command, *flags):
    line = f"{command} --adapter out --data sums.jsonl --reward-funcs seeing.py:reward"
    line += " --num-generations 2 --no-use-vllm --max-completion-length 1"
    assert main([*line.split(), *flags]) == 0
    return json.loads(Path("seen.json").read_text())


@pytest.mark.filterwarnings("error:.*was trained")
@pytest.mark.parametrize(
    ("flags", "prompt"),
    [([], "1 + 1?"), (["--chat"], [QUESTION]), (["--system-prompt", "be brief"], BRIEF)],
)
def test_prompts_are_put_as_they_were_in_training(taught, flags, prompt):
    taught(*flags)
    assert prompt_in("eval") == prompt_in("grpo --max-steps 1 --output-dir next") == prompt
    assert record("next") == record("out")
    with TextSampler("next", use_vllm=False, max_completion_length=9) as sampler:
        assert sampler.complete("1 + 1?") == sampler.complete(prompt, chat=bool(flags))


@pytest.mark.parametrize(
    ("trained", "flags", "prompt", "warning"),
    [
        (["--chat"], ["--no-chat"], "1 + 1?", "are text, though .* on messages"),
        ([], ["--chat"], [QUESTION], "are messages, though .* on text"),
        (["--data", "chats.jsonl"], [], "1 + 1?", "--chat"),
        (["--chat"], ["--system-prompt", "be brief"], BRIEF, "system_prompt = 'be brief'"),
        (["--system-prompt", "a"], ["--system-prompt", ""], [QUESTION], "trained with 'a'"),
        (["--chat"], ["--chat-template-kwargs", '{"a": 1}'], [QUESTION], "chat_template_kwargs"),
    ],
)
def test_prompts_of_another_kind_are_named(taught, trained, flags, prompt, warning):
    taught(*trained)
    with pytest.warns(UserWarning, match=warning):
        assert prompt_in("eval", *flags) == prompt


def test_chat_and_python_take_the_adapters_system_prompt_and_variables(taught, monkeypatch):
    taught("--system-prompt", "be brief", "--chat-template-kwargs", '{"a": 1}')
    seen, encode = [], Encoder.prompt

    def watched(encoder, row):
        seen.append((row["prompt"], encoder.chat_template_kwargs))
        return encode(encoder, row)

    monkeypatch.setattr(Encoder, "prompt", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("1 + 1?"))
    assert main(["chat", "--adapter", "out", "--no-use-vllm", "--max-completion-length", "1"]) == 0
    model = SFTTrainer("out", SFTConfig("next"), "worked.jsonl").model
    GRPOTrainer(model, accuracy, GRPOConfig("next"), "sums.jsonl")
    assert seen == [(BRIEF, {"a": 1})] * 3


@pytest.mark.filterwarnings("error:.*was trained")
def test_a_record_that_says_nothing_of_prompts_leaves_them_as_they_are(taught):
    taught("--chat")
    released = {k: v for k, v in record("out").items() if k not in ("chat", "prompt_form")}
    del released["system_prompt"]
    Path("out/fp8lora_policy.json").write_text(json.dumps(released))
    assert [prompt_in("eval"), prompt_in("eval", "--system-prompt", "be brief")] == [
        "1 + 1?",
        BRIEF,
    ]


def test_export_follows_the_record(after_sft):
    assert main(["export", "--adapter", "out/checkpoint-1", "-o", "merged"]) == 0
    fp8lora.save_merged(fp8lora.from_adapter("out", device_map="cpu"), "expected")
    merged, expected = (load_file(f"{name}/model.safetensors") for name in ("merged", "expected"))
    torch.testing.assert_close(merged, expected, atol=0, rtol=0)
    for folder in ("merged", "expected"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == OWN_TEMPLATE


def test_an_exported_model_stops_where_training_did(kit):
    Path("base/generation_config.json").write_text('{"eos_token_id": 2}')
    model = train(kit.policy(load()))
    fp8lora.save_merged(model, "saved")
    assert main(["export", "--adapter", "out", "-o", "exported"]) == 0
    for folder in ("saved", "exported"):
        stops = AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id
        assert sorted(stops) == [0, 1, 2]  # The tokenizer's, the template's and the base's.


def test_a_trainer_takes_the_adapters_tokenizer(after_sft):
    train(fp8lora.from_adapter("out", is_trainable=True), folder="next")
    assert AutoTokenizer.from_pretrained("next").chat_template == OWN_TEMPLATE


def test_an_adapter_with_no_record_says_what_it_assumes(kit):
    model = kit.policy(load())
    model.save_pretrained("plain")
    with pytest.warns(UserWarning, match="default scaling"):
        assert torch.equal(logits(fp8lora.from_adapter("plain", device_map="cpu")), logits(model))


def rewrite(change):
    def apply(folder):
        tensors = {name: t.clone() for name, t in load_file(folder / WEIGHTS).items()}
        save_file(change(tensors), folder / WEIGHTS)

    return apply


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


FAULTS = {
    "match no layer": rewrite(lambda ts: {k.replace("layers", "blocks"): ts[k] for k in ts}),
    "1 of its tensors": rewrite(lambda ts: ts | {"base_model.model.score.weight": torch.ones(1)}),
    "it lacks": rewrite(lambda ts: {k: t for k, t in ts.items() if "1.mlp" not in k}),
    "not finite": rewrite(lambda ts: {k: t / 0 for k, t in ts.items()}),
    "is cut off": cut(WEIGHTS),
    "not valid JSON": cut("adapter_config.json"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_adapter_is_refused_by_every_command(kit, message, capsys):
    kit.policy(load()).save_pretrained("bad")
    FAULTS[message](Path("bad"))
    for line in (GRPO, "sft --data chats.jsonl --output-dir next", "export -o next"):
        assert main(f"{line} --model base --adapter bad".split()) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert not Path("next").exists()
    with pytest.raises(fp8lora.checkpoint.CheckpointError, match=message):
        fp8lora.from_adapter("bad")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "upgrade"), ({"skip": [1]}, "skip is"), ({"dtype": "x"}, "dtype is")],
)
def test_an_unusable_record_is_named(kit, change, message):
    train(kit.policy(load()))
    Path("out/fp8lora_policy.json").write_text(json.dumps(record("out") | change))
    with pytest.raises(ValueError, match=f"fp8lora_policy.json .*{message}"):
        fp8lora.from_adapter("out")


def with_added_tokens(kit, seed=0, **lora):
    tokenizer, base = kit.tokenizer(), load(activations="bf16")
    tokenizer.add_tokens([f"<{n}>" for n in range(70 - len(tokenizer))])
    torch.manual_seed(seed)
    base.resize_token_embeddings(70, mean_resizing=False)
    torch.manual_seed(0)
    return kit.policy(base, **lora), tokenizer


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"trainable_token_indices": [66]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=lambda lora: next(iter(lora), "plain"),
)
def test_added_embedding_rows_are_saved(kit, lora, tied):
    kit.base(tie_word_embeddings=tied).save_pretrained("base")
    model = train(*with_added_tokens(kit, **lora))
    wanted = logits(model, 70)
    stock = peft.AutoPeftModelForCausalLM.from_pretrained("out")
    assert (logits(stock, 70) - wanted).norm() < 0.15 * wanted.norm()  # Its base is not FP8.
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        assert torch.equal(getattr(stock, layer)().weight, getattr(model, layer)().weight)
    again = fp8lora.from_adapter("out/checkpoint-1", is_trainable=True, device_map="cpu")
    assert torch.equal(logits(again, 70), wanted)
    train(again, folder="next")
    assert torch.equal(
        logits(fp8lora.from_adapter("next", device_map="cpu"), 70), logits(again, 70)
    )
    assert main(["export", "--adapter", "out", "-o", "merged"]) == 0
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert (logits(merged, 70) - wanted).norm() < 0.03 * wanted.norm()


def test_resuming_restores_the_added_rows(kit):
    train(*with_added_tokens(kit), folder="whole", max_steps=2)
    train(*with_added_tokens(kit))
    train(*with_added_tokens(kit, seed=1), resume=True, max_steps=2)
    assert Path("out", WEIGHTS).read_bytes() == Path("whole", WEIGHTS).read_bytes()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_rows_that_peft_saved_are_loaded(kit, lora):
    model, _ = with_added_tokens(kit, **lora)
    model.save_pretrained("plain")
    again = fp8lora.from_adapter("plain", load_in_fp8=True, activations="bf16", device_map="cpu")
    assert torch.equal(logits(again, 70), logits(model, 70))

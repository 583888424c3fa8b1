"""A model's name, `peft_config`, TRL's own configs and reward models."""

import inspect
import json
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.sft import SFTConfig, SFTTrainer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PROMPTS = [{"prompt": [{"role": "user", "content": "a " * n + "b?"}]} for n in range(4)]
TEXTS = [{"text": f"a b c {n}"} for n in range(4)]
QUIET = {"use_cpu": True, "disable_tqdm": True}


@pytest.fixture
def grpo(kit, model_folder):
    def make(args, model=model_folder, reward=kit.mean_token, **options):
        options.setdefault("peft_config", peft.LoraConfig(r=2))
        return GRPOTrainer(model, reward, args, PROMPTS, **options)

    return make


def test_trls_defaults_all_work_and_keep_their_meaning(grpo, tmp_path, caplog):
    trainer = grpo(trl.GRPOConfig(tmp_path, max_steps=2, **QUIET))
    history = trainer.train()
    assert [line["learning_rate"] for line in history] == [1e-6, 5e-7]
    assert fp8lora.explain(trainer.model).fp8_share > 0.5
    assert trainer.args.vllm_importance_sampling_mode == "sequence_mask"
    assert all(line["sampler_weight"] == 1 for line in history)  # As in TRL without vLLM.
    assert caplog.text.count("use_vllm=True would be faster") == 1


def test_the_meanings_that_differ_are_translated(kit, tmp_path):
    def translated(**settings):
        args = trl.SFTConfig(tmp_path, **QUIET, **settings)
        return SFTTrainer(kit.policy(), args, TEXTS, None, kit.tokenizer()).args

    assert translated(lr_scheduler_type="constant", warmup_steps=5).warmup_steps == 0
    assert translated(warmup_steps=5).warmup_steps == 5
    assert translated().shuffle_dataset
    assert not translated(train_sampling_strategy="sequential").shuffle_dataset


def test_every_field_of_trls_is_placed(tmp_path):
    """A field that is neither ours, harmless nor lacking is called a misspelling."""
    for ours, theirs in ((GRPOConfig, trl.GRPOConfig), (SFTConfig, trl.SFTConfig)):
        values = vars(theirs(tmp_path, use_cpu=True))
        names = [name for name, spec in theirs.__dataclass_fields__.items() if spec.init]
        settings = {name: values[name] for name in names if name != "generation_batch_size"}
        assert ours(**settings).learning_rate == theirs.learning_rate


def test_all_that_is_lacking_is_refused_in_one_message_before_the_model_loads(grpo, tmp_path):
    settings = {"loss_type": "sapo", "repetition_penalty": 1.1, "optim": "sgd", "delta": 4.0}
    settings |= {"generation_kwargs": {"num_beams": 2}, "steps_per_generation": 4}
    makers = [
        lambda: grpo(trl.GRPOConfig(tmp_path, **QUIET, **settings), model="/absent"),
        lambda: GRPOConfig(**settings),
    ]
    for make in makers:
        with pytest.raises(ValueError, match="cannot train as") as refusal:
            make()
        lines = str(refusal.value).splitlines()[1:]
        assert len(lines) == len(settings)
        assert all(any(line.startswith(f"- {name}") for line in lines) for name in settings)
    with pytest.raises(TypeError, match=r"learning_rat is not a setting \(try learning_rate\)"):
        SFTConfig(learning_rat=1, packing=True)
    with pytest.raises(TypeError, match="another trainer"):
        grpo(trl.SFTConfig(tmp_path, **QUIET))
    with pytest.raises(TypeError, match="not a dict"):
        grpo({"max_steps": 1})


def test_arguments_that_we_lack_are_refused_in_one_message(grpo):
    with pytest.raises(TypeError) as refusal:
        grpo(None, "absent", tokenizer="t", optimizers=("adam", None), max_steps=1, tool=None)
    names = [line.split(":")[0] for line in str(refusal.value).splitlines()[1:]]
    assert names == ["- tokenizer", "- optimizers", "- max_steps", "- tool"]


@pytest.mark.parametrize("ours", [GRPOTrainer, SFTTrainer])
def test_every_argument_of_trls_is_taken_at_its_default(kit, ours):
    theirs = inspect.signature(getattr(trl, ours.__name__)).parameters
    arguments = {name: parameter.default for name, parameter in theirs.items()}
    arguments |= {"model": kit.policy(), "processing_class": kit.tokenizer()}
    if ours is GRPOTrainer:
        arguments["reward_funcs"] = kit.mean_token
    ours(**arguments | {"train_dataset": PROMPTS if ours is GRPOTrainer else TEXTS})


def test_a_formatting_func_gets_the_data_sets_own_rows(kit):
    rows = datasets.Dataset.from_list([{"Answer": n, "completion": "unused"} for n in range(4)])
    options = {"model": kit.policy(), "processing_class": kit.tokenizer()}
    plain = SFTTrainer(train_dataset=TEXTS, eval_dataset=TEXTS, **options)
    formatted = SFTTrainer(
        train_dataset=rows, formatting_func=lambda row: f"a b c {row['Answer']}", **options
    )
    assert formatted.evaluate(rows) == plain.evaluate() != plain.evaluate(TEXTS[:1])


def test_our_config_takes_trls_spellings():
    options = {"generation_kwargs": {"stop_strings": ["a"], "top_k": 5}}
    config = GRPOConfig("out", bf16=True, optim="adamw_8bit", **options)
    assert (config.output_dir, config.stop_strings, config.top_k) == ("out", ["a"], 5)


def test_callbacks_see_a_scripts_own_config(grpo, tmp_path):
    @dataclass
    class Own(trl.GRPOConfig):
        note: str = ""

    class Reader(transformers.TrainerCallback):
        def on_init_end(self, args, *unused, **details):
            notes.append(args.note)

    notes = []
    grpo(Own(tmp_path, note="mine", **QUIET), callbacks=[Reader])
    assert notes == ["mine"]


def test_a_name_is_loaded_as_the_config_says_and_its_token_is_not_stored(grpo, tmp_path):
    loading = {"load_in_fp8": "block", "token": "hunter2", "max_seq_length": 30}
    config = GRPOConfig(tmp_path, max_steps=1, model_init_kwargs=loading, use_vllm=False, **QUIET)
    first, second = grpo(config), grpo(config)
    torch.testing.assert_close(*(peft.get_peft_model_state_dict(t.model) for t in (first, second)))
    assert max(len(c.token_ids) for c in first.generate(PROMPTS[-1:]).completions) == 30 - 27
    first.train()
    assert json.loads((tmp_path / "fp8lora_policy.json").read_text())["load_in_fp8"] == "block"
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*.json*"))

    # The result's folder is a name too.
    again = grpo(None, model=tmp_path, peft_config=None).model
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (again, first.model)))
    with pytest.raises(ValueError, match="already has an adapter"):
        grpo(None, model=again)


def test_with_no_adapter_sft_trains_every_weight_and_grpo_refuses(grpo, model_folder, tmp_path):
    trainer = SFTTrainer(model_folder, trl.SFTConfig(tmp_path, max_steps=1, **QUIET), TEXTS)
    trainer.train()
    assert all(weight.requires_grad for weight in trainer.model.parameters())
    assert (tmp_path / "model.safetensors").exists()
    with pytest.raises(TypeError, match="pass peft_config"):
        grpo(None, peft_config=None)


def test_a_reward_model_pays_what_it_does_in_trl(kit, grpo, model_folder, tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(model_folder, num_labels=1)
    judge = transformers.AutoModelForSequenceClassification.from_config(config)
    for part in (judge, kit.tokenizer()):
        part.save_pretrained(folder := str(tmp_path / "judge"))
    monkeypatch.setattr("fp8lora.rewards.classifier._TOKENS_PER_PASS", 200)
    args = trl.GRPOConfig(tmp_path, num_generations=2, max_completion_length=9, bf16=False, **QUIET)
    ours = grpo(args, reward=[folder, judge], reward_processing_classes=[None, kit.tokenizer()])
    ours.score(batch := ours.generate())

    rows = datasets.Dataset.from_list(PROMPTS)
    theirs = trl.GRPOTrainer(kit.base(), folder, args, rows, processing_class=kit.tokenizer())
    prompts, ids = [row["prompt"] for row in batch.rows], [c.token_ids for c in batch.completions]
    expected = theirs._calculate_rewards(batch.rows, prompts, batch.texts, ids)[:, 0].tolist()
    assert len(set(expected)) == 8
    by_name, in_memory = batch.rewards.by_function.values()
    assert by_name == pytest.approx(expected, abs=1e-5)
    assert in_memory == pytest.approx(expected, abs=1e-5)
    assert "judge" in batch.rewards.by_function
    with pytest.raises(ValueError, match=r"not a reward model: it has no score\.weight"):
        grpo(args, reward=str(model_folder))
    with pytest.raises(TypeError, match="sequence classifiers"):
        grpo(args, reward=kit.base())


def test_a_correction_that_leaves_little_is_pointed_out(kit, tmp_path, caplog):
    trainer = kit.grpo(tmp_path, scripted=True, vllm_importance_sampling_mode="sequence_mask")
    trainer.rollout.offset = 0.4
    assert all(line["sampler_weight"] < 0.5 for line in trainer.train())
    assert caplog.text.count("after the sampler correction") == 1

import dataclasses
import json
import logging
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import curves
import peft
import pytest
import torch
import transformers

from fp8lora.commands.cli import main
from fp8lora.grpo import GRPOConfig
from fp8lora.sft import SFTConfig, SFTTrainer
from fp8lora.training.run.plot import figure_of

ROOT = Path(__file__).parents[2]
SMALL = "--max-steps 2 --num-generations 4 --max-completion-length 4 --no-use-vllm"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sums.csv").write_text("Question;Answer\r\nwhat is 1 + 1?;2\r\nwhat is 3 + 4?;7\r\n")
    Path("texts.jsonl").write_text('{"text": "a b c d"}\n{"text": "one two three"}\n')
    Path("mine.py").write_text("def length(completions, **k):\n    return map(len, completions)\n")


@pytest.fixture
def run(model_folder):
    def run(line):
        command, *flags = line.split()
        return main([command, "--model", str(model_folder), "--output-dir", "out", *flags])

    return run


def stored_settings(step):
    return json.loads(Path(f"out/checkpoint-{step}/training_state.json").read_text())["settings"]


@pytest.mark.parametrize("mode", ["", "--load-in-fp8 block --backward fp8", "--load-in-fp8 false"])
def test_the_demo_leaves_an_adapter_that_stock_peft_loads(kit, run, capsys, mode):
    assert run(f"grpo {SMALL} {mode}") == 0
    assert "Held-out reward" in capsys.readouterr().out
    assert [line["step"] for line in kit.read_lines(Path("out/metrics.jsonl"))] == [1, 2]
    assert type(peft.AutoPeftModelForCausalLM.from_pretrained("out")) is peft.PeftModelForCausalLM


def test_own_data_own_reward_and_resume(kit, run, capsys):
    line = f"grpo {SMALL} --data sums.csv --rename-columns question=prompt "
    line += "--reward-funcs accuracy mine.py:length --reward-weights 1 0.1"
    assert run(line) == 0
    assert run(line) == 1
    assert "--resume" in capsys.readouterr().err
    assert run(f"{line} --resume --max-steps 3") == 0
    lines = kit.read_lines(Path("out/metrics.jsonl"))
    assert [line["step"] for line in lines] == [1, 2, 3]
    expected = lines[2]["rewards/accuracy/mean"] + 0.1 * lines[2]["rewards/length/mean"]
    assert lines[2]["reward"] == pytest.approx(expected)


def test_grpo_starts_from_an_sft_adapter(kit, run):
    assert run("sft --data texts.jsonl --max-steps 2 --lora-r 2 --output-dir first") == 0
    assert run(f"grpo {SMALL} --adapter first --beta 0.1") == 0
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert kit.read_lines(Path("out/metrics.jsonl"))[0]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("recipe", ["off", "tensorwise", "rowwise"])
def test_full_finetuning_writes_a_model(kit, run, recipe):
    if recipe != "off":
        pytest.importorskip("torchao")
    emulate = "" if torch.cuda.is_available() else "--fp8-emulate"
    flags = f"--full-finetuning --fp8-recipe {recipe} {emulate} --learning-rate 1e-3"
    assert run(f"sft --data texts.jsonl --max-steps 3 {flags}") == 0
    losses = [line["loss"] for line in kit.read_lines(Path("out/metrics.jsonl"))]
    assert losses[2] < losses[0]
    trained = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    assert not torch.equal(trained.model.norm.weight, kit.base().model.norm.weight)


@pytest.mark.parametrize("flag", ["--expert-rank 2", "--lora-r 2", "--skip mlp"])
def test_full_finetuning_refuses_what_only_an_adapter_has(run, capsys, flag):
    assert run(f"sft --data texts.jsonl --full-finetuning {flag}") == 1
    assert "is for a frozen base" in capsys.readouterr().err


def test_rows_with_nothing_to_teach_are_refused_before_the_model_loads(run, capsys):
    line = "sft --data sums.csv --max-steps 2 --rename-columns question=prompt"
    assert run(f"{line} --model absent") == 1
    assert "--rename-columns NAME=completion" in capsys.readouterr().err
    assert run(f"{line} answer=completion") == 0
    assert "Training loss" in capsys.readouterr().out


def test_flags_override_yaml_which_overrides_defaults(run):
    yaml = (
        "# notes\nsave_steps: null\n"
        "Learning-Rate: 3e-4\nseed: 010\nmax_steps: 9\nload_in_fp8: off\nreport_to: none\n"
        "scale_rewards: false\nsave_total_limit:\nchat_template_kwargs:\n  enable_thinking: false\n"
    )
    Path("run.yaml").write_bytes(yaml.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(f"grpo --config run.yaml {SMALL} --top_k 7 --shuffle-dataset False") == 0
    expected = {
        "learning_rate": 3e-4,
        "seed": 10,
        "save_steps": 50,
        "max_steps": 2,
        "top_k": 7,
        "shuffle_dataset": False,
        "scale_rewards": "none",
        "save_total_limit": None,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert expected.items() <= stored_settings(2).items()


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("learning_rat: 1", "line 1: learning_rat is not a setting. Try learning_rate"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("max_steps: many", "max_steps must be a whole number, not 'many'"),
        ("beta: [1, 2]", "beta must be a number"),
        ("- seed", "name: value"),
        ("", "name: value"),
        ("seed: [1", "not valid YAML"),
        ("seed: &a 1\ntop_k: *a", "alias"),
        ("seed: " + "[" * 5000, "nested more than"),
        ("#" * 2**18 + "\n", "holds 257 KiB, and the limit is 256 KiB"),
        ("vllm_engine_kwargs: {a: !!python/name:print ''}", "not valid YAML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_file_is_explained(run, capsys, yaml, message):
    Path("run.yaml").write_text(yaml)
    assert run("grpo --config run.yaml") == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("grpo --data absent.jsonl", "no file absent.jsonl"),
        ("grpo --data texts.jsonl", "needs an 'answer' column"),
        ("grpo --data sums.csv", "sums.csv, line 2: there is no 'prompt' column"),
        ("grpo --reward-funcs mine.py:width", "no function named 'width'"),
        ("grpo --reward-funcs length", "FILE.py:FUNCTION"),
        ("grpo --load-in-fp8 int4", "load_in_fp8 must be one of"),
        ("grpo --adapter .", "adapter_model.safetensors"),
        ("grpo --output-dir sums.csv", "is a file"),
        ("sft --full-finetuning --lora-r 4", "lora_r is for a frozen base"),
        ("sft --fp8-emulate", "needs full_finetuning"),
    ],
)
def test_a_bad_command_is_explained(run, capsys, line, message):
    assert run(line) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("system", [None, "think"])
def test_python_does_what_the_chat_flag_does(kit, run, system):
    rows = [{"prompt": "1 + 1?", "completion": "2"}]
    Path("pairs.jsonl").write_text(json.dumps(rows[0]))
    flag = f"--system-prompt {system}" if system else "--chat"
    assert run(f"sft --data pairs.jsonl --max-steps 1 {flag}") == 0
    options = {"system_prompt": system} if system else {"chat": True}
    config = SFTConfig("python", max_steps=1)
    trainer = SFTTrainer(kit.policy(), config, rows, rows, kit.tokenizer(), **options)
    assert trainer.evaluate(rows) == trainer.evaluate()
    turns = "<turn>user\n1 + 1?<eot>\n<turn>assistant\n2<eot>\n"
    text = f"<turn>system\n{system}<eot>\n{turns}" if system else turns
    tokens = trainer.train()[0]["tokens"]
    assert tokens == kit.read_lines(Path("out/metrics.jsonl"))[0]["tokens"]
    assert tokens == config.sequences_per_rank * len(kit.tokenizer().encode(text))
    assert rows == [{"prompt": "1 + 1?", "completion": "2"}]


def test_the_plot_shows_the_gap_and_the_kl():
    figure = figure_of([{"step": 1, "reward": 1, "logprob_gap": 0.25, "kl": 0.5}], "reward")
    drawn = {axes.get_title(): list(axes.lines[0].get_ydata()) for axes in figure.axes}
    assert drawn == {
        "reward": [1],
        "gap to the sampler": [0.25],
        "KL to the starting policy": [0.5],
    }


def test_a_warning_during_the_bar_gets_a_line_of_its_own(kit, capsys, monkeypatch):
    class Warner(transformers.TrainerCallback):
        def on_step_end(self, *unused, **details):
            bare.warning("with no handler")
            handled.handlers = [logging.StreamHandler()]
            handled.warning("with a new handler")
            warnings.warn("as a warning", stacklevel=1)

    bare, handled = logging.Logger("bare"), logging.Logger("handled")
    monkeypatch.setattr(warnings, "showwarning", lambda text, *_: print(text, file=sys.stderr))
    config = SFTConfig(max_steps=1)
    SFTTrainer(
        kit.policy(), config, "texts.jsonl", None, kit.tokenizer(), callbacks=[Warner]
    ).train()
    shown = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")]
    assert shown[-5:-2] == ["with no handler", "with a new handler", "as a warning"]
    assert "1/1" in shown[-2]


def test_a_file_that_exits_as_it_is_imported_is_a_failure(run, capsys):
    Path("quits.py").write_text("import sys\nsys.exit()\n")
    assert run("grpo --reward-funcs quits.py:reward") == 1
    assert "exit" in capsys.readouterr().err.lower()


def test_a_model_with_no_tokenizer_can_borrow_one(kit, run, model_folder, capsys):
    kit.base("qwen3").save_pretrained("bare")
    assert run(f"grpo {SMALL} --model bare") == 1
    assert "--tokenizer" in capsys.readouterr().err
    assert run(f"grpo {SMALL} --model bare --tokenizer {model_folder}") == 0


@pytest.mark.parametrize(("command", "config"), [("grpo", GRPOConfig), ("sft", SFTConfig)])
def test_every_field_is_a_flag(capsys, command, config):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(capsys.readouterr().out.split())
    assert {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(config)} <= flags


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "fp8lora", "--help"], text=True)
    assert all(name in output for name in ("grpo", "sft", "quantize", "export", "doctor"))


def test_the_example(model_folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # As if it were not installed: it starts slowly.
    runpy.run_path(str(ROOT / "examples/grpo.py"))["main"](str(model_folder), "1")
    assert "Held-out accuracy" in capsys.readouterr().out
    assert Path("outputs/grpo/adapter_model.safetensors").exists()


def test_curves_are_reported_past_a_failed_run():
    for variant, seed, after in [("bf16", 0, 0.8), ("bf16", 1, 0.9), ("row", 0, 0.7)]:
        line = {"reward": 0.5, "logprob_gap": 0.1, "sampler_kl": 0.01}
        lines = [{"step": 1, "initial_eval_reward": 0.4}, {"step": 2, "eval_reward": after}]
        (folder := Path(f"runs/grpo/{variant}/seed-{seed}")).mkdir(parents=True)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line | n) + "\n" for n in lines))
    Path("runs/grpo/block/seed-0").mkdir(parents=True)
    curves.main(["report", "runs"])
    table = Path("runs/curves.md").read_text(encoding="utf-8")
    assert "| bf16 | 2 | 2 | 0.400 ± 0.000 | 0.850 ± 0.071 |" in table
    assert "| row | 1 | 2 | 0.400 | 0.700 |" in table
    assert "ended early: block/seed-0" in table
    assert Path("runs/grpo.png").exists()


def test_a_settings_file_may_name_files_in_the_home_folder(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run.yaml").write_text("data: ~/sums.csv\nreward_funcs: ~/mine.py:length\n")
    assert run(f"grpo {SMALL} --config=~/run.yaml --rename-columns question=prompt") == 0


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("quantize --device abacus", "--device abacus"),
        (f"grpo {SMALL} --environment-factory builtins:object", "needs a reset"),
    ],
)
def test_a_slip_gets_no_traceback(run, capsys, line, problem):
    assert run(line) == 1
    assert problem in capsys.readouterr().err

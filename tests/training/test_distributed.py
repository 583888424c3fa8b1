"""Two real processes under torchrun take the steps that one takes.

This file is also the script that torchrun starts.
"""

import atexit
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8lora
from fp8lora.sft import SFTConfig, SFTTrainer
from fp8lora.training.run import saver

# Of uneven lengths, so the ranks differ in tokens and in passes.
TEXTS = [{"text": "what is " + "7 + " * (n * n % 11) + f"{n}?"} for n in range(7)]


def only_some(completion_ids, n, **unused):
    """The first step leaves one of two ranks with nothing to learn."""
    return [
        sum(ids) % 5 if row in (0, 1, 5) else 1 for ids, row in zip(completion_ids, n, strict=True)
    ]


def grpo(kit, folder, ranks, steps, **settings):
    options = {"per_device_train_batch_size": 16 // ranks, "eval_rows": [{"prompt": "a", "n": 0}]}
    options |= {"max_steps": steps, "shuffle_dataset": False, "save_steps": 1, "adam_epsilon": 1e-3}
    return kit.grpo(folder, kit.policy(fp8="row"), only_some, scripted=True, **options, **settings)


def sft(kit, folder, ranks, steps, *, fp8="row", fsdp=False, base=None, **settings):
    config = SFTConfig(
        output_dir=folder,
        max_steps=steps,
        per_device_train_batch_size=6 // ranks,
        max_tokens_per_pass=48,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        fsdp=fsdp and ranks > 1,
        disable_tqdm=True,
        **settings,
    )
    base = base and kit.base(**base)
    model = kit.policy(base, fp8=fp8) if fp8 else kit.base(tie_word_embeddings=True)
    return SFTTrainer(model, config, TEXTS, TEXTS[:1], kit.tokenizer())


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CASES = {
    "grpo-dapo": (grpo, {"scale_rewards": "batch"}),
    "grpo-grpo": (grpo, {"loss_type": "grpo", "beta": 0.1}),
    "sft": (sft, {}),
    "sft-fsdp-row": (sft, {"fsdp": True}),
    "sft-fsdp-block": (sft, {"fsdp": True, "fp8": "block"}),
    "sft-fsdp-experts": (sft, {"fsdp": True, "base": EXPERTS | {"model_type": "qwen3_moe"}}),
    "sft-fsdp-full": (sft, {"fsdp": True, "fp8": False}),
}


def stop_sharded_runs(kit, folder):
    def signal_one_rank(*unused):
        if torch.distributed.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    trainer = sft(kit, folder / "signalled", 2, 3, fsdp=True)
    trainer.model.get_input_embeddings().register_forward_hook(signal_one_rank)
    with pytest.raises(SystemExit):
        trainer.train()

    trainer = sft(kit, folder / "diverged", 2, 3, fsdp=True)
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda module, ids, states: states * (torch.nan if trainer.state.global_step else 1)
    )
    with pytest.raises(FloatingPointError):
        trainer.train()


def disagree_on_what_is_due(kit, folder):
    """Only rank 0 finds a rolling checkpoint cheap, and only its callback adds the metric."""

    class Judge(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **unused):
            if state.is_world_process_zero:
                metrics["eval_own"] = -abs(state.global_step - 2)

        def on_step_begin(self, args, state, control, **unused):
            if state.is_world_process_zero and state.global_step == 1:
                shutil.copytree(args.output_dir, folder / "killed")

    best = {"eval_steps": 2, "metric_for_best_model": "own", "load_best_model_at_end": True}
    trainer = sft(kit, folder / "judged", 2, 3, fsdp=True, **best)
    trainer.add_callback(Judge)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saver, "_SHARE_OF_TIME", 0 if torch.distributed.get_rank() else 1)
        trainer.train()


def fail_on_the_second_rank(kit, folder):
    """The first is left waiting for it, and then gets torchrun's SIGTERM."""
    trainer = sft(kit, folder / "failed", 2, 3)

    def fail(*unused):
        if torch.distributed.get_rank() == 1 and trainer.state.global_step:
            raise MemoryError("on purpose")

    trainer.model.get_input_embeddings().register_forward_hook(fail)
    trainer.train()


def run_as_one_rank(folder):
    # Registered first, so it runs last.
    atexit.register(lambda: torch.distributed.is_initialized() or (folder / "left").touch())
    kit = runpy.run_path(str(Path(__file__).with_name("conftest.py")))["KIT"]
    for name, (make, options) in CASES.items():
        make(kit, folder / name, 2, 1, **options).train()
        trainer = make(kit, folder / name, 2, 2, **options)
        if name == "sft-fsdp-row":
            weight = trainer.model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
            assert isinstance(weight.to_local(), fp8lora.FP8Tensor)
            assert weight.to_local().qdata.shape == (64, 64)  # Half of 128 x 64.
        trainer.train(resume_from_checkpoint=True)
    stop_sharded_runs(kit, folder)
    disagree_on_what_is_due(kit, folder)
    fail_on_the_second_rank(kit, folder)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        command = [*torchrun, *local, __file__, str(folder)]
        errors = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=1800).stderr
    assert "MemoryError: on purpose" in errors, errors
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_one(kit, tmp_path, two_ranks, name):
    make, options = CASES[name]
    alone = make(kit, tmp_path, 1, 2, **options)
    history = alone.train()

    records = kit.read_lines(two_ranks / name / "metrics.jsonl")
    for record, expected in zip(records, history, strict=True):
        for key in record.keys() & expected.keys() - {key for key in record if "time/" in key}:
            assert record[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), key
    assert records[0]["grad_norm"] > 0.01

    state = "checkpoint-2/training_state.safetensors"  # Weights, and the gradients' moments.
    together = load_file(two_ranks / name / state)
    torch.testing.assert_close(together, load_file(tmp_path / state), atol=2e-5, rtol=1e-3)
    result = "adapter_model" if isinstance(alone.model, peft.PeftModel) else "model"
    ours, theirs = (load_file(f / f"{result}.safetensors") for f in (two_ranks / name, tmp_path))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


def test_one_process_resumes_a_sharded_run(kit, tmp_path, two_ranks):
    sft(kit, tmp_path, 1, 2).train(two_ranks / "sft-fsdp-row" / "checkpoint-1")
    folders = (tmp_path, two_ranks / "sft-fsdp-row")
    alone, together = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(alone, together, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "like"),
    [("failed", "sft"), ("signalled", "sft-fsdp-row"), ("diverged", "sft-fsdp-row")],
)
def test_stopped_ranks_save_their_last_step(two_ranks, name, like):
    state = "checkpoint-1/training_state.safetensors"
    assert (two_ranks / name / state).read_bytes() == (two_ranks / like / state).read_bytes()


def test_ranks_agree_on_the_rolling_checkpoint_and_on_the_best(two_ranks):
    plain, state = two_ranks / "sft-fsdp-row", "training_state.safetensors"
    rolling = two_ranks / "killed/rolling-checkpoint-1" / state
    assert rolling.read_bytes() == (plain / "checkpoint-1" / state).read_bytes()
    result = "adapter_model.safetensors"
    assert (two_ranks / "judged" / result).read_bytes() == (plain / result).read_bytes()


def test_a_process_group_that_we_started_is_ended_at_exit(two_ranks):
    """Or NCCL would warn of it."""
    assert (two_ranks / "left").exists()


def test_fsdp_needs_two_processes(kit, tmp_path):
    with pytest.raises(ValueError, match="start the run with torchrun"):
        sft(kit, tmp_path, 2, 1, fsdp=True)


if __name__ == "__main__":
    run_as_one_rank(Path(sys.argv[1]))

"""A run that is killed, with no chance to save, loses little."""

import itertools
import shutil
from types import SimpleNamespace

import pytest
import transformers

from fp8lora.sft import SFTConfig, SFTTrainer
from fp8lora.training.run import checkpoints, saver

ROWS = [{"text": f"a b c {n}"} for n in range(4)]


class Observer(transformers.TrainerCallback):
    """A step takes a second on its clock. Before each, it notes what a kill would leave."""

    def __init__(self, folder, copies):
        self.now, self.kept, self.folder, self.copies = 0.0, [], folder, copies

    def on_step_begin(self, args, state, control, **unused):
        self.now += 1
        self.kept.append(names(self.folder))
        if self.copies:
            shutil.copytree(args.output_dir, self.copies / str(state.global_step))


def names(folder):
    return [path.name for path in checkpoints.list_checkpoints(folder)]


@pytest.fixture
def train(kit, monkeypatch):
    def train(folder, *, seconds=0.001, resume=None, copies=None, **settings):
        def write(*arguments):
            observer.now += seconds
            write_checkpoint(*arguments)

        observer, write_checkpoint = Observer(folder, copies), checkpoints.write_checkpoint
        options = {"max_steps": 5, "per_device_train_batch_size": 1, "disable_tqdm": True}
        config = SFTConfig(folder, **options | settings)
        trainer = SFTTrainer(
            kit.policy(), config, ROWS, ROWS, kit.tokenizer(), callbacks=[observer]
        )
        with monkeypatch.context() as patch:
            patch.setattr(saver, "time", SimpleNamespace(monotonic=lambda: observer.now))
            patch.setattr(checkpoints, "write_checkpoint", write)
            return [line["step"] for line in trainer.train(resume)], observer.kept

    return train


def adapter(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def test_it_evicts_no_other_and_a_resume_uses_it(train, tmp_path):
    run, killed = tmp_path / "run", tmp_path / "killed"
    _, kept = train(run, copies=killed, save_steps=2, save_total_limit=1)
    assert kept == [
        [],
        ["rolling-checkpoint-1"],
        ["checkpoint-2"],
        ["checkpoint-2", "rolling-checkpoint-3"],
        ["checkpoint-4"],
    ]
    shutil.copytree(killed / "3", killed / "named")
    shutil.copytree(killed / "3", killed / "damaged")
    (killed / "damaged/rolling-checkpoint-3/training_state.safetensors").write_bytes(b"")
    starts = {"1": (True, 2), "3": (True, 4), "damaged": (True, 3)}
    starts["named"] = killed / "named/checkpoint-2", 3  # As `get_last_checkpoint` finds it.
    for name, (resume, first) in starts.items():
        steps, _ = train(killed / name, resume=resume, save_steps=2, save_total_limit=1)
        assert steps[0] == first and adapter(killed / name) == adapter(run)
        assert names(killed / name) == names(run) == ["checkpoint-5"]


def test_a_run_that_ends_where_it_was_killed_gets_its_last_checkpoint(train, tmp_path):
    train(tmp_path / "run", copies=tmp_path, max_steps=3, save_strategy="epoch")
    assert train(tmp_path / "2", resume=True, max_steps=2)[0] == []
    assert names(tmp_path / "2") == ["checkpoint-2"]


def test_it_takes_a_fiftieth_of_the_time(train, tmp_path):
    _, kept = train(tmp_path, seconds=0.07, max_steps=11)
    written = [name for [name], _ in itertools.groupby(filter(None, kept))]
    assert written == [f"rolling-checkpoint-{step}" for step in (1, 5, 9)]


@pytest.mark.parametrize("none", [{"save_steps": 0}, {"save_strategy": "no"}])
def test_no_checkpoints_means_no_rolling_one(train, tmp_path, none):
    assert train(tmp_path, max_steps=2, **none)[1] == [[], []]


def test_it_leaves_a_nearly_full_disk_to_those_asked_for(train, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=200_000))
    assert train(tmp_path, max_steps=2)[1] == [[], []] and names(tmp_path) == ["checkpoint-2"]


def test_failing_to_write_it_does_not_end_the_run(train, tmp_path, monkeypatch, caplog):
    def refuse_once(folder):
        monkeypatch.undo()
        raise OSError(122, "Disk quota exceeded")

    monkeypatch.setattr(checkpoints, "write_checksums", refuse_once)
    assert train(tmp_path, max_steps=3)[1] == [[], [], []] and names(tmp_path) == ["checkpoint-3"]
    assert caplog.text.count("Keeping no rolling checkpoint") == 1


def test_a_run_whose_folder_is_removed_still_saves_its_last_step(kit, tmp_path):
    def reward(completion_ids, **unused):
        shutil.rmtree(tmp_path / "run")
        return kit.mean_token(completion_ids)

    with pytest.raises(OSError, match="metrics"):
        kit.grpo(tmp_path / "run", reward=reward).train()
    assert names(tmp_path / "run") == ["checkpoint-1"]

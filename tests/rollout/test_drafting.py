"""The parts of drafting that need no engine. `vllm/gpu_runner/` has those that do.

This file is also the script that torchrun starts.
"""

import math
import os
import random
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import fp8lora
from fp8lora.grpo import GRPOConfig, GRPOTrainer
from fp8lora.ops.attention import paged
from fp8lora.rollout.drafting import chain, drafter, pace, store, teacher
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime.scoring.batch import Sample, TokenBatch

CPU = torch.device("cpu")


def tiny_policy(device="cpu"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 40}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=1, eos_token_id=None)
    base = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    lora = peft.LoraConfig(r=8, target_modules="all-linear")
    return fp8lora.get_peft_model(fp8lora.quantize_model(base), lora)


def drafter_of(model):
    weights = PlannedWeights(model.get_base_model(), 64)
    weights.add_drafter(model.get_base_model())
    return weights.drafter


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.tuples(*[st.integers(0, 1)] * 2), min_size=1, max_size=5), min_size=1))
def test_tokens_stand_through_the_first_that_differs_from_its_draft(sequences):
    drawn, inputs = torch.tensor([row for rows in sequences for row in rows]).unbind(1)
    starts = torch.tensor([0, *map(len, sequences)]).cumsum(0).int()
    tokens, counts = chain.verify(drawn, inputs, starts, max(map(len, sequences)))
    for rows, own, count in zip(sequences, tokens.tolist(), counts.tolist(), strict=True):
        expected = [rows[0][0]]
        for token, draft in rows[1:]:
            if draft != expected[-1]:
                break
            expected.append(token)
        assert own[:count] == expected


def started_chain(own, count, rows=4):
    like, generator = own.head, torch.Generator().manual_seed(0)
    with torch.no_grad():
        own.output.copy_(torch.randn(own.output.shape, generator=generator))
    keys, values = torch.randn(2, 8, 16, 1, 64, generator=generator).to(like)
    made, numbers = chain.Chain(own, paged.Paged(keys, values, None), rows, 32), torch.arange(count)
    features, table = torch.randn(count, 64, generator=generator), torch.arange(8).view(4, 2)
    inputs = features, 5 + 9 * numbers, numbers, numbers, numbers / 2, table
    made.start(*(x.to(like.device) for x in inputs))
    return made


@torch.no_grad()
def test_padding_changes_no_draft_and_drafts_are_from_the_shortlist(device, monkeypatch):
    monkeypatch.setattr(drafter, "SHORTLIST", 8)
    own = drafter_of(tiny_policy(device))
    own.counts[20:28] = 1
    own.renew_shortlist()
    bare, padded = started_chain(own, 3), started_chain(own, 3)
    for _ in range(3):
        bare.extend(3)
        padded.extend(4)
        assert bare.tokens[:3].tolist() == padded.tokens[:3].tolist()
        assert set(bare.tokens[:3].tolist()) <= set(range(20, 28))


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_makes_the_same_drafts():
    own, graph = drafter_of(tiny_policy("cuda")), torch.cuda.CUDAGraph()
    eager, replayed = started_chain(own, 3), started_chain(own, 3)
    eager.extend(4)
    with torch.cuda.graph(graph):
        replayed.extend(4)
    graph.replay()
    for _ in range(3):
        assert torch.equal(eager.tokens[:3], replayed.tokens[:3])
        eager.extend(4)
        graph.replay()


class Waits(TorchDispatchMode):
    """Lists the ops whose result the host needs, or whose shape depends on values."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masks = op == torch.ops.aten.index.Tensor and any(i.dtype == torch.bool for i in args[1])
        is_dynamic = torch.Tag.dynamic_output_shape in op.tags and op != torch.ops.aten.index.Tensor
        if masks or is_dynamic or torch.Tag.data_dependent_output in op.tags or "fresh" in str(op):
            self.found.append(op)
        return op(*args, **kwargs or {})


@torch.no_grad()
def test_nothing_around_the_kernels_waits_for_the_device(monkeypatch):
    own = drafter_of(tiny_policy())
    made, rows = started_chain(own, 3), torch.arange(3)
    monkeypatch.setattr(paged, "attend", lambda q, *_: q)  # Only their references wait.
    monkeypatch.setattr(chain, "draw", lambda logits, *_: (logits.argmax(-1), None))
    with Waits() as waits:
        features = own.features([own.head[:3]] * 3)
        own.remember(features, own.tables(rows), made._cache, rows)
        made.start(features, rows, rows, rows, rows, made._page_table.clone())
        made.extend(4)
        chain.verify(rows, rows, rows, 2)
        assert not waits.found
        rows.sum().item()
    assert waits.found


def simulate(batch, acceptance, cost, steps=4000):
    """Returns the tokens a second for each sequence, and the number that most steps drafted."""
    now, table, chance, chosen, tokens = [0.0], [0] * 300, random.Random(0), [], 0
    own = pace.Pace(table, lambda: now[0])
    for step in range(steps):
        chosen.append(drafts := table[batch])
        rate = acceptance(step) if callable(acceptance) else acceptance
        right = (int(math.log(1 - chance.random(), rate)) for _ in range(min(batch, 8)))
        gains = [1 + min(drafts, count) for count in right] * max(1, batch // 8)
        now[0] += cost(drafts)
        tokens += sum(gains) / len(gains)
        own.after_step(gains)
    return tokens / now[0], max(pace.DRAFTS, key=chosen[-1000:].count), own


@pytest.mark.parametrize(
    ("batch", "acceptance", "cost_of_a_draft", "best"),
    [
        (1, 0.7, 0.05, 4),
        (8, 0.01, 0.05, 0),
        (8, 0.6, 0.25, 2),
        (8, 0.5, 1.0, 0),
        (64, 0.7, 0.02, 4),
        (64, 0.01, 0.8, 0),
        (128, 0.9, 0.02, 2),
        (256, 0.9, 0.02, 0),
    ],
)
def test_the_pace_settles_on_the_fastest_number(batch, acceptance, cost_of_a_draft, best):
    speed, usual, _ = simulate(batch, acceptance, lambda n: 1 + cost_of_a_draft * n, 8000)
    assert usual == best and speed > 0.98


def test_the_pace_notices_a_drafter_that_has_learned():
    _, usual, own = simulate(8, lambda step: 0.01 if step < 500 else 0.8, lambda n: 1 + 0.1 * n)
    seconds, saved = own.take_times()
    tokens, steps = own.take_counts()
    assert usual == 4 and saved == pytest.approx(tokens / 8 - seconds, rel=0.2) and steps == 32000


def test_lessons_have_every_completion_once_and_the_end_of_its_prompt(monkeypatch):
    monkeypatch.setattr(teacher, "LESSON_TOKENS", 5)
    monkeypatch.setattr(teacher, "_PROMPT_TOKENS", 2)
    samples = [
        Sample([1, 2, 3], [4, 5, 6, 0], 0),
        Sample([1, 2, 3], [7, 0], 0),
        Sample([8], [9, 0]),
    ]
    for batch in (TokenBatch.packed(samples, CPU), TokenBatch.padded(samples, CPU)):
        ids, lessons = batch.input_ids.flatten(), teacher.lessons_of(batch)
        found = [ids[places].split(lengths) for places, lengths in lessons]
        assert [[p.tolist() for p in own] for own in found] == [
            [[2, 3, 4, 5, 6]],
            [[2, 3, 7], [8, 9]],
        ]


def make_trainer(folder, speculation, device="cpu", **settings):
    """On transformers' sampler, which makes no drafts but is given a drafter to teach."""
    model = tiny_policy(device)
    rollout = TransformersRollout(model)
    if speculation == "auto":
        rollout.drafter, rollout.pace = drafter_of(model), pace.Pace([0])
    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 5}
    config = GRPOConfig(
        folder, max_steps=2, disable_tqdm=True, speculation=speculation, **sizes, **settings
    )

    def reward(completion_ids, **_):
        return [sum(ids) + torch.rand(()).item() for ids in completion_ids]

    return GRPOTrainer(model, reward, config, [{"prompt": [1, 2, 3]}] * 2, rollout=rollout)


def result(trainer):
    trainer.train()
    return (trainer.output_dir / "adapter_model.safetensors").read_bytes(), torch.rand(()).item()


@pytest.fixture
def eager_teacher(monkeypatch):
    """Its share would follow the clock."""
    monkeypatch.setattr(teacher, "SHARE_OF_TIME", math.inf)


@pytest.mark.usefixtures("eager_teacher")
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True, "num_iterations": 2}])
def test_teaching_changes_neither_the_adapter_nor_random_numbers(tmp_path, device, settings):
    trainer = make_trainer(tmp_path / "auto", "auto", device, **settings)
    assert result(trainer) == result(make_trainer(tmp_path / "off", "off", device, **settings))
    assert trainer.rollout.drafter.down.any()
    assert load_file(tmp_path / "auto" / store.DRAFTER_FILE)["down"].any()


@pytest.mark.usefixtures("eager_teacher")
@pytest.mark.parametrize("where", ["lesson", "pass"])
def test_teaching_gives_way_when_memory_is_short(tmp_path, monkeypatch, caplog, where):
    expected, trainer = (
        result(make_trainer(tmp_path / "off", "off")),
        make_trainer(tmp_path, "auto"),
    )

    def run_out(*_):
        if trainer._drafts._teacher._optimizer:
            raise torch.OutOfMemoryError

    if where == "lesson":
        monkeypatch.setattr(teacher, "drafted_logits", run_out)
    else:  # at the backward's end, when most gradients have been added
        next(iter(trainer._weights.values())).register_hook(run_out)
    trainer.output_dir = tmp_path / "auto"
    assert result(trainer) == expected and caplog.text.count("Memory is short") == 1


def test_ranks_share_one_drafter(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*launch, "--nproc-per-node=2", __file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=900)
    first, second = (load_file(tmp_path / f"rank-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert second["down"].any() and second["shortlist"].tolist() != list(range(40))


def test_teaching_keeps_to_its_share_of_the_time(monkeypatch):
    model, now, ids = tiny_policy(), [0.0], list(range(12))
    own = teacher.Teacher(drafter_of(model), model.get_base_model(), 1.0, lambda: now[0])
    monkeypatch.setattr(teacher, "LESSON_TOKENS", 3)
    monkeypatch.setattr(own, "_learn", lambda *_: now.__setitem__(0, now[0] + 1))
    batch = TokenBatch.packed([Sample(ids[:2], ids[2:])], CPU)
    for seconds, saved, lessons in [(25, 0, 1), (20, -9, 1), (80, 0, 3), (0, 3, 4), (900, 0, 8)]:
        own.earn(seconds, saved)
        with own.watching() as watched:
            model(input_ids=batch.input_ids, use_cache=False)
        own.teach(batch, watched)
        assert now[0] == lessons


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "another model's": lambda path: save_file({"mix": torch.ones(2)}, path),
    "not finite": lambda path: save_file({n: t / 0 for n, t in load_file(path).items()}, path),
    "missing": lambda path: path.unlink(),
    None: lambda path: None,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_saved_drafter_comes_back_or_starts_anew(tmp_path, caplog, damage):
    first, second = tiny_policy(), tiny_policy()
    drafter_of(first).down.data.fill_(1)
    store.save_drafter(first.get_base_model(), tmp_path)
    DAMAGE[damage](tmp_path / store.DRAFTER_FILE)
    store.take_drafter_from(tmp_path, second.get_base_model())
    assert (drafter_of(second).down == (damage is None)).all()
    assert ("is unusable" in caplog.text) == (damage not in (None, "missing"))
    assert drafter_of(second) is drafter_of(second)


def test_settings_that_cannot_draft_say_so(tmp_path, caplog):
    assert GRPOConfig(speculation=False).speculation == GRPOConfig().speculation == "off"
    with pytest.raises(ValueError, match="speculation"):
        GRPOConfig(speculation="eagle")
    with pytest.raises(ValueError, match="sets speculative_config itself"):
        GRPOConfig(speculation="auto", vllm_engine_kwargs={"speculative_config": {}})
    config = GRPOConfig(tmp_path, speculation="auto", use_vllm=False, max_steps=1)
    rows = [{"prompt": [1]}]
    assert GRPOTrainer(tiny_policy(), lambda **_: [], config, rows).rollout
    assert "makes no drafts" in caplog.text


if __name__ == "__main__":
    teacher.SHARE_OF_TIME = math.inf
    trainer = make_trainer(Path(sys.argv[1], "run"), "auto")
    trainer.train()
    own = trainer.rollout.drafter
    found = own.state_dict() | {"shortlist": own.shortlist, "short_head": own.short_head}
    save_file(found, Path(sys.argv[1], f"rank-{os.environ['RANK']}"))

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
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import fp8lora
from fp8lora.checkpoint.convert import quantize_checkpoint
from fp8lora.grpo import GRPOConfig, GRPOTrainer, drafts
from fp8lora.ops.attention import paged
from fp8lora.ops.elementwise import fused_reference
from fp8lora.rollout.drafting import budget, chain, drafter, optimizer, pace, store, teacher
from fp8lora.rollout.transformers import TransformersRollout
from fp8lora.rollout.vllm import rollout as vllm_rollout
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime.scoring.batch import Sample, TokenBatch

CPU = torch.device("cpu")


def tiny_base(family, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 40}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    if family != "llama":
        sizes["layer_types"] = ["full_attention"] * 3
    config = transformers.AutoConfig.for_model(family, **sizes | changes, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def tiny_policy(device="cpu", family="llama"):
    return with_adapter(fp8lora.quantize_model(tiny_base(family).to(device)))


def with_adapter(base):
    lora = peft.LoraConfig(r=8, target_modules="all-linear")
    return fp8lora.get_peft_model(base, lora)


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


@pytest.fixture(params=["bf16", "fp8"])
def precision(request, monkeypatch):
    monkeypatch.setattr(drafter, "SHORTLIST", 16)
    if request.param == "fp8":
        monkeypatch.setattr(drafter, "FP8_WIDTH", 64)
    return request.param


@torch.no_grad()
def scrambled(own):
    generator = torch.Generator().manual_seed(0)
    for weight in (own.output, own.down):
        weight.copy_(torch.randn(weight.shape, generator=generator) / 8)
    own.counts[20:36] = 1
    own.refresh()
    return own


def start(made, count, device=CPU):
    generator, numbers = torch.Generator().manual_seed(0), torch.arange(4, device=device)
    features = torch.randn(4, 64, generator=generator).to(device, torch.bfloat16)
    step = chain.Tokens(features, 2 + 9 * numbers, 2 + 41 * numbers)
    table, places = torch.arange(8, device=device).view(4, 2), numbers[:count]
    made.start(step, places.int(), numbers, places)
    made.aim(chain.Requests(numbers, numbers / 2), places, table)


def started_chain(own, count):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 8, 16, 1, 64, generator=generator).to(own.head)
    start(made := chain.Chain(own, paged.Paged(keys, values, None), 4, 32), count, own.head.device)
    return made


@torch.no_grad()
def test_padding_changes_no_draft_and_drafts_are_from_the_shortlist(device, precision):
    made = started_chain(scrambled(drafter_of(tiny_policy(device))), 3)
    bare, padded = torch.zeros(2, 4, 4, dtype=torch.int64, device=device)
    made.write(bare[:3])
    made.write(padded[:, :3])
    assert torch.equal(bare[:3, :3], padded[:3, :3]) and not padded[:, 3].any()
    assert set(bare[:3].flatten().tolist()) <= set(range(20, 36))


@pytest.mark.parametrize("depth", [0, 4])
@torch.no_grad()
def test_a_chain_writes_each_last_tokens_key_and_no_other(device, depth):
    made = started_chain(drafter_of(tiny_policy(device)), 3)
    before = made._cache.keys.clone()
    made.write(torch.zeros(4, depth, dtype=torch.int64, device=device))
    is_new = (made._cache.keys != before).flatten(0, 1).flatten(1).any(1)
    assert is_new.nonzero().flatten().tolist() == [2, 43, 84]


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_makes_the_same_drafts_after_a_lesson_too(precision):
    own, graph = drafter_of(tiny_policy("cuda")), torch.cuda.CUDAGraph()
    made, (eager, replayed) = started_chain(own, 4), torch.zeros(2, 4, 4, device="cuda").long()
    made.write(eager)
    with torch.cuda.graph(graph):
        made.write(replayed)
    scrambled(own)
    start(made, 3, "cuda")
    made.write(eager)
    graph.replay()
    assert torch.equal(eager[:3], replayed[:3]) and eager[:3].min() >= 20


def lesson_on(own):
    generator, device = torch.Generator().manual_seed(1), own.head.device
    states = torch.randn(3, 30, 64, generator=generator).to(own.head).unbind()
    tokens = torch.randint(40, (30,), generator=generator).to(device)
    return states, tokens, torch.arange(30, device=device) % 20 > 3, [20, 10]


def test_drafts_read_nearly_the_matrices_that_lessons_change(device, precision):
    own = scrambled(drafter_of(tiny_policy(device)))
    states, tokens, _, lengths = lesson_on(own)

    def logits():
        drafted = teacher.drafted_states(own, states, tokens, lengths)
        return torch.stack([own.logits(each, own.short_head) for each in drafted]).float()

    taught = logits()
    with torch.no_grad():
        error = (logits() - taught).norm() / taught.norm()
    assert error == 0 if precision == "bf16" else 0 < error < 0.2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_lesson_follows_the_gradient_of_its_loss(device, monkeypatch, family):
    model = tiny_policy(device, family)
    own, found = scrambled(drafter_of(model)), []
    states, tokens, is_scored, lengths = lesson = lesson_on(own)
    teaching = teacher.Teacher(own, model.get_base_model(), 0.5)
    monkeypatch.setattr(
        optimizer.Optimizer, "step", lambda *_: found.extend(w.grad for w in own.parameters())
    )
    teaching._learn(*lesson)
    assert own.learned_tokens == 16 + is_scored.sum()

    def rotated(qkv, r):
        heads = qkv[:, :, :1], qkv[:, :, -2:-1]
        return [
            fused_reference.norm_rotary(x, r.q_weight, r.cos, r.sin, r.eps, 0).to(x) for x in heads
        ]

    monkeypatch.setattr(drafter._Rotated, "apply", rotated)
    monkeypatch.setattr(drafter._GatedHeads, "apply", lambda x, g: x * g.flatten(1).sigmoid())
    monkeypatch.setattr(drafter._Gated, "apply", lambda x: torch.ops.fp8lora.swiglu(x)[0])
    head, loss = own.short_head.float() / 0.5, 0
    policy = F.linear(states[-1].float(), head).softmax(-1)
    pull = teacher._IMITATION * own.short_head.float().std() / states[-1].float().std()
    for depth, normed in enumerate(teacher.drafted_states(own, states, tokens, lengths), start=1):
        rows = [i for i in (*range(depth, 20), *range(20 + depth, 30)) if is_scored[i]]
        logits = F.linear(guessed := normed[[row - depth for row in rows]].float(), head)
        loss += 0.5 * 0.8**depth * pull * (guessed - states[-1][rows]).square().sum()
        loss += 0.5 * 0.8**depth * F.cross_entropy(logits, policy[rows], reduction="sum")
    for own_gradient, wanted in zip(
        found, torch.autograd.grad(loss, [*own.parameters()]), strict=True
    ):
        assert (own_gradient - wanted).norm() < 0.05 * wanted.norm()


def test_steps_too_fine_for_a_weight_add_up(device):
    own = drafter_of(tiny_policy(device))
    own.inherited = frozenset(["down"])
    own.down.data.fill_(4)  # Its neighbours are five steps away.
    learner = optimizer.Optimizer(own)
    for _ in range(40):
        for weight in own.parameters():
            weight.grad = torch.eye(*weight.shape).to(weight)
        learner.step(0)
    assert 0.6 < (4 - own.down[0, 0]) / (40 * optimizer._INHERITED_RATE) < 1.3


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
def test_nothing_around_the_kernels_waits_for_the_device(monkeypatch, precision):
    own = drafter_of(tiny_policy())
    made, rows = started_chain(own, 3), torch.arange(3)
    monkeypatch.setattr(paged, "attend", lambda q, *_: q)  # Only their references wait.
    monkeypatch.setattr(chain, "draw", lambda logits, *_: (logits.argmax(-1), None))
    with Waits() as waits:
        features = own.features([own.head[:3]] * 3)
        own.remember(own.enter(features, rows), own.rotary(rows), made._cache, rows)
        start(made, 3)
        made.write(rows.new_zeros(4, 2))
        chain.verify(rows, rows, rows, 2)
        chain.verify(rows, rows, rows[:2], 3)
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
        (256, 0.9, 0.02, 1),
        (288, 0.9, 0.02, 0),
        (64, 0.5, 0.3, 1),
    ],
)
def test_the_pace_settles_on_the_fastest_number(batch, acceptance, cost_of_a_draft, best):
    speed, usual, _ = simulate(batch, acceptance, lambda n: 1 + cost_of_a_draft * n, 8000)
    assert usual == best and speed > 0.98


def test_the_pace_notices_a_drafter_that_has_learned():
    _, usual, own = simulate(8, lambda step: 0.01 if step < 500 else 0.8, lambda n: 1 + 0.1 * n)
    seconds, saved, acceptance = own.take_report()
    assert acceptance.kept / acceptance.tried == pytest.approx(0.8, abs=0.02)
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
            [[8, 9], [2, 3, 7]],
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


def earn_without_limit(self, *_):
    """A share would follow the clock."""
    self.left = math.inf


@pytest.fixture
def eager_teacher(monkeypatch):
    monkeypatch.setattr(budget.Budget, "earn", earn_without_limit)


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
        if not trainer._drafts._teacher._has_given_way:
            raise torch.OutOfMemoryError

    if where == "lesson":
        monkeypatch.setattr(teacher, "drafted_states", run_out)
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
    for seconds, saved, lessons in [(25, 0, 1), (20, -9, 1), (80, 0, 3), (900, 0, 7), (9, 9, 8)]:
        own.budget.earn(pace.Report(seconds, saved, pace.Acceptance()), 0)
        with own.watching() as watched:
            model(input_ids=batch.input_ids, use_cache=False)
        own.teach(batch, watched)
        assert now[0] == lessons


def shares_of_time(acceptance, saves=True):
    """Of 2000 steps that each take 20 s and offer 60,000 tokens. A second teaches 30,000."""
    own, learned, shares = budget.Budget(), 0, []
    for _ in range(2000):
        kept = pace.Acceptance(20000 * acceptance(learned), 20000)
        own.earn(pace.Report(20, saves * 15 * (kept.tokens_a_step() - 1), kept), learned)
        own.spend(seconds := min(2, own.left))
        learned += int(30000 * seconds)
        shares.append(seconds / 20)
    return shares


def test_lessons_taper_as_the_drafter_stops_improving():
    def learning(tokens):
        return 0.65 * tokens / (tokens + 3e5)

    shares = shares_of_time(learning)
    assert shares[20] > 0.08 and shares[-1] == pytest.approx(0.01)
    assert max(shares_of_time(learning, saves=False)) == pytest.approx(0.02)
    for unchanging in (0, 0.6):
        assert shares_of_time(lambda _, rate=unchanging: rate)[1:] == pytest.approx([0.01] * 1999)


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
    drafter_of(first)
    store.save_drafter(first.get_base_model(), tmp_path)
    assert not any(tmp_path.iterdir()), "it has learned nothing"
    drafter_of(first).down.data.fill_(1)
    drafter_of(first).counts.fill_(1)
    store.save_drafter(first.get_base_model(), tmp_path)
    DAMAGE[damage](tmp_path / store.DRAFTER_FILE)
    store.take_drafter_from(tmp_path, second.get_base_model())
    assert (drafter_of(second).down == (damage is None)).all()
    assert ("is unusable" in caplog.text) == (damage not in (None, "missing"))
    assert drafter_of(second) is drafter_of(second)


WIDE = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 128}


def loaded(folder):
    return with_adapter(fp8lora.from_pretrained(folder, device_map="cpu"))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.filterwarnings("ignore:on this model target_modules")
def test_it_starts_from_a_checkpoints_draft_layer(tmp_path, save_with_draft_layer, family):
    is_dense = family == "qwen3_5_text"
    save_with_draft_layer(tiny_base(family, **WIDE | ({} if is_dense else EXPERTS)), tmp_path)
    model, stored = loaded(tmp_path), load_file(tmp_path / "model.safetensors")
    assert store.can_guess(model.get_base_model()) == is_dense
    own = drafter_of(model)
    assert torch.equal(own.output, stored["mtp.layers.0.self_attn.o_proj.weight"])
    assert own.down.any() == ("down" in own.inherited) == is_dense

    own.output.data.fill_(1)
    own.counts.fill_(1)
    store.save_drafter(model.get_base_model(), tmp_path)
    store.take_drafter_from(tmp_path, (model := loaded(tmp_path)).get_base_model())
    assert (drafter_of(model).output == 1).all() and drafter_of(model).inherited == own.inherited


def test_a_draft_layer_may_be_stored_in_fp8(tmp_path, save_with_draft_layer):
    save_with_draft_layer(tiny_base("qwen3_5_text", **WIDE), plain := tmp_path / "plain")
    quantize_checkpoint(plain, fp8 := tmp_path / "fp8", scaling="block", device="cpu")
    stored = load_file(path := fp8 / "model.safetensors")
    for name in [name for name in stored if name.startswith("mtp.") and "_proj" in name]:
        weight = fp8lora.quantize(stored[name], "block")
        stored |= {name: weight.qdata, f"{name}_scale_inv": weight.scale}
    save_file(stored, path, {"format": "pt"})
    found, wanted = (drafter_of(loaded(folder)) for folder in (fp8, plain))
    assert 0 < (found.qkv - wanted.qkv).norm() < 0.05 * wanted.qkv.norm()


@pytest.mark.parametrize("name", ["pre_fc_norm_hidden", "layers.0.self_attn.o_proj"])
@pytest.mark.parametrize("damage", ["missing", "cut", "not finite"])
def test_a_damaged_draft_layer_is_left_out(tmp_path, save_with_draft_layer, caplog, name, damage):
    save_with_draft_layer(tiny_base("qwen3_5_text"), tmp_path)
    stored = load_file(path := tmp_path / "model.safetensors")
    tensor = stored.pop(name := f"mtp.{name}.weight")
    stored |= {"cut": {name: tensor[1:]}, "not finite": {name: tensor / 0}}.get(damage, {})
    save_file(stored, path, {"format": "pt"})
    own = drafter_of(loaded(tmp_path))
    assert not own.inherited and not own.down.any() and "draft layer is unusable" in caplog.text


def test_settings_that_cannot_draft_say_so(tmp_path, caplog):
    assert GRPOConfig(speculation=False).speculation == "off"
    with pytest.raises(ValueError, match="speculation"):
        GRPOConfig(speculation="eagle")
    with pytest.raises(ValueError, match="sets speculative_config itself"):
        GRPOConfig(speculation="auto", vllm_engine_kwargs={"speculative_config": {}})
    config = GRPOConfig(tmp_path, speculation="auto", use_vllm=False, max_steps=1)
    rows = [{"prompt": [1]}]
    assert GRPOTrainer(tiny_policy(), lambda **_: [], config, rows).rollout
    assert "makes no drafts" in caplog.text


def test_by_default_they_say_nothing(tmp_path, caplog):
    config = GRPOConfig(tmp_path, use_vllm=False, max_steps=1)
    assert config.speculation == "auto"
    assert GRPOTrainer(tiny_policy(), lambda **_: [], config, [{"prompt": [1]}]).rollout
    GRPOConfig(vllm_engine_kwargs={"speculative_config": {}})
    assert "drafts" not in caplog.text


@pytest.mark.parametrize(
    ("case", "has_drafter"),
    [
        ({}, False),
        ({"speculation": "auto"}, True),
        ({"is_long": True}, True),
        ({"is_saved": True}, True),
        ({"is_long": True, "is_saved": True, "speculation": "off"}, False),
        ({"is_long": True, "inexact": "it is a test"}, False),
        ({"is_long": True, "engine": {"speculative_config": {}}}, False),
        ({"is_long": True, "engine": {"kv_cache_memory_bytes": 9}}, False),
        ({"is_long": True, "engine": {"block_size": 32}}, True),
    ],
    ids=str,
)
def test_by_default_a_drafter_needs_a_long_run_or_a_file(tmp_path, caplog, case, has_drafter):
    model, steps = tiny_policy(), drafts.LONG_RUN // 100 - 1 + case.get("is_long", 0)
    settings = {
        "per_device_train_batch_size": 10,
        "num_generations": 2,
        "max_completion_length": 10,
    }
    settings |= {name: case[name] for name in case.keys() & {"speculation"}}
    config = GRPOConfig(tmp_path, max_steps=steps, **settings)
    GRPOTrainer(model, lambda **_: [], config, [{"prompt": [1]}] * 5)
    if case.get("is_saved"):
        save_file(scrambled(drafter_of(tiny_policy())).state_dict(), tmp_path / store.DRAFTER_FILE)
    store.take_drafter_from(tmp_path, model.get_base_model())
    weights, inexact = PlannedWeights(model.get_base_model(), 64), case.get("inexact")
    vllm_rollout._add_drafter(model, weights, inexact, config.speculation, case.get("engine", {}))
    assert (weights.drafter is not None) == has_drafter and "drafts" not in caplog.text


if __name__ == "__main__":
    budget.Budget.earn = earn_without_limit
    trainer = make_trainer(Path(sys.argv[1], "run"), "auto")
    trainer.train()
    own = trainer.rollout.drafter
    found = own.state_dict() | {"shortlist": own.shortlist, "short_head": own.short_head}
    save_file(found, Path(sys.argv[1], f"rank-{os.environ['RANK']}"))

"""The sums of a run's memory, against really loaded models, real passes and an H100's peaks."""

import itertools
import random

import peft
import pytest
import torch
from shapes import MODELS, lora_targets

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.grpo import GRPOConfig
from fp8lora.guards.device import host_tables
from fp8lora.memory.forecast import forecast
from fp8lora.memory.layers import drafter_like, layers_of
from fp8lora.memory.outline import outline
from fp8lora.memory.resident import floor, resident
from fp8lora.models import FAMILIES
from fp8lora.rollout.vllm.engine.cache import Keys
from fp8lora.rollout.vllm.planned.weights import PlannedWeights
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.scorer import Scorer
from fp8lora.sft import SFTConfig
from fp8lora.training.model import language_model
from fp8lora.training.optimizer import Optimizer
from fp8lora.training.world import World

pytestmark = pytest.mark.filterwarnings("ignore:on this model target_modules", "ignore:only .*FP8")

GIB = 2**30
GPU, CPU = torch.device("cuda"), torch.device("cpu")
UNDECLARED = ["cohere", "mixtral"]
SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "num_hidden_layers": 4,
    "layer_types": ("sliding_attention", "full_attention") * 2,
}


def both(folder, rank=8, dtype="bfloat16", **options):
    """The model as it loads, and its outline. With no rank, all of it is trained."""
    lora = rank and peft.LoraConfig(r=rank, target_modules="all-linear")
    base = fp8lora.from_pretrained(folder, dtype=dtype, device_map="cpu", **options)
    model = fp8lora.get_peft_model(base, lora) if rank else base.requires_grad_()
    return model.train(), outline(
        folder, (lambda _: lora) if rank else None, dtype=dtype, **options
    )


def in_fp8(source, folder, scaling):
    assert main(["quantize", "--model", str(source), "-o", str(folder), "--scaling", scaling]) == 0
    return folder


def stored_bytes(tensors):
    parts = (p for t in tensors for p in ([t.qdata, t.scale] if hasattr(t, "qdata") else [t]))
    return sum({part.data_ptr(): part.nbytes for part in parts}.values())


def held_at_a_step(model):
    """Weights, adapter, optimizer and gradients, each counted once."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = Optimizer(trained, SFTConfig(), World(), steps=1)
    optimizer.clip_gradients()
    optimizer.step()
    state, weights = optimizer.adamw.state, list(model.parameters())
    moments = [own[name] for own in state.values() for name in ("exp_avg", "exp_avg_sq")]
    adapter = stored_bytes(trained.values()) if isinstance(model, peft.PeftModel) else 0
    on_host = stored_bytes(table.weight for table in host_tables(language_model(model)))
    return (
        stored_bytes(weights) - adapter - on_host,
        adapter,
        stored_bytes([*weights, *state, *moments]) - stored_bytes(weights),
        stored_bytes(master.grad for master in state),
    )


def saved_by_each_layer(model, tokens):
    layers, storages = language_model(model).get_decoder().layers, []

    def note(tensor):
        if storages and type(tensor) is torch.Tensor:
            storages[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hooks = [layer.register_forward_pre_hook(lambda *_: storages.append({})) for layer in layers]
    hooks.append(layers[-1].register_forward_hook(lambda *_: storages.append({})))
    scorer = Scorer(language_model(model))
    with scorer.scoring(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scorer([Sample([3], [4] * tokens)])
    for hook in hooks:
        hook.remove()
    return [sum(map(len, own.values())) for own in storages[:-1]]


def ratios_to_a_real_pass(model, sketch):
    """For each layer with attention: a CPU has no kernels for a delta net's rule."""
    short, long = saved_by_each_layer(model, 16), saved_by_each_layer(model, 32)
    return [
        layer.kept / ((more - fewer) / 16)
        for layer, fewer, more in zip(layers_of(sketch), short, long, strict=True)
        if not hasattr(layer.module, "linear_attn")
    ]


@pytest.mark.parametrize("kind", [*FAMILIES, *UNDECLARED])
def test_each_family_to_the_byte_and_what_its_layers_keep(kind, checkpoint):
    model, sketch = both(checkpoint(kind))
    assert fp8lora.explain(sketch.model, CPU) == fp8lora.explain(model)
    # Attention's reference keeps its output twice, which the kernel does not.
    error = 0.2 if fp8lora.explain(model).fused else 0.35
    assert all(abs(ratio - 1) < error for ratio in ratios_to_a_real_pass(model, sketch))
    assert resident(sketch, SFTConfig(), gpus=1) == held_at_a_step(model)


@pytest.mark.parametrize("rank", [8, None])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_moe"])
def test_what_stock_layers_keep(kind, rank, checkpoint):
    ratios = ratios_to_a_real_pass(*both(checkpoint(kind), rank, load_in_fp8=False))
    assert all(abs(ratio - 1) < 0.25 for ratio in ratios)


def random_runs(count):
    draw = random.Random(0)
    kinds = itertools.cycle(["llama", "qwen3_moe", "gemma4", "qwen3_5", "phi3", "mixtral"])
    for kind in itertools.islice(kinds, count):
        scaling = draw.choice(["row", "block", "tensor", False])
        options = {"load_in_fp8": scaling, "dtype": draw.choice(["bfloat16", "float32"])}
        options["rank"] = draw.choice([1, 4, 24] if scaling else [None, None, 4])
        options["skip"] = draw.choice([[], ["o_proj"], ["layers.0."]]) if scaling else []
        stored = draw.choice([None, None, "row", "block"])
        yield kind, draw.random() < 0.5, stored, options


@pytest.mark.parametrize(("kind", "is_tied", "stored", "options"), list(random_runs(18)))
def test_the_floor_is_never_above_what_a_run_holds(
    kind, is_tied, stored, options, checkpoint, tmp_path
):
    folder = checkpoint(kind, tie_word_embeddings=is_tied)
    model, sketch = both(in_fp8(folder, tmp_path, stored) if stored else folder, **options)
    held, args = held_at_a_step(model), SFTConfig()
    assert 0 < floor(sketch, args, 1, CPU) <= floor(sketch, args, 1, GPU) <= sum(held)
    assert resident(sketch, args, gpus=1) == pytest.approx(held, rel=0.02 if stored else 0)


def test_the_floor_allows_for_a_producer_that_quantized_the_head(checkpoint, tmp_path):
    folder = checkpoint("llama", vocab_size=2048, tie_word_embeddings=False)
    model, sketch = both(in_fp8(folder, tmp_path, "tensor"))
    head = model.get_base_model().lm_head
    head.weight = torch.nn.Parameter(fp8lora.quantize(head.weight, "tensor"), requires_grad=False)
    held = sum(held_at_a_step(model))
    assert floor(sketch, SFTConfig(), 1, GPU) <= held < sum(resident(sketch, SFTConfig(), 1))


@pytest.mark.parametrize("kv_cache", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3_moe", {}), ("phi3", {}), ("gemma4_text", SHARED_KEYS)]
)
def test_the_samplers_cache_and_its_copy_of_the_adapter(kind, changes, kv_cache, checkpoint):
    model, sketch = both(checkpoint(kind, **changes), kv_cache=kv_cache)
    weights, layers = PlannedWeights(model.get_base_model(), 8), layers_of(sketch)
    assert [layer.cache for layer in layers] == [
        Keys(s.kv_heads * (s.cell_bytes or 4 * s.head_dim), s.window)
        if s.keys_from is None
        else None
        for s in weights.attentions
    ]
    copies = [m for layer in weights.model.layers for a in layer.adapters if a for m in a[:2]]
    assert sum(layer.packed_adapter for layer in layers) == stored_bytes(copies)


def test_the_pages_of_our_delta_rule(checkpoint, own_rule):
    model, sketch = both(
        checkpoint("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    )
    nets, layers = PlannedWeights(model.get_base_model(), 8).delta_nets, layers_of(sketch)
    wanted = [(net.page_layout().nbytes, True) for net in nets.values()]
    assert wanted and [layers[index].cache for index in nets] == wanted


@pytest.mark.parametrize("length", [5, 6])
def test_qwen4_keeps_n_grams_and_its_indexers_keys_and_has_no_drafter(checkpoint, own_rule, length):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model, sketch = both(checkpoint("qwen4_moe_text", **sizes))
    weights = PlannedWeights(model.get_base_model(), length)
    caches = [layer.cache for layer in layers_of(sketch, length)]
    pages = [caches[index].sequence_bytes for index in weights.delta_nets]
    assert weights.n_grams and pages == [own.nbytes for own in weights.page_layouts().values()]
    keys = [own.token_bytes for own in caches if isinstance(own, Keys)]
    assert keys == [4 * own.kv_heads * own.head_dim for own in weights.attentions]
    assert not forecast(sketch, GRPOConfig(), 1, 80 * GIB).drafter


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "qwen3_next"])
def test_the_drafter(checkpoint, kind):
    model, sketch = both(checkpoint(kind))
    weights = PlannedWeights(model.get_base_model(), 8)
    weights.add_drafter(model.get_base_model())
    size, keys = drafter_like(layers_of(sketch), language_model(sketch.model), step_tokens=0)
    matrices = stored_bytes(weights.drafter.parameters())  # Its optimizer takes twice that.
    assert size == 3 * matrices + weights.drafter.short_head.nbytes
    assert keys.window == weights.attentions[-1].window


def on_an_h100(folder, name, rank, args):
    MODELS[name].config(max_position_embeddings=2**17).save_pretrained(folder)
    sketch = outline(
        folder, lambda base: peft.LoraConfig(r=rank, **lora_targets(base)), dtype="bfloat16"
    )
    return forecast(sketch, args, 1, int(79.2 * GIB))


@pytest.mark.parametrize(
    ("name", "rank", "measured"),
    [
        ("qwen3-8b", 32, 12.5),
        ("llama-3.2-1b", 32, 2.6),
        ("gemma-3-12b", 32, 16.7),
        ("qwen3.5-9b", 32, 13.9),
        ("qwen3-30b-a3b", 32, 39.9),
        ("qwen3-30b-a3b", 8, 33.4),
    ],
)
def test_the_measured_training_steps(name, rank, measured, tmp_path):
    """Those of docs/performance.md and docs/experts.md, which have no optimizer."""
    args = SFTConfig(per_device_train_batch_size=4, gradient_checkpointing=True)
    found = on_an_h100(tmp_path, name, rank, args)
    assert (found.peak - found.optimizer) / GIB == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("prompt", "count", "completion", "measured"),
    [(256, 64, 512, 53.1), (8192, 32, 256, 63.2), (256, 8, 2**17 - 256, 62)],
)
def test_the_measured_grpo_steps(prompt, count, completion, measured, tmp_path):
    """Those of docs/rollouts.md, with their cache, and docs/performance.md's longest."""
    args = GRPOConfig(
        per_device_train_batch_size=count,
        max_prompt_length=prompt,
        max_completion_length=completion,
        vllm_engine_kwargs={"kv_cache_memory_bytes": int(17.7 * GIB)},
    )
    found = on_an_h100(tmp_path, "qwen3-8b", 32, args)
    assert found.peak / GIB == pytest.approx(measured, rel=0.1)

"""The samplers that the rollout benchmarks compare, on random weights of a real model's shapes."""

import copy
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any
from weakref import WeakSet

import peft
import torch
import transformers
from grouped_peer import with_grouped_adapters
from routing import make_uneven, watched_choices
from safetensors.torch import save_file
from scripted import DRAFTS, TOKENS_A_STEP, script_acceptance
from shapes import MODELS, lora_targets
from torch import Tensor, nn
from train_step import with_liger
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig
from workloads import Lengths

import fp8lora
from fp8lora.models.selection import select_layers
from fp8lora.nn.kv_cache import round_keys_and_values
from fp8lora.ops.delta.paged import PageLayout
from fp8lora.rollout import Completion, Sampling
from fp8lora.rollout.vllm import VLLMRollout
from fp8lora.rollout.vllm.engine.cache import Keys, State, cache_bytes
from fp8lora.rollout.vllm.engine.process import isolated
from fp8lora.runtime.feed_forward.router import Router


@dataclass(frozen=True)
class Workload:
    config: PreTrainedConfig
    device: torch.device
    rank: int
    prompts: int
    generations: int
    prompt_tokens: int
    new_tokens: int
    others: tuple[Lengths, ...]  # that the engines must have room for too

    @property
    def batch(self) -> int:
        return self.prompts * self.generations

    @property
    def lora(self) -> peft.LoraConfig:
        return peft.LoraConfig(r=self.rank, lora_alpha=self.rank, **lora_targets(empty_model(self)))

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.prompt_tokens, self.generations, [self.new_tokens] * self.batch)

    def sized(self, lengths: Lengths) -> Lengths:
        return lengths.shrunk(32) if self.device.type == "cpu" else lengths

    def kv_cache_bytes(self, lengths: Lengths) -> int:
        """Room for one step, and no more: contenders share a GPU."""
        if self.is_hybrid:
            return self._hybrid_cache_bytes(lengths)
        config, page = self.config, 128 if self.device.type == "cpu" else 64
        tokens = lengths.most_cached(2 * page)  # its open page, and its copy of the prompt's last
        return tokens * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    @property
    def is_hybrid(self) -> bool:
        return "linear_attention" in getattr(self.config, "layer_types", ())

    def _hybrid_cache_bytes(self, lengths: Lengths) -> int:
        """As if all had the longest length. Our page of a state is larger than vLLM's."""
        c, heads = self.config, self.config.linear_num_value_heads
        channels = (2 * c.linear_num_key_heads + heads) * c.linear_key_head_dim
        taps = torch.empty(channels, c.linear_conv_kernel_dim, dtype=torch.bfloat16)
        page = PageLayout.of(heads, c.linear_key_head_dim, c.linear_value_head_dim, taps, DRAFTS)
        keys, state = Keys(4 * c.num_key_value_heads * c.head_dim), State(page.nbytes, True)
        layers = [state if kind == "linear_attention" else keys for kind in c.layer_types]
        return cache_bytes(layers, lengths.longest, len(lengths.completions), 0, 16)

    def with_drafter(self, room: int) -> int:
        return room + room // self.config.num_hidden_layers

    @property
    def engine(self) -> dict[str, Any]:
        """What every contender's engine is given."""
        needs = [self.lengths, *map(self.sized, self.others)]
        batch = max(len(lengths.completions) for lengths in needs)
        shared = {
            "max_model_len": max(lengths.longest for lengths in needs),
            "max_num_seqs": batch,
            "max_num_batched_tokens": 4096,
            "kv_cache_memory_bytes": max(map(self.kv_cache_bytes, needs)),
        }
        if self.device.type == "cpu":
            return shared | {"enforce_eager": True, "compilation_config": {"custom_ops": ["all"]}}
        sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, batch + 1, 32)]
        return shared | {"compilation_config": {"cudagraph_capture_sizes": sizes}}


def workload(tiny: bool, model: str, others: Iterable[Lengths] = ()) -> Workload:
    """`tiny` tries the scripts out on vLLM's CPU build. Its timings mean nothing."""
    shape = MODELS["tiny" if tiny else model]
    architecture = f"{shape.family.removesuffix('Text')}ForCausalLM"
    config = shape.config(max_position_embeddings=40960, architectures=[architecture])
    if tiny:
        return Workload(config, torch.device("cpu"), 8, 2, 2, 16, 16, tuple(others))
    return Workload(config, torch.device("cuda", 0), 32, 8, 8, 256, 512, tuple(others))


def empty_model(work: Workload) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(work.config), dtype=torch.bfloat16)


@torch.no_grad()
def random_policy(work: Workload, scaling: str | None, activations: str = "fp8") -> peft.PeftModel:
    """Made on the device a layer at a time, so that an FP8 model is never whole in bf16."""
    torch.manual_seed(0)
    model = empty_model(work)
    decoder = model.model
    wanted = WeakSet(map(model.get_submodule, select_layers(model)))  # A block alone cannot tell.
    final_norm = getattr(decoder, "hyper_connection_mixer", None) or decoder.norm
    for block in [decoder.embed_tokens, *decoder.layers, final_norm, model.lm_head]:
        block.to_empty(device=work.device)
        for name, weight in block.named_parameters():
            # Small residual branches, as in a trained model. Large ones amplify rounding errors.
            std = 0.002 if any(f"{n}_proj" in name for n in ("o", "out", "down")) else 0.02
            if weight.dim() == 1:
                weight.fill_(1.0)
            else:
                weight.normal_(std=1.0 if isinstance(block, nn.Embedding) else std)
            if name == "mlp.gate.weight":
                make_uneven(weight)
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                model._init_weights(module)  # Gemma's and Qwen3.5's multiply by 1 + weight
        if scaling and hasattr(block, "mlp"):
            linears = ((n, m) for n, m in block.named_modules() if isinstance(m, nn.Linear))
            skip = [name for name, layer in linears if layer not in wanted]
            fp8lora.quantize_model(
                block, scaling, activations=activations, skip=skip, backward="fp8"
            )
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config).to(work.device)
    policy = fp8lora.get_peft_model(model, work.lora)
    for name, weight in policy.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.002)
    return policy


class Shared:
    """fp8lora: one FP8 copy of the weights, for the trainer and for vLLM."""

    def __init__(
        self,
        work: Workload,
        scaling: str = "row",
        activations: str = "fp8",
        kv_cache: str = "bf16",
        speculation: str = "off",
    ) -> None:
        self.model = random_policy(work, scaling, activations)
        if kv_cache == "fp8":
            round_keys_and_values(self.model.get_base_model())
        # With `max_staleness`, long sequences fill the batch.
        room = max(work.engine["kv_cache_memory_bytes"], 3 * work.kv_cache_bytes(work.lengths))
        arguments = work.engine | {"kv_cache_memory_bytes": room}
        if speculation == "auto":
            del arguments["compilation_config"]  # Its sizes count tokens, and allow for no drafts.
            arguments["kv_cache_memory_bytes"] = work.with_drafter(room)
        if work.is_hybrid:
            del arguments["kv_cache_memory_bytes"]  # the sampler knows the size of the states
        self.rollout = VLLMRollout(self.model, speculation=speculation, **arguments)
        if speculation == "auto":
            assert self.rollout.pace, "only an exact sampler drafts"
            script_acceptance()
        cache = self.rollout.llm.llm_engine.vllm_config.cache_config
        self._cache_bytes = cache.kv_cache_memory_bytes

    @property
    def released_bytes(self) -> int:
        return self._cache_bytes if self.rollout.llm.llm_engine.is_sleeping() else 0

    def watch_routers(self) -> Any:
        return watched_choices(Router, "forward", attrgetter("chosen"))


def stock_engine(work: Workload, folder: str, options: dict[str, Any]) -> Any:
    """vLLM's own model, with random weights of its own."""
    config: Any = work.config
    if config.model_type == "qwen4_moe_text":  # vLLM knows its text model by an earlier name.
        sizes = {name: value for name, value in config.to_dict().items() if name != "model_type"}
        config = transformers.Qwen4ExpTextConfig(
            **sizes | {"architectures": ["Qwen4ExpForCausalLM"]}
        )
    config.save_pretrained(folder)
    model = {"model": folder, "dtype": "bfloat16", "load_format": "dummy"}
    arguments = work.engine | model | options | {"gpu_memory_utilization": 0.001}
    with isolated(work.device):
        from fp8lora.rollout.vllm.engine import lifecycle, settings

        return lifecycle.Engine(work.device, settings.FIXED | arguments)


@torch.no_grad()
def _route_as_ours(model: Any) -> None:
    """Gives vLLM's dummy weights the embeddings, norms and routers of `random_policy`."""
    model.model.embed_tokens.weight.normal_()
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.fill_(1.0)
        elif ".gate." in name and name.endswith(".weight"):
            rows = weight if len(weight) == model.config.num_experts else weight.t()  # FP8's way
            make_uneven(rows.copy_(torch.randn(rows.shape, device=rows.device)))


def _scripted_eagle(work: Workload, folder: Path) -> dict[str, Any]:
    """The engine's options for a random EAGLE-3 drafter, whose drafts are kept by chance."""
    names = "hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"
    names += "num_attention_heads", "num_key_value_heads", "head_dim"
    LlamaConfig(
        **{name: getattr(work.config, name) for name in names},
        num_hidden_layers=1,
        draft_vocab_size=min(32000, work.config.vocab_size),
        architectures=["LlamaForCausalLMEagle3"],
    ).save_pretrained(folder)
    drafting = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": DRAFTS}
    drafting["rejection_sample_method"] = "synthetic"
    drafting["synthetic_acceptance_length"] = TOKENS_A_STEP
    graphs = work.engine["compilation_config"]
    if sizes := graphs.get("cudagraph_capture_sizes"):
        graphs["cudagraph_capture_sizes"] = [size * (1 + DRAFTS) for size in sizes]
    room = work.with_drafter(work.engine["kv_cache_memory_bytes"])
    return {
        "speculative_config": drafting,
        "compilation_config": graphs,
        "kv_cache_memory_bytes": room,
    }


class Stock:
    """vLLM's own weights and LoRA kernels, beside bf16 PEFT with Liger's kernels for training.

    It takes the quickest way, whatever the memory: nothing is released or offloaded for the update.
    The engine's random weights are not the trainer's, which changes no timing.
    """

    released_bytes = 0

    def __init__(
        self, work: Workload, quantization: str | None, drafts: bool = False, **options: Any
    ) -> None:
        self.rollout, self._work = self, work
        self._folder = tempfile.TemporaryDirectory()
        self._request: Any = None
        options |= {"quantization": quantization, "enable_lora": True, "max_lora_rank": work.rank}
        if work.lora.target_parameters:
            options["enable_mixed_moe_lora_format"] = True
        if drafts:
            options |= _scripted_eagle(work, Path(self._folder.name, "drafter"))
        self._engine = stock_engine(work, self._folder.name, options)
        if work.lora.target_parameters:
            self._engine.llm.apply_model(_route_as_ours)
        with torch.device("meta"):
            shapes = _adapter_of(peft.get_peft_model(empty_model(work), work.lora))
        self._load({name: 0.002 * torch.randn(t.shape) for name, t in shapes.items()})

    @cached_property
    def model(self) -> peft.PeftModel:
        policy = random_policy(self._work, scaling=None)
        with_grouped_adapters(policy.get_base_model())
        return with_liger(policy) if self._work.device.type == "cuda" else policy

    def watch_routers(self) -> Any:
        from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter

        return watched_choices(FusedMoERouter, "select_experts", itemgetter(1))

    def publish(self) -> None:
        self._load(_adapter_of(self.model))

    def _load(self, adapter: dict[str, Tensor]) -> None:
        """vLLM reads adapters from files only. This one stays in the page cache."""
        from vllm.lora.request import LoRARequest

        engine, number = self._engine.llm.llm_engine, 1
        if self._request:
            engine.remove_lora(self._request.lora_int_id)
            number += self._request.lora_int_id
        folder = Path(self._folder.name, f"adapter-{number}")
        self._work.lora.save_pretrained(str(folder))
        halved = {name: tensor.bfloat16() for name, tensor in adapter.items()}
        save_file(halved, folder / "adapter_model.safetensors")
        is_stacked = bool(self._work.lora.target_parameters)
        self._request = LoRARequest(folder.name, number, str(folder), is_3d_lora_weight=is_stacked)
        engine.add_lora(self._request)
        self._engine.reset_prefix_cache()

    def generate(
        self, prompts: list[list[int]], num_generations: int, sampling: Sampling, seed: int
    ) -> list[Completion]:
        return self._engine.generate(
            prompts, num_generations, sampling, seed, lora_request=self._request
        )

    def stream(self) -> Any:
        return self._engine.stream(lora_request=self._request)

    def release(self) -> None:
        pass

    def close(self) -> None:
        self._engine.close()
        self._folder.cleanup()


class Colocated:
    """The engine that TRL would start, ready beforehand. TRL merges its adapter into it."""

    def __init__(self, work: Workload) -> None:
        self.rollout, self._folder = self, tempfile.TemporaryDirectory()
        self._can_sleep = work.device.type == "cuda"
        options = {"enable_sleep_mode": self._can_sleep}
        self._engine = stock_engine(work, self._folder.name, options)
        self.close = self._engine.close

    def release(self) -> None:
        """Only until its turn comes. It stays awake while it is timed."""
        if self._can_sleep:
            self._engine.llm.sleep(level=2)

    def awake(self) -> Any:
        if self._can_sleep:
            self._engine.llm.wake_up()
        return self._engine.llm


def _adapter_of(model: peft.PeftModel) -> dict[str, Tensor]:
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


Contender = Shared | Stock | Colocated

CONTENDERS = {
    "fp8lora": Shared,
    "fp8lora-weight-only": lambda work: Shared(work, activations="bf16"),
    "fp8lora-block": lambda work: Shared(work, "block"),
    "fp8lora-fp8-cache": lambda work: Shared(work, kv_cache="fp8"),
    "fp8lora-scripted-drafts": lambda work: Shared(work, speculation="auto"),
    "vllm-fp8-lora-replayssm": lambda work: Stock(work, "fp8", use_replayssm=True),
    "vllm-fp8-lora-scripted-drafts": lambda work: Stock(work, "fp8", drafts=True),
    "vllm-fp8-lora-fp8-cache": lambda work: Stock(work, "fp8", kv_cache_dtype="fp8"),
    "vllm-fp8-lora": lambda work: Stock(work, "fp8"),
    "vllm-bf16-lora": lambda work: Stock(work, None),
    "trl-colocated": Colocated,
}

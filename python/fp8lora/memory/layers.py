"""What a decoder layer holds for each token, in the trainer and in the sampler's cache."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8lora.interop.delta_rule import why_borrowed
from fp8lora.interop.experts import DOWN, holds_experts
from fp8lora.interop.indexed_attention import indexer_of
from fp8lora.memory.outline import Outline
from fp8lora.models import text_family
from fp8lora.models.family import modules_of
from fp8lora.models.selection import layers_in
from fp8lora.nn.decoder import FusedLayer
from fp8lora.nn.kv_cache import kv_cache_of
from fp8lora.ops.attention import causal, fp8_cache
from fp8lora.ops.delta.paged import PageLayout
from fp8lora.parallel.cuts import COLUMNS, ROWS
from fp8lora.rollout.drafting.drafter import FP8_WIDTH, SHORTLIST
from fp8lora.rollout.drafting.shape import Heads, shape_of
from fp8lora.rollout.vllm.engine.cache import Keys, State
from fp8lora.runtime.adapters import PackedAdapters
from fp8lora.runtime.plan import Plan
from fp8lora.tensor import FP8Tensor
from fp8lora.training.model import language_model

_FP32 = 4
_RULE_CHUNK = 64  # A delta rule saves a square of this side for each chunk and head.


class Layer(NamedTuple):
    """Bytes on one rank."""

    module: Any
    kept: int  # for each token, from the forward to the backward, with the layer's input
    passing: int  # for each token, at the fullest moment of the backward
    packed_adapter: int  # The sampler holds this copy, and so does a layer that is not recomputed.
    cache: Keys | State | None


def layers_of(outline: Outline, length: int = 0) -> list[Layer]:
    """`length` is that of the sampler's longest sequence."""
    model = language_model(outline.model)
    if not (layers := layers_in(model.get_decoder()).values()):
        raise ValueError(f"a {type(model).__name__} has no decoder layers whose memory is known")
    sizer = _Sizer(outline, model, length)
    return [sizer.of(layer, index) for index, layer in enumerate(layers)]


def streams_of(model: Any) -> int:
    """How many hidden states pass from layer to layer, for each token."""
    return getattr(model.config.get_text_config(), "hc_count", 1)


def drafter_like(layers: list[Layer], model: Any, step_tokens: int) -> tuple[int, Keys]:
    """The bytes of a `Drafter` with its optimizer and a step's features, and its cache."""
    owners = ((layer.module, layer.cache) for layer in layers if isinstance(layer.cache, Keys))
    module, keys = max(owners, key=lambda owner: owner[1].window or math.inf)
    mixer, head = module.plan().mixer, model.get_output_embeddings().weight
    vocabulary, hidden = head.shape
    heads = Heads(mixer.q_heads, mixer.kv_heads, mixer.head_dim, keys.window)
    matrices = sum(map(math.prod, shape_of(model, heads).matrices.values()))
    read = matrices + min(SHORTLIST, vocabulary) * hidden
    # The optimizer has a momentum and a remainder for each weight.
    values = 2 * matrices + read + step_tokens * hidden
    return values * head.itemsize + read * (hidden >= FP8_WIDTH), keys


class _Sizer:
    def __init__(self, outline: Outline, model: Any, length: int) -> None:
        self._outline, self._family, self._length = outline, text_family(model), length
        self._n_grams = modules_of(self._family.n_grams, model) if self._family else []
        self._config = model.config.get_text_config()
        self._streams = streams_of(model)
        self._has_fp8_cache = kv_cache_of(model) == "fp8"
        embeddings = model.get_input_embeddings().weight
        self._hidden, self._dtype = embeddings.shape[1], embeddings.dtype

    def of(self, layer: Any, index: int) -> Layer:
        hidden, size = self._hidden, self._dtype.itemsize
        named = [(name, m) for name, m in layer.named_modules() if isinstance(m, nn.Linear)]
        linears = [module for name, module in named if "lora_" not in name]
        inputs = [self._outline.size(linear.weight, COLUMNS) for linear in linears]
        # O's and down's outputs stand for the two streams that the norms read.
        kept = sum(self._outline.size(linear.weight, ROWS) for linear in linears)
        mixed, cache = self._mixer(layer, index)
        rows, inner = self._experts(layer)
        kept += mixed + rows * 2 * inner + (hidden if rows else 0)
        widest = max(inputs, default=hidden)
        # The activation's gradient, with FP8 copies of the gates' and of the stream's.
        passing = max(widest * (size + 2), rows * (3 * inner + hidden) * size) + hidden * (size + 1)
        plan = layer.plan() if isinstance(layer, FusedLayer) else None
        if isinstance(plan, Plan):
            adapters = PackedAdapters(plan.gemms)
            packed = adapters.matrices_of(adapters.pack(self._dtype))
            lows = sum(a.shape[-2] * (rows if a.dim() == 3 else 1) for a in packed[::2])
            kept = (kept + lows + self._more_streams(layer, rows) * hidden) * size
            return Layer(layer, kept, passing, sum(matrix.nbytes for matrix in packed), cache)

        # Autograd also saves the activation, what the linear layers read, and the norms' inputs.
        read = (widest + 2 * hidden) * size
        if not any(isinstance(weight, FP8Tensor) for weight in layer.parameters()):
            kept += widest + rows * 2 * (inner + hidden)
            if len(named) > len(linears):  # PEFT gives each adapter a copy in fp32.
                read = sum(inputs) * _FP32
        norms = [module for module in layer.modules() if "Norm" in type(module).__name__]
        normed = _FP32 + size * any(w.requires_grad for norm in norms for w in norm.parameters())
        kept = (kept - 2 * hidden) * size + read + len(norms) * hidden * normed
        if self._streams > 1:  # Each sublayer norms them all, and then mixes them.
            kept += 2 * self._streams * hidden * (normed + size)
        adapter = sum(w.numel() for name, w in layer.named_parameters() if "lora_" in name)
        return Layer(layer, kept, 2 * passing, adapter * size, cache)

    def _more_streams(self, layer: Any, expert_rows: int) -> int:
        """Updates that are normed, and the inputs of any further parts."""
        plan, parts = layer.plan(), layer._family.layer
        after = (getattr(part, "norm_after", None) for part in (parts.mixer, parts.feed_forward))
        beside = parts.experts_beside and expert_rows
        # Each of the two gates saves the streams, their norm and the update.
        gated = 2 * (2 * self._streams + 1) if plan.streams else 0
        return gated + sum(map(bool, (*after, beside, plan.input_update, parts.mixer.value_norm)))

    def _experts(self, layer: Any) -> tuple[int, int]:
        """The experts that a token takes, and their inner width."""
        for name, module in layer.named_modules():
            if holds_experts(name, module) and hasattr(module, DOWN):
                names = "num_experts_per_tok", "top_k_experts"
                rows = max(getattr(self._config, name, None) or 1 for name in names)
                dim = ROWS if getattr(module, "is_transposed", False) else COLUMNS
                return rows, self._outline.size(getattr(module, DOWN), dim)
        return 0, 0

    def _mixer(self, layer: Any, index: int) -> tuple[int, Keys | State | None]:
        """The values that it saves for a token besides its linear layers', and its cache."""
        for module in layer.modules():
            if hasattr(module, "num_v_heads") and hasattr(module, "conv1d"):
                return self._delta_net(module)
            if "Attention" in type(module).__name__:
                return self._attention(module, index)
        return 0, None

    def _delta_net(self, net: Any) -> tuple[int, State]:
        ranks, size = self._outline.ranks, self._dtype.itemsize
        heads, channels = net.num_v_heads // ranks, net.conv_dim // ranks
        saved = self._hidden + channels + heads * (net.head_v_dim + _RULE_CHUNK)
        if why_borrowed(net) is None:
            taps = torch.empty(channels, net.conv_kernel_size, dtype=self._dtype, device="meta")
            page = PageLayout.of(heads, net.head_k_dim, net.head_v_dim, taps)
            # With n-grams anywhere, every page has room for their convolution's last inputs.
            rings = (own.short_conv_state_len * own.conv1d.in_channels for own in self._n_grams)
            return saved, State(page.nbytes + next(rings, 0) * size, is_cached=True)
        is_precise = getattr(self._config, "mamba_ssm_dtype", None) == "float32"
        state = heads * net.head_k_dim * net.head_v_dim * (_FP32 if is_precise else size)
        return saved, State(state + channels * (net.conv_kernel_size - 1) * size)

    def _attention(self, module: Any, index: int) -> tuple[int, Keys | None]:
        config, size = self._config, self._dtype.itemsize
        dim = getattr(module, "head_dim", None) or self._hidden // config.num_attention_heads
        queries = getattr(getattr(module, "o_proj", None), "in_features", self._hidden)
        queries //= self._outline.ranks
        heads = max(1, queries // dim // getattr(module, "num_key_value_groups", 1))
        saved = 2 * queries + heads * dim  # turned queries and keys, and the output
        if self._family and self._family.layer:
            part = self._family.layer.mixer
            if part.borrows_keys(module):
                return saved, None
            window, dim = part.window(module) if part.window else None, causal.padded_dim(dim)
            if self._family.indexed_attention and self._length > indexer_of(module).reach:
                heads += 1  # for the indexer's keys
        else:
            kinds = getattr(config, "layer_types", None)
            window = config.sliding_window if kinds and "sliding" in kinds[index] else None
        cell = fp8_cache.cell_bytes(dim) if self._has_fp8_cache else 2 * dim * size
        return saved, Keys(heads * cell, window)

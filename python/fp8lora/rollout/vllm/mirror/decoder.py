"""A second instance of transformers' decoder, on the trainer's tensors. No weight is copied.

It stands in where vLLM has no class of its own that is known to compute the model. vLLM's
transformers backend does the same, but changes transformers' classes for the whole process.
"""

import copy
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AttentionInterface

from fp8lora.interop.experts import unwrap
from fp8lora.models import SHARED_INPUTS
from fp8lora.rollout.vllm.engine.cache import AttentionShape
from fp8lora.rollout.vllm.mirror.weights import SharedLinear, SharedWeights, alias, text_parts
from fp8lora.rollout.vllm.support import CannotServe, head_of

_NAME = "fp8lora_paged"
_STACKED = {"+".join(names): names for names in sorted(SHARED_INPUTS, reverse=True)}


class _Columns(nn.Module):
    """A layer of a stack. The first computes them all, and leaves the others' in `waiting`."""

    def __init__(self, waiting: list[Tensor], whole: SharedLinear | None = None) -> None:
        super().__init__()
        self.waiting, self.whole = waiting, whole

    def forward(self, x: Tensor) -> Tensor:
        if self.whole is not None:
            self.waiting.extend(self.whole(x).split(self.whole.widths, dim=-1))
        return self.waiting.pop(0)


class MirroredWeights(SharedWeights):
    """`decoder` runs once each of `attention_modules` has been given its `paged_attention`."""

    def __init__(self, model: PeftModel, activations: str) -> None:
        base = model.get_base_model()
        original = base.get_decoder()
        if original is base or not original.is_backend_compatible():
            raise CannotServe(f"{type(base).__name__} does not let its attention be replaced")
        super().__init__(model, activations, _STACKED)
        prefix, head = text_parts(base)
        self.head = self.projections[head]
        self.decoder = self._mirror(original, f"{prefix}.")
        token_ids = torch.arange(2, device=self.device)[None]
        calls: list[Any] = []
        self.decoder(input_ids=token_ids, use_cache=False, fp8lora_calls=calls)
        self.attentions = _shapes(calls, self.decoder.config)
        self.attention_modules = [module for module, *_ in calls]
        self.after_head = head_of(base)

    def _mirror(self, original: Any, prefix: str) -> Any:
        AttentionInterface.register(_NAME, _attend)
        with torch.device("meta"):
            decoder = type(original)(copy.deepcopy(original.config))
        decoder.config._attn_implementation = _NAME
        fill(decoder, original, self, prefix)
        for module in decoder.modules():
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                # A CUDA graph cannot change frequencies. These are those of short sequences.
                module.rope_type, module.inv_freq = "default", module.original_inv_freq
        return decoder.eval()


def fill(empty: nn.Module, original: nn.Module, weights: SharedWeights, prefix: str) -> None:
    """Gives a second instance of `original`, built on the meta device, what it shares with it."""
    for name, projection in weights.projections.items():
        if name.startswith(prefix):
            parent, _, leaf = name.removeprefix(prefix).rpartition(".")
            _install(empty.get_submodule(parent), weights.stacked.get(leaf, [leaf]), projection)
    for name, experts in weights.experts.items():
        if name.startswith(prefix):
            empty.set_submodule(name.removeprefix(prefix), experts)
    for name, tensor in list(chain(empty.named_parameters(), empty.named_buffers())):
        if tensor.is_meta:
            parent, _, leaf = name.rpartition(".")
            own = reduce(_attribute, name.split("."), original)
            if isinstance(own, nn.Parameter):
                own = alias(weights.tensors.get(prefix + name, own))
            setattr(empty.get_submodule(parent), leaf, own)


def _attribute(module: nn.Module, name: str) -> Any:
    return getattr(unwrap(module)[0], name)


def _install(parent: nn.Module, names: Sequence[str], projection: SharedLinear) -> None:
    if len(names) == 1:
        setattr(parent, names[0], projection)
        return
    waiting: list[Tensor] = []
    for index, name in enumerate(names):
        setattr(parent, name, _Columns(waiting, None if index else projection))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """`[1, heads, tokens, dim]` in, `[1, tokens, heads, dim]` out."""
    if (calls := options.pop("fp8lora_calls", None)) is not None:
        calls.append((module, query, key, value, options | {"attention_mask": attention_mask}))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    heads, key_dim, value_dim = query.shape[1], key.shape[3], value.shape[3]
    if value_dim < key_dim:  # as in latent attention. vLLM's cache has one size for both.
        value = nn.functional.pad(value, (0, key_dim - value_dim))
    q, k, v = (x[0].transpose(0, 1).flatten(1) for x in (query, key, value))
    return module.paged_attention(q, k, v).view(1, -1, heads, key_dim)[..., :value_dim], None


def _shapes(calls: list[Any], config: Any) -> list[AttentionShape]:
    """From one pass's calls. It refuses what vLLM's attention would leave out."""
    count = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [None] * count
    if len(calls) != count or set(kinds) - {None, "full_attention", "sliding_attention"}:
        raise CannotServe("not all of its layers are full or sliding-window attention")
    found = []
    for index, (module, query, key, value, options) in enumerate(calls):
        window = options.get("sliding_window")
        has_window = getattr(config, "sliding_window", None) and kinds[index] is None
        unknown = {name for name, option in options.items() if isinstance(option, Tensor)}
        oddities = {
            "is not causal": not getattr(module, "is_causal", True),
            "has values that are wider than its keys": value.shape[3] > key.shape[3],
            "has a window in its mask alone": not window
            and (has_window or kinds[index] == "sliding_attention"),
            f"takes {', '.join(sorted(unknown))}": unknown - {"position_ids", "cache_position"},
        }
        if oddity := next((text for text, is_so in oddities.items() if is_so), None):
            raise CannotServe(f"the attention of layer {index} {oddity}")
        heads, head_dim = query.shape[1], query.shape[3]
        scale, soft_cap = options.get("scaling") or head_dim**-0.5, options.get("softcap")
        source = next((i for i in range(index) if calls[i][2] is key), None)
        found.append(AttentionShape(heads, key.shape[1], head_dim, scale, window, source, soft_cap))
    return found

"""A causal LM's training loss without its logits, which are computed only if someone reads them."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..models import FAMILIES
from ..models.logits import LogitTransform
from ..runtime.head import is_plain_frozen, token_logprobs

IGNORED_LABEL = -100


class LazyLogits(Tensor):
    """Has the logits' shape, and becomes them, gradient and all, when an operator needs values."""

    compute: Callable[[], Tensor]

    def __new__(cls, compute: Callable[[], Tensor], like: Tensor, shape: tuple[int, ...]) -> Self:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.compute = functools.cache(compute)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        descriptor = getattr(getattr(func, "__self__", None), "__name__", None)
        with torch._C.DisableTorchFunctionSubclass():
            if descriptor in ("shape", "dtype", "device", "ndim") or func in (
                Tensor.size,
                Tensor.dim,
            ):
                return func(*args, **(kwargs or {}))
            if func is Tensor.float:  # accelerate upcasts every output of a mixed-precision model
                lazy = args[0]
                like = torch.empty(0, dtype=torch.float32, device=lazy.device)
                return cls(lambda: lazy.compute().float(), like, lazy.shape)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _can_skip_logits(model: Any, kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not model.training or kwargs.get("labels") is None:
        return False
    as_dict = kwargs.get("return_dict") is not False and model.config.return_dict
    keep = kwargs.get("logits_to_keep", 0)
    plain_call = as_dict and isinstance(keep, int) and keep == 0
    return plain_call and model.loss_function is ForCausalLMLoss and is_plain_frozen(model.lm_head)


def chunked_loss_forward(family: str, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a causal LM's `forward`."""
    if not _can_skip_logits(model, kwargs):
        return type(model).forward(model, *args, **kwargs)
    labels, targets = kwargs.pop("labels"), kwargs.pop("shift_labels", None)
    for name in ("logits_to_keep", "return_dict"):
        kwargs.pop(name, None)
    outputs = model.model(*args, **kwargs)
    hidden, head = outputs.last_hidden_state, model.lm_head
    divisor = FAMILIES[family].logit_divisor(model.config)

    ignored = kwargs.get("ignore_index", IGNORED_LABEL)
    if targets is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
    targets = targets.flatten().to(hidden.device)
    counted = targets != ignored
    logprobs, _ = token_logprobs(hidden.flatten(0, 1), head, targets.where(counted, 0), divisor)
    items = kwargs.get("num_items_in_batch")
    total = -logprobs.where(counted, 0).sum()
    loss = total / (counted.sum() if items is None else torch.as_tensor(items).to(total.device))

    def logits() -> Tensor:
        with torch.set_grad_enabled(hidden.requires_grad):
            return LogitTransform(divisor)(head(hidden))

    lazy = LazyLogits(logits, hidden, (*hidden.shape[:-1], head.out_features))
    rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
    return CausalLMOutputWithPast(loss=loss, logits=lazy, **rest)

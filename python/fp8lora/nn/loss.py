"""A model's training loss without its logits, which are computed only if someone reads them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss

from fp8lora.interop.checkpointing import KEEPS_COSTLY
from fp8lora.interop.modules import attribute_set
from fp8lora.runtime import costly
from fp8lora.runtime.scoring.head import is_plain_frozen
from fp8lora.runtime.scoring.logits import is_pending, lazy_head
from fp8lora.runtime.scoring.recompute import GPUMemory, Recomputation

IGNORED_LABEL = -100


def is_stock_language_model(module: nn.Module) -> bool:
    """Anyone else's forward may hand its logits to a kernel, which would find no values there."""
    home = type(module).forward.__module__
    return isinstance(module, GenerationMixin) and home.startswith("transformers.models.")


def chunked_loss_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a language model's `forward`."""
    if not _can_skip_logits(model, kwargs):
        return type(model).forward(model, *args, **kwargs)
    if _can_keep_costly(model, kwargs["labels"]):
        kwargs[KEEPS_COSTLY] = True
    with lazy_head(model), attribute_set(model, "_loss_function", _causal_lm_loss):
        return type(model).forward(model, *args, **kwargs)


def _can_skip_logits(model: Any, kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not model.training or kwargs.get("labels") is None:
        return False
    is_stock = is_stock_language_model(model) and model.loss_function is ForCausalLMLoss
    return is_stock and is_plain_frozen(model.get_output_embeddings())


def _can_keep_costly(model: Any, labels: Tensor) -> bool:
    """Only where no logits follow is it known how much of the memory a pass will need."""
    tokens = labels.numel()
    if not (labels.is_cuda and (size := tokens * costly.token_bytes(model, labels.shape[-1]))):
        return False
    return Recomputation(model, GPUMemory(labels.device)).has_room_for(tokens, size)


def _causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED_LABEL,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """`ForCausalLMLoss`."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if not is_pending(logits) or logits.shape[:-1].numel() != shift_labels.numel():
        options = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)
    logits.takes_steps = False  # What the caller derives from them is an ordinary tensor.
    targets = shift_labels.flatten().to(logits.device)
    counted = targets != ignore_index
    logprobs, _ = logits.head.logprobs(logits.hidden.flatten(0, -2), targets.where(counted, 0))
    total = -logprobs.where(counted, 0).sum()
    items = counted.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    return total / items.to(total.device)

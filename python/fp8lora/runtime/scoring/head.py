"""Log-probs of chosen tokens, without ever holding `[tokens, vocabulary]` logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from fp8lora.interop.modules import is_observed
from fp8lora.ops.adapter.low_rank import narrow_linear
from fp8lora.ops.backend import autocast, empty_aligned
from fp8lora.ops.elementwise import fused_reference

CHUNK_LOGITS = 2**27  # 256 MiB in bf16, and as much again for their gradient
_FEWEST_ROWS = _VECTOR = 8
_SMALL_VOCABULARY, _SMALL_HEAD_ROWS = 2**14, 256


def _whole_vectors(weight: Tensor) -> int:
    """The rows that cuBLAS is given. For any other number it takes slower kernels, and changes from
    one to another with the batch."""
    return len(weight) // _VECTOR * _VECTOR if weight.is_cuda else len(weight)


def _multiply_in_one_order(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    """For very few rows cuBLAS takes a matrix-vector kernel. For a small head, it splits some
    shapes' depth."""
    rows, is_small = len(hidden), len(weight) < _SMALL_VOCABULARY
    if not is_small and rows >= _FEWEST_ROWS:
        torch.mm(hidden, weight.t(), out=out)
        return
    size = _SMALL_HEAD_ROWS if is_small else _FEWEST_ROWS
    pieces = F.pad(hidden, (0, 0, 0, -rows % size)).split(size)
    for piece, place in zip(pieces, out.split(size), strict=True):
        place.copy_(F.linear(piece, weight)[: len(place)])


def logits_of(hidden: Tensor, weight: Tensor) -> Tensor:
    """On a GPU, a token's logits do not depend on its batch, and their rows are aligned."""
    if not hidden.is_cuda or not len(hidden) or torch.compiler.is_compiling():
        return F.linear(hidden, weight)
    hidden, weight = autocast(hidden), autocast(weight)
    logits, most = empty_aligned(hidden, len(hidden), len(weight)), _whole_vectors(weight)
    _multiply_in_one_order(hidden, weight[:most], logits[:, :most])
    if most < len(weight):
        logits[:, most:] = narrow_linear(hidden, weight[most:])
    return logits


def _to_hidden(d_logits: Tensor, weight: Tensor) -> Tensor:
    most, weight = _whole_vectors(weight), autocast(weight)
    if most == len(weight):
        return d_logits @ weight
    return (d_logits[:, most:] @ weight[most:]).addmm_(d_logits[:, :most], weight[:most])


class _FrozenHead(torch.autograd.Function):
    """A log-prob depends on its own token's hidden state alone, so that gradient is taken while
    the logits exist, and the backward only scales it. The logits are never computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        cap: float,
        chunk: int,
    ) -> tuple[Tensor, Tensor]:
        with_gradient = ctx.needs_input_grad[0]
        chosen = hidden.new_empty(targets.shape, dtype=torch.float32)
        entropy = torch.empty_like(chosen)
        jacobian = hidden.new_empty(hidden.shape) if with_gradient else None
        for start in range(0, len(targets), chunk):
            rows = slice(start, start + chunk)
            chosen[rows], d_logits, entropy[rows] = torch.ops.fp8lora.logprobs_and_entropy(
                logits_of(hidden[rows], weight), targets[rows], temperature, with_gradient, cap
            )
            if jacobian is not None:
                jacobian[rows] = _to_hidden(d_logits, weight)
            del d_logits
        ctx.save_for_backward(jacobian)
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_chosen: Tensor, d_entropy: Tensor) -> tuple:
        (jacobian,) = ctx.saved_tensors
        return (jacobian * d_chosen[:, None]).to(jacobian.dtype), None, None, None, None, None


def is_plain_frozen(head: nn.Module) -> bool:
    if type(head) is not nn.Linear or is_observed(head):
        return False
    return head.bias is None and type(head.weight) is nn.Parameter and not head.weight.requires_grad


def token_logprobs(
    hidden: Tensor, head: nn.Module, targets: Tensor, temperature: float = 1.0, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """fp32 `log_softmax(head(hidden) / temperature)[targets]`, for `hidden [tokens, width]`.

    With a `cap`, each logit first becomes `cap * tanh(logit / cap)`. The second result is each
    token's entropy, which has no gradient.
    """
    weight: Any = head.weight
    chunk = max(128, CHUNK_LOGITS // weight.shape[0] // 128 * 128)
    if is_plain_frozen(head):
        hidden = hidden if torch.is_grad_enabled() else hidden.detach()
        return _FrozenHead.apply(hidden.to(weight.dtype), weight, targets, temperature, cap, chunk)
    return recomputed_logprobs(hidden, head, targets, temperature, chunk, cap)


def recomputed_logprobs(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    targets: Tensor,
    temperature: float,
    chunk: int,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The same for any head. The backward pass computes each chunk's logits again."""

    def through_head(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(hidden)
        entropy = fused_reference.entropy(logits.detach(), temperature, cap)
        return fused_reference.chosen_logprobs(logits, targets, temperature, cap), entropy

    pieces = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    results = [checkpoint(through_head, *piece, use_reentrant=False) for piece in pieces]
    return torch.cat([chosen for chosen, _ in results]), torch.cat([each for _, each in results])

"""What a trainer asks of its model: tokenizer, stop tokens, context, experts and settings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.record import end_tokens
from fp8lora.data.chat.prompting import template_kwargs_for
from fp8lora.data.encoding import Encoder
from fp8lora.data.tokenizer import load_tokenizer, text_tokenizer
from fp8lora.guards.terminal import size_text
from fp8lora.interop.experts import expert_wrappers
from fp8lora.nn.kv_cache import kv_cache_of
from fp8lora.parallel.ranks import ranks_of
from fp8lora.tensor import FP8Tensor
from fp8lora.training.optimizer import gradient_bytes, state_bytes

logger = logging.getLogger(__name__)


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def language_model(model: Any) -> Any:
    """The transformers model, with any adapters in place inside it."""
    if not isinstance(model, PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("prompt-learning adapters are not supported: use LoRA")
    return model.get_base_model()


def default_tokenizer(model: Any) -> Any:
    """The tokenizer that came with the model's adapter, or else its base's."""
    origin = origin_of(model)
    if origin.tokenizer is not None:
        return text_tokenizer(origin.tokenizer)
    return load_tokenizer(origin.model, origin.revision)


def make_encoder(model: Any, tokenizer: Any, template_kwargs: dict[str, Any] | None) -> Encoder:
    """Stop tokens are the generation config's and the tokenizer's: chat models list several."""
    own = origin_of(model).tokenizer
    is_other = own and tokenizer and own is not tokenizer
    if is_other and _text_handling(own) != _text_handling(tokenizer):
        logger.warning("Using another tokenizer or chat template than the adapter's own.")
    stops = [*end_tokens(model), getattr(tokenizer, "eos_token_id", None)]
    vocab_size = model.config.get_text_config().vocab_size
    known = {token for token in stops if token is not None and token < vocab_size}
    template_kwargs = template_kwargs_for(model, template_kwargs)
    return Encoder(tokenizer, vocab_size, tuple(sorted(known)), template_kwargs)


def _text_handling(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token


def context_length(model: Any) -> int | None:
    """What the model can attend over, or `from_pretrained`'s `max_seq_length` if that is less."""
    lengths = _trained_length(model), getattr(model, "fp8lora_max_seq_length", None)
    return min(filter(None, lengths), default=None)


def _trained_length(model: Any) -> int | None:
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        original = rope.get("original_max_position_embeddings") or length
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def describe(model: Any) -> dict[str, Any]:
    """What shapes the policy besides its trainable weights, for a resumed run to compare."""
    inner = language_model(model)
    frozen = next((w for w in inner.parameters() if isinstance(w, FP8Tensor)), None)
    facts = {"model": inner.name_or_path, "block_size": None, "kv_cache": kv_cache_of(inner)}
    if frozen is not None:
        facts["block_size"] = list(frozen.block_size)
        facts |= {"activations": frozen.activations, "backward": frozen.backward}
    if ranks_of(inner):  # A row's or a tensor's block is as large as the rank's part.
        del facts["block_size"]
    if isinstance(model, PeftModel):
        names = ("lora_alpha", "lora_dropout", "use_rslora")
        facts |= {name: getattr(model.active_peft_config, name, None) for name in names}
    return facts


def balancing_weight(model: Any, chosen: float | None) -> float:
    """`chosen`, or else the model's own, if its config asks for the loss as transformers has it."""
    config = model.config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        if chosen:
            raise ValueError(
                f"router_aux_loss_coef is {chosen}, but {type(model).__name__} has no routers to "
                "balance"
            )
        return 0.0
    if chosen is not None:
        return chosen
    own = getattr(config, "router_aux_loss_coef", None) or 0.0
    if own and not config.output_router_logits:
        logger.warning(
            "Training with no balancing loss for the routers. To add the model's, set "
            "router_aux_loss_coef=%g; to silence this, 0.",
            own,
        )
        return 0.0
    return own


def announce_expert_adapters(model: Any) -> None:
    parts = {part for layer in expert_wrappers(model) for part in layer.parameters()}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if on_experts := sum(weight.numel() for weight in trained if weight in parts):
        count = sum(weight.numel() for weight in trained)
        logger.warning(
            "The adapter has %s parameters, %.0f%% of them on experts. It takes %s, and its "
            "gradients and optimizer take %s more. A lower rank on the experts saves most of that.",
            f"{count:,}",
            100 * on_experts / count,
            size_text(sum(weight.nbytes for weight in trained)),
            size_text(state_bytes(trained) + gradient_bytes(trained)),
        )


def set_gradient_checkpointing(model: Any, enabled: bool) -> None:
    # transformers is renaming the feature.
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    is_enabled = getattr(model, f"is_{name}_checkpointing")
    if is_enabled and not enabled:
        getattr(model, f"{name}_checkpointing_disable")()
    elif enabled and not is_enabled and model.supports_gradient_checkpointing:
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
        # Only the reentrant kind needs a gradient for the frozen embeddings.
        model.disable_input_require_grads()


@contextmanager
def swapped(weights: Mapping[str, nn.Parameter], values: Mapping[str, Tensor]) -> Iterator[None]:
    """Another policy is the same model with other values in its adapter. Call it without grad."""
    live: list[Tensor] = list(weights.values())
    current = [torch.empty_like(weight) for weight in live]
    torch._foreach_copy_(current, live)
    try:
        torch._foreach_copy_(live, [values[name] for name in weights])
        yield
    finally:
        torch._foreach_copy_(live, current)

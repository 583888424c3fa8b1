"""A sequence classifier as a reward function."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from fp8lora.checkpoint.origin import origin_of
from fp8lora.checkpoint.source import Source
from fp8lora.data.chat.template import ChatTemplate
from fp8lora.data.tokenizer import load_tokenizer, text_tokenizer
from fp8lora.training.model import default_dtype

_TOKENS_PER_PASS = 8192


class RewardModel:
    """Pays a prompt and its completion the model's first logit. `model` may be a name."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        device: torch.device,
        template_kwargs: dict[str, Any] | None,
    ) -> None:
        self._model = _load(model, device) if isinstance(model, str) else model.to(device)
        if not hasattr(self._model, "config") or self._model.can_generate():
            raise TypeError(
                "a reward model must be one of transformers' sequence classifiers, not a "
                f"{type(model).__name__}. Call any other from inside a reward function"
            )
        self.__name__ = str(self._model.name_or_path).rstrip("/").rpartition("/")[2] or "model"
        self._tokenizer = text_tokenizer(tokenizer or load_tokenizer(origin_of(self._model).model))
        self._template = ChatTemplate(self._tokenizer, template_kwargs or {})
        # The model reads its answer at the last token that is not padding. As in TRL, a tokenizer
        # with no such token pads with its end token.
        pad = self._tokenizer.pad_token_id
        self._pad = self._tokenizer.eos_token_id if pad is None else pad
        self._model.eval().config.get_text_config().pad_token_id = self._pad

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        sequences = list(map(self._token_ids, prompts, completions))
        waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        rewards: dict[int, float] = {}
        while waiting:
            count = max(1, _TOKENS_PER_PASS // len(sequences[waiting[0]]))
            members, waiting = waiting[:count], waiting[count:]
            rewards |= zip(members, self._logits([sequences[i] for i in members]), strict=True)
        return [rewards[index] for index in range(len(sequences))]

    def _token_ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt + completion, add_special_tokens=False)
        if not isinstance(prompt[0], dict):
            raise ValueError("a reward model needs prompts as text or messages, not as token ids")
        # A control token that the policy spells out stays text, and so forges no turn.
        return self._template.token_ids(prompt + completion)

    def _logits(self, sequences: list[list[int]]) -> list[float]:
        width, device = len(sequences[0]), self._model.device
        ids = torch.tensor([s + [self._pad] * (width - len(s)) for s in sequences], device=device)
        mask = torch.arange(width) < torch.tensor(list(map(len, sequences)))[:, None]
        output = self._model(input_ids=ids, attention_mask=mask.to(device, torch.long))
        return output.logits[:, 0].tolist()


def _load(name: str, device: torch.device) -> Any:
    Source(name)  # Refuses what is neither a folder nor a Hub name.
    model, report = AutoModelForSequenceClassification.from_pretrained(
        name,
        num_labels=1,
        dtype=default_dtype(device),
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers.
        raise ValueError(f"{name} is not a reward model: it has no {missing[0]}")
    return model.to(device)

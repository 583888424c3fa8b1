"""The SFT step: mean cross-entropy over all of a step's target tokens."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8lora.compat.arguments import refuse_arguments
from fp8lora.compat.sft_fields import SFT
from fp8lora.data.chat.prompting import prompting_for
from fp8lora.data.chat.weights import switched_on
from fp8lora.data.encoding import Encoder, Example
from fp8lora.data.files.reader import load_rows
from fp8lora.data.fingerprint import rows_fingerprint
from fp8lora.data.rows import DataError, Row, is_token_ids
from fp8lora.data.tokenizer import text_tokenizer
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.sft.config import SFTConfig
from fp8lora.training.loading import trainable_model
from fp8lora.training.loop import Trainer
from fp8lora.training.model import context_length, default_tokenizer, language_model, make_encoder
from fp8lora.training.order import fingerprint
from fp8lora.training.passes import plan_passes
from fp8lora.training.run.reports import Metrics

logger = logging.getLogger(__name__)

_IDLE = Sample([0], [0])


class SFTTrainer(Trainer[SFTConfig]):
    """Trains whatever requires a gradient in `model`: an adapter, or all of it.

    A dataset is a list of rows, a `datasets.Dataset` or a file's path. A row has `text`,
    `messages`, or `prompt` and `completion`. `processing_class` defaults to the model's tokenizer.
    As in TRL, `model` may be a name, `peft_config` adds an adapter, and `args` may be TRL's config.
    `formatting_func` turns each row into its `text`. `chat` sends prompts of text through the chat
    template, as a user's turn. `system_prompt` does so too, after a system message. By default
    they are as the adapter was trained.
    """

    _kind = "sft"

    def __init__(
        self,
        model: Any,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[Any] | None = None,
        peft_config: Any = None,
        formatting_func: Callable[[Any], str] | None = None,
        chat: bool | None = None,
        system_prompt: str | None = None,
        **lacking: Any,
    ) -> None:
        refuse_arguments(lacking, SFTConfig)
        given_args, args = args, SFT.config(SFTConfig, args)
        if formatting_func and (chat or system_prompt):
            raise ValueError("formatting_func gives whole texts: leave chat and system_prompt out")
        self._formatting_func = formatting_func
        train_rows = self._load(train_dataset, "train_dataset")
        eval_rows = [] if eval_dataset is None else self._load(eval_dataset, "eval_dataset")
        model = trainable_model(model, peft_config, args, needs_adapter=False)
        self._prompting = prompting_for(model, train_rows, chat, system_prompt)
        train_rows, eval_rows = map(self._prompting.applied, (train_rows, eval_rows))
        inner = language_model(model)
        if processing_class is None and not all(map(_is_tokenized, train_rows + eval_rows)):
            processing_class = default_tokenizer(inner)
        processing_class = text_tokenizer(processing_class)
        self._encoder = make_encoder(inner, processing_class, args.chat_template_kwargs)
        self._limit = min(filter(None, (args.max_length, context_length(inner))), default=None)
        self._train, kept = _examples(train_rows, self._encoder, args, self._limit)
        self._eval, _ = _examples(eval_rows, self._encoder, args, self._limit)
        super().__init__(
            model,
            args,
            processing_class,
            rows=len(self._train),
            rows_per_rank=args.sequences_per_rank,
            rows_fingerprint=rows_fingerprint(row for row, _ in kept),
            data_fingerprint=fingerprint(_lesson(*pair) for pair in kept),
            has_held_out_rows=bool(self._eval),
            fsdp=args.fsdp,
        )
        self._start_callbacks(callbacks, given_args)

    def _step(self) -> tuple[Metrics, list[dict[str, Any]]]:
        examples = [self._train[i] for i in self._timeline.indices_of(self.state.global_step)]
        targets = _count_targets(examples)
        # FSDP averages the ranks' gradients, where we want their sum.
        scale = (self._world.size if self.args.fsdp else 1) / targets

        def run_passes() -> Tensor:
            total = torch.zeros((), device=self._device)
            for loss in self._summed_losses(examples):
                (loss * scale).backward()
                total += loss.detach()
            return total

        self._optimizer.zero_grad()
        self._scorer.train()
        with self._scorer.scoring(), torch.enable_grad():
            total = self._scorer.recomputation.retrying(run_passes)
        metrics = {"loss": self._world.sum_(total).item() / targets, **self._apply_gradient()}
        return metrics | {"tokens": sum(len(example.token_ids) for example in examples)}, []

    @torch.no_grad()
    def evaluate(self, rows: Any = None) -> Metrics:
        """The mean cross-entropy of the targets of `rows`, by default the held-out ones."""
        examples = self._eval
        if rows is not None:
            rows = self._prompting.applied(self._load(rows, "rows"))
            examples, _ = _examples(rows, self._encoder, self.args, self._limit)
        if not examples:
            return {}
        self._scorer.eval()
        with self._scorer.scoring():
            total = sum(self._summed_losses(examples), torch.zeros((), device=self._device))
        if self.args.fsdp:  # It leaves the root's weights gathered, for a backward pass.
            self._scorer.reshard()  # type: ignore[operator]
        return {"eval_loss": self._world.sum_(total).item() / _count_targets(examples)}

    def _load(self, dataset: Any, name: str) -> list[Row]:
        rows = load_rows(dataset, name)
        if self._formatting_func is None:
            return rows
        # It was written for the data set's own columns, some of which loading renames.
        is_table = isinstance(dataset, str | os.PathLike) or hasattr(dataset, "iterrows")
        texts = map(self._formatting_func, rows if is_table else dataset)
        return [Row({"text": text}, row.origin) for row, text in zip(rows, texts, strict=True)]

    def _summed_losses(self, examples: list[Example]) -> Iterator[Tensor]:
        """One sum for each pass over this rank's share of `examples`."""
        mine = [_sample(example) for example in self._world.share(examples)]
        limits = self.args.max_tokens_per_pass, self.args.per_device_train_batch_size
        plan = plan_passes(mine, *limits, packed=self._scorer.packs)
        passes = [[mine[index] for index in members] for members in plan]
        if self.args.fsdp:
            # Every rank takes part in gathering every layer, whether or not it has work left.
            passes += [[_IDLE]] * (max(self._world.gather(len(passes))) - len(passes))
        for samples in passes:
            scores = self._scorer(samples)
            loss = -scores.logprobs.sum()
            if scores.balancing is not None:
                loss = loss + scores.balancing * len(scores.logprobs)
            yield loss * (samples[0] is not _IDLE)


def _sample(example: Example) -> Sample:
    start, ids = example.is_target.index(True), example.token_ids
    return Sample(ids[:start], ids[start:], loss_mask=example.is_target[start:])


def _count_targets(examples: list[Example]) -> int:
    return sum(sum(example.is_target) for example in examples)


def _lesson(row: Row, example: Example) -> list[int]:
    """A row's tokens and, if its weights switch any off, which are taught."""
    ids = example.token_ids
    return ids if switched_on(row) == row else [*ids, *example.is_target]


def _is_tokenized(row: Row) -> bool:
    return is_token_ids(row.get("prompt")) and is_token_ids(row.get("completion"))


def _examples(
    rows: list[Row], encoder: Encoder, args: SFTConfig, limit: int | None
) -> tuple[list[Example], list[tuple[Row, Example]]]:
    """The examples that have something to learn, and the rows that a checkpoint's digests cover."""
    examples, kept, cut, empty = [], [], [], []
    encode = partial(
        encoder.example,
        completion_only=args.completion_only_loss,
        assistant_only=args.assistant_only_loss,
    )
    for row in rows:
        whole = encode(row)
        example = Example(whole.token_ids[:limit], whole.is_target[:limit])
        if not any(example.is_target):
            empty.append(row)
            if any(encode(Row(switched_on(row), row.origin)).is_target[:limit]):
                kept.append((row, example))  # Stored digests cover it, whatever its weights say.
            continue
        if example != whole:
            cut.append(row)
        examples.append(example)
        kept.append((row, example))
    if rows and not examples:
        raise DataError(
            f"no row has a token to learn within max_length = {limit}, as in {rows[0].origin}"
        )
    if cut:
        logger.warning(
            "Cutting %d rows to %d tokens. The first is %s.", len(cut), limit, cut[0].origin
        )
    if empty:
        logger.warning(
            "Leaving out %d rows with no token to learn within max_length = %s. The first is %s.",
            *(len(empty), limit, empty[0].origin),
        )
    return examples, kept

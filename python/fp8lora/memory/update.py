"""The memory of a step's passes, with as many layers recomputed as the trainer would choose."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp8lora.memory.layers import Layer, streams_of
from fp8lora.memory.outline import Outline
from fp8lora.runtime import costly
from fp8lora.runtime.scoring import packing
from fp8lora.runtime.scoring.batch import Sample
from fp8lora.runtime.scoring.head import CHUNK_LOGITS, is_plain_frozen
from fp8lora.runtime.scoring.recompute import Recomputation
from fp8lora.runtime.scoring.scorer import PREFIX_SHARE
from fp8lora.training.model import language_model, set_gradient_checkpointing
from fp8lora.training.passes import plan_stages

_HEAD_STATES = 4  # the last stream, its norm, the scored rows and their gradient
_TRAINED_HEAD_BYTES = 16  # for each logit of a chunk, whose softmax is then taken in fp32


class Rows(NamedTuple):
    """One rank's for a step, all as long as they may be. SFT's have no prompt to share."""

    sequences: int
    group: int
    prompt: int
    completion: int

    @property
    def length(self) -> int:
        return self.prompt + self.completion


@dataclass
class _Imagined:
    """Stands for `GPUMemory`."""

    room: float
    taken: int = 0

    def allocated(self) -> int:
        return self.taken

    def free(self) -> float:
        return self.room

    def unfragmented(self) -> AbstractContextManager[None]:
        return nullcontext()


class Update:
    """`spare` is the memory that the weights leave."""

    def __init__(
        self, outline: Outline, layers: Sequence[Layer], args: Any, rows: Rows, spare: int
    ) -> None:
        self._model = model = language_model(outline.model)
        self._layers, self._ranks = layers, outline.ranks
        embeddings = model.get_input_embeddings().weight
        self._stream = streams_of(model) * embeddings.shape[1] * embeddings.itemsize
        self._gradients = sum(w.nbytes for w in model.parameters() if w.requires_grad)
        packs = packing.why_not_packable(model) is None
        self._costly = costly.token_bytes(model, rows.length) if packs else 0

        most, batch = args.max_tokens_per_pass, args.per_device_train_batch_size
        shared = rows.prompt if packs else 0
        tokens = -(-batch // rows.group) * shared + batch * (rows.length - shared)
        self.tokens, self._prefix_bytes = max(rows.length, min(most, tokens)), 0
        self._is_one_pass = rows.sequences == batch and tokens <= self.tokens
        if shared and (token_bytes := packing.prefix_token_bytes(model)):
            group = [Sample([0] * rows.prompt, [0] * rows.completion, group=0)] * rows.group
            longest = PREFIX_SHARE * spare / token_bytes
            stage, *_ = plan_stages(group, most, batch, packed=True, longest_prefix=longest)
            if stage.prefix:
                self.tokens = len(stage.prefix) + stage.largest_pass
                self._prefix_bytes = len(stage.prefix) * token_bytes // outline.ranks

    def with_checkpointing(self, is_on: bool, slices: int = 1) -> int:
        """With every layer recomputed, or none. FSDP keeps one of `slices` of each gradient."""
        set_gradient_checkpointing(self._model, is_on)
        return self._peak(self._held(keeps_costly=False), self._gradients // slices)

    def in_room(self, room: int) -> tuple[int, bool]:
        """Under `gradient_checkpointing="auto"`, and whether it has room to spare."""
        set_gradient_checkpointing(self._model, True)
        memory: Any = _Imagined(room)
        recomputation = Recomputation(self._model, memory)

        def one_pass() -> int:
            memory.taken = 0
            with (
                recomputation.together(self.tokens, self._prefix_bytes),
                recomputation.forward(self.tokens, self._costly) as keeps_costly,
            ):
                memory.taken = self._held(keeps_costly)
                return self._peak(memory.taken, self._gradients)

        recomputation.retrying(one_pass)  # It measures a layer.
        return recomputation.retrying(one_pass), recomputation.is_needless(self.tokens)

    def _held(self, keeps_costly: bool) -> int:
        """As the forward ends."""
        kept = self._costly // len(self._layers) if keeps_costly else 0
        return sum(
            self.tokens * (self._stream + kept)
            if layer.module.gradient_checkpointing
            else self.tokens * layer.kept + layer.packed_adapter
            for layer in self._layers
        )

    def _peak(self, held: int, gradients: int) -> int:
        head = self._model.get_output_embeddings()
        logit = 2 * head.weight.itemsize if is_plain_frozen(head) else _TRAINED_HEAD_BYTES
        logits = min(CHUNK_LOGITS, self.tokens * len(head.weight)) * logit
        working = [logits + _HEAD_STATES * self.tokens * self._stream]
        summing = (self._ranks + 2) * self._stream if self._ranks > 1 else 0
        is_replayed = all(layer.module.gradient_checkpointing for layer in self._layers)
        for layer in self._layers:
            again = (layer.kept - self._stream) if is_replayed else 0
            working.append(self.tokens * (again + layer.passing + summing) + layer.packed_adapter)
        # In a step's first pass, gradients appear as what was held is freed.
        lasting = max(held, gradients) if self._is_one_pass else held + gradients
        return lasting + self._prefix_bytes + max(working)

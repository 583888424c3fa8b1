"""SFT's settings. docs/sft.md lists where they differ from TRL's."""

from dataclasses import dataclass

from fp8lora.compat.sft_fields import SFT
from fp8lora.guards.options import option
from fp8lora.training.config import TrainingConfig


@SFT.accepted_by
@dataclass(kw_only=True)
class SFTConfig(TrainingConfig):
    learning_rate: float = option(1e-4, "AdamW's peak learning rate", at_least=0)
    max_length: int | None = option(2048, "longer sequences lose their end", at_least=2)
    completion_only_loss: bool = option(
        True, "in prompt/completion rows, skip the prompt's loss", switch={None: True}
    )
    assistant_only_loss: bool = option(False, "in chat rows, learn the assistant's turns only")
    fsdp: bool = option(False, "under torchrun, shard every weight across the processes (FSDP2)")

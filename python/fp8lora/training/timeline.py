"""Where a run is: its step, and the batch, rows and epoch that follow from the step alone."""

import math

from transformers import TrainerState

from fp8lora.guards.device import local_rank
from fp8lora.training.config import TrainingConfig, in_steps
from fp8lora.training.order import batch_indices
from fp8lora.training.world import World


class Timeline:
    """A batch of `rows_per_batch` rows, over all ranks, is used for `steps_per_batch` steps."""

    def __init__(
        self,
        args: TrainingConfig,
        world: World,
        rows: int,
        rows_per_batch: int,
        steps_per_batch: int,
    ) -> None:
        self._args, self._rows, self._rows_per_batch = args, rows, rows_per_batch
        self._steps_per_batch = steps_per_batch
        self._seed = args.seed if args.shuffle_dataset else None
        self.state = TrainerState(
            epoch=0.0,
            train_batch_size=args.per_device_train_batch_size,
            is_world_process_zero=world.is_main,
            is_local_process_zero=local_rank() == 0,
        )
        self.set_length()

    def set_length(self) -> None:
        """From the config as it is now."""
        args, state = self._args, self.state
        batches = math.ceil(args.num_train_epochs * self._rows / self._rows_per_batch)
        state.max_steps = batches * self._steps_per_batch if args.max_steps < 0 else args.max_steps
        state.num_train_epochs = math.ceil(self._epoch_at(state.max_steps))
        state.compute_steps(args, state.max_steps)

    @property
    def is_at_end(self) -> bool:
        return self.state.global_step >= self.state.max_steps

    @property
    def is_between_batches(self) -> bool:
        return self.state.global_step % self._steps_per_batch == 0

    def go_to(self, step: int) -> None:
        self.state.global_step, self.state.epoch = step, self._epoch_at(step)

    def indices_of(self, batch: int) -> list[int]:
        return batch_indices(batch, self._rows_per_batch, self._rows, self._seed)

    def has_passed(self, strategy: str, interval: float = 0, since: int | None = None) -> bool:
        """Whether an interval, or an epoch, has ended since step `since`, by default the last."""

        def ended(step: int) -> int:
            if strategy == "epoch":
                return step // self._steps_per_batch * self._rows_per_batch // self._rows
            every = in_steps(interval, self.state.max_steps) if strategy == "steps" else 0
            return every and step // every

        step = self.state.global_step
        return ended(step) > ended(step - 1 if since is None else since)

    def _epoch_at(self, step: int) -> float:
        return step / self._steps_per_batch * self._rows_per_batch / self._rows

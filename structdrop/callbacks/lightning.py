"""The schedule as a callback for `lightning.pytorch.Trainer`."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from ._ramp import Ramp

__all__ = ["LinearScheduleCallback"]


class LinearScheduleCallback(Ramp, Callback):
    """Ramps the module's rates by `trainer.global_step`, and leaves them at their targets afterwards.

    Args:
        total_steps: by default, the trainer's last step.
        start_step, include, cooldown: as in `structdrop.LinearSchedule`.

    Example:
        >>> from structdrop.callbacks.lightning import LinearScheduleCallback
        >>> callbacks = [LinearScheduleCallback(cooldown=0.1)]  # for the Trainer
    """

    _saved: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Under manual optimization a batch may take any number of steps, so the estimate does not hold.
        automatic = pl_module.automatic_optimization
        last_step = _count_steps(trainer) if automatic else trainer.max_steps
        saved = self._saved if trainer.ckpt_path else None
        self._begin(pl_module, last_step, saved, trial=bool(trainer.fast_dev_run))  # type: ignore[attr-defined]
        self._saved = None

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any, **options: Any) -> None:
        self._move_to(trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(pl_module)

    def state_dict(self) -> dict[str, Any]:
        """It holds the targets, which a resumed run takes over."""
        return self._schedule.state_dict() if self._schedule else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


def _count_steps(trainer: Trainer) -> float:
    """Lightning's own estimate assumes that every epoch accumulates as many batches as the present one."""
    estimate = trainer.estimated_stepping_batches
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    scheduler = next((each for each in callbacks if isinstance(each, GradientAccumulationScheduler)), None)
    batches, epochs = trainer.num_training_batches, trainer.max_epochs
    if scheduler is None or epochs is None or epochs < 1 or batches == math.inf:
        return estimate
    steps = sum(math.ceil(batches / scheduler.get_accumulate_grad_batches(epoch)) for epoch in range(epochs))
    return steps if trainer.max_steps == -1 else min(steps, trainer.max_steps)

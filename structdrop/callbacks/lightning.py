"""The schedule as a callback for `lightning.pytorch.Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ._ramp import Ramp

__all__ = ["LinearScheduleCallback"]


class LinearScheduleCallback(Ramp, Callback):
    """Ramps the module's rates by `trainer.global_step`, and leaves them at their targets afterwards."""

    _saved: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Under manual optimization a batch may take any number of steps, so the estimate does not hold.
        automatic = pl_module.automatic_optimization
        last_step = trainer.estimated_stepping_batches if automatic else trainer.max_steps
        self._begin(pl_module, last_step, self._saved if trainer.ckpt_path else None)
        self._saved = None

    def on_train_batch_start(self, trainer: Trainer, *arguments: Any, **options: Any) -> None:
        self._move_to(trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(pl_module)

    def state_dict(self) -> dict[str, Any]:
        """It holds the targets, because `save_hyperparameters` may pickle layers part way up the ramp."""
        return self._schedule.state_dict() if self._schedule else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

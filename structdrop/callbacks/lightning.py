"""The schedules as callbacks for `lightning.pytorch.Trainer`."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .._training.monitor import stop_sampling
from ._drivers import LOGGED_RATE, LOGGED_SHARE, Driver, LinearDriver, ShareDriver

__all__ = ["LinearScheduleCallback", "ScheduleCallback"]


class _Hooks(Driver, Callback):
    _saved: dict[str, Any] | None = None
    _measured_step = -1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Under manual optimization a batch may take any number of steps, so the estimate does not hold.
        last_step = _count_steps(trainer) if pl_module.automatic_optimization else trainer.max_steps
        self._begin(pl_module, last_step, trial=bool(trainer.fast_dev_run))  # type: ignore[attr-defined]
        if self._saved and trainer.ckpt_path:
            self._running()._take_targets(self._saved)
        self._saved, self._measured_step = None, -1
        self._measures &= (
            getattr(pl_module, "_compiler_ctx", None) is None
        )  # Lightning unwraps a compiled one

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *arguments: Any, **options: Any
    ) -> None:
        self._running().step(trainer.global_step)
        pl_module.log(LOGGED_RATE, self._running()._largest_rate())
        # Lightning counts its logging interval in batches after which the optimizers step.
        step = trainer.global_step if pl_module.automatic_optimization else trainer.fit_loop.total_batch_idx
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval and (step + 1) % interval == 0 and step != self._measured_step:
            self._measured_step = step
            self._start_measuring(pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *arguments: Any, **options: Any
    ) -> None:
        if (dropped := self._finish_measuring()) is not None:
            pl_module.log(LOGGED_SHARE, dropped)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        stop_sampling(pl_module.modules())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(pl_module)

    def state_dict(self) -> dict[str, Any]:
        """Return the schedule's state, from which a resumed run restores the target rates."""
        return self._schedule.state_dict() if self._schedule else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict


class ScheduleCallback(ShareDriver, _Hooks):
    """A Lightning callback that runs a `structdrop.Schedule`, following `trainer.global_step`.

    When training ends, the rates are restored to their targets. The callback logs the largest current rate as
    `structdrop/p`, and the fraction of elements that were dropped as `structdrop/dropped`.

    Args:
        share (callable): a function that takes the step and returns the multiplier for the rates, from 0 to
            1.
        include (class, str or list): other modules to schedule. See `structdrop.Schedule`.

    Examples:
        >>> from structdrop.callbacks.lightning import ScheduleCallback
        >>> callbacks = [ScheduleCallback(lambda step: step < 1000)]  # for the Trainer
    """


class LinearScheduleCallback(LinearDriver, _Hooks):
    """A Lightning callback that runs a `structdrop.LinearSchedule`, following `trainer.global_step`.

    When training ends, the rates are restored to their targets. The callback logs the largest current rate as
    `structdrop/p`, and the fraction of elements that were dropped as `structdrop/dropped`.

    Args:
        total_steps: the length of the schedule. The default is the trainer's total number of optimizer steps.
        start_step: the rates stay at 0 until this step, and increase from there.
        include (class, str or list): other modules to schedule. See `structdrop.Schedule`.
        cooldown: the length of the cool-down, as a fraction of `total_steps`. See
            `structdrop.LinearSchedule`.

    Examples:
        >>> from structdrop.callbacks.lightning import LinearScheduleCallback
        >>> callbacks = [LinearScheduleCallback()]  # for the Trainer
    """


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

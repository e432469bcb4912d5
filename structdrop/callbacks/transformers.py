"""The schedule as a callback for `transformers.Trainer`."""

from typing import Any

from transformers import TrainerCallback, TrainerState

from ._ramp import Ramp

__all__ = ["LinearScheduleCallback"]


class LinearScheduleCallback(Ramp, TrainerCallback):
    """Ramps the model's rates by `state.global_step`, and leaves them at their targets afterwards.

    The trainer's checkpoints hold that step, so the callback adds nothing to them.

    Args:
        total_steps: by default, the trainer's last step.
        start_step, include, cooldown: as in `structdrop.LinearSchedule`.

    Example:
        >>> from structdrop.callbacks.transformers import LinearScheduleCallback
        >>> callbacks = [LinearScheduleCallback(cooldown=0.1)]  # for the Trainer
    """

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._begin(objects["model"], state.max_steps)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._move_to(state.global_step)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._end(objects["model"])

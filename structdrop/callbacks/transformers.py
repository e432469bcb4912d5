"""The schedules as callbacks for `transformers.Trainer`."""

import inspect
import math
import traceback
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import CallbackHandler

from ._drivers import LOGGED_RATE, LOGGED_SHARE, Driver, LinearDriver, ShareDriver

__all__ = ["LinearScheduleCallback", "ScheduleCallback"]


class _Hooks(Driver, TrainerCallback):
    """The trainer's checkpoints hold its step, so these add nothing to them."""

    _dropped: float | None = None  # measured, and not yet logged

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._begin(objects["model"], state.max_steps)
        self._measures, self._dropped = self._measures and not args.torch_compile, None
        _move_to_front(self)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._running().step(state.global_step)
        if _is_logged(args, state):
            self._start_measuring(objects["model"])

    def on_substep_end(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        if self._sample:  # only the step's first batch is measured
            self._dropped = self._finish_measuring()

    on_step_end = on_substep_end

    def on_log(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        logs = objects["logs"]
        if self._schedule and "loss" in logs:  # an evaluation's log, or the last summary, has no rate
            logs[LOGGED_RATE] = state.log_history[-1][LOGGED_RATE] = self._schedule._largest_rate()
            if self._dropped is not None:
                logs[LOGGED_SHARE] = state.log_history[-1][LOGGED_SHARE] = self._dropped
                self._dropped = None

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **objects: Any) -> None:
        self._end(objects["model"])


class ScheduleCallback(ShareDriver, _Hooks):
    """A `transformers.Trainer` callback that runs a `structdrop.Schedule`, following `state.global_step`.

    When training ends, the rates are restored to their targets. The callback logs the largest current rate as
    `structdrop/p`, and the fraction of elements that were dropped as `structdrop/dropped`.

    Args:
        share (callable): a function that takes the step and returns the multiplier for the rates, from 0 to
            1.
        include (class, str or list): other modules to schedule. See `structdrop.Schedule`.

    Examples:
        >>> from structdrop.callbacks.transformers import ScheduleCallback
        >>> callbacks = [ScheduleCallback(lambda step: step < 1000)]  # for the Trainer
    """


class LinearScheduleCallback(LinearDriver, _Hooks):
    """A `transformers.Trainer` callback that runs a `structdrop.LinearSchedule`, following its step.

    When training ends, the rates are restored to their targets. The callback logs the largest current rate as
    `structdrop/p`, and the fraction of elements that were dropped as `structdrop/dropped`.

    Args:
        total_steps: the length of the schedule. The default is the trainer's total number of optimizer steps.
        start_step: the rates stay at 0 until this step, and increase from there.
        include (class, str or list): other modules to schedule. See `structdrop.Schedule`.
        cooldown: the length of the cool-down, as a fraction of `total_steps`. See
            `structdrop.LinearSchedule`.

    Examples:
        >>> from structdrop.callbacks.transformers import LinearScheduleCallback
        >>> callbacks = [LinearScheduleCallback()]  # for the Trainer
    """


def _is_logged(args: Any, state: TrainerState) -> bool:
    """Whether the trainer will log after the step that is beginning."""
    step = state.global_step + 1
    if step == 1 and args.logging_first_step:
        return True
    if args.logging_strategy == "epoch":
        return step % math.ceil(state.max_steps / state.num_train_epochs) == 0
    return args.logging_strategy == "steps" and step % state.logging_steps == 0


def _move_to_front(callback: TrainerCallback) -> None:
    """Make `callback` the first to see each log, so that TensorBoard and its like get what it adds.

    The trainer puts its reporters ahead of the user's callbacks, and shows a callback neither itself nor its
    list. So the list is found in the handler that is calling. That is looping over it, but the callbacks that
    it has yet to reach keep their places.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(handler := frame.f_locals.get("self"), CallbackHandler):
            handler.callbacks.sort(key=lambda each: each is not callback)
            return

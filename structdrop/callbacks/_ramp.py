"""What the callbacks share: a schedule that stands at whichever step the trainer has reached."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._layers.rates import restore_rates
from .._training.batch_norm import learning_norms
from .._training.schedule import (
    Classes,
    LinearSchedule,
    check_classes,
    check_cooldown,
    check_ramp,
    check_steps,
)


class Ramp:
    def __init__(
        self,
        total_steps: int | float | None = None,
        *,
        start_step: int | float = 0,
        include: Classes = (),
        cooldown: float = 0.0,
    ) -> None:
        if total_steps is not None:
            check_ramp(start_step, total_steps, cooldown)
        self._total = total_steps
        self._start = check_steps("start_step", start_step)
        self._include = check_classes(include)
        self._cooldown = check_cooldown(cooldown)
        self._schedule: LinearSchedule | None = None

    def _begin(
        self, model: nn.Module, last_step: float, saved: Mapping[str, Any] | None = None, trial: bool = False
    ) -> None:
        """A `trial` is a run of a few batches, which need not have room for the ramp or the cool-down."""
        if self._total is None and not 0 < last_step < math.inf:
            raise ValueError("the trainer cannot tell how many steps it will take; pass total_steps")
        total, cooldown = self._total or last_step, self._cooldown
        if trial:
            total, cooldown = max(total, self._start + 1), 0.0
        check_ramp(self._start, total, cooldown)
        restore_rates(model)  # a run that was cut short may have driven layers that this one does not
        self._schedule = LinearSchedule(
            model, total, start_step=self._start, include=self._include, cooldown=cooldown
        )
        if saved:
            ramp = {"start_step": self._start, "total_steps": total}
            self._schedule.load_state_dict({**saved, **ramp, "cooldown": cooldown})

    def _move_to(self, step: int) -> None:
        assert self._schedule is not None, "the callback was added after training began; add it before"
        self._schedule._move_to(step)

    def _end(self, model: nn.Module) -> None:
        if self._schedule and self._schedule._awaits_cooldown() and learning_norms(model):
            warnings.warn(
                "training ended before the cool-down began, so BatchNorm has not settled; "
                "call structdrop.recalibrate before you evaluate the model",
                stacklevel=2,
            )
        restore_rates(model)

"""What the callbacks share: a schedule that stands at whichever step the trainer has reached."""

import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from .._schedule import Classes, LinearSchedule, check_classes, check_ramp, check_steps

# A run that is cut short leaves a model's rates part way up. The next run on that model, whatever its
# callback, must not take those for the targets.
_unfinished: WeakKeyDictionary[nn.Module, LinearSchedule] = WeakKeyDictionary()


class Ramp:
    def __init__(
        self, total_steps: int | float | None = None, *, start_step: int | float = 0, include: Classes = ()
    ) -> None:
        """The arguments are `LinearSchedule`'s. By default the ramp ends at the trainer's last step."""
        if total_steps is not None:
            check_ramp(start_step, total_steps)
        self._total = total_steps
        self._start = check_steps("start_step", start_step)
        self._include = check_classes(include)
        self._schedule: LinearSchedule | None = None

    def _begin(self, model: nn.Module, last_step: float, saved: Mapping[str, Any] | None = None) -> None:
        if self._total is None and not 0 < last_step < math.inf:
            raise ValueError("the trainer cannot tell how many steps it will take; pass total_steps")
        self._end(model)
        total = self._total or last_step
        self._schedule = LinearSchedule(model, total, start_step=self._start, include=self._include)
        _unfinished[model] = self._schedule
        if saved:
            self._schedule.load_state_dict({**saved, "start_step": self._start, "total_steps": total})

    def _move_to(self, step: int) -> None:
        assert self._schedule is not None, "the callback was added after training began; add it before"
        self._schedule.load_state_dict(self._schedule.state_dict() | {"step": step})

    def _end(self, model: nn.Module) -> None:
        """Put the rates back at their targets."""
        if schedule := _unfinished.pop(model, None):
            state = schedule.state_dict()
            schedule.load_state_dict(state | {"step": state["total_steps"]})

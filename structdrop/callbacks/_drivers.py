"""What the trainers' callbacks share: a schedule that stands at whichever step the trainer has reached."""

import math
import warnings

from torch import nn

from .._core.torch_internals import is_compiled
from .._layers.rates import restore_rates
from .._training.batch_norm import learning_norms
from .._training.linear_schedule import LinearSchedule, check_cooldown, check_ramp
from .._training.monitor import Sample, stop_sampling
from .._training.schedule import Classes, Schedule, Share, check_classes, check_share, check_steps

# The name under which a trainer logs the largest rate that the schedule has set.
LOGGED_RATE = "structdrop/p"
# The same for the share of their inputs that the layers dropped.
LOGGED_SHARE = "structdrop/dropped"


class Driver:
    """Makes a schedule when training begins, and puts the rates back when it ends."""

    _schedule: Schedule | None = None
    _sample: Sample | None = None
    _measures = True

    def _make(self, model: nn.Module, last_step: float, trial: bool) -> Schedule:
        """A `trial` is a run of a few batches, which need not have room for a ramp or a cool-down."""
        raise NotImplementedError

    def _begin(self, model: nn.Module, last_step: float, trial: bool = False) -> None:
        restore_rates(model)  # a run that was cut short may have driven layers that this one does not
        stop_sampling(model.modules())
        self._schedule, self._sample = self._make(model, last_step, trial), None
        # Hooks would be ignored by a compiled graph, or make it compile again.
        self._measures = not any(map(is_compiled, model.modules()))

    def _start_measuring(self, model: nn.Module) -> None:
        self._sample = Sample(model) if self._measures else None

    def _finish_measuring(self) -> float | None:
        """The share dropped since `_start_measuring`, if it was measured."""
        sample, self._sample = self._sample, None
        return sample.finish() if sample else None

    def _running(self) -> Schedule:
        assert self._schedule is not None, "the callback was added after training began; add it before"
        return self._schedule

    def _end(self, model: nn.Module) -> None:
        self._finish_measuring()
        restore_rates(model)


class ShareDriver(Driver):
    def __init__(self, share: Share, *, include: Classes = ()) -> None:
        self._share = check_share(share)
        self._include = check_classes(include)

    def _make(self, model: nn.Module, last_step: float, trial: bool) -> Schedule:
        return Schedule(model, self._share, include=self._include)


class LinearDriver(Driver):
    def __init__(
        self,
        total_steps: int | float | None = None,
        *,
        start_step: int | float = 0,
        include: Classes = (),
        cooldown: float | None = None,
    ) -> None:
        if total_steps is not None:
            check_ramp(start_step, total_steps, cooldown)
        self._total = total_steps
        self._start = check_steps("start_step", start_step)
        self._include = check_classes(include)
        self._cooldown = check_cooldown(cooldown)

    def _make(self, model: nn.Module, last_step: float, trial: bool) -> Schedule:
        if self._total is None and not 0 < last_step < math.inf:
            raise ValueError("the trainer cannot tell how many steps it will take; pass total_steps")
        total, cooldown = self._total or last_step, self._cooldown
        if trial:
            total, cooldown = max(total, self._start + 1), 0.0
        schedule = LinearSchedule(
            model, total, start_step=self._start, include=self._include, cooldown=cooldown
        )
        if not trial and 0 < last_step < math.inf:
            schedule._warn_if_off_until(last_step)
            if last_step <= self._start:
                warnings.warn(
                    f"the run ends at step {last_step}, so with start_step={self._start} p stays 0",
                    stacklevel=2,
                )
        return schedule

    def _end(self, model: nn.Module) -> None:
        super()._end(model)
        schedule = self._schedule
        if isinstance(schedule, LinearSchedule) and schedule._misses_cooldown() and learning_norms(model):
            warnings.warn(
                "training ended outside the cool-down, so BatchNorm's statistics do not match eval mode; "
                "call structdrop.recalibrate before you evaluate the model",
                stacklevel=2,
            )

"""The schedule that rises in a straight line, and its cool-down for BatchNorm."""

import math
import warnings
from numbers import Real
from typing import Any

from torch import nn

from .._core.checks import check_model
from .._layers.modules import ProbDropBlock
from .._layers.rates import users_rate
from .batch_norm import batches_to_settle, learning_norms
from .schedule import Classes, Schedule, State, check_steps


class LinearSchedule(Schedule):
    """Increases each layer's `p` linearly from 0 to its target, which is the `p` that you set on the layer.

    Call `step()` once after each optimizer step. With `start_step=0` and no cool-down, `p` is
    `k / total_steps` times its target after `k` calls, and stays at its target from `total_steps` on.
    It is a subclass of `Schedule`, and inherits `load_state_dict()`.

    A cool-down is a final phase of training in which every rate is 0, so that BatchNorm learns the statistics
    that it will see in evaluation mode. The rates then reach their targets just before the cool-down begins.
    The schedule warns if the cool-down is too short for the BatchNorm's momentum.

    Args:
        model: a module that contains structdrop layers, or a single layer.
        total_steps: the step at which the rates reach their targets. With a cool-down, it is the total number
            of training steps.
        start_step: the rates stay at 0 until this step, and increase from there.
        include (class, str or list): other modules to schedule. See `Schedule`.
        cooldown: the length of the cool-down, as a fraction of `total_steps`. After it, the rates stay at 0.
            With `None`, a model gets a cool-down only if it has both a `ProbDropBlock` and a BatchNorm that
            is not frozen. That cool-down lasts a tenth of the steps, or longer if BatchNorm needs it, but at
            most a third. After it, the rates return to their targets.

    Examples:
        >>> layer = sd.DropBlock(p=0.2)
        >>> schedule = sd.LinearSchedule(layer, total_steps=4)
        >>> schedule.step()
        >>> layer.p
        0.05
    """

    _has_warned = False

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | float,
        *,
        start_step: int | float = 0,
        include: Classes = (),
        cooldown: float | None = None,
    ) -> None:
        self._start, self._total, self._cooldown = check_ramp(start_step, total_steps, cooldown)
        if self._cooldown is not None:
            self._cooldown_steps = steps_of_cooldown(self._total, self._cooldown)
        elif _shifts_batch_norm(check_model(model)):
            wanted = max(round(self._total / 10), batches_to_settle(_slowest_momentum(model)))
            self._cooldown_steps = int(min(wanted, self._total // 3, self._total - self._start - 1))
        else:
            self._cooldown_steps = 0
        if self._cooldown_steps:
            _warn_if_too_short(check_model(model), self._cooldown, self._cooldown_steps)
        self._take_over(model, include)

    def step(self, step: int | None = None) -> None:
        """Advance by one step, or jump to `step`, which is the number of optimizer steps taken so far."""
        super().step(step)
        self._warn_if_off_until(self._step)

    def _warn_if_off_until(self, step: float) -> None:
        """Warn once if the run goes on to a step that is long after a cool-down, whose rates stay at 0."""
        is_late = step > self._total + max(self._cooldown_steps, self._total / 10)
        if is_late and self._cooldown and any(self._targets) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the cool-down ends at total_steps={self._total} and p then stays 0, but the run goes on to "
                f"step {step}; pass the run's whole length as total_steps",
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the step, each layer's target in the order of `model.modules()`, and the settings."""
        return super().state_dict() | {
            "start_step": self._start,
            "total_steps": self._total,
            "cooldown": self._cooldown,
            "cooldown_steps": self._cooldown_steps,
        }

    def _load(self, state: State, step: int, targets: list[float]) -> None:
        start, total, cooldown = check_ramp(state["start_step"], state["total_steps"], state["cooldown"])
        steps = check_steps("cooldown_steps", state["cooldown_steps"])
        if total - steps <= start:
            raise ValueError(f"the state's cooldown_steps={steps} leave no ramp; pass it as it was saved")
        self._start, self._total, self._cooldown, self._cooldown_steps = start, total, cooldown, steps
        self._move_to(step, targets)

    def _share_at(self, step: int) -> float:
        ramp_end = self._total - self._cooldown_steps
        if step < ramp_end:
            return max(step - self._start, 0) / (ramp_end - self._start)
        return 0.0 if step < self._total or self._cooldown else 1.0

    def _misses_cooldown(self) -> bool:
        """Whether there is a cool-down, and the present step is not in it."""
        before = self._step < self._total - self._cooldown_steps
        return bool(self._cooldown_steps) and (before or self._share_at(self._step) > 0)


def _shifts_batch_norm(model: nn.Module) -> bool:
    """ProbDropBlock's outputs are smaller in training than in eval mode, and BatchNorm learns their size."""
    drops = any(isinstance(layer, ProbDropBlock) and users_rate(layer) for layer in model.modules())
    return drops and bool(learning_norms(model))


def _slowest_momentum(model: nn.Module) -> float | None:
    return max((norm.momentum for norm in learning_norms(model)), key=batches_to_settle, default=1.0)


def _warn_if_too_short(model: nn.Module, cooldown: float | None, steps: int) -> None:
    slowest = _slowest_momentum(model)
    needed = batches_to_settle(slowest)
    if needed == math.inf:
        warnings.warn(
            "a cool-down cannot correct a BatchNorm with momentum=None, which averages over all batches; "
            "give it a momentum, or call recalibrate after training",
            stacklevel=3,
        )
    elif steps < needed:
        warnings.warn(
            f"cooldown={cooldown} lasts {steps} steps, but a BatchNorm with momentum={slowest} needs "
            f"{needed} batches to settle; pass a larger cooldown, or call recalibrate "
            "after training",
            stacklevel=3,
        )


def check_ramp(
    start_step: float, total_steps: float, cooldown: float | None
) -> tuple[int, int, float | None]:
    start, total = check_steps("start_step", start_step), check_steps("total_steps", total_steps)
    if total <= start:
        raise ValueError(f"total_steps={total_steps!r} leaves no ramp; make it more than start_step={start}")
    cooldown = check_cooldown(cooldown)
    if cooldown and total - steps_of_cooldown(total, cooldown) <= start:
        raise ValueError(
            f"cooldown={cooldown!r} of total_steps={total} leaves no ramp after start_step={start}; "
            "make it smaller"
        )
    return start, total, cooldown


def check_cooldown(cooldown: float | None) -> float | None:
    if cooldown is None:
        return None
    if isinstance(cooldown, bool) or not isinstance(cooldown, Real):
        raise TypeError(f"cooldown={cooldown!r} is not a number; pass a fraction of the steps, such as 0.1")
    if not 0 <= cooldown < 1:
        raise ValueError(f"cooldown={cooldown!r} is out of range; pass a fraction of the steps in [0, 1)")
    return float(cooldown)


def steps_of_cooldown(total_steps: int, cooldown: float) -> int:
    """The nearest whole number, but at least one step of any cool-down."""
    return max(round(cooldown * total_steps), 1) if cooldown else 0

"""Ramps the rates of a whole model."""

import math
import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import nn

from .._core.checks import check_model, check_p
from .._layers.modules import Layer
from .._layers.rates import move_rate, users_rate
from .batch_norm import batches_to_settle, learning_norms

_FORMAT = 2  # format 1 had no cool-down

Classes = type[nn.Module] | Iterable[type[nn.Module]]


class LinearSchedule:
    """Raises each layer's `p` from 0 to the value that you gave it, and then holds it or turns it off.

    Call `step()` once after each optimizer step. With the defaults, `p` is `k / total_steps` of its target
    after `k` calls. A rate that an earlier schedule left behind is never taken for a target.

    Args:
        model: a module that holds the layers, or is one.
        total_steps: the step at which the rates reach their targets. With a cool-down, the run's length.
        start_step: the step up to which the rates stay at 0. The ramp runs from there to `total_steps`.
        include: classes of layer to drive besides structdrop's, such as `nn.Dropout`, `nn.Dropout2d`,
            torchvision's `StochasticDepth` or timm's `DropPath`. Each keeps its rate in `p` or `drop_prob`.
        cooldown: the last share of `total_steps`, in which BatchNorm learns the statistics of eval mode.
            The ramp ends where it begins, and from there on every rate is 0. It warns if that is too short
            for the model's BatchNorm, which needs about `3 / momentum` batches.

    Example:
        >>> layer = sd.DropBlock(p=0.2)
        >>> schedule = sd.LinearSchedule(layer, total_steps=4)
        >>> schedule.step()
        >>> layer.p
        0.05
        >>> schedule = sd.LinearSchedule(layer, total_steps=1000, cooldown=0.1)  # off for the last 100
    """

    _cooldown = 0.0  # of a schedule that was pickled without one

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | float,
        *,
        start_step: int | float = 0,
        include: Classes = (),
        cooldown: float = 0.0,
    ) -> None:
        self._start, self._total, self._cooldown = check_ramp(start_step, total_steps, cooldown)
        self._layers = _find_layers(check_model(model), check_classes(include))
        self._targets = [users_rate(layer) for layer in self._layers]
        if cooldown:
            _warn_if_too_short(model, cooldown, cooldown_steps(self._total, cooldown))
        self._move_to(0)
        # A compiled graph that is captured can follow only a p that is on the GPU before it is compiled.
        for device in {weight.device for weight in model.parameters()}:
            for layer in self._layers:
                if isinstance(layer, Layer):
                    layer._keep_p_on(device)

    def step(self) -> None:
        """Move every rate one step along the ramp."""
        self._move_to(self._step + 1)

    def state_dict(self) -> dict[str, Any]:
        """The ramp, the place on it, and each layer's target in the order of `model.modules()`."""
        return {
            "format": _FORMAT,
            "step": self._step,
            "start_step": self._start,
            "total_steps": self._total,
            "cooldown": self._cooldown,
            "targets": list(self._targets),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved ramp, targets included, and set the rates to where it stood."""
        if "format" in state and state["format"] == 1:
            state = {"cooldown": 0.0, **state, "format": _FORMAT}
        if missing := [name for name in self.state_dict() if name not in state]:
            raise ValueError(f"the state lacks {missing}; pass what LinearSchedule.state_dict() returned")
        if state["format"] != _FORMAT:
            raise ValueError(f"the state has format {state['format']!r}; upgrade structdrop to read it")
        if len(state["targets"]) != len(self._layers):
            raise ValueError(
                f"the state is for {len(state['targets'])} layers, but the model has {len(self._layers)}; "
                "build the model, and pass include, as when it was saved"
            )
        step = check_steps("step", state["step"])
        targets = [check_p(target) for target in state["targets"]]
        ramp = check_ramp(state["start_step"], state["total_steps"], state["cooldown"])
        self._start, self._total, self._cooldown = ramp
        self._targets = targets
        self._move_to(step)

    def _move_to(self, step: int) -> None:
        self._step = step
        share = min(max((step - self._start) / (self._ramp_end() - self._start), 0), 1)
        if self._cooldown and step >= self._ramp_end():
            share = 0
        for layer, target in zip(self._layers, self._targets, strict=True):
            move_rate(layer, target * share, users=target)

    def _ramp_end(self) -> int:
        return self._total - cooldown_steps(self._total, self._cooldown)

    def _awaits_cooldown(self) -> bool:
        return bool(self._cooldown) and self._step < self._ramp_end()


def _warn_if_too_short(model: nn.Module, cooldown: float, steps: int) -> None:
    momenta = {norm.momentum for norm in learning_norms(model)}
    slowest = max(momenta, key=batches_to_settle, default=1.0)
    needed = batches_to_settle(slowest)
    if needed == math.inf:
        warnings.warn(
            "a cool-down cannot settle a BatchNorm with momentum=None, which never forgets a batch; "
            "give it a momentum, or call recalibrate after training",
            stacklevel=3,
        )
    elif steps < needed:
        warnings.warn(
            f"cooldown={cooldown} lasts {steps} steps, but a BatchNorm with momentum={slowest} needs "
            f"{needed} batches to settle; make it longer, or call recalibrate after training",
            stacklevel=3,
        )


def _find_layers(model: nn.Module, include: tuple[type[nn.Module], ...]) -> list[nn.Module]:
    layers = [module for module in model.modules() if isinstance(module, (Layer, *include))]
    for kind in include:
        if not any(isinstance(layer, kind) for layer in layers):
            raise ValueError(f"{type(model).__name__} has no {kind.__name__}; take it out of include")
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no structdrop layer to schedule; add one first, "
            "or name the classes to drive, as in include=[nn.Dropout]"
        )
    return layers


def check_classes(include: Classes) -> tuple[type[nn.Module], ...]:
    classes = tuple(include) if isinstance(include, Iterable) else (include,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in classes):
        raise TypeError(f"include={include!r} is not classes of module; pass, say, include=[nn.Dropout]")
    return classes


def check_ramp(start_step: float, total_steps: float, cooldown: float) -> tuple[int, int, float]:
    start, total = check_steps("start_step", start_step), check_steps("total_steps", total_steps)
    if total <= start:
        raise ValueError(f"total_steps={total_steps!r} leaves no ramp; make it more than start_step={start}")
    cooldown = check_cooldown(cooldown)
    if total - cooldown_steps(total, cooldown) <= start:
        raise ValueError(
            f"cooldown={cooldown!r} of total_steps={total} leaves no ramp after start_step={start}; "
            "make it smaller"
        )
    return start, total, cooldown


def check_cooldown(cooldown: float) -> float:
    if isinstance(cooldown, bool) or not isinstance(cooldown, Real):
        raise TypeError(f"cooldown={cooldown!r} is not a number; pass a share of the steps, such as 0.1")
    if not 0 <= cooldown < 1:
        raise ValueError(f"cooldown={cooldown!r} is not a share of the steps; pass 0 or more, and under 1")
    return float(cooldown)


def cooldown_steps(total_steps: int, cooldown: float) -> int:
    """The nearest whole number, but at least one step of any cool-down."""
    return max(round(cooldown * total_steps), 1) if cooldown else 0


def check_steps(name: str, value: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; pass a count of steps")
    if value < 0 or not float(value).is_integer():
        raise ValueError(f"{name}={value!r} is not a count of steps; pass a whole number, 0 or more")
    return int(value)

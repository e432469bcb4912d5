"""Ramps the rates of a whole model."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import nn

from ._modules import Layer
from ._spec import check_p

_FORMAT = 1


class LinearSchedule:
    """Raises each layer's `p` from 0 to the value that it has now, and then holds it.

    Call `step()` once after each optimizer step. After `k` calls, `p` is `k / total_steps` of its target.

    Args:
        model: a module that holds structdrop layers, or is one.
        total_steps: the step at which the rates reach their targets.
        start_step: the step up to which the rates stay at 0. The ramp runs from there to `total_steps`.
    """

    def __init__(self, model: nn.Module, total_steps: int | float, *, start_step: int | float = 0) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; pass the nn.Module that holds the layers")
        self._start, self._total = _check_ramp(start_step, total_steps)
        self._layers = [module for module in model.modules() if isinstance(module, Layer)]
        if not self._layers:
            raise ValueError(f"{type(model).__name__} has no structdrop layer to schedule; add one first")
        self._targets = [layer.p for layer in self._layers]
        self._move_to(0)

    def step(self) -> None:
        self._move_to(self._step + 1)

    def state_dict(self) -> dict[str, Any]:
        """The ramp, the place on it, and each layer's target in the order of `model.modules()`."""
        return {
            "format": _FORMAT,
            "step": self._step,
            "start_step": self._start,
            "total_steps": self._total,
            "targets": list(self._targets),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a saved ramp, targets included, and set the rates to where it stood."""
        if missing := [name for name in self.state_dict() if name not in state]:
            raise ValueError(f"the state lacks {missing}; pass what LinearSchedule.state_dict() returned")
        if state["format"] != _FORMAT:
            raise ValueError(f"the state has format {state['format']!r}; upgrade structdrop to read it")
        if len(state["targets"]) != len(self._layers):
            raise ValueError(
                f"the state is for {len(state['targets'])} layers, but the model has {len(self._layers)}; "
                "build the model as it was when saved"
            )
        step = _check_steps("step", state["step"])
        targets = [check_p(target) for target in state["targets"]]
        self._start, self._total = _check_ramp(state["start_step"], state["total_steps"])
        self._targets = targets
        self._move_to(step)

    def _move_to(self, step: int) -> None:
        self._step = step
        progress = min(max((step - self._start) / (self._total - self._start), 0), 1)
        for layer, target in zip(self._layers, self._targets, strict=True):
            if layer.p != target * progress:
                layer.p = target * progress


def _check_ramp(start_step: float, total_steps: float) -> tuple[int, int]:
    start, total = _check_steps("start_step", start_step), _check_steps("total_steps", total_steps)
    if total <= start:
        raise ValueError(f"total_steps={total_steps!r} leaves no ramp; make it more than start_step={start}")
    return start, total


def _check_steps(name: str, value: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; pass a count of steps")
    if value < 0 or not float(value).is_integer():
        raise ValueError(f"{name}={value!r} is not a count of steps; pass a whole number, 0 or more")
    return int(value)

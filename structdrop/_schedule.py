"""Ramps the rates of a whole model."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import nn

from ._checks import check_model, check_p
from ._modules import Layer

_FORMAT = 1

Classes = type[nn.Module] | Iterable[type[nn.Module]]


class LinearSchedule:
    """Raises each layer's `p` from 0 to the value that it has now, and then holds it.

    Call `step()` once after each optimizer step. After `k` calls, `p` is `k / total_steps` of its target.

    Args:
        model: a module that holds the layers, or is one.
        total_steps: the step at which the rates reach their targets.
        start_step: the step up to which the rates stay at 0. The ramp runs from there to `total_steps`.
        include: classes of layer to drive besides structdrop's, such as `nn.Dropout`, `nn.Dropout2d`,
            torchvision's `StochasticDepth` or timm's `DropPath`. Each keeps its rate in `p` or `drop_prob`.

    Example:
        >>> layer = sd.DropBlock(p=0.2)
        >>> schedule = sd.LinearSchedule(layer, total_steps=4)
        >>> schedule.step()
        >>> layer.p
        0.05
    """

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | float,
        *,
        start_step: int | float = 0,
        include: Classes = (),
    ) -> None:
        self._start, self._total = check_ramp(start_step, total_steps)
        self._layers = _find_layers(check_model(model), check_classes(include))
        self._targets = [check_p(getattr(layer, rate_name(layer))) for layer in self._layers]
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
                "build the model, and pass include, as when it was saved"
            )
        step = check_steps("step", state["step"])
        targets = [check_p(target) for target in state["targets"]]
        self._start, self._total = check_ramp(state["start_step"], state["total_steps"])
        self._targets = targets
        self._move_to(step)

    def _move_to(self, step: int) -> None:
        self._step = step
        progress = min(max((step - self._start) / (self._total - self._start), 0), 1)
        for layer, target in zip(self._layers, self._targets, strict=True):
            name = rate_name(layer)
            if getattr(layer, name) != target * progress:
                setattr(layer, name, target * progress)


def rate_name(layer: nn.Module) -> str:
    """The attribute that holds a layer's rate."""
    for name in ("p", "drop_prob"):
        if isinstance(getattr(layer, name, None), Real):
            return name
    raise TypeError(
        f"{type(layer).__name__} has no number called p or drop_prob to schedule; use a layer that has one"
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


def check_ramp(start_step: float, total_steps: float) -> tuple[int, int]:
    start, total = check_steps("start_step", start_step), check_steps("total_steps", total_steps)
    if total <= start:
        raise ValueError(f"total_steps={total_steps!r} leaves no ramp; make it more than start_step={start}")
    return start, total


def check_steps(name: str, value: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; pass a count of steps")
    if value < 0 or not float(value).is_integer():
        raise ValueError(f"{name}={value!r} is not a count of steps; pass a whole number, 0 or more")
    return int(value)

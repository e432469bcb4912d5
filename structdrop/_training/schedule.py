"""Moves the rates of a whole model from step to step, in any shape."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, SupportsFloat
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .._core.checks import check_model, check_p
from .._core.names import fits, is_a
from .._core.optimizer_steps import check_first_steps
from .._layers.modules import Dropout, Layer
from .._layers.rates import UNUSED, is_replaced, move_rate, rate_name, users_rate

Selector = type[nn.Module] | str
Classes = Selector | Iterable[Selector]
Share = Callable[[int], float]
State = Mapping[str, Any]

_FORMAT = 3

# For each earlier format of the state, a function that turns it into the next. `_stored` fills this in.
UPGRADES: dict[int, Callable[[State], State]] = {}

# A schedule counts as forgotten at this step of an optimizer. A GAN may take several before its first.
_PATIENCE = 10

# The layers of schedules that have not been stepped yet, with the rates at which those left them.
_unstepped: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


class Schedule:
    """Sets each layer's `p` to its target rate multiplied by a function of the step, much like `LambdaLR`.

    A layer's target is the `p` that you set on it, even if an earlier schedule has since changed its current
    `p`. The schedule starts at step 0. Call `step()` once after each optimizer step.

    Args:
        model: a module that contains structdrop layers, or a single layer.
        share (callable): a function that takes the step and returns the multiplier, from 0 to 1.
        include (class, str or list): other modules to schedule in addition to structdrop's layers, such as
            `nn.Dropout`, `nn.Dropout2d`, torchvision's `StochasticDepth` or timm's `DropPath`. Each must
            store its rate in an attribute named `p` or `drop_prob`. Pass classes, class names or name
            patterns, as for `after` in `attach`.

    Examples:
        >>> layer = sd.DropBlock(p=0.2)
        >>> schedule = sd.Schedule(layer, lambda step: max(1 - step / 4, 0))  # a decay
        >>> schedule.step(3)
        >>> layer.p
        0.05
    """

    _replaced: Sequence[nn.Module] = ()

    def __init__(self, model: nn.Module, share: Share, *, include: Classes = ()) -> None:
        self._share = check_share(share)
        self._take_over(model, include)

    def step(self, step: int | None = None) -> None:
        """Advance by one step, or jump to `step`, which is the number of optimizer steps taken so far."""
        self._move_to(self._step + 1 if step is None else check_steps("step", step), self._targets)
        for layer in self._layers if _unstepped else ():
            _unstepped.pop(layer, None)

    def state_dict(self) -> dict[str, Any]:
        """Return the step, and each layer's target in the order of `model.modules()`.

        The `share` function is not saved.
        """
        return {"format": _FORMAT, "step": self._step, "targets": list(self._targets)}

    def load_state_dict(self, state: State) -> None:
        """Restore the step and the targets from `state_dict()`, and set the layers' rates for that step."""
        state, kind = _upgraded(state), type(self).__name__
        if missing := [name for name in self.state_dict() if name not in state]:
            raise ValueError(f"the state lacks {missing}; pass what {kind}.state_dict() returned")
        if unknown := [name for name in state if name not in self.state_dict()]:
            raise ValueError(
                f"the state has {unknown}, which a {kind} has no use for; load it into the class that "
                "saved it, or restore only its step with schedule.step(state['step'])"
            )
        self._load(state, check_steps("step", state["step"]), self._fitted(state["targets"]))
        self._expect_a_step()

    def _load(self, state: State, step: int, targets: list[float]) -> None:
        self._move_to(step, targets)

    def _share_at(self, step: int) -> float:
        share = self._share(step)
        if not isinstance(share, SupportsFloat):
            raise TypeError(f"share({step}) returned {share!r}; return a number from 0 to 1")
        if not 0 <= float(share) <= 1:
            raise ValueError(
                f"share({step}) returned {share!r}, which is out of range; return a number from 0 to 1, "
                "as in min(step / 1000, 1)"
            )
        return float(share)

    def _take_over(self, model: nn.Module, include: Classes) -> None:
        self._layers = _find_layers(check_model(model), check_classes(include))
        if not all(isinstance(each, (Layer, nn.ModuleList, nn.ModuleDict)) for each in model.modules()):
            for layer in self._layers:  # it is part of a model after all
                UNUSED.pop(layer, None)
        self._replaced = [layer for layer in self._layers if is_replaced(layer)]
        self._move_to(0, [users_rate(layer) for layer in self._layers])
        self._expect_a_step()
        check_first_steps(model, _warn_if_unstepped, _PATIENCE)
        # A compiled graph that is captured can follow only a p that is on the GPU before it is compiled.
        for device in {weight.device for weight in model.parameters()}:
            for layer in self._layers:
                if isinstance(layer, Layer):
                    layer._keep_p_on(device)

    def _expect_a_step(self) -> None:
        for layer, target in zip(self._layers, self._targets, strict=True):
            if target:
                _unstepped[layer] = getattr(layer, rate_name(layer))

    def _move_to(self, step: int, targets: list[float]) -> None:
        if why := next(filter(None, map(UNUSED.get, self._layers)), None):
            raise RuntimeError(f"this schedule controls {why}")
        share = self._share_at(step)  # first, so that an error in it changes nothing
        self._step, self._targets = step, targets
        for layer, target in zip(self._layers, targets, strict=True):
            # Dropout that `attach` has replaced stays off, and gets its own rate back from `detach`.
            if not (is_replaced(layer) or layer in self._replaced):
                move_rate(layer, target * share, users=target)

    def _fitted(self, saved: Sequence[float]) -> list[float]:
        """A target for each layer. One rate for all also fits a model that has gained sites."""
        targets = [check_p(target) for target in saved]
        if len(targets) == len(self._layers):
            return targets
        if len(targets) < len(self._layers) and len(set(targets)) == len(set(self._targets)) == 1:
            return targets[:1] * len(self._layers)
        raise ValueError(
            f"the state is for {len(targets)} layers, but the model has {len(self._layers)}; build the "
            "same model, and pass the same include, as when the state was saved. If that was a transformer "
            'with one site after each block, attach with where="block"'
        )

    def _take_targets(self, state: State) -> None:
        self._move_to(self._step, self._fitted(_upgraded(state)["targets"]))

    def _largest_rate(self) -> float:
        return max(self._targets) * self._share_at(self._step)


def _upgraded(state: State) -> State:
    if not isinstance(state, Mapping):
        raise TypeError(f"state is a {type(state).__name__}; pass what state_dict() returned")
    while state.get("format") in UPGRADES:
        state = UPGRADES[state["format"]](state)
    if state.get("format", _FORMAT) != _FORMAT:
        raise ValueError(f"the state has format {state['format']!r}; upgrade structdrop to read it")
    return state


def _warn_if_unstepped(model: nn.Module, held: set[Tensor], step: int) -> bool:
    waiting = [each for each in model.modules() if each in _unstepped]
    rates = [_unstepped[each] for each in waiting if getattr(each, rate_name(each)) == _unstepped[each]]
    weights = set(model.parameters())
    if rates and (step < _PATIENCE or (weights and held.isdisjoint(weights))):
        return False
    if rates:
        warnings.warn(
            f"the optimizer is at step {step}, but the schedule has never been stepped, so p stays at "
            f"{max(rates):g}; call schedule.step() after each optimizer step",
            stacklevel=1,
        )
    return True


def _included(model: nn.Module, selector: Selector) -> list[nn.Module]:
    if isinstance(selector, str):
        pattern, modules = selector.split("."), model.named_modules()
        if named := [each for name, each in modules if name and fits(name.split("."), pattern)]:
            return named

    def selects(module: nn.Module) -> bool:
        return is_a(module, selector) if isinstance(selector, str) else isinstance(module, selector)

    found = list(filter(selects, model.modules()))
    if selects(nn.Dropout()):
        # Every layer is an nn.Dropout, but only `Dropout` can be the model's own, as after `accelerate`.
        found = [each for each in found if not isinstance(each, Layer) or isinstance(each, Dropout)]
    if not found:
        name = repr(selector) if isinstance(selector, str) else selector.__name__
        raise ValueError(f"{type(model).__name__} has no {name}; take it out of include")
    return found


def _find_layers(model: nn.Module, include: tuple[Selector, ...]) -> list[nn.Module]:
    included = {module for selector in include for module in _included(model, selector)}
    layers = [module for module in model.modules() if isinstance(module, Layer) or module in included]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no structdrop layer to schedule; add one first, with p=0 for a "
            "baseline, or name the classes to schedule, as in include=[nn.Dropout]"
        )
    return layers


def check_share(share: Share) -> Share:
    if not callable(share):
        raise TypeError(
            f"share={share!r} is not callable; pass a function, such as lambda step: min(step / 1000, 1)"
        )
    return share


def check_classes(include: Classes) -> tuple[Selector, ...]:
    several = isinstance(include, Iterable) and not isinstance(include, str)
    given: tuple[Any, ...] = tuple(include) if several else (include,)  # type: ignore[arg-type]
    if not all(
        isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module)) for each in given
    ):
        raise TypeError(f"include={include!r} must contain module classes or names, such as [nn.Dropout]")
    return given


def check_steps(name: str, value: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number; pass a count of steps")
    if value < 0 or not float(value).is_integer():
        raise ValueError(f"{name}={value!r} is not a count of steps; pass a whole number, 0 or more")
    return int(value)

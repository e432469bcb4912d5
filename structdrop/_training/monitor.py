"""Measures what each layer of a model drops."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._attach import attached_sites
from .._core.checks import check_model
from .._core.layouts import SIGNALS, AttentionMap, Tokens
from .._core.spec import is_visible, wide_dtype
from .._core.torch_internals import remove_forward_hooks, whole
from .._layers.fusion import Observer
from .._layers.modules import Layer
from .._layers.rates import users_rate
from .batch_norm import learning_norms

# In a model whose BatchNorm learns, the table marks a shift that is further than this from 1.
_SHIFT_TOLERANCE = 0.03
# How many of a model's layers the trainers' callbacks measure.
_SAMPLED_LAYERS = 8
_HOW_TO_FIX = (
    "* Its output magnitude differs in eval mode, so a BatchNorm after it learns the wrong statistics.\n"
    "  End training with a cool-down (LinearSchedule adds one for ProbDropBlock), or call recalibrate."
)
_ONLY_ZEROS = (
    "Some layers saw only zeros, as on a branch whose last weights start at zero. ProbDropBlock drops\n"
    "nothing from those, so monitor again after a step of training."
)


class Effect(NamedTuple):
    """What one layer did, over all its calls in training mode.

    Padding that the layer is told of counts in none of these, nor do keys that are hidden from a query.
    """

    dropped: float  # the share of the elements
    mass_dropped: float  # the share of the input's L1 norm
    shift: float  # the output's L1 norm over the input's


class Report(Mapping[str, Effect]):
    """The `Effect` of each layer that has run in training mode, by name. It prints as a table.

    An attached layer is also found by the name of its site.
    """

    def __init__(self, meters: dict[str, "_Meter"], sites: dict[str, str], has_batch_norm: bool) -> None:
        self._meters = meters
        self._sites = sites
        self._has_batch_norm = has_batch_norm

    def __getitem__(self, name: str) -> Effect:
        name = name if name in self._meters else self._sites.get(name, name)
        if name in self._meters and not self._meters[name].sums:
            raise KeyError(f"{name!r} has not run in training mode; call model.train(), and then the model")
        return self._meters[name].effect()

    def __iter__(self) -> Iterator[str]:
        return (name for name, meter in self._meters.items() if meter.sums)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        rows = [("layer", f"{'p':>10}{'dropped':>9}{'mass dropped':>14}{'shift':>8}")]
        effects, any_marked = dict(self), False
        for name, meter in self._meters.items():
            figures = "  did not run in training mode"
            if effect := effects.get(name):
                marked = self._has_batch_norm and abs(effect.shift - 1) > _SHIFT_TOLERANCE
                figures = "{:>10.3g}{:>9.1%}{:>14.1%}{:>8.3f}".format(meter.p, *effect) + " *" * marked
                any_marked |= marked
            rows.append((name or "(the model)", figures))
        width = max(len(name) for name, _ in rows)
        lines = [name.ljust(width) + figures for name, figures in rows]
        return "\n".join(lines + self._notes() + [_HOW_TO_FIX] * any_marked)

    def _notes(self) -> list[str]:
        """Why the layers dropped little or nothing, if their rates or inputs are the cause."""
        meters = [self._meters[name] for name in self]
        if held := [meter for meter in meters if meter.p < meter.target]:
            percent = 100 * held[0].p / held[0].target
            return [
                f"A schedule holds p at {percent:.3g}% of its target, so less is dropped than at your rates.",
                "To measure your rates, monitor before creating the schedule, or call schedule.step(n).",
            ]
        if meters and not any(meter.p for meter in meters):
            return ["Every layer has p=0, so nothing is dropped."]
        if any(meter.saw_only_zeros() for meter in meters):
            return [_ONLY_ZEROS]
        return []

    def as_dict(self) -> dict[str, float]:
        """Return a flat dict for loggers, with keys such as `"dropped/layer1.0.structdrop"`."""
        return {
            f"{field}/{name}" if name else field: value
            for name, effect in self.items()
            for field, value in effect._asdict().items()
        }


@contextmanager
def monitor(model: nn.Module) -> Iterator[Report]:
    """Context manager that measures how much each structdrop layer in `model` drops.

    Each layer is measured over all of its calls in training mode. Masked-out attention keys are not counted.
    Padding is not counted either if the layer receives an `attention_mask`, but `attach` passes one only to
    the layers that need it.

    Masks, outputs and gradients are unchanged, and no hooks remain on the model afterwards. Inside the
    context, each layer runs twice and compiled code runs in eager mode, so monitor a few steps rather than a
    whole run. To find out how the layers affect the loss, use `probe`.

    Args:
        model: a module that contains structdrop layers, or a single layer.

    Yields:
        (Report): A mapping from each layer's name to a named tuple with these fields:

        - `dropped`: the fraction of elements that were zeroed.
        - `mass_dropped`: the fraction of the input's L1 norm that those elements held.
        - `shift`: the L1 norm of the output divided by that of the input. In evaluation mode it would be 1.

        You can also index it by the site names that `attach` returns. If a module has one site on its output
        and one in its attention, that name selects the one on its output. `report.as_dict()` returns a flat
        dict for loggers.

        The report prints as a table, which also shows each layer's `p` and says if a schedule has lowered it.
        If the model has a BatchNorm that is not frozen, the table marks each `shift` that differs from 1 by
        more than 0.03, and says how to fix it.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), sd.ProbDropBlock(0.1))
        >>> with sd.monitor(model) as report:
        ...     y = model(torch.randn(8, 3, 32, 32))
        >>> report["2"].mass_dropped > report["2"].dropped
        True
        >>> list(report.as_dict())
        ['dropped/2', 'mass_dropped/2', 'shift/2']
    """
    layers = {name: each for name, each in check_model(model).named_modules() if isinstance(each, Layer)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no structdrop layer to monitor; add one first")
    meters = {name: _Meter(layer) for name, layer in layers.items()}
    names = {layer: name for name, layer in layers.items()}
    # Of two sites with one name, that on the module's output comes first, and keeps the name.
    sites = {site: names[layer] for site, _, layer in reversed(list(attached_sites(model)))}
    with ExitStack() as stack:
        # A graph that is already compiled would ignore the hooks.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(meters[name], with_kwargs=True))
        yield Report(meters, sites, has_batch_norm=bool(learning_norms(model)))


class Sample:
    """Measures a few evenly spaced layers of a model until `finish`, which is far cheaper than `monitor`."""

    def __init__(self, model: nn.Module) -> None:
        # A user's own subclass may not be safe to run twice.
        layers = [each for each in model.modules() if isinstance(each, Layer)]
        layers = [each for each in layers if type(each).__module__.partition(".")[0] == "structdrop"]
        count = min(len(layers), _SAMPLED_LAYERS)
        self._layers = [layers[(2 * index + 1) * len(layers) // (2 * count)] for index in range(count)]
        self._meters = [_SamplingMeter(layer) for layer in self._layers]
        for layer, meter in zip(self._layers, self._meters, strict=True):
            layer.register_forward_pre_hook(meter, with_kwargs=True)

    def finish(self) -> float | None:
        """The mean of the layers' shares dropped, or None if none of them ran. It synchronises a GPU."""
        stop_sampling(self._layers)
        shares = [meter.effect().dropped for meter in self._meters if meter.sums]
        return fmean(shares) if shares else None


def stop_sampling(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        remove_forward_hooks(module, lambda hook: isinstance(hook, _SamplingMeter))


class _Meter(Observer):
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.p = self.target = 0.0  # in the layer's last call
        # On each device that the layer ran on, so that a call waits for none.
        self.sums: dict[torch.device, Tensor] = {}

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not layer.training:
            return
        options = {name: whole(each) for name, each in kwargs.items()}
        x, *rest = [whole(each) for each in args] or [options.pop("x" if "x" in options else "input")]
        # Within inference mode, torch 2.11's jvp would try to save the mask for backward.
        with torch.inference_mode(False), torch.no_grad():
            y, dropped = _rehearse(layer, x, rest, options)
            counted = _real_elements(layer, x, rest[0] if rest else options.get("attention_mask"), options)
            self.add(x, y, dropped & counted, counted)

    def add(self, x: Tensor, y: Tensor, dropped: Tensor, real: Tensor) -> None:
        self.p, self.target = self._layer.p, users_rate(self._layer)
        masses = x.abs().where(real, 0), x.abs().where(dropped, 0), y.abs().where(real, 0)
        sums = torch.stack([each.sum(dtype=wide_dtype(x.dtype)) for each in (real, dropped, *masses)])
        self.sums[x.device] = self.sums.get(x.device, 0) + sums

    def saw_only_zeros(self) -> bool:
        return not any(mass for _, _, mass, *_ in self.sums.values())

    def effect(self) -> Effect:
        sums = torch.stack([each.cpu() for each in self.sums.values()])
        count, dropped, mass, mass_dropped, mass_after = sums.sum(0).tolist()
        return Effect(
            dropped / max(count, 1), mass_dropped / mass if mass else 0.0, mass_after / mass if mass else 1.0
        )


class _SamplingMeter(_Meter):
    """Nobody asked for this measurement, so it skips any call that it might break."""

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and args and type(args[0]) is Tensor and not args[0].is_nested:
            super().__call__(layer, args, kwargs)


def _rehearse(layer: nn.Module, x: Tensor, args: list[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The output and the mask of the call that is about to be made.

    After a ReLU, a zero in the output need not have been dropped. A zero in the derivative has.
    """
    devices = [] if x.is_cpu else [x.device]
    with torch.random.fork_rng(devices, device_type=x.device.type):
        y, slope, *_ = torch.func.jvp(
            lambda x: layer.forward(x.clone(), *args, **kwargs), (x.detach().clone(),), (torch.ones_like(x),)
        )
    return y, slope == 0


def _real_elements(
    layer: nn.Module, x: Tensor, attention_mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    # A site may give the layout, for this call alone. Attention Dropout has none.
    layout = options.get("_layout") or getattr(layer, "layout", Tokens())
    real = x.new_ones((), dtype=torch.bool)
    if attention_mask is not None:
        real = (SIGNALS if layout == "NCL" else layout)._real_elements(attention_mask != 0)
    return real & is_visible(x) if isinstance(layout, AttentionMap) else real.expand_as(x)

"""Measures what a model's layers do to the user's loss, and which rate the model bears."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._core.checks import check_model, is_number
from .._core.torch_internals import BatchNorm
from .._layers.modules import Layer, is_our_layer
from .._layers.rates import move_rate, users_rate
from .monte_carlo import dropping
from .rate_search import MOST_DRAWS, largest_rate

Loss = Callable[[], Tensor | float]

_DRAWS = 4  # for a figure of the whole model
_HEAVY_DRAWS = 2  # to see whether the loss responds at all
_DRAWS_FOR_SITES = 32  # shared among the sites, each of which gets from 1 to `_DRAWS`

# A loss hardly responds if this rate at every site raises it by less than this share of itself.
_HEAVY_RATE, _SMALL_RISE = 0.5, 0.05
_NO_RESPONSE = (
    f"The loss hardly responds to the layers: p={_HEAVY_RATE} raises it by less than {_SMALL_RISE:.0%},\n"
    "as in an untrained model. So suggested_p says little; probe a loss that the model has been trained on."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `probe` measured. It prints as a table."""

    clean_loss: float  # with no layer dropping
    loss: float  # with every layer at its target rate
    sites: dict[str, float]  # the loss with each layer alone, by the layer's name, worst first
    suggested_p: float
    tolerance: float
    responds: bool  # false if the loss hardly depends on the layers

    def __repr__(self) -> str:
        alone = [(name or "(the model)", loss) for name, loss in self.sites.items()]
        rows = [("(no site)", self.clean_loss), ("(all sites)", self.loss), *alone]
        width = max(len(name) for name, _ in rows)
        lines = [f"{'dropping at':{width}}{'loss':>12}{'rise':>10}"]
        for name, loss in rows:
            lines.append(
                f"{name:{width}}{loss:>#12.4g}{(loss - self.clean_loss) / abs(self.clean_loss):>+10.1%}"
            )
        lines.append(
            f"suggested_p = {self.suggested_p:g}: about the largest p, the same at every site, "
            f"that raises the loss by {100 * self.tolerance:g}% at most."
        )
        return "\n".join(lines if self.responds else [*lines, _NO_RESPONSE])


def probe(model: nn.Module, loss: Loss, *, tolerance: float = 0.05) -> Report:
    """Measure what the layers do to your loss on one batch, and find the `p` that the model bears.

    The layers drop at their target rates, whatever a schedule has set. BatchNorm keeps its mode, and the rest
    of the model is in eval mode, so its own dropout is off. Afterwards, and after any error, the weights,
    gradients, BatchNorm's statistics, modes, rates and torch's generator are as before.

    Args:
        model: a module that holds the layers, or is one.
        loss: a function of no arguments that runs the model on one batch, always the same, and returns a
            finite scalar. It is called about 60 times, without gradients.
        tolerance: the share of itself by which the loss may rise.

    Returns:
        A report that prints as a table. It has `clean_loss`, with no layer dropping; `loss`, with all of
        them; `sites`, the loss with each layer alone, worst first; `suggested_p`, about the largest `p`, the
        same at every site, that stays within `tolerance`; and `responds`, which is false, with a warning, if
        the loss hardly depends on the layers.

    Example:
        >>> model, x = sd.Dropout(0.2), torch.ones(100_000)
        >>> report = sd.probe(model, lambda: model(x).square().mean(), tolerance=0.25)  # 1 / (1 - p)
        >>> report.clean_loss, round(report.suggested_p, 1)
        (1.0, 0.2)
    """
    layers = {name: each for name, each in check_model(model).named_modules() if is_our_layer(each)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no structdrop layer to probe; attach one first")
    if not callable(loss):
        raise TypeError(
            f"loss is a {type(loss).__name__}; pass a function, as in lambda: model(**batch).loss"
        )
    if not is_number(tolerance):
        raise TypeError(f"tolerance={tolerance!r} is not a number; pass a share of the loss, such as 0.05")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance={tolerance!r} is not above 0 and finite; pass, say, 0.05")

    targets = {name: users_rate(layer) for name, layer in layers.items()}
    draws_a_site = min(max(_DRAWS_FOR_SITES // len(layers), 1), _DRAWS)
    most_draws = _DRAWS + _HEAVY_DRAWS + draws_a_site * len(layers) + MOST_DRAWS
    progress = tqdm(desc="probe", total=most_draws, unit="draw", delay=2, leave=False)
    with progress, _borrowed(model, list(layers.values())):
        trial = _Trial(model, layers, loss, tolerance, progress.update)
        whole = trial.rises(targets, _DRAWS)
        sites = {name: trial.loss_after(trial.rises({name: p}, draws_a_site)) for name, p in targets.items()}
        heavy = [trial.rise_at(_HEAVY_RATE) for _ in range(_HEAVY_DRAWS)]
        known = dict.fromkeys(targets.values(), whole) if len(set(targets.values())) == 1 else {}
        suggested_p = largest_rate(trial.rise_at, tolerance, {_HEAVY_RATE: heavy} | known)

    responds = fmean(heavy) >= _SMALL_RISE
    if not responds:
        warnings.warn(_NO_RESPONSE.replace("\n", " "), stacklevel=2)
    worst_first = dict(sorted(sites.items(), key=lambda site: -site[1]))
    return Report(
        trial.clean_loss, trial.loss_after(whole), worst_first, suggested_p, float(tolerance), responds
    )


class _Trial:
    """Calls the user's loss with the layers at given rates. A rise is a share of the clean loss."""

    def __init__(
        self,
        model: nn.Module,
        layers: dict[str, Layer],
        loss: Loss,
        tolerance: float,
        count_draw: Callable[[], object],
    ) -> None:
        self._layers, self._loss, self._count_draw = layers, loss, count_draw
        self._forked_generators = partial(_forked_generators, _devices(model))
        with self._forked_generators():
            self.clean_loss = self._call({})
        if not math.isfinite(self.clean_loss) or self.clean_loss == 0:
            raise ValueError(
                f"loss() returned {self.clean_loss} with no layer dropping; tolerance is a share of that, "
                "so it must be finite, and not 0"
            )
        repeated = self._call({})
        if not math.isclose(repeated, self.clean_loss, rel_tol=max(tolerance / 5, 1e-3)):
            raise ValueError(
                f"loss() returned {self.clean_loss:.4g} and then {repeated:.4g}, with no layer dropping and "
                "the same random numbers from torch; make it run the same batch in every call"
            )
        # Such as a diffusion model's, which draws its own noise.
        self._is_random = not math.isclose(self._call({}), repeated, rel_tol=1e-6)

    def rises(self, rates: Mapping[str, float], draws: int) -> list[float]:
        """Some draws, with the named layers at these rates and the others off."""
        rises = [self._draw_rise(rates) for _ in range(draws)]
        if math.inf in rises:
            raise ValueError(
                f"loss() is not finite once the layers drop, at p up to {max(rates.values()):g}; give them a "
                "lower p, or run the model in a dtype with more range"
            )
        return rises

    def loss_after(self, rises: list[float]) -> float:
        return self.clean_loss + fmean(rises) * abs(self.clean_loss)

    def rise_at(self, p: float) -> float:
        """One draw, with every layer at `p`."""
        return self._draw_rise(dict.fromkeys(self._layers, p))

    def _draw_rise(self, rates: Mapping[str, float]) -> float:
        clean = self.clean_loss
        if self._is_random:
            with self._forked_generators():  # so that both calls get the same noise
                clean = self._call({})
        rise = (self._call(rates) - clean) / abs(self.clean_loss)
        self._count_draw()
        return rise if math.isfinite(rise) else math.inf

    def _call(self, rates: Mapping[str, float]) -> float:
        for name, layer in self._layers.items():
            move_rate(layer, rates.get(name, 0.0), users=users_rate(layer))
        loss = _as_scalar(self._loss())
        if not any(layer.training for layer in self._layers.values()):
            raise ValueError(
                "loss() put the layers in eval mode, where they drop nothing; take its eval() out"
            )
        return loss


def _as_scalar(loss: object) -> float:
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(f"loss() returned a tensor of shape {tuple(loss.shape)}; return a scalar, its mean")
    if not (isinstance(loss, Tensor) or is_number(loss)):
        raise TypeError(
            f"loss() returned a {type(loss).__name__}; return a scalar, such as an output's .loss"
        )
    return float(loss)  # type: ignore[arg-type]


@contextmanager
def _borrowed(model: nn.Module, layers: list[Layer]) -> Iterator[None]:
    """Within the block only the layers drop. Nothing that a call of the model changes outlasts it."""
    with ExitStack() as undo, torch.no_grad():
        undo.enter_context(_forked_generators(_devices(model)))
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # other modes would compile new graphs
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if not isinstance(module, BatchNorm):
                module.training = (
                    False  # not by `eval()`, which some modules override to change their weights
                )
            # Copies stand in for statistics, since writing old values back would spoil a pending backward.
            for name, buffer in list(module.named_buffers(recurse=False)):
                if id(buffer) in saved:
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())
        for layer in layers:
            undo.callback(move_rate, layer, layer.p, users=users_rate(layer))
        undo.enter_context(dropping(model, layers))
        yield


def _devices(model: nn.Module) -> set[torch.device]:
    """The accelerators whose generators the model may draw from."""
    homes = (layer._home for layer in model.modules() if isinstance(layer, Layer))
    devices = {*homes, *(tensor.device for tensor in chain(model.parameters(), model.buffers()))}
    return {device for device in devices if device.type not in ("cpu", "meta")}


@contextmanager
def _forked_generators(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield

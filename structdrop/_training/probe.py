"""Measures how much a model's layers raise the loss, and finds the largest rate within a tolerance."""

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
    """Measure how much the layers raise your loss on one batch, and suggest a value for `p`.

    The layers run at the rates that you set, even if a schedule has lowered them. BatchNorm keeps its current
    mode, so call `probe` in the mode that you train in. All other modules run in evaluation mode, which turns
    the model's own dropout off. If the model returns a loss only in training mode, as detection models do,
    call `model.train()` inside `loss`.

    When `probe` returns or raises, the weights, gradients, BatchNorm statistics, training modes, rates and
    PyTorch's random number generator state are as they were before.

    Args:
        model: a module that contains structdrop layers, or a single layer.
        loss (callable): a function with no arguments that runs the model on the same batch every time, and
            returns a finite scalar.
        tolerance: the acceptable relative increase in the loss. For example, 0.05 means 5%.

    Returns:
        (Report): A report that prints as a table, with these attributes:

        - `clean_loss`: the loss with all layers off.
        - `loss`: the loss with all layers on, averaged over 4 runs.
        - `sites`: a dict from each layer's name to the loss with only that layer on, highest loss first. Each
          value is averaged over 4 runs for up to 8 layers, and comes from a single run for more than 16, so
          small increases are noise.
        - `suggested_p`: approximately the largest `p`, used in every layer, that keeps the increase in the
          loss within `tolerance`. It is at most 0.9, and is 0 if even 0.00001 is too large.
        - `responds`: `False` if `p=0.5` raises the loss by less than 5%, as in an untrained model. `probe`
          then warns, because `suggested_p` is not meaningful.

    Note:
        `loss` is called up to 33 times plus the runs for `sites`, typically about 60 times in all, in eager
        mode and without gradients. A progress bar appears after 2 seconds. The number of calls depends on the
        losses, so call `probe` before you wrap the model for distributed training.

        If `loss` draws random numbers from PyTorch before it runs the model, as a diffusion loss does, each
        run is compared with a run that has the same random numbers and the layers off. This cancels the
        noise, and doubles the number of calls.

    Examples:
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
        raise TypeError(f"tolerance={tolerance!r} is not a number; pass a fraction of the loss, such as 0.05")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance={tolerance!r} must be positive and finite, such as 0.05")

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
                f"loss() returned {self.clean_loss} with no layer dropping; tolerance is relative to "
                "that loss, so it must be finite and not 0"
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
                "loss() put the layers in eval mode, where they drop nothing; remove the eval() call from it"
            )
        return loss


def _as_scalar(loss: object) -> float:
    if isinstance(loss, Tensor) and loss.numel() != 1:
        raise ValueError(
            f"loss() returned a tensor of shape {tuple(loss.shape)}; return a scalar, such as its mean"
        )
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

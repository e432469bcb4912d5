"""Estimates BatchNorm's statistics for the model as it is in eval mode."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_model
from .._core.spec import wide_dtype
from .._core.torch_internals import BatchNorm
from .batch_norm import learning_norms


def recalibrate(
    model: nn.Module, loader: Iterable[Any], *, forward: Callable[[Any], object] | None = None
) -> None:
    """Recompute the running statistics of BatchNorm layers over `loader`, with all dropout turned off.

    BatchNorm collects its statistics in training, when dropout is on, and uses them in evaluation, when it is
    off. Call this function to remove that mismatch from a model that was trained without a cool-down (see
    `LinearSchedule`).

    Each batch is weighted by its size. Training modes, rates and weights are not changed. If an error is
    raised, which includes the case of a statistic that is not finite, the statistics are not changed either.

    Args:
        model: a module that contains BatchNorm layers. Those that are frozen, or that do not run in
            evaluation mode, keep their statistics. A BatchNorm is frozen if its momentum is 0, if it is in
            evaluation mode while the model is in training mode, or if it is in evaluation mode and its
            weights do not require grad.
        loader: shuffled batches of training data. Each batch is a tensor, a tuple or list whose first item is
            the input, or a dict of keyword arguments. Tensors are moved to the model's device.
        forward: a function that runs the model on one batch, for batches of any other form. It receives each
            batch as the loader yields it, so it must move tensors to the device itself.

    Examples:
        >>> model = torch.nn.Sequential(sd.ProbDropBlock(0.3), torch.nn.BatchNorm2d(3))
        >>> sd.recalibrate(model, torch.ones(64, 3, 8, 8).split(16))
        >>> model[1].running_mean
        tensor([1., 1., 1.])
        >>> batches = [{"image": torch.randn(16, 3, 8, 8), "label": torch.zeros(16)}]
        >>> sd.recalibrate(model, batches, forward=lambda batch: model(batch["image"]))
    """
    norms = learning_norms(check_model(model))
    if not norms:
        raise ValueError(
            f"{type(model).__name__} has no BatchNorm with running statistics that are not frozen; "
            "skip recalibrate, or call model.train() first to include BatchNorm layers that are in eval mode"
        )
    if isinstance(loader, Tensor):
        raise TypeError("loader is one tensor; pass its batches, as in x.split(256)")
    if forward is not None and not callable(forward):
        raise TypeError(
            f"forward={forward!r} is not callable; "
            "pass a function, such as lambda batch: model(batch['image'])"
        )

    measured = _measure(model, norms, loader, forward or partial(_feed, model))
    estimates = [each for each in measured if each.freedom]
    if not estimates:
        raise ValueError(
            "no batch with more than one value per channel reached a BatchNorm; "
            "pass a loader that is neither empty nor exhausted"
        )
    if not all(each.is_finite() for each in estimates):
        raise ValueError("the batches give statistics that are not finite; look for NaN or overflow in them")
    for each in estimates:
        each.store()


class _Estimate:
    """Sums one BatchNorm's statistics over its calls, from hooks on it."""

    def __init__(self, norm: BatchNorm) -> None:
        self.norm = norm
        self.calls = 0
        self.count = 0  # of the values in one channel
        self.freedom = 0  # the same, less one for each call: the weight of a variance
        self.means: Any = 0
        self.variances: Any = 0

    def before_call(self, norm: BatchNorm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, *_ = *args, *kwargs.values()
        # Training mode refuses a single value, unless other ranks add theirs.
        norm.training = _values_in_a_channel(x) > 1 or isinstance(norm, nn.SyncBatchNorm)
        norm.momentum = 1.0  # so the call leaves its own batch's statistics

    def after_call(self, norm: BatchNorm, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> None:
        x, *_ = *args, *kwargs.values()
        if not (count := _values_in_a_channel(x)):
            return
        dtype = wide_dtype(norm.running_mean.dtype)
        mean = norm.running_mean if norm.training else x.flatten()
        self.calls += 1
        self.count += count
        self.means += count * mean.to(dtype)
        if norm.training:
            freedom = max(count - 1, 1)
            self.freedom += freedom
            self.variances += freedom * norm.running_var.to(dtype)

    def is_finite(self) -> bool:
        return bool(self.means.isfinite().all() and self.variances.isfinite().all())

    def store(self) -> None:
        self.norm.running_mean.copy_(self.means / self.count)
        self.norm.running_var.copy_(self.variances / self.freedom)
        self.norm.num_batches_tracked.fill_(self.calls)


def _values_in_a_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1] if x.dim() > 1 else 0  # BatchNorm itself refuses fewer axes


def _measure(
    model: nn.Module, norms: list[BatchNorm], loader: Iterable[Any], forward: Callable[[Any], object]
) -> list[_Estimate]:
    """Run every batch, and leave the model as it was."""
    estimates = [_Estimate(norm) for norm in norms]
    with ExitStack() as undo, torch.no_grad():
        undo.enter_context(
            torch.compiler.set_stance("force_eager")
        )  # a compiled graph would ignore the hooks
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False  # not by `eval()`, which some modules override to change their weights
        for norm, estimate in zip(norms, estimates, strict=True):
            undo.callback(setattr, norm, "momentum", norm.momentum)
            undo.callback(norm.load_state_dict, copy.deepcopy(norm.state_dict()))
            norm.reset_running_stats()  # or a NaN in them would outlast a momentum of 1
            undo.enter_context(norm.register_forward_pre_hook(estimate.before_call, with_kwargs=True))
            undo.enter_context(norm.register_forward_hook(estimate.after_call, with_kwargs=True))
        for batch in loader:
            forward(batch)
    return estimates


def _feed(model: nn.Module, batch: Any) -> None:
    def moved(value: Any) -> Any:
        return value.to(next(model.buffers()).device) if isinstance(value, Tensor) else value

    if isinstance(batch, list | tuple):
        batch = batch[0]
    if not isinstance(batch, Mapping):
        model(moved(batch))
        return
    try:
        inspect.signature(model.forward).bind(**batch)
    except TypeError as error:
        raise TypeError(
            f"{type(model).__name__} does not take the keys {list(batch)} as its arguments ({error}); "
            "pass a function that runs it, such as forward=lambda batch: model(batch['image'])"
        ) from None
    model(**{name: moved(value) for name, value in batch.items()})

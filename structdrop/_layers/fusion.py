"""Runs a layer as part of a fused operation, without calling it, where nothing could tell the difference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.layouts import LayoutOption
from .._core.torch_internals import hooks_of
from .._ops.add_relu import add_relu, plain_add_relu
from .._ops.blocks import Request
from .._ops.drop_add_relu import drop_add_relu
from .._ops.norm_add_relu import Norm, norm_add_relu, suits
from .modules import BlockLayer, Dropout, Layer


class Observer:
    """A forward pre-hook that only looks at a layer's input. Fused functions call it, and stay fused."""

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    def add(self, x: Tensor, y: Tensor, dropped: Tensor, real: Tensor) -> None:
        """Look at a part of a call whose whole input is never formed. All four have one shape."""
        raise NotImplementedError


def observers_if_fusable(layer: nn.Module) -> list[Observer] | None:
    """The layer's observers, or None if calling it would do anything that its `_request` does not say."""
    if type(layer).forward not in (BlockLayer.forward, Dropout.forward) or "forward" in vars(layer):
        return None
    hooks = hooks_of(layer)
    return hooks if all(isinstance(hook, Observer) for hook in hooks) else None


def layer_after_add_relu(
    layer: nn.Module,
    x: Tensor,
    residual: Tensor | None,
    layout: LayoutOption = None,
    norm: Norm | None = None,
) -> Tensor:
    """`layer(relu(x + residual))`, in the layer's own layout unless one is given. `norm` made `x`."""
    request = _observed_request(layer, x, layout, lambda: plain_add_relu(x, residual))
    if request is None:
        return layer(plain_add_relu(x, residual), **_options(layout))
    if norm is not None and residual is not None and suits(norm, x, residual, request):
        return norm_add_relu(norm, x, residual, request)
    return add_relu(x, residual, request)


def layer_before_add_relu(
    layer: nn.Module,
    x: Tensor,
    residual: Tensor | None,
    layout: LayoutOption = None,
    norm: Norm | None = None,
) -> Tensor:
    """`relu(layer(x) + residual)`, with the same arguments."""
    request = None if residual is None else _observed_request(layer, x, layout, lambda: x)
    if request is None or residual is None:
        x = x.clone() if getattr(layer, "inplace", False) else x
        return plain_add_relu(layer(x, **_options(layout)), residual)
    folds = norm is not None and suits(norm, x, residual, request, "add_relu")
    return drop_add_relu(x, residual, request, norm if folds else None)


def _observed_request(
    layer: nn.Module, like: Tensor, layout: LayoutOption, make_input: Callable[[], Tensor]
) -> Request | None:
    """What the layer asks for, once its observers have seen its input. None if it must be called."""
    observers = observers_if_fusable(layer)
    if observers is None or not isinstance(layer, Layer):
        return None
    for observer in observers:
        with torch.no_grad():
            observer(layer, (make_input(),), _options(layout))
    return layer._request(like, layout)


def _options(layout: LayoutOption) -> dict[str, Any]:
    return {} if layout is None else {"_layout": layout}

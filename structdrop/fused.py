"""A layer together with the steps around it, in fewer passes over memory than those steps take alone.

Each function takes a layer that stays a module of the model, so its mode, its schedule and `monitor` work as
ever. For one seed, each gives the mask, the values and the gradients of the plain steps.
"""

import torch
from torch import Tensor

from . import _checks, _modules
from ._ops import add_relu as _add_relu

__all__ = ["add_relu"]


def add_relu(layer: _modules.Layer, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`layer(relu(x + residual))`, the end of a residual block, in one pass.

    Backward is one pass too, and keeps one bit an element for the ReLU and the layer together. `attach` calls
    this by itself, in blocks that end so.

    Args:
        layer: a `ProbDropBlock`, `DropBlock`, `BatchDropBlock` or `Dropout`. Other structdrop layers, those
            on tokens, and those with hooks, which must see the ReLU's output, run the plain steps.
        x: `(N, C, *map)`, or whatever else the layer takes. It is never overwritten.
        residual: broadcasts with `x`, or is None for `layer(relu(x))`. If its dtype, shape or strides are
            not those of `x`, the sum is a pass of its own.

    Returns:
        A new tensor, with the shape, dtype and memory format of the sum.

    Example:
        >>> layer = sd.ProbDropBlock(0.1)
        >>> x, residual = torch.randn(2, 2, 8, 14, 14)
        >>> y = sd.fused.add_relu(layer, x, residual)
    """
    if not isinstance(layer, _modules.Layer):
        raise TypeError(f"layer is a {_checks.full_name(type(layer))}; pass a structdrop layer")
    _checks.check_tensor(x)
    if residual is not None:
        _checks.check_tensor(residual, "residual")
    observers = _modules.observers_if_fusable(layer)
    if observers is None:
        return layer(_add_relu.plain_add_relu(x, residual))
    for observer in observers:
        with torch.no_grad():
            observer(layer, (_add_relu.plain_add_relu(x, residual),), {})
    return _add_relu.add_relu(x, residual, layer._call(x))

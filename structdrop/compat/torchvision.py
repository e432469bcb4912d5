"""Replacements for DropBlock in `torchvision.ops`. Blocks have an odd size, and never cross an edge."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import Proxy

from .._core.checks import check_flag, check_p, check_tensor
from .._core.spec import wide_dtype
from .._core.tracers import as_leaf, as_one_call
from .._layers.modules import Layer
from .._ops.draw import DrawSettings
from ._rules import torchvision_rule
from ._shared import check_amount, check_side, drop_by, map_of

__all__ = ["DropBlock2d", "DropBlock3d", "drop_block2d", "drop_block3d"]

# The scale is `count / (kept + eps)`. Up to this, `eps` moves it by a millionth at most, and is left out.
_NEGLIGIBLE_EPS = 1e-6


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06, training: bool = True
) -> Tensor:
    """A replacement for `torchvision.ops.drop_block2d`.

    Args:
        input: the input, of shape `(N, C, H, W)`.
        p: the expected fraction of elements that would be zeroed if no two blocks overlapped.
        block_size: the side length of a block. It is clamped to the smallest spatial size of the input, and
            must be odd after that.
        inplace: if `True`, overwrite the input and return it.
        eps: the kept elements are multiplied by `numel / (kept + eps)`, counted over the whole batch.
        training: apply dropout if `True`.

    Examples:
        >>> y = sd.compat.torchvision.drop_block2d(torch.randn(2, 8, 14, 14), 0.1, 3)
    """
    if isinstance(input, Proxy):
        return as_one_call(drop_block2d, input, p, block_size, inplace, eps, training)
    return _drop(input, 2, DrawSettings(check_p(p)), _Options(block_size, inplace, eps, training))


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06, training: bool = True
) -> Tensor:
    """A replacement for `torchvision.ops.drop_block3d`.

    Args:
        input: the input, of shape `(N, C, D, H, W)`.
        p: the expected fraction of elements that would be zeroed if no two blocks overlapped.
        block_size: the side length of a block. It is clamped to the smallest spatial size of the input, and
            must be odd after that.
        inplace: if `True`, overwrite the input and return it.
        eps: the kept elements are multiplied by `numel / (kept + eps)`, counted over the whole batch.
        training: apply dropout if `True`.

    Examples:
        >>> y = sd.compat.torchvision.drop_block3d(torch.randn(2, 8, 6, 14, 14), 0.1, 3)
    """
    if isinstance(input, Proxy):
        return as_one_call(drop_block3d, input, p, block_size, inplace, eps, training)
    return _drop(input, 3, DrawSettings(check_p(p)), _Options(block_size, inplace, eps, training))


class DropBlock2d(Layer):
    """A replacement for `torchvision.ops.DropBlock2d`, for inputs of shape `(N, C, H, W)`.

    Described in Ghiasi et al. (2018), https://arxiv.org/abs/1810.12890.

    Args:
        p: the expected fraction of elements that would be zeroed if no two blocks overlapped.
        block_size: the side length of a block. It is clamped to the smallest spatial size of the input, and
            must be odd after that.
        inplace: if `True`, overwrite the input and return it.
        eps: the kept elements are multiplied by `numel / (kept + eps)`, counted over the whole batch.

    Examples:
        >>> y = sd.compat.torchvision.DropBlock2d(0.1, 3)(torch.randn(2, 8, 14, 14))
    """

    _options = ("p", "block_size", "inplace", "eps")
    _map_axes = 2

    def __init__(self, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06) -> None:
        super().__init__(p, inplace)
        self.block_size = check_side(block_size)
        self.eps = check_amount("eps", eps)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return as_leaf(self, input)
        options = _Options(self.block_size, self.inplace, self.eps, self.training)
        return _drop(input, self._map_axes, self._settings(input), options)


class DropBlock3d(DropBlock2d):
    """A replacement for `torchvision.ops.DropBlock3d`, for inputs of shape `(N, C, D, H, W)`.

    Args:
        p: the expected fraction of elements that would be zeroed if no two blocks overlapped.
        block_size: the side length of a block. It is clamped to the smallest spatial size of the input, and
            must be odd after that.
        inplace: if `True`, overwrite the input and return it.
        eps: the kept elements are multiplied by `numel / (kept + eps)`, counted over the whole batch.

    Examples:
        >>> y = sd.compat.torchvision.DropBlock3d(0.1, 3)(torch.randn(2, 8, 6, 14, 14))
    """

    _map_axes = 3


class _Options(NamedTuple):
    block_size: int
    inplace: bool
    eps: float
    training: bool


def _drop(x: Tensor, map_axes: int, settings: DrawSettings, options: _Options) -> Tensor:
    block_size = check_side(options.block_size)
    inplace = check_flag("inplace", options.inplace)
    eps = check_amount("eps", options.eps)
    if not check_flag("training", options.training):
        return check_tensor(x)
    map = map_of(x, map_axes)
    if min(block_size, *map) % 2 == 0 and (settings.live_p is not None or settings.p > 0):
        raise ValueError(
            f"block_size={block_size}, clamped to the spatial size {map}, is even, which torchvision "
            "does not allow; use an odd size that fits the input, or structdrop.DropBlock, "
            "which accepts any size"
        )
    if eps <= _NEGLIGIBLE_EPS or settings.is_off():
        return drop_by(torchvision_rule(block_size, map, "batch"), x, settings, inplace)

    kept = drop_by(torchvision_rule(block_size, map, "none"), x.new_ones(()).expand(x.shape), settings)
    wide = wide_dtype(x.dtype)
    scale = x.numel() / (kept.sum(dtype=wide) + eps)
    y = (x.to(wide) * scale).masked_fill_(kept == 0, 0).to(x.dtype)
    return x.copy_(y) if inplace else y

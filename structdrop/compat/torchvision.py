"""`torchvision.ops`' DropBlock: odd blocks that lie wholly inside the map, and a mask for each plane."""

from torch import Tensor

from .._layer import run_layer
from .._modules import Layer
from .._spec import Spec, check_flag, check_p, wide_dtype
from ._shared import check_amount, check_side, layout_of

__all__ = ["DropBlock2d", "DropBlock3d", "drop_block2d", "drop_block3d"]

# The scale is `count / (kept + eps)`. Up to this, `eps` moves it by a millionth at most, and is left out.
_NEGLIGIBLE_EPS = 1e-6


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06, training: bool = True
) -> Tensor:
    """`torchvision.ops.drop_block2d`, for `(N, C, H, W)`."""
    return _drop(input, 2, check_p(p), block_size, inplace, eps, training)


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06, training: bool = True
) -> Tensor:
    """`torchvision.ops.drop_block3d`, for `(N, C, D, H, W)`."""
    return _drop(input, 3, check_p(p), block_size, inplace, eps, training)


class DropBlock2d(Layer):
    """`torchvision.ops.DropBlock2d`, for `(N, C, H, W)`."""

    _options = ("p", "block_size", "inplace", "eps")
    _map_axes = 2

    def __init__(self, p: float, block_size: int, inplace: bool = False, eps: float = 1e-06) -> None:
        super().__init__(p, inplace)
        self.block_size = check_side(block_size)
        self.eps = check_amount("eps", eps)

    def forward(self, input: Tensor) -> Tensor:
        options = (self.block_size, self.inplace, self.eps, self.training)
        return _drop(input, self._map_axes, self.p, *options, self._p_to_capture(input))


class DropBlock3d(DropBlock2d):
    """`torchvision.ops.DropBlock3d`, for `(N, C, D, H, W)`."""

    _map_axes = 3


def _drop(
    x: Tensor,
    map_axes: int,
    p: float,
    block_size: int,
    inplace: bool,
    eps: float,
    training: bool,
    live_p: Tensor | None = None,
) -> Tensor:
    layout, block = layout_of(x, map_axes), (check_side(block_size),)
    if training and min(block_size, *x.shape[2:]) % 2 == 0 and (p > 0 or live_p is not None):
        raise ValueError(
            f"block_size={block_size}, cut to a map of {tuple(x.shape[2:])}, is even, which torchvision "
            "refuses; use an odd size that fits the map, or structdrop.DropBlock, which takes any"
        )
    if check_amount("eps", eps) <= _NEGLIGIBLE_EPS:
        spec = Spec(False, block, "none", "torchvision", "batch")
        return run_layer(x, p, spec, layout, training, inplace, live_p=live_p)

    check_flag("inplace", inplace)
    ones = x.new_ones(()).expand(x.shape)
    spec = Spec(False, block, "none", "torchvision", "none")
    kept = run_layer(ones, p, spec, layout, training, False, live_p=live_p)
    if kept is ones:
        return x
    wide = wide_dtype(x)
    scale = x.numel() / (kept.sum(dtype=wide) + eps)
    y = (x.to(wide) * scale).masked_fill_(kept == 0, 0).to(x.dtype)
    return x.copy_(y) if inplace else y

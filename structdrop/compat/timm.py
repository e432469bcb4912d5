"""`timm.layers`' DropBlock, as from timm 1.0.23: seeds anywhere, and by default a mask for each sample."""

import warnings

import torch
from torch import Tensor

from .._layer import run_layer
from .._spec import Spec, check_flag, check_p
from ._shared import DropProbLayer, check_amount, check_side, layout_of

__all__ = ["DropBlock2d", "drop_block_2d"]


def drop_block_2d(
    x: Tensor,
    drop_prob: float = 0.1,
    block_size: int = 7,
    gamma_scale: float = 1.0,
    with_noise: bool = False,
    inplace: bool = False,
    couple_channels: bool = True,
    scale_by_keep: bool = True,
) -> Tensor:
    """`timm.layers.drop_block_2d`, for `(N, C, H, W)`. It has no eval mode."""
    spec = _spec(block_size, gamma_scale, with_noise, couple_channels, scale_by_keep)
    return _drop(x, check_p(drop_prob), spec, with_noise, inplace, True)


class DropBlock2d(DropProbLayer):
    """`timm.layers.DropBlock2d`, for `(N, C, H, W)`.

    Args:
        drop_prob: the rate. `p` is another name for it.
        block_size: the side of a block, cut to each axis of the map.
        gamma_scale: multiplies the seed rate.
        with_noise: fill the blocks with standard normal noise, and rescale nothing.
        inplace: overwrite the input.
        couple_channels: one mask, and one draw of noise, for all of a sample's channels.
        scale_by_keep: multiply what is kept by `count / kept`, counted over the batch.
    """

    _options = (
        "drop_prob",
        "block_size",
        "gamma_scale",
        "with_noise",
        "inplace",
        "couple_channels",
        "scale_by_keep",
    )

    def __init__(
        self,
        drop_prob: float = 0.1,
        block_size: int = 7,
        gamma_scale: float = 1.0,
        with_noise: bool = False,
        inplace: bool = False,
        couple_channels: bool = True,
        scale_by_keep: bool = True,
        **kwargs: bool,
    ) -> None:
        for name in kwargs:
            if name not in ("batchwise", "fast"):
                raise TypeError(f"{name} is not an option; use one of {', '.join(self._options)}")
            warnings.warn(f"{name} has no effect, here or in timm from 1.0.23; leave it out", stacklevel=2)
        super().__init__(drop_prob, inplace)
        self.block_size = block_size
        self.gamma_scale = gamma_scale
        self.with_noise = with_noise
        self.couple_channels = couple_channels
        self.scale_by_keep = scale_by_keep
        self._spec()

    def forward(self, x: Tensor) -> Tensor:
        return _drop(
            x, self.p, self._spec(), self.with_noise, self.inplace, self.training, self._p_to_capture(x)
        )

    def _spec(self) -> Spec:
        return _spec(
            self.block_size, self.gamma_scale, self.with_noise, self.couple_channels, self.scale_by_keep
        )


def _spec(
    block_size: int, gamma_scale: float, with_noise: bool, couple_channels: bool, scale_by_keep: bool
) -> Spec:
    share = "channels" if check_flag("couple_channels", couple_channels) else "none"
    check_flag("with_noise", with_noise)
    rescale = "batch" if check_flag("scale_by_keep", scale_by_keep) and not with_noise else "none"
    return Spec(
        False, (check_side(block_size),), share, "timm", rescale, check_amount("gamma_scale", gamma_scale)
    )


def _drop(
    x: Tensor,
    p: float,
    spec: Spec,
    with_noise: bool,
    inplace: bool,
    training: bool,
    live_p: Tensor | None = None,
) -> Tensor:
    layout = layout_of(x, 2)
    if not with_noise:
        return run_layer(x, p, spec, layout, training, inplace, live_p=live_p)

    check_flag("inplace", inplace)
    ones = x.new_ones(()).expand_as(x[:, :1] if spec.share == "channels" else x)
    kept = run_layer(ones, p, spec, layout, training, False, live_p=live_p)
    if kept is ones:
        return x
    y = torch.where(kept == 0, torch.randn_like(kept), x)
    return x.copy_(y) if inplace else y

"""Replacements for DropBlock in `timm.layers`, as it behaves in timm 1.0.23 and later."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core.checks import check_flag, check_p, check_tensor
from .._core.spec import Rescale, Share
from .._core.tracers import as_leaf, as_one_call
from .._ops.draw import DrawSettings
from ._rules import timm_rule
from ._shared import DropProbLayer, check_amount, check_side, drop_by, map_of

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
    """A replacement for `timm.layers.drop_block_2d`. It has no `training` argument, and always drops.

    Args:
        x: the input, of shape `(N, C, H, W)`.
        drop_prob: the drop rate.
        block_size: the side length of a block. In each dimension, it is clamped to the size of the input.
        gamma_scale: a multiplier for the probability that a position is the center of a block.
        with_noise: if `True`, fill the blocks with standard normal noise, and do not scale the output.
        inplace: if `True`, overwrite the input and return it.
        couple_channels: if `True`, all channels of a sample share the same mask and the same noise.
        scale_by_keep: if `True`, divide the output by the fraction of the batch's elements that were kept.

    Examples:
        >>> y = sd.compat.timm.drop_block_2d(torch.randn(2, 8, 14, 14), 0.1, 3)
    """
    options = _Options(block_size, gamma_scale, with_noise, inplace, couple_channels, scale_by_keep)
    if isinstance(x, Proxy):
        return as_one_call(drop_block_2d, x, drop_prob, *options)
    return _drop(x, DrawSettings(check_p(drop_prob)), _checked(options))


class DropBlock2d(DropProbLayer):
    """A replacement for `timm.layers.DropBlock2d`, for inputs of shape `(N, C, H, W)`.

    Described in Ghiasi et al. (2018), https://arxiv.org/abs/1810.12890.

    Args:
        drop_prob: the drop rate, also available as `p`.
        block_size: the side length of a block. In each dimension, it is clamped to the size of the input.
        gamma_scale: a multiplier for the probability that a position is the center of a block.
        with_noise: if `True`, fill the blocks with standard normal noise, and do not scale the output.
        inplace: if `True`, overwrite the input and return it.
        couple_channels: if `True`, all channels of a sample share the same mask and the same noise.
        scale_by_keep: if `True`, divide the output by the fraction of the batch's elements that were kept.
        **kwargs: the former options `batchwise` and `fast`, which are ignored with a warning.

    Examples:
        >>> y = sd.compat.timm.DropBlock2d(0.1, 3)(torch.randn(2, 8, 14, 14))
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
        self._checked_options()

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        return _drop(x, self._settings(x), self._checked_options()) if self.training else check_tensor(x)

    def _checked_options(self) -> "_Options":
        return _checked(_Options(**{name: getattr(self, name) for name in _Options._fields}))


class _Options(NamedTuple):
    block_size: int
    gamma_scale: float
    with_noise: bool
    inplace: bool
    couple_channels: bool
    scale_by_keep: bool


def _checked(options: _Options) -> _Options:
    return _Options(
        block_size=check_side(options.block_size),
        gamma_scale=check_amount("gamma_scale", options.gamma_scale),
        with_noise=check_flag("with_noise", options.with_noise),
        inplace=check_flag("inplace", options.inplace),
        couple_channels=check_flag("couple_channels", options.couple_channels),
        scale_by_keep=check_flag("scale_by_keep", options.scale_by_keep),
    )


def _drop(x: Tensor, settings: DrawSettings, options: _Options) -> Tensor:
    share: Share = "channels" if options.couple_channels else "none"
    rescale: Rescale = "batch" if options.scale_by_keep and not options.with_noise else "none"
    rule = timm_rule(options.block_size, map_of(x, 2), share, rescale, options.gamma_scale)
    if settings.is_off() or not options.with_noise:
        return drop_by(rule, x, settings, options.inplace)
    kept = drop_by(rule, x.new_ones(()).expand_as(x[:, :1] if options.couple_channels else x), settings)
    y = torch.where(kept == 0, torch.randn_like(kept), x)
    return x.copy_(y) if options.inplace else y

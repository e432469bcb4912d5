"""How a site's output is shown to its layer on each call: the order of its axes, its layout, its padding."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.layouts import AttentionMap, LayoutOption, TokenGrid, Tokens
from .arguments import InputMask
from .guards import can_look

_CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}

# Class, distillation and register tokens are few. Any more may not all come before the patches.
_MOST_PREFIX = 16


@dataclass(frozen=True)
class Axes:
    """What tells the order of an output's axes, where the site's structure alone does not."""

    widths: tuple[int, ...]  # the numbers of channels that the site's layers take and give
    usually_last: bool | None  # what its structure suggests, for a shape that fits both orders or neither
    heads: int = 1
    knows_batch: bool = True  # whether it is sure which of N and T comes first, in tokens
    ends: tuple[int, ...] = ()  # the likeliest widths: its first layer's input and its last layer's output


class View(NamedTuple):
    """A layer's arguments."""

    x: Tensor
    padding: Tensor | None = None
    layout: LayoutOption = None  # None leaves the layer its own
    back: tuple[int, ...] | None = None  # the permutation that restores the site's order


@dataclass(eq=False)
class Reading:
    site: str  # its name, for errors
    on_grid: bool = False  # whether the layer reads tokens as a grid, which cannot hold padding
    batch_first: bool = True
    missing_axis: int | None = None  # which of N and T an output of two axes lacks
    axes: Axes | None = None
    attention_heads: int | None = None  # of a module that may return attention probabilities
    of_images: bool = False  # whether tokens should have a grid, so that a warning is due if they have none

    def is_map(self, x: Tensor) -> bool:
        """Whether `x` needs neither padding nor a grid."""
        return self.axes is not None and x.dim() > 3 and self.attention_heads is None

    def view(self, x: Tensor, padding: Any, grid: Any) -> View:
        if self._is_attention(x):
            square = x.shape[2] == x.shape[3]
            return View(x, self._fit(padding, x) if square else None, AttentionMap())
        if self.axes is not None:
            if not self._channels_last(x, self.axes):
                return View(x, None, _CHANNELS_FIRST[x.dim()])
            if x.dim() == 4:
                return View(x, None, "NHWC")
            if x.dim() == 5:
                return View(x.movedim(4, 1), None, "NCDHW", (0, 2, 3, 4, 1))
            if not self.axes.knows_batch:
                raise ValueError(
                    f"attach cannot tell whether site {self.site!r} returns (N, T, C) or (T, N, C); "
                    "for the first, give the layer layout=Tokens(heads)"
                )
        if x.dim() == 2 and self.missing_axis == 1:
            return self._tokens(x[:, None], None, grid)
        if x.dim() == 2 and self.missing_axis == 0:
            return self._tokens(x[None], None if padding is None else padding[None], grid)
        if self.batch_first:
            return self._tokens(x, padding, grid)
        return self._tokens(x.transpose(0, 1), padding, grid, (1, 0, 2))

    def _is_attention(self, x: Tensor) -> bool:
        if x.dim() != 4 or x.shape[1] != self.attention_heads:
            return False
        return self.axes is None or x.shape[2] == x.shape[3] or not _is_among(x.shape[3], self.axes.widths)

    def _channels_last(self, x: Tensor, axes: Axes) -> bool:
        if x.dim() not in _CHANNELS_FIRST:
            raise ValueError(
                f"site {self.site!r} returns {tuple(x.shape)}, which is neither a map nor a sequence; "
                "leave it out with after=, or attach Dropout there"
            )
        for widths in (axes.widths, axes.ends):
            fits_last = _is_among(x.shape[-1], widths)
            if fits_last != _is_among(x.shape[1], widths):
                return fits_last
        if axes.usually_last is None:
            raise ValueError(
                f"attach cannot tell which axis of {tuple(x.shape)}, from site {self.site!r}, holds the "
                "channels; give the layer a layout="
            )
        return axes.usually_last

    def _tokens(self, x: Tensor, padding: Any, grid: Any, back: tuple[int, ...] | None = None) -> View:
        layout = None if grid is None else self._grid_layout(x, tuple(grid))
        if layout is not None or (self.on_grid and self.axes is None):
            if padding is not None and can_look() and not padding.all():
                raise ValueError(
                    f"site {self.site!r} got padding, which no grid holds; attach with layout=Tokens()"
                )
            return View(x, None, layout, back)
        if self.axes is None:
            return View(x, self._fit(padding, x), None, back)
        if not torch.compiler.is_compiling() and self.of_images:
            self.of_images = False  # once is enough
            warnings.warn(
                "attach found no grid for some of this image model's tokens, so blocks lie along their "
                "sequence; to choose, give the layer layout=TokenGrid(size, prefix) or layout=Tokens(heads)",
                stacklevel=1,
            )
        heads = 1 if x.shape[2] % self.axes.heads else self.axes.heads
        return View(x, self._fit(padding, x), Tokens(heads), back)

    def _grid_layout(self, x: Tensor, grid: tuple[int, ...]) -> TokenGrid | None:
        prefix = x.shape[1] - math.prod(grid) if x.dim() == 3 else -1
        if self.axes is not None:  # the grid was found by a rule, and holds only if the tokens bear it out
            return TokenGrid(grid, prefix) if 0 <= prefix <= _MOST_PREFIX else None
        if prefix < 0:
            raise ValueError(
                f"site {self.site!r} returns {tuple(x.shape)}, which does not fill the model's grid of "
                f"patches, {grid}; attach a layer that has a layout= of its own"
            )
        return TokenGrid(grid, prefix)

    def _fit(self, padding: Any, x: Tensor) -> Tensor | None:
        """`padding` as `(N, T)`, for tokens or attention probabilities."""
        if padding is None or x.dim() < 3:
            return None
        samples, length = x.shape[0], x.shape[-2]
        if isinstance(padding, InputMask):
            padding = padding.for_length(length)
        if padding.dim() != 2 or padding.shape[0] not in (1, samples) or padding.shape[1] != length:
            raise ValueError(
                f"site {self.site!r} returns {tuple(x.shape)}, so the padding mask of {tuple(padding.shape)} "
                "is not its own; leave it out with after=, or attach Dropout there"
            )
        return padding.to(x.device).expand(samples, -1)


def restore(y: Tensor, back: tuple[int, ...] | None, like: Tensor) -> Tensor:
    """A layer's output, with the axes of the site's own output."""
    if back is not None:
        return y.permute(back)
    return y if y.dim() == like.dim() else y.reshape(like.shape)


def _is_among(size: int, widths: tuple[int, ...]) -> bool:
    """Not `in`, which the compiler cannot follow for a size that varies."""
    return any(size == width for width in widths)

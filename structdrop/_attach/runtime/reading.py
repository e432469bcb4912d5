"""How a site's output is shown to its layer on each call: the order of its axes, its layout, its padding."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.layouts import AttentionMap, LayoutOption, TokenGrid, Tokens
from ..._layers.modules import BlockLayer, Dropout, ProbDropBlock
from .arguments import Mask, Padding, can_look
from .hooks import Stored

CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}

# Class, distillation and register tokens are few. Any more may not all come before the patches.
MOST_PREFIX = 16


def needs_padding(layer: nn.Module, layout: LayoutOption = None) -> bool:
    """Whether the values of padding would reach real tokens' outputs, in that layout or the layer's own."""
    if isinstance(layer, ProbDropBlock):
        return layer.causal is False or not isinstance(layout or layer.layout, (Tokens, AttentionMap))
    return not isinstance(layer, (BlockLayer, Dropout))


def no_evidence(where: object) -> str:
    return (
        f"ProbDropBlock looks at a whole map, but {where} does not look both ways along each axis, so the "
        "model may be causal; use DropBlock, or if the model is not causal, give the layer a layout="
    )


class View(NamedTuple):
    """A layer's arguments."""

    x: Tensor
    padding: Tensor | None = None
    layout: LayoutOption = None  # None leaves the layer its own
    back: tuple[int, ...] | None = None  # the permutation that restores the site's order


@dataclass(eq=False)
class OutputReader(Stored):
    """What the plan found out about a site's output. Each call's shape settles the rest."""

    site: str  # its name, for errors
    # Whether the order of the axes is worked out here. Otherwise the layer's own layout says what it is.
    finds_layout: bool = False
    # The numbers of channels to expect. The first group that fits only one end of the shape decides.
    widths: tuple[tuple[int, ...], ...] = ()
    channels_last: bool | None = True  # for a shape that they leave open; None makes that an error
    convolves: bool = False  # whether channels come first in a shape that they fit at neither end
    batch_first: bool | None = True  # of tokens; None makes tokens an error
    missing_axis: int | None = None  # which of N and T an output of two axes lacks
    heads: int = 1
    on_grid: bool = False  # whether tokens are patches, whose grid cannot hold padding
    spared: int = 0  # class tokens, at the start of a sequence of patches that has no grid
    attention_heads: int | None = None  # of a module that may return attention probabilities
    # For ProbDropBlock, which must not mix positions that the model keeps apart.
    per_token: bool = False  # whether a channels-last output of any number of axes is read as tokens
    map_axes: int = 3  # a map may have this many, since the model looks both ways along them
    takes_only_pooled: bool = False  # for the paper's form in the head of a causal model

    @property
    def has_plain_tokens(self) -> bool:
        """Whether an output of three axes is `(N, T, C)`, just as the layer's own layout reads it."""
        is_settled = not (self.finds_layout or self.spared or self.takes_only_pooled)
        return is_settled and bool(self.channels_last and self.batch_first)

    def leave_the_grid(self) -> None:
        """From now on, read patches as a sequence."""
        self.on_grid, self.finds_layout, self.per_token = False, True, True

    def view(self, x: Tensor, grid: Callable[[], Any]) -> View:
        if self._is_attention(x):
            return View(x, None, AttentionMap())
        if x.dim() == 2 and self.missing_axis is not None:
            x = x.unsqueeze(self.missing_axis)
            return View(x, None, self._sequence(x) if self.finds_layout else None)
        if self.takes_only_pooled:
            raise self._unfit(x, "whose tokens this layer would mix, in a causal model")
        if not self.finds_layout:
            return self._tokens(x, grid) if self.channels_last else View(x)
        if x.dim() not in CHANNELS_FIRST:
            raise self._unfit(x, "which is neither a map nor a sequence")
        if (is_last := self._is_channels_last(x)) and x.dim() == 3:
            return self._tokens(x, grid)
        if is_last and self.per_token:
            return View(x, None, self._sequence(x))
        if x.dim() > self.map_axes + 2:
            raise ValueError(no_evidence(f"the code around site {self.site!r}"))
        if not is_last:
            return View(x, None, CHANNELS_FIRST[x.dim()])
        if x.dim() == 4:
            return View(x, None, "NHWC")
        return View(x.movedim(4, 1), None, "NCDHW", (0, 2, 3, 4, 1))

    def padded(self, view: View, layer: nn.Module, output: Tensor, read: Callable[[], Mask | None]) -> View:
        """The view of the site's `output`, with the padding of its call if the layer needs that."""
        x, layout = view.x, view.layout or getattr(layer, "layout", None)
        is_map = isinstance(layout, str) and layout != "NCL"
        is_pooled = output.dim() == 2 and self.missing_axis != 0
        if is_map or is_pooled or not needs_padding(layer, layout) or (mask := read()) is None:
            return view
        if isinstance(layout, AttentionMap):
            return view._replace(padding=self._fit(mask, x, 2)) if x.shape[2] == x.shape[-1] else view
        if isinstance(layout, str):
            # A convolution with a stride or without padding changes the length, and no mask follows that.
            # A running mean can do without a mask of unknown form, since padding mostly comes last.
            is_unknown = mask.argument.marks == "unknown" and getattr(layer, "causal", None) is not False
            real = None if is_unknown or type(mask.argument) is not Padding else mask.real_tokens(x.shape[2])
            fits = real is not None and real.shape == (x.shape[0], x.shape[2])
            return view._replace(padding=real) if fits else view
        if (real := self._fit(mask, x, 1)) is None:
            return view
        if not isinstance(layout, TokenGrid):
            return view._replace(padding=real if view.padding is None else view.padding & (real != 0))
        if can_look() and not real.all():
            raise ValueError(
                f"site {self.site!r} got padding, which no grid holds; attach with layout=Tokens()"
            )
        return view

    def _is_attention(self, x: Tensor) -> bool:
        if x.dim() != 4 or x.shape[1] != self.attention_heads:
            return False
        return x.shape[2] == x.shape[3] or not any(_is_among(x.shape[3], group) for group in self.widths)

    def _is_channels_last(self, x: Tensor) -> bool:
        for widths in self.widths:
            fits_last = _is_among(x.shape[-1], widths)
            if fits_last != _is_among(x.shape[1], widths):
                return fits_last
        if self.convolves and self.channels_last is None and not _is_among(x.shape[-1], self.widths[0]):
            return False
        if self.channels_last is None:
            raise ValueError(
                f"attach cannot tell which axis of {tuple(x.shape)}, from site {self.site!r}, holds the "
                "channels; give the layer a layout="
            )
        return self.channels_last

    def _tokens(self, x: Tensor, read_grid: Callable[[], Any]) -> View:
        if self.batch_first is None:
            raise ValueError(
                f"attach cannot tell whether site {self.site!r} returns (N, T, C) or (T, N, C); "
                "for the first, give the layer layout=Tokens(heads)"
            )
        x, back = (x, None) if self.batch_first else (x.transpose(0, 1), (1, 0, 2))
        grid = read_grid() if self.on_grid else None
        layout = None if grid is None else self._grid_layout(x, tuple(grid))
        if layout is not None or (self.on_grid and not self.finds_layout):
            return View(x, None, layout, back)
        real = None
        if self.spared:  # the layer leaves padding as it is
            real = torch.arange(x.shape[1], device=x.device).expand(x.shape[0], -1) >= self.spared
        return View(x, real, self._sequence(x) if self.finds_layout else None, back)

    def _sequence(self, x: Tensor) -> Tokens:
        return Tokens(1 if x.shape[-1] % self.heads else self.heads)

    def _grid_layout(self, x: Tensor, grid: tuple[int, ...]) -> TokenGrid | None:
        """The tokens' layout on the grid. One of four sides is the shape of a map before it was flattened."""
        if len(grid) == 4:
            grid = grid[1:3] if grid[3] == x.shape[2] else grid[2:]
        prefix = x.shape[1] - math.prod(grid) if x.dim() == 3 else -1
        if self.finds_layout:  # the grid was found by a rule, and holds only if the tokens bear it out
            return TokenGrid(grid, prefix) if 0 <= prefix <= MOST_PREFIX else None
        if prefix < 0:
            raise self._unfit(x, f"which does not fill the model's grid of patches, {grid}")
        return TokenGrid(grid, prefix)

    def _fit(self, mask: Mask, x: Tensor, axis: int) -> Tensor | None:
        """The mask as `(N, T)`, for an output that has its tokens on that axis."""
        if (real := mask.real_tokens(x.shape[axis])) is None:
            return None
        real = real[None] if real.dim() == 1 else real
        if real.dim() != 2 or real.shape[0] not in (1, x.shape[0]) or real.shape[1] != x.shape[axis]:
            raise self._unfit(x, f"so the padding mask of {tuple(real.shape)} is not its own")
        return real.to(x.device).expand(x.shape[0], -1)

    def _unfit(self, x: Tensor, why: str) -> ValueError:
        return ValueError(
            f"site {self.site!r} returns {tuple(x.shape)}, {why}; detach, and attach again with "
            f"exclude={self.site!r}"
        )


def restore(y: Tensor, back: tuple[int, ...] | None, like: Tensor) -> Tensor:
    """A layer's output, with the axes of the site's own output."""
    if back is not None:
        return y.permute(back)
    return y if y.dim() == like.dim() else y.reshape(like.shape)


def _is_among(size: int, widths: tuple[int, ...]) -> bool:
    """Not `in`, which the compiler cannot follow for a size that varies."""
    return any(size == width for width in widths)

"""How a tensor is seen as planes, `(N, C, *map)`. Always a view, never a copy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._spec import check_choice, check_count, check_sizes


@dataclass(frozen=True)
class Tokens:
    """For `(N, T, C)`. A plane is `T x C / heads`: one head of one sample."""

    heads: int = 1

    def __post_init__(self) -> None:
        check_count("heads", self.heads, 1)


@dataclass(frozen=True)
class TokenGrid:
    """For `(N, prefix + H * W, C)`. A plane is one channel on the grid, and prefix tokens pass through.

    `size` is `(H, W)`, or an int for a square. A grid of 1 or 3 axes is a tuple of that length.
    """

    size: int | tuple[int, ...]
    prefix: int = 0

    def __post_init__(self) -> None:
        check_sizes("size", self.size)
        check_count("prefix", self.prefix, 0)
        if isinstance(self.size, list):
            object.__setattr__(self, "size", tuple(self.size))


@dataclass(frozen=True)
class AttentionMap:
    """For `(N, heads, T, T)`. A plane is one head's probabilities."""


LayoutOption = str | Tokens | TokenGrid | AttentionMap | None


class Layout(NamedTuple):
    """A layout as operators take it."""

    name: str
    numbers: tuple[int, ...] = ()  # the heads of "tokens"; the prefix and then the sides of a "grid"


# Dropout's layout, for any shape. It is not offered to the block layers.
ELEMENTS = Layout("elements")

# The layouts whose first axis is a sequence: it may be padded, and its length differs from call to call.
SEQUENCES = ("tokens", "attention")

_SPELLED = {name: Layout(name) for name in ("NCL", "NCHW", "NCDHW", "NHWC")}

# Dropout keeps a tensor's own planes, so that kernels can follow its memory format. But a plane's mask
# is whole 32-bit words, so below this size the whole tensor is one plane instead.
_SMALLEST_DROPOUT_PLANE = 16


def check_layout(option: LayoutOption, block: tuple[int, ...]) -> tuple[Layout, int]:
    """Check what can be known before there is an input. Returns the layout, and that input's axes."""
    if isinstance(option, Tokens):
        layout, axes, map_axes = Layout("tokens", (int(option.heads),)), 3, 2
    elif isinstance(option, TokenGrid):
        sides = check_sizes("size", option.size if isinstance(option.size, tuple) else (option.size,) * 2)
        layout, axes, map_axes = Layout("grid", (int(option.prefix), *sides)), 3, len(sides)
    elif isinstance(option, AttentionMap):
        layout, axes, map_axes = Layout("attention"), 4, 2
    else:
        check_choice("layout", option, tuple(_SPELLED), ", or Tokens(), TokenGrid(size) or AttentionMap()")
        layout = _SPELLED[str(option)]
        axes, map_axes = len(layout.name), len(layout.name) - 2
    if len(block) not in (1, map_axes):
        raise ValueError(
            f"block_size={block} has {len(block)} axes, but a map in layout {option!r} has {map_axes}; "
            "pass an int, or one int an axis"
        )
    return layout, axes


def resolve_layout(option: LayoutOption, block: tuple[int, ...], x: Tensor) -> Layout:
    """The layout in which a block layer reads `x`."""
    if option is None:
        if x.dim() == 4 and len(block) <= 2:
            return _SPELLED["NCHW"]
        if x.dim() == 3:
            raise ValueError(
                f"x of shape {tuple(x.shape)} is ambiguous with layout=None; pass layout='NCL' for "
                "(N, C, L), or Tokens(heads) or TokenGrid(size) for (N, T, C)"
            )
        if x.dim() not in (4, 5):
            raise ValueError(f"x has shape {tuple(x.shape)}; pass (N, C, *map), with a map of 1 to 3 axes")
        option = "NCHW" if x.dim() == 4 else "NCDHW"
    layout, axes = check_layout(option, block)
    if x.dim() != axes:
        raise ValueError(
            f"layout={option!r} needs {axes} axes, but x has shape {tuple(x.shape)}; "
            "pass the layout that spells its axes"
        )
    if layout.name == "tokens" and x.shape[2] % layout.numbers[0]:
        raise ValueError(f"layout={option!r} cannot split {x.shape[2]} channels; pass heads that divide them")
    if layout.name == "grid" and x.shape[1] != (tokens := layout.numbers[0] + math.prod(layout.numbers[1:])):
        raise ValueError(
            f"layout={option!r} needs {tokens} tokens, but x has shape {tuple(x.shape)}; "
            "pass the grid's size, and the tokens before it as prefix"
        )
    return layout


def check_attention_mask(attention_mask: Tensor, x: Tensor, layout: Layout) -> None:
    if layout.name not in SEQUENCES:
        raise ValueError("attention_mask needs a layout with padding; pass layout=Tokens() or AttentionMap()")
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask is a {type(attention_mask).__name__}; pass a tensor of (N, T)")
    if layout.name == "attention" and x.shape[2] != x.shape[3]:
        raise ValueError(f"attention_mask needs square maps, but x has shape {tuple(x.shape)}; pass none")
    expected = (x.shape[0], x.shape[-2])
    if attention_mask.shape != expected:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; pass (N, T), here {expected}, "
            "with nonzero for a real token"
        )
    if attention_mask.device != x.device:
        raise ValueError(f"attention_mask is on {attention_mask.device}; move it to {x.device}, where x is")


def as_planes(x: Tensor, layout: Layout) -> Tensor:
    name, numbers = layout
    if name == "NHWC":
        return x.permute(0, 3, 1, 2)
    if name == "tokens":
        return x.unflatten(2, (numbers[0], x.shape[2] // numbers[0])).transpose(1, 2)
    if name == "grid":
        return x[:, -math.prod(numbers[1:]) :].unflatten(1, numbers[1:]).movedim(-1, 1)
    if name == ELEMENTS.name and x.numel() < _SMALLEST_DROPOUT_PLANE * max(_leading_planes(x), 1):
        return torch.atleast_1d(x)[None, None]
    return x


def _leading_planes(x: Tensor) -> int:
    return x.shape[0] * x.shape[1] if x.dim() > 2 else x.numel()

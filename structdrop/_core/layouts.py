"""How a tensor is seen as planes, `(N, C, *map)`, and which of their elements are padding.

Pickles name the public classes here. Their methods are private to the package.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from .checks import as_int, check_choice, check_count, check_sizes
from .torch_internals import PLAIN, is_transforming


class Layout:
    """The base of all layouts. By itself it takes a tensor that is planes already."""

    # Whether a map's first axis is a sequence, which may be padded and whose length changes between calls.
    _is_sequence: ClassVar[bool] = False
    # Whether the planes' rows take turns in memory, as heads do.
    _by_rows: ClassVar[bool] = False
    # Whether a map's columns are tokens, as its rows are, and so are padded with them.
    _pads_columns: ClassVar[bool] = False

    def _planes(self, x: Tensor) -> Tensor:
        """`x` as `(N, C, *map)`. Always a view, never a copy."""
        return x

    def _viewable(self, x: Tensor) -> Tensor:
        """`x`, or a copy if `_planes` cannot be a view of it."""
        return x

    def _for_causal_masks(self) -> "Layout":
        """The layout whose planes each have a mask of their own in the per-token form."""
        return self

    def _prefix(self) -> int:
        """How many of the first tokens lie outside the planes, and pass through."""
        return 0

    def _map_axes(self) -> int:
        return 2

    def _channel_axis(self) -> int | None:
        """The axis of the input that numbers a sample's planes, if there is one."""
        return 1

    def _padding_shape(self, x: Tensor) -> tuple[int, ...]:
        """The shape of an attention mask for the sequences in `x`."""
        return x.shape[0], x.shape[2]

    def _check_input(self, x: Tensor) -> None:
        """Raise unless `x` can be seen in this layout."""

    def _real_elements(self, real: Tensor) -> Tensor:
        """Flags that broadcast against the input, from the `(N, T)` flags of its real tokens."""
        return real[..., None]

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        """A name and numbers, from which `layout_from` makes this layout again."""
        return "planes", ()


@dataclass(frozen=True)
class Tokens(Layout):
    """The layout of a sequence of tokens, with shape `(..., T, C)`.

    The `C` features are split into `heads` equal parts. A plane is one head of one sample, with shape
    `(T, C / heads)`. All leading dimensions are batch dimensions, so an input of shape `(T, C)` is a single
    sample. An `attention_mask` has shape `(..., T)`.

    Args:
        heads: the number of planes per sample. `C` must be divisible by it.

    Examples:
        >>> layer = sd.DropBlock(0.1, layout=sd.Tokens(heads=4))
        >>> y = layer(torch.randn(2, 10, 64), attention_mask=torch.ones(2, 10, dtype=torch.bool))
    """

    heads: int = 1

    _is_sequence = True
    _by_rows = True

    def __post_init__(self) -> None:
        check_count("heads", self.heads, 1)

    def _planes(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, x.shape[2] // self.heads)).transpose(1, 2)

    def _for_causal_masks(self) -> Layout:
        return _cached_rows(self.heads) if type(self.heads) is int else _Rows(as_int(self.heads))

    def _channel_axis(self) -> None:
        return None

    def _padding_shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape[:-1])

    def _check_input(self, x: Tensor) -> None:
        if x.dim() < 2:
            raise ValueError(f"layout={self!r} needs (..., T, C), but x has shape {tuple(x.shape)}")
        if x.shape[-1] % self.heads:
            raise ValueError(
                f"layout={self!r} cannot split {x.shape[-1]} channels; pass heads that divide them evenly"
            )

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "tokens", (as_int(self.heads),)


@dataclass(frozen=True)
class TokenGrid(Layout):
    """The layout of image patches in a vision transformer, with shape `(N, prefix + H * W, C)`.

    A plane is one channel of one sample, arranged on the `(H, W)` grid of patches.

    Args:
        size: the size of the grid, as `(H, W)` or as one int for a square. For a 1D or 3D grid, pass a tuple
            of 1 or 3 ints.
        prefix: the number of tokens before the patches, such as a class token. They pass through unchanged.

    Examples:
        >>> y = sd.DropBlock(0.1, layout=sd.TokenGrid((14, 14), prefix=1))(torch.randn(2, 197, 64))
    """

    size: int | tuple[int, ...]
    prefix: int = 0

    def __post_init__(self) -> None:
        sides = check_sizes("size", self.size)
        check_count("prefix", self.prefix, 0)
        if isinstance(self.size, Sequence) and type(self.size) is not tuple:
            object.__setattr__(self, "size", sides)

    def _sides(self) -> tuple[int, ...]:
        return check_sizes("size", self.size if isinstance(self.size, tuple) else (self.size, self.size))

    def _planes(self, x: Tensor) -> Tensor:
        sides = self._sides()
        return x[:, -math.prod(sides) :].unflatten(1, sides).movedim(-1, 1)

    def _prefix(self) -> int:
        return as_int(self.prefix)

    def _map_axes(self) -> int:
        return len(self._sides())

    def _channel_axis(self) -> int:
        return 2

    def _check_input(self, x: Tensor) -> None:
        _check_axes(self, x, 3)
        tokens = self.prefix + math.prod(self._sides())
        if x.shape[1] != tokens:
            raise ValueError(
                f"layout={self!r} needs {tokens} tokens, but x has shape {tuple(x.shape)}; "
                "set size to the size of the grid, and prefix to the number of tokens before it"
            )

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "grid", (self._prefix(), *self._sides())


@dataclass(frozen=True)
class AttentionMap(Layout):
    """The layout of attention probabilities, with shape `(N, heads, T, T)`.

    A plane is one head of one sample. It need not be square, unless you pass an `attention_mask`.

    Examples:
        >>> y = sd.DropBlock(0.1, layout=sd.AttentionMap())(torch.randn(2, 4, 10, 10).softmax(-1))
    """

    _is_sequence = True
    _pads_columns = True

    def _for_causal_masks(self) -> Layout:
        return _ATTENTION_ROWS

    def _check_input(self, x: Tensor) -> None:
        _check_axes(self, x, 4)

    def _real_elements(self, real: Tensor) -> Tensor:
        return real[:, None, :, None] & real[:, None, None, :]

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "attention", ()


class _Spelled(Layout):
    """A layout that users give as a string of its axes, such as "NCHW"."""

    def __init__(self, axes: str) -> None:
        self.axes = axes

    def __repr__(self) -> str:
        return repr(self.axes)

    def _planes(self, x: Tensor) -> Tensor:
        return x.movedim(self._channel_axis(), 1)

    def _channel_axis(self) -> int:
        return self.axes.index("C")

    def _map_axes(self) -> int:
        return len(self.axes) - 2

    def _check_input(self, x: Tensor) -> None:
        _check_axes(self, x, len(self.axes))

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return self.axes, ()


class _Signals(Layout):
    """What "NCL" becomes when it is padded or causal: planes of `L x 1`, in which a row is one element."""

    _is_sequence = True

    def _planes(self, x: Tensor) -> Tensor:
        return x[..., None]

    def _real_elements(self, real: Tensor) -> Tensor:
        return real[:, None, :]

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "signals", ()


@dataclass(frozen=True)
class _Rows(Layout):
    """Each row of a contiguous sequence as a plane. So backward applies a causal mask like any other."""

    heads: int  # how many rows the last axis holds

    def _planes(self, x: Tensor) -> Tensor:
        samples, *between, last = x.shape
        return x.reshape(samples, math.prod(between) * self.heads, last // self.heads)

    def _viewable(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "rows", (self.heads,)


class _AttentionRows(_Rows):
    """Their elements are keys, so they may be padded, and their length changes between calls."""

    _is_sequence = True

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "attention rows", ()


class _Elements(Layout):
    """Dropout's layout, for any shape. It is not offered to the block layers."""

    # A tensor keeps its own planes, so that kernels can follow its memory format. But a plane's mask is
    # whole 32-bit words, so below this size the whole tensor is one plane instead.
    _SMALLEST_PLANE = 16

    def _planes(self, x: Tensor) -> Tensor:
        planes = x.shape[0] * x.shape[1] if x.dim() > 2 else x.numel()
        if x.numel() < self._SMALLEST_PLANE * max(planes, 1):
            return torch.atleast_1d(x)[None, None]
        return x

    def _for_operators(self) -> tuple[str, tuple[int, ...]]:
        return "elements", ()


LayoutOption = str | Layout | None

PLANES = Layout()
ELEMENTS = _Elements()
SIGNALS = _Signals()

_SPELLED = {axes: _Spelled(axes) for axes in ("NCL", "NCHW", "NCDHW", "NHWC")}
_ATTENTION_ROWS = _AttentionRows(1)
_cached_rows = cache(_Rows)  # every eager call of the per-token form asks for one
_WITHOUT_NUMBERS = {
    layout._for_operators()[0]: layout
    for layout in (PLANES, ELEMENTS, SIGNALS, AttentionMap(), _ATTENTION_ROWS, *_SPELLED.values())
}


def layout_from(name: str, numbers: Sequence[int]) -> Layout:
    if name == "tokens":
        return Tokens(*numbers)
    if name == "rows":
        return _Rows(*numbers)
    if name == "grid":
        prefix, *sides = numbers
        return TokenGrid(tuple(sides), prefix)
    return _WITHOUT_NUMBERS[name]


def is_sequence(option: LayoutOption) -> bool:
    """Whether a user's layout has tokens in an order, which may be padded."""
    return option._is_sequence if isinstance(option, Layout) else option == "NCL"


def check_layout(option: LayoutOption, block: tuple[int, ...]) -> Layout:
    """Check what can be known before there is an input."""
    if isinstance(option, Layout):
        layout = option
    else:
        others = ", or Tokens(), TokenGrid(size) or AttentionMap()"
        layout = _SPELLED[check_choice("layout", option, tuple(_SPELLED), others)]
    if len(block) != 1 and len(block) != layout._map_axes():
        raise ValueError(
            f"block_size={block} has {len(block)} axes, but a map in layout {option!r} has "
            f"{layout._map_axes()}; pass an int, or one int per axis"
        )
    return layout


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
            raise ValueError(
                f"x has shape {tuple(x.shape)}; pass (N, C, H, W) or (N, C, D, H, W), or set layout"
            )
        option = "NCHW" if x.dim() == 4 else "NCDHW"
    layout = check_layout(option, block)
    layout._check_input(x)
    return layout


def check_attention_mask(attention_mask: Tensor, x: Tensor, layout: Layout) -> None:
    if not layout._is_sequence:
        raise ValueError(
            "attention_mask needs a sequence layout; pass layout=Tokens(), AttentionMap() or 'NCL'"
        )
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask is a {type(attention_mask).__name__}; pass a tensor of (N, T)")
    if layout._pads_columns and x.shape[2] != x.shape[3]:
        raise ValueError(
            f"attention_mask needs square maps, but x has shape {tuple(x.shape)}; leave attention_mask out"
        )
    expected = layout._padding_shape(x)
    if attention_mask.shape != expected:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; pass (N, T), here {expected}, "
            "with nonzero for a real token"
        )
    if attention_mask.device != x.device:
        raise ValueError(f"attention_mask is on {attention_mask.device}; move it to {x.device}, where x is")


def real_tokens(attention_mask: Tensor) -> Tensor:
    """Contiguous flags. Only a floating-point mask is looked at, so no other waits for a GPU."""
    if attention_mask.is_floating_point() and _has_readable_values(attention_mask):
        least, most = torch.stack(attention_mask.aminmax()).tolist()
        if least < 0 or most == 0:
            raise ValueError(
                "attention_mask has negative values or only zeros, as an additive mask does; pass nonzero "
                "for a real token and 0 for padding, as in attention_mask == 0"
            )
    return attention_mask.bool().contiguous()


def _has_readable_values(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) not in PLAIN or is_transforming():
        return False
    if tensor.is_meta or tensor.numel() == 0:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _check_axes(layout: Layout, x: Tensor, axes: int) -> None:
    if x.dim() != axes:
        raise ValueError(
            f"layout={layout!r} needs {axes} axes, but x has shape {tuple(x.shape)}; "
            "pass a layout that matches the shape of x"
        )

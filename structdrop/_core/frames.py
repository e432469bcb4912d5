"""Where the planes of an input and an output lie in memory, in one of the three orders that kernels know.

- Planar: a plane's elements are adjacent, as in NCHW.
- Interleaved: channels are adjacent, as in channels_last.
- By rows: a row of each plane follows the same row of the last, as the heads of `(N, T, C)` do.
"""

import math
from typing import NamedTuple

from torch import Tensor

from .layouts import Layout


class Strides(NamedTuple):
    """In elements."""

    sample: int
    channel: int
    step: int  # along a plane, to its next element; or by rows, to its next row


class Frame(NamedTuple):
    samples: int
    channels: int
    size: int  # of a plane
    interleaved: bool
    row: int  # elements in a row, or 0 in the other two orders
    sequence: bool  # whether the next call may well have another size
    x: Strides
    y: Strides

    def planes(self, tensor: Tensor, strides: Strides) -> Tensor:
        """`tensor` as `(N, C, rows, elements in each)`."""
        row = self.row or 1
        return tensor.as_strided((self.samples, self.channels, self.size // row, row), (*strides, 1))


def is_interleaved(planes: Tensor, layout: Layout) -> bool:
    return not layout._is_sequence and planes.shape[1] > 1 and planes.stride(1) == 1


def frame_for(layout: Layout, x: Tensor, y: Tensor) -> Frame | None:
    """The frame in the order of `y`, if `x` and `y` both have that order."""
    x, y = layout._planes(x), layout._planes(y)
    interleaved = is_interleaved(y, layout)
    row = y.shape[3] if layout._by_rows else 0
    x_strides, y_strides = (_by_rows(each) if row else _flat(each, interleaved) for each in (x, y))
    if x_strides is None or y_strides is None:
        return None
    samples, channels, *map = y.shape
    return Frame(
        samples, channels, math.prod(map), interleaved, row, layout._is_sequence, x_strides, y_strides
    )


def _flat(planes: Tensor, interleaved: bool) -> Strides | None:
    """The strides, if one step leads through all of a map's axes."""
    size = 1
    step = 0 if interleaved else 1
    for axis in range(planes.dim() - 1, 1, -1):
        if planes.shape[axis] > 1:
            if size == 1:
                step = planes.stride(axis)
            elif planes.stride(axis) != size * step:
                return None
            size *= planes.shape[axis]
    if (planes.stride(1) if interleaved else step) != 1:
        return None
    # An axis of length 1 may have any stride. These keep the alignment, and let N merge with C.
    sample = _stride(planes, 0)
    return Strides(sample, planes.stride(1) if planes.shape[1] > 1 else sample, step)


def _by_rows(planes: Tensor) -> Strides | None:
    row = planes.shape[3]
    if planes.shape[1] * row > 1 and planes.stride(3 if row > 1 else 1) != 1:
        return None
    return Strides(_stride(planes, 0), row, _stride(planes, 2))


def _stride(planes: Tensor, axis: int) -> int:
    return planes.stride(axis) if planes.shape[axis] > 1 else 0

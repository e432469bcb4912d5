"""Where the planes of an input and an output lie in memory, in one of the three orders that kernels know.

- Planar: a plane's elements are adjacent, as in NCHW.
- Interleaved: channels are adjacent, as in channels_last.
- By rows: a row of each plane follows the same row of the last, as the heads of `(N, T, C)` do.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ._layouts import SEQUENCES, Layout, as_planes

# In elements: to the next sample, to the next channel, and along a plane to its next element or row.
Strides = tuple[int, int, int]


class Frame(NamedTuple):
    samples: int
    channels: int
    size: int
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
    return layout.name not in SEQUENCES and planes.shape[1] > 1 and planes.stride(1) == 1


@lru_cache(maxsize=4096)
def frame_for(
    layout: Layout, shape: tuple[int, ...], x_strides: tuple[int, ...], y_strides: tuple[int, ...]
) -> Frame | None:
    """The frame in the order of `y`, if `x` and `y` both have that order."""
    x, y = (as_planes(torch.empty_strided(shape, s, device="meta"), layout) for s in (x_strides, y_strides))
    interleaved, row = is_interleaved(y, layout), y.shape[3] if layout.name == "tokens" else 0
    source, target = (_by_rows(each) if row else _flat(each, interleaved) for each in (x, y))
    if source is None or target is None:
        return None
    size = math.prod(y.shape[2:])
    return Frame(y.shape[0], y.shape[1], size, interleaved, row, layout.name in SEQUENCES, source, target)


def _flat(planes: Tensor, interleaved: bool) -> Strides | None:
    size, step = 1, 0 if interleaved else 1
    for length, stride in zip(planes.shape[:1:-1], planes.stride()[:1:-1], strict=True):
        if length > 1:
            if size == 1:
                step = stride
            elif stride != size * step:
                return None
            size *= length
    if (planes.stride(1) if interleaved else step) != 1:
        return None
    # An axis of length 1 may have any stride. These keep the alignment, and let N merge with C.
    sample = _stride(planes, 0)
    return sample, planes.stride(1) if planes.shape[1] > 1 else sample, step


def _by_rows(planes: Tensor) -> Strides | None:
    row = planes.shape[3]
    if planes.shape[1] * row > 1 and planes.stride(3 if row > 1 else 1) != 1:
        return None
    return _stride(planes, 0), row, _stride(planes, 2)


def _stride(planes: Tensor, axis: int) -> int:
    return planes.stride(axis) if planes.shape[axis] > 1 else 0

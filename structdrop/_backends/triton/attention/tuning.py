"""The tile of each attention kernel. No length has a say in it, so all lengths share a compilation.

The choices rest on registers and instruction counts, not on timings. An H100's multiprocessor holds two
programs or more of each, and each fits in the 99 KB of shared memory of the smaller Ampere and Ada GPUs.
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import triton.language as tl
from triton import next_power_of_2

ALIGNMENT = 8  # elements: the rows of every input begin on 16 bytes

# A multiple of the queries in any tile of the key's gradient, and a divisor of those in any of the query's.
ROWS_ROUNDED_TO = 32

KernelName = Literal["attend", "seeds", "attend by rows", "query gradient", "key gradient"]


class Tile(NamedTuple):
    """What is compiled in. Each field is a `tl.constexpr`."""

    queries: Any
    keys: Any
    head: Any  # its channels, a multiple of `ALIGNMENT`
    channels: Any  # `head`, rounded up to a power of two


class Shape(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int  # how many turns of the loop its loads may run ahead
    registers: int = 255  # the most that a thread may have


class Shapes(NamedTuple):
    """A head over 64 has twice the sums to hold, and a bias is one more tile."""

    plain: Shape
    biased: Shape
    wide: Shape
    wide_and_biased: Shape


_SEEDS = Shapes(Shape(64, 64, 4, 3), Shape(64, 32, 4, 2), Shape(64, 64, 4, 2), Shape(64, 32, 4, 2))

# Its four warps split the channels too, and so it needs the fewest registers.
_SMALLEST = Shape(32, 32, 4, 2)

# Hopper's tensor cores read their factors from shared memory. The key's gradient holds two results, so it has
# the least room.
_HOPPER: dict[KernelName, Shapes] = {
    "attend": Shapes(
        Shape(128, 64, 8, 3, 128), Shape(128, 32, 8, 3, 128), Shape(64, 64, 4, 2), Shape(64, 32, 4, 2)
    ),
    "seeds": _SEEDS,
    "attend by rows": Shapes(
        Shape(64, 64, 4, 3, 168), Shape(64, 64, 4, 2), Shape(64, 64, 4, 2), Shape(64, 32, 4, 2)
    ),
    "query gradient": Shapes(
        Shape(128, 32, 4, 3), Shape(64, 64, 4, 2), Shape(64, 64, 4, 2), Shape(64, 32, 4, 2)
    ),
    "key gradient": Shapes(
        Shape(32, 64, 4, 2), Shape(32, 64, 4, 2), Shape(32, 64, 4, 2), Shape(16, 64, 4, 2)
    ),
}

# Ampere's need their factors in registers too.
_OTHERS: dict[KernelName, Shapes] = {
    "attend": Shapes(Shape(128, 32, 8, 3), Shape(64, 32, 4, 2), Shape(64, 32, 4, 2), _SMALLEST),
    "seeds": _SEEDS,
    "attend by rows": Shapes(Shape(64, 64, 4, 2), Shape(64, 32, 4, 2), Shape(128, 32, 8, 2), _SMALLEST),
    "query gradient": Shapes(Shape(128, 32, 8, 3), Shape(64, 32, 4, 2), Shape(64, 32, 4, 2), _SMALLEST),
    "key gradient": Shapes(Shape(32, 64, 4, 3), _SMALLEST, _SMALLEST, _SMALLEST),
}


@cache
def choose(kernel: KernelName, capability: int, head: int, biased: bool) -> tuple[Shape, Tile]:
    shapes = (_HOPPER if capability == 90 else _OTHERS)[kernel]
    if head > 64:
        shape = shapes.wide_and_biased if biased else shapes.wide
    else:
        shape = shapes.biased if biased else shapes.plain
    channels = max(next_power_of_2(head), 16)
    return shape, Tile(*map(tl.constexpr, (shape.queries, shape.keys, head, channels)))

"""The geometry of a spec on one shape, worked out once for every backend."""

import math
from functools import lru_cache
from typing import NamedTuple

from ._spec import Rate, Spec

WORD = 32  # elements in one word of a mask

# Shifts to each side in one pass. One pass then serves blocks up to 9, and two up to 49.
TAPS = 4


class Pass(NamedTuple):
    """One step of dilation: a plane's bits, ORed with themselves moved along one axis."""

    axis: int  # counted from the last
    stride: int  # between neighbours on the axis, in a plane's row-major order
    period: int  # stride times the axis's length; no bit crosses a multiple of it
    shifts: tuple[int, ...]  # in steps along the axis; positive is towards its end


class Plan(NamedTuple):
    spec: Spec
    map: tuple[int, ...]
    reaches: tuple[tuple[int, int], ...]  # for each axis, how far a block runs before and after its seed
    cover: float  # how many seeds could drop an element; 1 where p is the seed rate itself
    passes: tuple[Pass, ...]


@lru_cache(maxsize=4096)
def plan_for(spec: Spec, map: tuple[int, ...]) -> Plan:
    block = spec.block * len(map) if len(spec.block) == 1 else spec.block
    reaches = tuple(((size - 1) // 2, size // 2) for size in block)
    axes = list(zip(map, reaches, strict=True))
    cover = math.prod(_axis_cover(length, reach) for length, reach in axes) if spec.rate == "fraction" else 1
    passes = []
    for axis, (length, reach) in enumerate(axes):
        stride = math.prod(map[axis + 1 :])
        for shifts in _axis_shifts(length, reach):
            passes.append(Pass(len(map) - 1 - axis, stride, stride * length, shifts))
    return Plan(spec, map, reaches, float(cover), tuple(passes))


def seed_rate(p: Rate, cover: float) -> Rate:
    return p if cover == 1 else 1 - (1 - p) ** (1 / cover)


def mask_shape(spec: Spec, planes: tuple[int, ...]) -> tuple[int, int, int]:
    """Bit `i % 32` of `mask[n, c, i // 32]` is set where element `i` of that plane is dropped."""
    samples = 1 if spec.share == "batch" else planes[0]
    channels = planes[1] if spec.share == "none" else 1
    return samples, channels, (math.prod(planes[2:]) + WORD - 1) // WORD


def scale_shape(spec: Spec, planes: tuple[int, ...]) -> tuple[int, int]:
    return mask_shape(spec, planes)[:2] if spec.rescale == "plane" else (1, 1)


def _axis_cover(length: int, reach: tuple[int, int]) -> float:
    """The mean number of positions on an axis whose block reaches an element."""
    sides = [min(side, length - 1) for side in reach]
    return 1 + sum(side - side * (side + 1) / (2 * length) for side in sides)


def _axis_shifts(length: int, reach: tuple[int, int]) -> list[tuple[int, ...]]:
    """Grow a block in passes. Once it runs `grown` from its seed, shifts `grown + 1` apart leave no gap."""
    # Cut at a power of two, not at the length itself, so that maps of like size share a compiled kernel.
    before, after = (min(side, (1 << (length - 1).bit_length()) - 1) for side in reach)
    passes, grown = [], 0
    while grown < max(before, after):
        steps = [(grown + 1) * tap for tap in range(1, TAPS + 1)]
        back = {-min(step, before - grown) for step in steps if before > grown}
        forth = {min(step, after - grown) for step in steps if after > grown}
        passes.append(tuple(sorted(back | forth)))
        grown += steps[-1]
    return passes

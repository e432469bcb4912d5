"""The geometry of a spec on one shape, worked out once for every backend."""

import math
from functools import lru_cache
from typing import NamedTuple

from ._spec import Rate, Spec

WORD = 32  # elements in one word of a mask

# Shifts to each side in one pass. One pass then serves blocks up to 9, and two up to 49.
TAPS = 4

# Sequences up to this long are dilated alike, so that they share a compiled kernel.
SHORT_SEQUENCE = 512

Reach = tuple[int, int]  # how far a block runs before and after its seed


class Pass(NamedTuple):
    """One step of dilation: a plane's bits, ORed with themselves moved along one axis."""

    axis: int  # counted from the last
    stride: int  # between neighbours on the axis, in a plane's row-major order
    period: int  # stride times the axis's length; no bit crosses a multiple of it
    margin: int  # bits this many steps from either end of the axis are first cleared; no shift is longer
    shifts: tuple[int, ...]  # in steps along the axis; positive is towards its end


class Plan(NamedTuple):
    spec: Spec
    map: tuple[int, ...]
    reaches: tuple[Reach, ...]
    margins: tuple[int, ...]  # for each axis, the positions at either end that cannot be seeds
    covers: tuple[float, ...]  # for each axis, the mean number of positions whose block reaches an element
    gain: float  # the seed rate over p, unless p is a fraction
    passes: tuple[Pass, ...]


@lru_cache(maxsize=4096)
def plan_for(spec: Spec, map: tuple[int, ...], sequence: bool = False) -> Plan:
    block = _block(spec, map)
    reaches = tuple(((size - 1) // 2, size // 2) for size in block)
    if spec.rate == "timm":  # its even blocks run further back than forth
        reaches = tuple((after, before) for before, after in reaches)
    margins = tuple(size // 2 if spec.rate == "torchvision" else 0 for size in block)
    passes = []
    for axis, (length, reach, margin) in enumerate(zip(map, reaches, margins, strict=True)):
        stride = math.prod(map[axis + 1 :])
        for i, shifts in enumerate(_axis_shifts(max(length, SHORT_SEQUENCE * sequence), reach)):
            passes.append(Pass(len(map) - 1 - axis, stride, stride * length, 0 if i else margin, shifts))
    covers = tuple(_axis_cover(length, reach) for length, reach in zip(map, reaches, strict=True))
    return Plan(spec, map, reaches, margins, covers, _gain(spec, map, block), tuple(passes))


def seed_rate(p: Rate, plan: Plan) -> Rate:
    if plan.spec.rate == "fraction":
        cover = math.prod(plan.covers)
        return p if cover == 1 else 1 - (1 - p) ** (1 / cover)
    return min(p * plan.gain, 1.0) if isinstance(p, float) else (p * plan.gain).clamp(max=1)


def mask_shape(spec: Spec, planes: tuple[int, ...], padded: bool) -> tuple[int, int, int]:
    """Bit `i % 32` of `mask[n, c, i // 32]` is set where element `i` of that plane is dropped."""
    samples = 1 if spec.share == "batch" and not padded else planes[0]
    channels = planes[1] if spec.share == "none" else 1
    return samples, channels, (math.prod(planes[2:]) + WORD - 1) // WORD


def scale_shape(spec: Spec, mask: tuple[int, int, int]) -> tuple[int, int]:
    return mask[:2] if spec.rescale == "plane" else (1, 1)


def _block(spec: Spec, map: tuple[int, ...]) -> tuple[int, ...]:
    block = spec.block * len(map) if len(spec.block) == 1 else spec.block
    if spec.rate == "torchvision":
        return (min(*block, *map),) * len(map)
    if spec.rate == "timm":
        return tuple(min(size, length) for size, length in zip(block, map, strict=True))
    return block


def _gain(spec: Spec, map: tuple[int, ...], block: tuple[int, ...]) -> float:
    """The peers divide p by a block's area. Two of them then allow for the blocks that would not fit."""
    if spec.rate in ("fraction", "seed"):
        return spec.gain
    gain = spec.gain / math.prod(block)
    if spec.rate == "dropblock":
        return gain
    return gain * math.prod(length / (length - size + 1) for size, length in zip(block, map, strict=True))


def _axis_cover(length: int, reach: Reach) -> float:
    sides = [min(side, length - 1) for side in reach]
    return 1 + sum(side - side * (side + 1) / (2 * length) for side in sides)


def _axis_shifts(length: int, reach: Reach) -> list[tuple[int, ...]]:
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

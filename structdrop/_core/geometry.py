"""The geometry of a spec on one shape of map, worked out once for every backend."""

import math
from typing import NamedTuple

from torch import Tensor

from .checks import check_block
from .spec import Chance, LiveRate, SeedRate, Spec

# Shifts to each side in one pass. One pass then serves blocks up to 9, and two up to 49.
TAPS = 4

# Sequences up to this long are dilated alike, so that they share a compiled kernel.
SHORT_SEQUENCE = 512


class Reach(NamedTuple):
    """How far a block runs from its seed, on one axis."""

    before: int
    after: int


class Pass(NamedTuple):
    """One step of dilation: a plane's bits, ORed with themselves moved along one axis."""

    axis: int  # counted from the last
    stride: int  # between neighbours on the axis, in a plane's row-major order
    period: int  # stride times the axis's length; no bit crosses a multiple of it
    margin: int  # bits this many steps from either end of the axis are first cleared; no shift is longer
    shifts: tuple[int, ...]  # in steps along the axis; positive is towards its end


class Geometry(NamedTuple):
    spec: Spec
    map: tuple[int, ...]
    reaches: tuple[Reach, ...]
    margins: tuple[int, ...]  # for each axis, the positions at either end that cannot be seeds
    covers: tuple[float, ...]  # for each axis, the mean number of positions whose block reaches an element
    exponent: float  # in `seed_rate`
    passes: tuple[Pass, ...]
    # In the per-token form:
    attention: bool = False  # whether rows are queries, and columns keys
    run: int = 1  # how many adjacent rows use the same draws

    @property
    def is_elementwise(self) -> bool:
        """Whether an element's output needs nothing from any other, as in Dropout."""
        spec = self.spec
        return spec.share == "none" and not (self.passes or spec.counts_drops or spec.salient)

    def seed_rate(self, p: Chance) -> SeedRate:
        if self.exponent == 1:
            return p
        return LiveRate(p, self.exponent) if isinstance(p, Tensor) else 1 - (1 - p) ** self.exponent


def geometry_for(
    spec: Spec, map: tuple[int, ...], sequence: bool = False, attention: bool = False, signals: bool = False
) -> Geometry:
    """A causal spec takes the per-token form, except on `signals`, whose rows are single elements."""
    check_block(spec.block)  # an exported program brings its spec straight to an operator
    block = spec.block * len(map) if len(spec.block) == 1 else spec.block
    run = 1
    if spec.causal and not signals:  # a block spans tokens through their draws, not by dilation
        run, block = block[0], (1, *block[1:])
    reaches = tuple(_reach(size, spec.leans_back) for size in block)
    if spec.causal:  # no block reaches an earlier row
        reaches = (Reach(0, block[0] - 1), *reaches[1:])
    margins = tuple(size // 2 if spec.stays_inside else 0 for size in block)
    passes = []
    for axis, (length, reach, margin) in enumerate(zip(map, reaches, margins, strict=True)):
        stride = math.prod(map[axis + 1 :])
        for shifts in _axis_shifts(max(length, SHORT_SEQUENCE) if sequence else length, reach):
            passes.append(Pass(len(map) - 1 - axis, stride, stride * length, margin, shifts))
            margin = 0  # only seeds must keep out of it, and only the first pass sees those
    covers = tuple(_axis_cover(length, reach) for length, reach in zip(map, reaches, strict=True))
    if spec.causal:  # an axis of tokens counts as endless, since its length tells of later tokens
        covers = (block[0], block[1] if attention else covers[1])
    exponent = 1 / math.prod(covers) if spec.fraction else float(run)
    return Geometry(spec, map, reaches, margins, covers, exponent, tuple(passes), attention, run)


def _reach(size: int, leans_back: bool) -> Reach:
    shorter, longer = (size - 1) // 2, size // 2
    return Reach(longer, shorter) if leans_back else Reach(shorter, longer)


def _axis_cover(length: int, reach: Reach) -> float:
    sides = [min(side, length - 1) for side in reach]
    return 1 + sum(side - side * (side + 1) / (2 * length) for side in sides)


def _axis_shifts(length: int, reach: Reach) -> list[tuple[int, ...]]:
    """Grow a block in passes. Once it runs `grown` from its seed, shifts `grown + 1` apart leave no gap."""
    # Cut at a power of two, not at the length itself, so that maps of like size share a compiled kernel.
    before, after = (min(side, (1 << (length - 1).bit_length()) - 1) for side in reach)
    passes = []
    grown = 0
    while grown < max(before, after):
        steps = [(grown + 1) * tap for tap in range(1, TAPS + 1)]
        back = {-min(step, before - grown) for step in steps if before > grown}
        forth = {min(step, after - grown) for step in steps if after > grown}
        passes.append(tuple(sorted(back | forth)))
        grown += steps[-1]
    return passes

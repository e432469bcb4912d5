"""Each library's rules for its blocks and its seed rate, as plain geometry on one shape of map."""

import math
from typing import NamedTuple

from .._core.spec import Rescale, Share, Spec


class Rule(NamedTuple):
    spec: Spec
    gain: float  # the seed rate over the library's p


def torchvision_rule(block_size: int, map: tuple[int, ...], rescale: Rescale) -> Rule:
    """A square block, cut to the map's shortest side, that lies wholly inside the map."""
    block = (min(block_size, *map),) * len(map)
    spec = Spec(False, block, "none", False, rescale, stays_inside=True)
    return Rule(spec, 1 / math.prod(block) * _positions_over_fits(block, map))


def timm_rule(
    block_size: int, map: tuple[int, ...], share: Share, rescale: Rescale, gamma_scale: float
) -> Rule:
    """A block that is cut to each axis. Seeds lie anywhere, though at the rate for blocks that fit."""
    block = tuple(min(block_size, length) for length in map)
    spec = Spec(False, block, share, False, rescale, leans_back=True)
    return Rule(spec, gamma_scale / math.prod(block) * _positions_over_fits(block, map))


def dropblock_rule(block_size: int, map: tuple[int, ...]) -> Rule:
    """Seeds lie anywhere, at p over a block's area, and a sample has one mask."""
    return Rule(Spec(False, (block_size,), "channels", False, "batch"), 1 / block_size ** len(map))


def _positions_over_fits(block: tuple[int, ...], map: tuple[int, ...]) -> float:
    """The map's positions, over those at which a whole block fits."""
    return math.prod([length / (length - size + 1) for size, length in zip(block, map, strict=True)])

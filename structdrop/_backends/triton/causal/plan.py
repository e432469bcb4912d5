"""How the causal kernels cut their work among programs and threads. Nothing compiled depends on a length."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ..general import tuning
from ..general.tuning import GROUP, WARP, WIDEST, Tiling

_CHUNKS = 4  # a bundle's bytes


class Tuning(NamedTuple):
    """The table. It rests on instruction counts, not on timings."""

    # Longer rows, or larger blocks, take a launch for each step.
    longest_row: int = 4096
    largest_block: int = 32
    # Attention's rows are rounded up to a power of two, and to this at least.
    fewest_keys: int = 128
    # A tile has this many rows, within these bounds on its threads.
    rows: int = 8
    threads: tuple[int, int] = (128, 512)
    # A program reads rows before its own. It takes these many times as many in all: the more, the less is
    # read twice, but the fewer programs there are.
    runs: tuple[int, int] = (4, 16)
    # The warps that keep a large GPU busy.
    busy_warps: int = 4096
    # The chunks of a signal that a warp loads at once.
    signal_chunks: int = 2


TUNING = Tuning()


class RowShape(NamedTuple):
    size: int  # of a row, or of a signal
    is_fixed: bool  # whether every call has that size, as a head's channels do
    itemsize: int
    alignment: int  # a number of elements that divides every stride and base address
    far: bool  # whether positions, or the masks' offsets, need 64 bits


class Cut(NamedTuple):
    """Of each signal, as `signals` describes it."""

    segments: int
    span: int
    lead: int


class Tile(NamedTuple):
    rows: int
    warps: int
    vector: int
    tiling: Tiling


def is_one_launch(row: int, block: tuple[int, ...]) -> bool:
    return row <= TUNING.longest_row and max(block) <= TUNING.largest_block


def tile_of_rows(shape: RowShape) -> Tile:
    """A thread takes up to four groups of one row. Two lanes at least share a row, to fill a sector."""
    vector = _vector(shape)
    width = shape.size if shape.is_fixed else max(next_power_of_2(shape.size), TUNING.fewest_keys)
    groups = cdiv(min(width, TUNING.longest_row), GROUP)
    lanes = max(next_power_of_2(cdiv(groups, _CHUNKS)), 2)
    fewest, most = TUNING.threads
    threads = min(max(TUNING.rows * lanes, fewest), most)
    rows = threads // lanes
    tiling = tuning.planar_tiling(vector, rows, lanes, cdiv(groups, lanes), shape.far)
    return Tile(rows, threads // WARP, vector, tiling)


def tiles_of_a_run(tile: Tile, above: int) -> tuple[int, int]:
    """The fewest and the most tiles that a program takes, if a block reaches `above` rows past its seed."""
    fewest, most = (max(cdiv(times * above, tile.rows), 1) for times in TUNING.runs)
    return fewest, most


def run_of_rows(tile: Tile, above: int, rows: int) -> int:
    """How many of all the `rows` a program writes. With those `above` them, they fill whole tiles."""
    fewest, most = tiles_of_a_run(tile, above)
    affordable = rows * tile.warps // (tile.rows * TUNING.busy_warps)
    return min(max(affordable, fewest), most) * tile.rows - above


def shifts(reach: int, rows: int) -> tuple[int, ...]:
    """Those that grow a bit over `reach` more rows. Each doubles its length, up to a tile's `rows`."""
    steps: list[int] = []
    while sum(steps) < reach:
        steps.append(min(sum(steps) + 1, reach - sum(steps), rows))
    return tuple(steps)


def tile_of_a_signal(shape: RowShape) -> Tile:
    vector = _vector(shape)
    return Tile(1, 1, vector, tuning.planar_tiling(vector, 1, WARP, TUNING.signal_chunks, shape.far))


def cut_of_signals(planes: int, size: int, block: int) -> Cut:
    """Into as many segments as keep the GPU busy, if each is then long beside its lead."""
    tile = WARP * TUNING.signal_chunks  # groups
    tiles, lead = cdiv(size, tile * GROUP), cdiv(block - 1, tile * GROUP)
    wanted = max(TUNING.busy_warps // planes, 1)
    span = max(cdiv(tiles, wanted), TUNING.runs[1] * max(lead, 1))
    return Cut(cdiv(tiles, span), min(span, tiles) * tile, lead * tile)


def _vector(shape: RowShape) -> int:
    """Where the alignment changes with the size, only the widest access and the narrowest are compiled."""
    widest = WIDEST // shape.itemsize
    vector = math.gcd(widest, shape.alignment, shape.size)
    return vector if shape.is_fixed or vector == widest else 1

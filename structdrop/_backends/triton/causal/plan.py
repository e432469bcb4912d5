"""How the causal kernels cut their work among programs and threads. Nothing compiled depends on a length."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ...._core.masks import WORD
from ..general import tuning
from ..general.tuning import GROUP, WARP, WIDEST, Tiling

_CHUNKS = 4  # a bundle's bytes


class Tuning(NamedTuple):
    """The table. It rests on instruction counts and registers."""

    # Longer rows, or wider blocks, take a launch for each step.
    longest_row: int = 16384
    widest_block: int = 32
    # Attention's rows are rounded up to a power of two, and to this at least.
    fewest_keys: int = 128
    # The most groups of a row that a thread takes: if the row is then shared by less than a warp, and if not.
    chunks: tuple[int, int] = (3, _CHUNKS)
    # The bytes that a thread loads before it uses any. They set how many rows of a run it takes.
    held_bytes: int = 256
    # With this many threads in a program, each holds half as much, and so needs 128 registers at most.
    many_threads: int = 256
    # The fewest threads of a program. A program takes rows of one sample, so short ones leave some idle.
    threads: int = 64

    # The warps that keep a large GPU busy.
    busy_warps: int = 4096
    # The chunks of a signal that a warp loads at once.
    signal_chunks: int = 2
    # A segment of a signal is at least this many times as long as what its program reads before it.
    span_over_lead: int = 16


TUNING = Tuning()


class RowShape(NamedTuple):
    size: int  # of a row, or of a signal
    is_fixed: bool  # whether every call has that size, as a head's channels do
    itemsize: int
    alignment: int  # a number of elements that divides every stride and base address
    far: bool  # whether positions, or the masks' offsets, need 64 bits


class Segmentation(NamedTuple):
    """Of each signal, as `signals` describes it."""

    segments: int
    span: int
    lead: int


class Tile(NamedTuple):
    rows: int
    warps: int
    vector: int
    tiling: Tiling
    depth: int = 1  # how many tiles a program takes, each a token after the last


def is_one_launch(row: int, width: int) -> bool:
    return row <= TUNING.longest_row and width <= TUNING.widest_block


def tile_of_rows(shape: RowShape, run: int) -> Tile:
    """A thread takes up to four groups of one row. Two lanes at least share a row, to fill a sector.

    The tile's depth cuts a run into equal parts, as few as fit in a thread's registers.
    """
    vector = _vector(shape)
    width = shape.size if shape.is_fixed else max(next_power_of_2(shape.size), TUNING.fewest_keys)
    groups = cdiv(min(width, TUNING.longest_row), WORD) * WORD // GROUP
    few, many = (next_power_of_2(cdiv(groups, chunks)) for chunks in reversed(TUNING.chunks))
    lanes = max(min(many, WARP), few, 2)
    chunks, threads = cdiv(groups, lanes), max(TUNING.threads, lanes)
    # An element that is loaded alone takes a whole register.
    row_bytes = chunks * GROUP * max(shape.itemsize, 4 // vector)
    held = TUNING.held_bytes // (1 + (threads >= TUNING.many_threads))
    parts = cdiv(run, max(held // row_bytes, 1))
    tiling = tuning.planar_tiling(vector, threads // lanes, lanes, chunks, shape.far)
    return Tile(threads // lanes, threads // WARP, vector, tiling, cdiv(run, parts))


def tile_of_a_signal(shape: RowShape) -> Tile:
    vector = _vector(shape)
    return Tile(1, 1, vector, tuning.planar_tiling(vector, 1, WARP, TUNING.signal_chunks, shape.far))


def segment_signals(planes: int, size: int, block: int) -> Segmentation:
    """Into as many segments as keep the GPU busy, if each is then long beside its lead."""
    tile = WARP * TUNING.signal_chunks  # groups
    tiles, lead = cdiv(size, tile * GROUP), cdiv(block - 1, tile * GROUP)
    wanted = max(TUNING.busy_warps // planes, 1)
    span = max(cdiv(tiles, wanted), TUNING.span_over_lead * max(lead, 1))
    return Segmentation(cdiv(tiles, span), min(span, tiles) * tile, lead * tile)


def _vector(shape: RowShape) -> int:
    """Where the alignment changes with the size, only the widest access and the narrowest are compiled."""
    widest = WIDEST // shape.itemsize
    vector = math.gcd(widest, shape.alignment, shape.size)
    return vector if shape.is_fixed or vector == widest else 1

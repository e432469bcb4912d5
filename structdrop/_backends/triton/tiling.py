"""Chooses the shape of a launch. Sizes are bucketed here, since each `Tiling` is a compilation.

The choices rest on instruction counts and registers (`bench/instructions.py`), not on timings.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv, knobs, next_power_of_2

from ..._frames import Frame
from ..._plan import TAPS, WORD, Pass

_LARGEST_MAP = 64 * 64

# The sizes to which planes by rows are rounded up. The last is a head of 64 on 512 tokens.
_SEQUENCE_BUCKETS = (2**11, 2**13, 2**15)

# A kernel's passes are one flat tuple, since Triton takes no nested ones. Each pass is a record of its
# axis, whether that is the outermost, its margin, and its shifts padded with zeros.
RECORD = 3 + 2 * TAPS

_SECTOR, _LINE = 32, 128  # bytes: the least that memory delivers, and what one request can

# What `bench/test_settings.py` varies: the threads of a fused program whose strip is in registers, and of one
# that sweeps it; those of a tiled program; and the groups that a thread of the first kind holds.
_LEAST_THREADS, _SWEEP_THREADS, _TILE_THREADS, _MOST_CHUNKS = 32, 128, 128, 8


class Planes(NamedTuple):
    """What a launch works on."""

    samples: int
    channels: int
    size: int
    interleaved: bool
    row: int
    sequence: bool
    itemsize: int  # of x, or of a mask's word where x is not read
    alignment: int  # a number of elements that divides every stride and base address
    extent: int  # no offset within a sample, or within the mask, is larger


class Tiling(NamedTuple):
    """What is compiled in. The compiler wants each field in a `tl.constexpr`, the interpreter bare."""

    interleaved: Any
    row: Any  # its length, or 0 unless by rows
    vector: Any  # elements in one access
    planes: Any  # in a strip
    groups: Any  # of each plane, in a chunk
    chunks: Any  # in a tile
    words: Any  # of a plane's mask, rounded up; 0 in a tiled launch
    resident: Any  # whether a strip is one tile
    index: Any  # the type of offsets
    # What is known to be whole needs no bounds check.
    whole_strips: Any
    whole_chunks: Any
    whole_groups: Any


class Launch(NamedTuple):
    programs: int
    warps: int
    tiling: Tiling
    strip: int
    vector: int
    channels: int  # this and `size` are as kernels take them, one of them in vectors
    size: int


def fits_one_program(frame: Frame) -> bool:
    """Attention maps never do. Their alignment changes with T, so each bucket would be two compilations."""
    if frame.sequence:
        return frame.row > 0 and frame.size <= _SEQUENCE_BUCKETS[-1]
    return frame.size <= _LARGEST_MAP


@lru_cache(maxsize=4096)
def fused(planes: Planes) -> Launch:
    """A program for each strip. A thread takes several groups, so that its fixed costs are spread."""
    groups = cdiv(planes.size, 8)
    if planes.sequence:
        threads = min(_bucket(planes) // 32, 2 * _SWEEP_THREADS)
        return _launch(planes, _vector(planes, 16), 1, threads, 4, threads, fused=True)
    if not planes.interleaved:
        vector = _vector(planes, 16)
        # A narrow access is coalesced only if a chunk runs a long way along each plane.
        least = _LINE // 16 if vector * planes.itemsize < 8 else 1
        across = min(max(next_power_of_2(cdiv(groups, _MOST_CHUNKS)), least), next_power_of_2(groups))
        chunks = cdiv(groups, across)
        threads = max(across, _LEAST_THREADS)
        strip = threads * (_MOST_CHUNKS // next_power_of_2(chunks)) // across
        if 2 * chunks <= _MOST_CHUNKS and (planes.itemsize == 8 or planes.channels % strip):
            strip //= 2  # wide elements, or a bounds check for each plane, would not fit in the registers
        return _launch(planes, vector, strip, across, chunks, threads, fused=True)
    if planes.size <= 1024:
        vector = _vector(planes, 4)
        # Two 16-bit planes a thread fill its registers at 7 chunks, or at 4 if it must check bounds too.
        most_chunks = 8 if vector == 1 else 7 if planes.channels % 64 == 0 else 4
        across = next_power_of_2(cdiv(groups, min(most_chunks, _MOST_CHUNKS)))
        chunks = cdiv(groups, across)
        threads = max(_LEAST_THREADS, _SECTOR // (vector * planes.itemsize) * across)
        return _launch(planes, vector, threads * vector // across, across, chunks, threads, fused=True)
    # Sweeps find their strip in cache only if it is small, so it is one sector wide.
    vector, strip = _vector(planes, 8), _SECTOR // planes.itemsize
    return _launch(planes, vector, strip, _SWEEP_THREADS * vector // strip, 1, _SWEEP_THREADS, fused=True)


@lru_cache(maxsize=4096)
def tiled(planes: Planes, groups_a_thread: int = 4) -> Launch:
    """A program for each tile."""
    vector = _vector(planes, 16)
    whole_plane = max(next_power_of_2(cdiv(planes.size, 8)), WORD // 8)
    if planes.sequence:
        strip = math.gcd(planes.channels, 4)
        return _launch(planes, vector, strip, 4 * _TILE_THREADS // strip, 1, _TILE_THREADS, fused=False)
    if planes.interleaved:
        room = _TILE_THREADS * max(vector, groups_a_thread)
        strip = max(min(32 * vector, 2 * _LINE // planes.itemsize), room // whole_plane)
    else:
        room = _TILE_THREADS * min(groups_a_thread, 4 * vector)
        strip = room // min(whole_plane, 32)
    strip = min(strip, next_power_of_2(planes.channels))
    return _launch(planes, vector, strip, min(room // strip, whole_plane), 1, _TILE_THREADS, fused=False)


@lru_cache(maxsize=4096)
def records(passes: tuple[Pass, ...], axes: int) -> tuple[int, ...]:
    """With no pass to make, one that shifts nothing, since the last pass also trims the mask."""
    flat = [(each.axis, int(each.axis == axes - 1), each.margin, *each.shifts) for each in passes] or [(0, 1)]
    return tuple(value for record in flat for value in record + (0,) * (RECORD - len(record)))


def _vector(planes: Planes, most_bytes: int) -> int:
    length = planes.channels if planes.interleaved else planes.row or planes.size
    most = max(most_bytes // planes.itemsize, 1)
    vector = math.gcd(most, planes.alignment, length)
    # An attention map's alignment changes with T. It gets the widest access or the narrowest.
    return 1 if planes.sequence and not planes.row and vector < most else vector


def _bucket(planes: Planes) -> int:
    if planes.sequence:
        return next(bucket for bucket in _SEQUENCE_BUCKETS if bucket >= planes.size)
    return next_power_of_2(planes.size)


def _launch(
    planes: Planes, vector: int, strip: int, groups: int, chunks: int, threads: int, fused: bool
) -> Launch:
    if strip > next_power_of_2(planes.channels):
        threads = max(threads * next_power_of_2(planes.channels) // strip, 32)
        strip = next_power_of_2(planes.channels)
    tiles = cdiv(planes.size, 8 * groups * chunks)
    resident = fused and tiles == 1 and not planes.sequence
    tiling = Tiling(
        interleaved=planes.interleaved,
        row=planes.row,
        vector=vector,
        planes=strip,
        groups=groups,
        chunks=chunks,
        words=cdiv(_bucket(planes), WORD) if fused else 0,
        resident=resident,
        # A shift, or a tile's overhang, can reach a few times past the extent.
        index=tl.int32 if planes.extent < 2**29 else tl.int64,
        whole_strips=planes.channels % strip == 0,
        whole_chunks=chunks - 1 if resident else 0,
        whole_groups=planes.interleaved and planes.size % 8 == 0,
    )
    programs = planes.samples * cdiv(planes.channels, strip) * (1 if fused else tiles)
    lengths = (
        (planes.channels // vector, planes.size)
        if planes.interleaved
        else (planes.channels, planes.size // vector)
    )
    if not knobs.runtime.interpret:
        tiling = Tiling(*map(tl.constexpr, tiling))
    return Launch(programs, threads // 32, tiling, strip, vector, *lengths)

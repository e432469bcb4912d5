"""How the general kernels cut planes among programs and threads. Each distinct `Tiling` is a compilation.

A program takes a strip of planes, a tile at a time. A tile is `chunks` runs of `groups` groups of each plane.
The choices rest on instruction counts and registers (`python -m bench.instructions`), not on timings.
"""

import math
from typing import Any, NamedTuple

import triton.language as tl
from triton import cdiv, knobs, next_power_of_2

from ...._core.frames import Frame
from ...._core.masks import WORD

GROUP = 8  # elements
WARP = 32  # threads
_SECTOR = 32  # bytes: the least that memory delivers
_LINE = 128  # bytes: what one request can
WIDEST = 16  # bytes: one access of one thread

# From here on, offsets take 64 bits. A shift, or a tile's overhang, can reach a few times past the last one.
FAR = 2**29


class Tuning(NamedTuple):
    """The table. `bench/test_settings.py` times other values on a GPU."""

    # A larger map's mask would not fit in a program's registers, so it takes a launch for each step.
    largest_map: int = 64 * 64
    # Planes by rows are rounded up to these sizes. The last is a head of 64 on 512 tokens.
    sequence_buckets: tuple[int, ...] = (2**11, 2**13, 2**15)
    # Maps whose size keeps changing are rounded up to these. Dilation then does 4 times its work at worst.
    varying_buckets: tuple[int, ...] = (2**8, 2**10, 2**12)

    # Threads of a program that sweeps its strip: few, so that the strips in flight fit in the cache.
    sweep_threads: int = 128
    # Threads of a program that takes one step on one tile. It is Triton's default.
    step_threads: int = 128

    # The groups that a thread takes in one step: enough loads in flight, in few registers.
    step_groups: int = 4
    # The same for dilation, which reads one bit of each element.
    dilation_groups: int = 16
    # The planes of a tile, where a mask is applied to a sequence that has many.
    short_planes: int = 32


TUNING = Tuning()


class JobShape(NamedTuple):
    """What a launch works on."""

    samples: int
    channels: int
    size: int
    interleaved: bool
    row: int
    sequence: bool
    varying: bool  # whether it is a map whose size keeps changing
    itemsize: int  # of x, or of a mask's word where x is not read
    alignment: int  # a number of elements that divides every stride and base address
    far: bool  # whether offsets need 64 bits


class Tiling(NamedTuple):
    """What is compiled in. The compiler wants each field in a `tl.constexpr`, the interpreter bare."""

    interleaved: Any
    row: Any  # its length, or 0 unless by rows
    vector: Any  # elements in one access
    planes: Any  # in a strip
    groups: Any  # of each plane, in a chunk
    chunks: Any  # in a tile
    words: Any  # of a plane's mask, rounded up; 0 in a launch of one step
    index: Any  # the type of offsets
    # What is known to be whole needs no bounds check.
    whole_strips: Any
    whole_groups: Any


class LaunchGrid(NamedTuple):
    programs: int
    warps: int
    tiling: Tiling
    strip: int
    vector: int
    # As kernels take them: the one that runs along memory is divided by the vector.
    channels: int
    size: int


class _TileShape(NamedTuple):
    vector: int
    strip: int
    groups: int
    chunks: int
    threads: int


def fits_one_program(frame: Frame) -> bool:
    """Attention maps never do. Their alignment changes with T, so each bucket would be two compilations."""
    if frame.sequence:
        return frame.row > 0 and frame.size <= TUNING.sequence_buckets[-1]
    return frame.size <= TUNING.largest_map


def whole_layer(shape: JobShape) -> LaunchGrid:
    """A program for each strip."""
    if shape.sequence:
        tile = _swept_sequence(shape)
    elif shape.interleaved:
        tile = _swept_interleaved(shape)
    else:
        tile = _swept_planar(shape)
    return _grid(shape, _no_wider_than_the_channels(tile, shape), tiles=1, words=cdiv(_bucket(shape), WORD))


def one_step(shape: JobShape, groups_a_thread: int) -> LaunchGrid:
    """A program for each tile."""
    vector = _vector(shape, WIDEST)
    threads = TUNING.step_threads
    # A tile holds whole words of mask.
    plane = max(next_power_of_2(cdiv(shape.size, GROUP)), WORD // GROUP)
    if shape.varying:
        plane = max(plane, TUNING.varying_buckets[1] // GROUP)
    if shape.sequence:
        strip = math.gcd(shape.channels, 4)  # neighbouring heads share cache lines
        groups = TUNING.step_groups * threads // strip
    else:
        if shape.interleaved:  # a warp's accesses, or two lines, across the channels
            room = threads * max(vector, groups_a_thread)
            strip = max(min(WARP * vector, 2 * _LINE // shape.itemsize), room // plane)
        else:  # a warp's groups along each plane
            room = threads * min(groups_a_thread, TUNING.step_groups * vector)
            strip = room // min(plane, WARP)
        strip = min(strip, next_power_of_2(shape.channels))
        groups = min(room // strip, plane)
        # Spare threads would load what others hold, even while those overwrite it in place.
        groups_an_access = vector if shape.interleaved else 1
        threads = min(threads, max(strip * groups // groups_an_access, WARP))
        groups = max(groups, threads * groups_an_access // strip)
    tiles = cdiv(shape.size, GROUP * groups)
    return _grid(shape, _TileShape(vector, strip, groups, 1, threads), tiles=tiles, words=0)


def applying(shape: JobShape) -> LaunchGrid:
    """`one_step`, to apply a mask. Attention's rows are many and short, and one tile serves all lengths."""
    if not shape.sequence or shape.row or shape.channels < min(shape.size, TUNING.short_planes):
        return one_step(shape, TUNING.step_groups)
    strip, threads = TUNING.short_planes, TUNING.step_threads
    tile = _TileShape(_vector(shape, WIDEST), strip, TUNING.step_groups * threads // strip, 1, threads)
    grid = _grid(shape, tile, tiles=cdiv(shape.size, GROUP * tile.groups), words=0)
    return grid._replace(tiling=planar_tiling(tile.vector, strip, tile.groups, 1, shape.far))


def _swept_interleaved(shape: JobShape) -> _TileShape:
    """A sweep finds its strip in the cache only if that is small, so it is one sector wide."""
    vector = _vector(shape, 8)
    strip = _SECTOR // shape.itemsize
    return _TileShape(vector, strip, TUNING.sweep_threads * vector // strip, 1, TUNING.sweep_threads)


def _swept_planar(shape: JobShape) -> _TileShape:
    """The largest plane of a bucket is eight tiles, so that a last, short tile wastes little."""
    chunks = 2
    groups = max(_bucket(shape) // (8 * GROUP * chunks), WORD // GROUP)
    return _TileShape(
        _vector(shape, WIDEST), TUNING.sweep_threads // groups, groups, chunks, TUNING.sweep_threads
    )


def _swept_sequence(shape: JobShape) -> _TileShape:
    """A program takes one head, and a thread one word of its mask or more."""
    threads = min(_bucket(shape) // WORD, 2 * TUNING.sweep_threads)
    return _TileShape(_vector(shape, WIDEST), 1, threads, WORD // GROUP, threads)


def _no_wider_than_the_channels(tile: _TileShape, shape: JobShape) -> _TileShape:
    strip = min(tile.strip, next_power_of_2(shape.channels))
    return tile._replace(strip=strip, threads=max(tile.threads * strip // tile.strip, WARP))


def _vector(shape: JobShape, most_bytes: int) -> int:
    most = max(most_bytes // shape.itemsize, 1)
    if shape.interleaved:
        return math.gcd(most, shape.alignment, shape.channels)
    if shape.row:
        return math.gcd(most, shape.alignment, shape.row)
    vector = math.gcd(most, shape.alignment, shape.size)
    # Where the alignment changes with the size, only the widest access and the narrowest are compiled.
    return 1 if vector < most and (shape.sequence or shape.varying) else vector


def _bucket(shape: JobShape) -> int:
    if shape.sequence or shape.varying:
        buckets = TUNING.sequence_buckets if shape.sequence else TUNING.varying_buckets
        return min(bucket for bucket in buckets if bucket >= shape.size)
    return next_power_of_2(shape.size)


def _grid(shape: JobShape, tile: _TileShape, *, tiles: int, words: int) -> LaunchGrid:
    tiling = Tiling(
        interleaved=shape.interleaved,
        row=shape.row,
        vector=tile.vector,
        planes=tile.strip,
        groups=tile.groups,
        chunks=tile.chunks,
        words=words,
        index=tl.int64 if shape.far else tl.int32,
        whole_strips=shape.channels % tile.strip == 0,
        whole_groups=shape.interleaved and not shape.varying and shape.size % GROUP == 0,
    )
    programs = shape.samples * cdiv(shape.channels, tile.strip) * tiles
    channels = shape.channels // tile.vector if shape.interleaved else shape.channels
    size = shape.size if shape.interleaved else shape.size // tile.vector
    return LaunchGrid(
        programs, tile.threads // WARP, _compiled_in(tiling), tile.strip, tile.vector, channels, size
    )


def planar_tiling(vector: int, planes: int, groups: int, chunks: int, far: bool) -> Tiling:
    """One that serves any number of planes, of any size."""
    tiling = Tiling(
        interleaved=False,
        row=0,
        vector=vector,
        planes=planes,
        groups=groups,
        chunks=chunks,
        words=0,
        index=tl.int64 if far else tl.int32,
        whole_strips=False,
        whole_groups=False,
    )
    return _compiled_in(tiling)


def _compiled_in(tiling: Tiling) -> Tiling:
    return tiling if knobs.runtime.interpret else Tiling(*map(tl.constexpr, tiling))

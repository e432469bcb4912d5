"""How planes are cut into strips, and how a strip lies in shared memory. Each `Strip` is a compilation."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from ...._core.masks import WORD
from ...interface import LARGEST_FITTED_PLANE

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

VECTOR = 16  # bytes: the widest access
WARP = 32  # threads
_GROUP = 8  # elements
_QUAD = 4  # planes
_SECTOR = 32  # bytes: the least that memory delivers
_MOST_THREADS = 1024
_BAND_TURNS = 4  # words of a quad that a thread holds while a band is dilated
_MOST_PLANES = WARP * _QUAD  # a warp sums over all of a strip's quads


class Tuning(NamedTuple):
    """The table. It rests on counts. `bench/test_settings.py` times other values on a GPU."""

    # A strip takes at most this much if it can, so that an SM has several: one loads while another draws.
    strip_bytes: int = 32 * 1024
    # An interleaved strip takes this much of each pixel at least, if the GPU has the room.
    least_width: int = 64
    # The most of a strip for each thread. More would leave an SM few warps, and less would add instructions.
    thread_bytes: int = 256
    # With this many for each thread, an SM holds 28 warps. With 64, some kernels would spill.
    registers: int = 72
    # The vectors of the residual that a thread has in flight. They wait in registers.
    batch: int = 4
    # An interleaved program asks L2 for the strip of the program this many places on, unless it is 0, and
    # perhaps for its residual. That is meant for strips that fill an SM, with one for each SM of the GPU.
    prefetch: int = 0
    prefetch_residual: bool = False
    # A program that applies a saved mask: its threads, and the vectors that each takes of planar maps.
    apply_threads: int = 128
    apply_turns: int = 4
    # A program that takes a band: its threads, and the bytes of each pixel if it is interleaved.
    band_threads: int = 512
    band_width: int = 32
    band_registers: int = 64
    # Bands are cut to give each SM this many, unless they would then be under this many times their halo.
    bands_an_sm: int = 4
    halos_a_band: int = 8


TUNING = Tuning()


class MapShape(NamedTuple):
    """What a launch works on."""

    interleaved: bool
    dtype: torch.dtype
    map: tuple[int, ...]
    # If it is interleaved: the channels, and the bytes from one pixel to the next in x and in y. Otherwise 0.
    channels: int
    x_step: int
    y_step: int
    reads: bool  # whether it reads x
    gated: bool  # whether it saves a ReLU's zeros


class Strip(NamedTuple):
    """What is compiled in. The compiler wants each field in a `tl.constexpr`."""

    interleaved: Any
    dtype: Any
    channels: Any
    x_step: Any
    y_step: Any
    planes: Any
    quad: Any
    threads: Any
    # A plane:
    map: Any
    size: Any
    groups: Any
    words: Any
    # Moving the strip:
    vector: Any  # elements in one
    vectors: Any  # in the strip
    columns: Any  # vectors at each pixel, if it is interleaved
    turns: Any  # vectors for each thread
    batch: Any  # turns whose residual is loaded together
    prefetch: Any
    prefetch_residual: Any
    word_turns: Any  # words of a quad for each thread
    # Where things begin in shared memory. The elements come first.
    mask: Any
    zeros: Any  # the ReLU's, as bits
    parts: Any  # each warp's part of a sum over each plane
    factors: Any  # one for each plane: first the inverse of its mean, then its scale
    bytes: Any


class Band(NamedTuple):
    """What is compiled into the kernels of `bands`. Fields that a `Strip` has too mean the same."""

    interleaved: Any
    aligned: Any  # whether each plane is whole, aligned vectors
    dtype: Any
    vector: Any
    planes: Any
    quad: Any
    threads: Any
    columns: Any
    column_planes: Any
    rows: Any  # threads for each column
    batch: Any  # groups of each plane that a thread loads together
    words: Any  # the most of each plane, with the halo
    word_turns: Any
    mask: Any
    parts: Any
    factors: Any
    bytes: Any


def compiled_in(record: Strip | Band) -> Strip | Band:
    return type(record)(*map(tl.constexpr, record))


def band_for(interleaved: bool, dtype: torch.dtype, size: int) -> Band:
    vector, threads = VECTOR // dtype.itemsize, TUNING.band_threads
    planes, column_planes = (TUNING.band_width // dtype.itemsize, _QUAD) if interleaved else (_QUAD, 1)
    aligned = interleaved or size % vector == 0
    parts = 4 * _QUAD * _BAND_TURNS * threads
    factors = parts + 4 * planes * (threads // WARP)
    return Band(
        interleaved=interleaved,
        aligned=aligned,
        dtype=DTYPES[dtype],
        vector=vector,
        planes=planes,
        quad=_QUAD,
        threads=threads,
        columns=planes // column_planes,
        column_planes=column_planes,
        rows=threads * column_planes // planes,
        batch=1 if interleaved else vector // (2 if aligned else 4),
        words=parts // (4 * planes),
        word_turns=_BAND_TURNS,
        mask=0,
        parts=parts,
        factors=factors,
        bytes=factors + 4 * planes,
    )


def bands_of_a_plane(band: Band, words: int, halo: int, strips: int, processors: int) -> int:
    """How many bands a plane of `words` is cut into, if each is drawn with `halo` more words."""
    wanted = TUNING.bands_an_sm * processors // strips
    worthwhile = words // max(TUNING.halos_a_band * halo, band.rows * band.batch // 4)
    return max(min(wanted, worthwhile), cdiv(words, band.words - halo))


def strip_for(shape: MapShape, shared_bytes: int) -> Strip | None:
    """None if even the narrowest strip needs more than `shared_bytes`."""
    size, itemsize = math.prod(shape.map), shape.dtype.itemsize
    vector = VECTOR // itemsize
    if size > LARGEST_FITTED_PLANE:
        return None
    planes = min(next_power_of_2(TUNING.strip_bytes // (size * itemsize) + 1) // 2, _MOST_PLANES)
    if shape.interleaved:
        planes = min(max(planes, TUNING.least_width // itemsize), next_power_of_2(shape.channels))
        fewest = min(planes, _SECTOR // itemsize)
    else:  # each strip must begin at a whole vector
        fewest = vector // math.gcd(size, vector)
        planes = max(planes, fewest)
    return _widest_that_fits(shape, planes, fewest, shared_bytes)


def _widest_that_fits(shape: MapShape, planes: int, fewest: int, shared_bytes: int) -> Strip | None:
    strip = _lay_out(shape, planes)
    if strip.bytes <= shared_bytes:
        return strip
    return _widest_that_fits(shape, planes // 2, fewest, shared_bytes) if planes > fewest else None


def _lay_out(shape: MapShape, planes: int) -> Strip:
    size, itemsize = math.prod(shape.map), shape.dtype.itemsize
    groups, words, vector = cdiv(size, _GROUP), cdiv(size, WORD), VECTOR // itemsize
    vectors = planes * size // vector
    # Each plane needs a thread.
    threads = max(next_power_of_2(cdiv(vectors * VECTOR, TUNING.thread_bytes)), planes, WARP)
    threads, quad = min(threads, _MOST_THREADS), min(planes, _QUAD)

    # A planar plane's last group is read whole, even where that is past the strip's end.
    elements = planes * size + (0 if shape.interleaved else 2 * _GROUP)
    mask = elements * itemsize * shape.reads
    zeros = mask + 4 * words * planes
    parts = zeros + 4 * words * planes * shape.gated
    factors = parts + 4 * planes * (threads // WARP)
    return Strip(
        interleaved=shape.interleaved,
        dtype=DTYPES[shape.dtype],
        channels=shape.channels,
        x_step=shape.x_step,
        y_step=shape.y_step,
        planes=planes,
        quad=quad,
        threads=threads,
        map=shape.map,
        size=size,
        groups=groups,
        words=words,
        vector=vector,
        vectors=vectors,
        columns=planes // vector,
        turns=cdiv(vectors, threads),
        batch=TUNING.batch,
        prefetch=TUNING.prefetch,
        prefetch_residual=TUNING.prefetch_residual,
        word_turns=cdiv(words * planes // quad, threads),
        mask=mask,
        zeros=zeros,
        parts=parts,
        factors=factors,
        bytes=factors + 4 * planes,
    )

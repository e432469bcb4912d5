"""How planes are cut into strips, and how a strip lies in shared memory. Each `Strip` is a compilation."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from ...._core.masks import WORD

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

VECTOR = 16  # bytes: the widest access
WARP = 32  # threads
_GROUP = 8  # elements
_QUAD = 4  # planes
_SECTOR = 32  # bytes: the least that memory delivers
_MOST_THREADS = 1024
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
    prefetch: int = 0
    prefetch_residual: int = 0
    # A program that applies a saved mask: its threads, and the vectors that each takes of planar maps.
    apply_threads: int = 128
    apply_turns: int = 4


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
    gated: bool  # whether it saves a ReLU's zeros with the mask


class Strip(NamedTuple):
    """What is compiled in. The compiler wants each field in a `tl.constexpr`."""

    interleaved: Any
    dtype: Any
    channels: Any
    x_step: Any
    y_step: Any
    planes: Any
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

    def compiled_in(self) -> "Strip":
        return Strip(*map(tl.constexpr, self))


def strip_for(shape: MapShape, shared_bytes: int) -> Strip | None:
    """None if even the narrowest strip needs more than `shared_bytes`."""
    size, itemsize = math.prod(shape.map), shape.dtype.itemsize
    vector = VECTOR // itemsize
    planes = min(next_power_of_2(TUNING.strip_bytes // (size * itemsize) + 1) // 2, _MOST_PLANES)
    if shape.interleaved:
        planes = min(max(planes, TUNING.least_width // itemsize), next_power_of_2(shape.channels))
        fewest = min(planes, _SECTOR // itemsize)
    else:  # each strip must begin at a whole vector
        fewest = max(vector // math.gcd(size, vector), _QUAD)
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
    # Each plane needs a thread, and one warp at most shares a planar plane.
    threads = max(next_power_of_2(cdiv(vectors * VECTOR, TUNING.thread_bytes)), planes, WARP)
    threads = min(threads, _MOST_THREADS, _MOST_THREADS if shape.interleaved else WARP * planes)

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
        word_turns=cdiv(words * planes // _QUAD, threads),
        mask=mask,
        zeros=zeros,
        parts=parts,
        factors=factors,
        bytes=factors + 4 * planes,
    )

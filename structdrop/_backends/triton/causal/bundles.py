"""The bits of a tile of rows, as the threads hold them.

A tile is as `tiles` describes it, with a row for a plane. Each of a row's lanes holds one group of every
chunk, and there are 4 chunks at most. So a lane's bits fit in one word, its **bundle**: byte `c` is that of
its group in chunk `c`. A tensor of bundles is `[rows, lanes]`.
"""

import triton
import triton.language as tl

from ..general import bits, tiles, tuning

_WARP = tl.constexpr(tuning.WARP)


@triton.jit
def from_bytes(values):
    """Of a byte for each chunk."""
    bundle = values[0].to(tl.uint32)
    for chunk in tl.static_range(1, len(values)):
        bundle |= values[chunk].to(tl.uint32) << 8 * chunk
    return bundle


@triton.jit
def to_bytes(bundle, TILING: tl.constexpr):
    """For each chunk, words whose low bytes are its groups' bits."""
    values = ()
    for chunk in tl.static_range(TILING.chunks):
        values += (bundle >> 8 * chunk,)
    return values


@triton.jit
def within(size, start, TILING: tl.constexpr):
    """The bits of the tile at group `start` that lie within a row of `size` elements."""
    values = ()
    for chunk in tl.static_range(TILING.chunks):
        values += (bits.lowest(size - 8 * tiles.groups(start, chunk, TILING)) & 255,)
    return from_bytes(values)


@triton.jit
def _gather(bundle, number):
    """The bundles of these numbers, counted row by row.

    Given one axis, Triton goes through shared memory. Given two, it would first change the tensor's layout.
    """
    COUNT: tl.constexpr = bundle.shape[0] * bundle.shape[1]
    return tl.reshape(tl.gather(tl.reshape(bundle, COUNT), tl.reshape(number, COUNT), 0), bundle.shape)


@triton.jit
def _of_lanes(bundle, lane):
    """The bundles of these lanes of the same row, counted round and round. Within a warp, it is a shuffle."""
    LANES: tl.constexpr = bundle.shape[1]
    if LANES <= _WARP:
        return tl.gather(bundle, tl.broadcast_to(lane & (LANES - 1), bundle.shape), 1)
    else:
        return _gather(bundle, tl.arange(0, bundle.shape[0])[:, None] * LANES + (lane & (LANES - 1)))


@triton.jit
def widened(bundle, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """Each bit, grown along its row. A bundle's neighbours give it up to 8 bits at a time."""
    LANES: tl.constexpr = bundle.shape[1]
    lane = tl.arange(0, LANES)[None, :]
    for done in tl.static_range(0, max(BEFORE, AFTER), 8):
        grown = bundle
        if done < AFTER:
            # The group before a chunk's first is the last of the chunk before.
            left = _of_lanes(bundle, lane - 1)
            left = tl.where(lane == 0, left << 8, left)
            for shift in tl.static_range(1, min(AFTER - done, 8) + 1):
                grown |= _bytes_from(left, bundle, 8 - shift)
        if done < BEFORE:
            right = _of_lanes(bundle, lane + 1)
            right = tl.where(lane == LANES - 1, right >> 8, right)
            for shift in tl.static_range(1, min(BEFORE - done, 8) + 1):
                grown |= _bytes_from(bundle, right, shift)
        bundle = grown
    return bundle


@triton.jit
def _bytes_from(low, high, FIRST: tl.constexpr):
    """In each of the four places, 8 bits of the two bytes there, from bit `FIRST` on."""
    FROM_LOW: tl.constexpr = (255 >> FIRST) * 0x01010101
    return (low >> FIRST) & FROM_LOW | (high << (8 - FIRST)) & (0xFFFFFFFF - FROM_LOW)


@triton.jit
def store(masks, live, size, start, bundle, TILING: tl.constexpr):
    """Into the rows' masks."""
    bits.store_bytes(masks, live, size, start, to_bytes(bundle, TILING), TILING)


@triton.jit
def load(masks, live, size, start, TILING: tl.constexpr):
    """From the rows' masks. Bits past a row's end may hold anything."""
    return from_bytes(bits.load_bytes(masks, live, size, start, TILING))

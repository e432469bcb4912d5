"""The steps for NCHW. A strip is a run of whole planes, and lies in shared memory just as it does in x.

Memory is read and written in whole vectors, whatever the planes' size, so a vector may span two planes.
"""

import triton
import triton.language as tl

from ..general import bits, steps
from . import packed, shared, thread
from .thread import VECTOR, WARP


@triton.jit
def vector_at(pointer, first_plane, me, STRIP: tl.constexpr):
    """The address of the thread's first vector. None, of no pointer."""
    if pointer is not None:
        return (pointer + first_plane.to(tl.int64) * STRIP.size).to(tl.int64) + me * VECTOR


@triton.jit
def count_of(me, live, STRIP: tl.constexpr):
    """How many vectors the thread moves."""
    return (live * STRIP.size // STRIP.vector + STRIP.threads - 1 - me) // STRIP.threads


@triton.jit
def load_strip(memory, me, x, residual, live, RELU: tl.constexpr, STRIP: tl.constexpr):
    count = count_of(me, live, STRIP)
    shared.load_strip(memory, me, x, residual, None, count, RELU, False, STRIP.threads * VECTOR, STRIP)


@triton.jit
def draw_seeds(
    memory, me, draws, SALIENT: tl.constexpr, GATED: tl.constexpr, FRACTION: tl.constexpr, STRIP: tl.constexpr
):
    """A team of threads takes each plane. If `GATED`, it notes the plane's zeros too."""
    TEAM: tl.constexpr = STRIP.threads // STRIP.planes
    plane, lane = me // TEAM, me % TEAM
    inverse = steps.inverse_mean(_mean(memory, plane, lane, TEAM, STRIP)) if SALIENT else None
    WHOLE: tl.constexpr = STRIP.size // 8  # groups
    for group in range(lane, WHOLE, TEAM):
        _draw_group(memory, plane, group, inverse, draws, 8, GATED, FRACTION, STRIP)
    if STRIP.size % 8 != 0 and lane == WHOLE % TEAM:
        last = tl.cast(WHOLE, tl.int32)
        _draw_group(memory, plane, last, inverse, draws, STRIP.size % 8, GATED, FRACTION, STRIP)


@triton.jit
def _draw_group(
    memory, plane, group, inverse, draws,
    COUNT: tl.constexpr, GATED: tl.constexpr, FRACTION: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Of `COUNT` elements. With no `inverse` of the mean, all are alike."""
    words = _load_group(memory, plane, group, STRIP) if inverse is not None or GATED else None
    values = packed.magnitudes(words, STRIP.dtype) if inverse is not None else None
    byte = memory + shared.byte_of(plane, group, STRIP)
    seeds = shared.seed_byte(values, inverse, draws, plane, group, COUNT, FRACTION)
    thread.store_byte(byte + STRIP.mask, seeds)
    if GATED:
        thread.store_byte(byte + STRIP.zeros, _zeros(words, STRIP.dtype))


@triton.jit
def _mean(memory, plane, lane, TEAM: tl.constexpr, STRIP: tl.constexpr):
    WHOLE: tl.constexpr = STRIP.size // 8  # groups
    mean = tl.cast(0, tl.float32)
    for turn in tl.static_range((WHOLE + TEAM - 1) // TEAM):
        if turn * TEAM + lane < WHOLE:
            mean += _part_of_mean(memory, plane, turn * TEAM + lane, 8, STRIP)
    if STRIP.size % 8 != 0 and lane == TEAM - 1:
        mean += _part_of_mean(memory, plane, WHOLE, STRIP.size % 8, STRIP)
    mean = thread.sum_over_lanes(mean, 1, TEAM)
    if TEAM > WARP:
        parts = memory + STRIP.parts + 4 * plane * (TEAM // WARP)
        thread.store_floats(parts + 4 * (lane // WARP), (mean,), lane % WARP == 0)
        tl.debug_barrier()
        mean = tl.cast(0, tl.float32)
        for warp in tl.static_range(TEAM // WARP):
            mean += thread.load_floats(parts + 4 * warp, 1)[0]
    return mean


@triton.jit
def _part_of_mean(memory, plane, group, COUNT: tl.constexpr, STRIP: tl.constexpr):
    """Of a group's first `COUNT` elements. Dividing first keeps the sum from overflowing."""
    values = packed.magnitudes(_load_group(memory, plane, group, STRIP), STRIP.dtype)
    part = values[0] * (1.0 / STRIP.size)
    for k in tl.static_range(1, COUNT):
        part += values[k] * (1.0 / STRIP.size)
    return part


@triton.jit
def _load_group(memory, plane, group, STRIP: tl.constexpr):
    """Its words, by the widest accesses that the planes' size allows."""
    ITEM: tl.constexpr = VECTOR // STRIP.vector  # bytes
    PLANE: tl.constexpr = STRIP.size * ITEM
    ALIGNED: tl.constexpr = min(PLANE & -PLANE, VECTOR) // 4  # words
    start = plane * PLANE
    words = ()
    if ALIGNED > 0:
        for i in tl.static_range(0, 2 * ITEM, ALIGNED):
            words += thread.load(memory + start + 8 * ITEM * group + 4 * i, ALIGNED)
    else:  # every other plane begins in the middle of a word
        address = memory + (start & -4) + 8 * ITEM * group
        low = thread.load(address, 1)[0]
        for i in tl.static_range(1, 5):
            high = thread.load(address + 4 * i, 1)[0]
            words += (thread.bits_from(low, high, 8 * (start & 2)),)
            low = high
    return words


@triton.jit
def _zeros(words, DTYPE: tl.constexpr):
    """A group's byte, with a bit set for each zero."""
    zeros = tl.cast(0, tl.uint32)
    for i in tl.static_range(len(words)):
        zeros |= packed.where_zero(words[i], DTYPE) & (1 << i if DTYPE == tl.float32 else 0x20001 << 2 * i)
    return zeros | zeros >> 16


@triton.jit
def note_zeros(memory, me, STRIP: tl.constexpr):
    """Those of the output, which `store_strip` has left in the strip. A team of threads takes each plane."""
    TEAM: tl.constexpr = STRIP.threads // STRIP.planes
    plane = me // TEAM
    for group in range(me % TEAM, STRIP.groups, TEAM):
        zeros = _zeros(_load_group(memory, plane, group, STRIP), STRIP.dtype)
        thread.store_byte(memory + STRIP.zeros + shared.byte_of(plane, group, STRIP), zeros)


@triton.jit
def store_strip(memory, me, y, residual, live, STRIP: tl.constexpr):
    """Write the output, from the mask and the scales, which are in the factors.

    With a `residual`, it ends in the add and the ReLU, and also leaves the output in the strip.
    """
    masks, scales = (memory + STRIP.mask, 4, 4 * STRIP.planes), (memory + STRIP.factors, 4)
    ALIGNMENT: tl.constexpr = min(STRIP.size & -STRIP.size, STRIP.vector)
    BATCH: tl.constexpr = 2 * STRIP.batch  # unlike `load_strip`, it has nothing else in flight
    STEP: tl.constexpr = STRIP.threads * VECTOR
    count = count_of(me, live, STRIP)
    for turn in tl.static_range(STRIP.turns):
        if residual is not None and turn % BATCH == 0:
            others = ()
            for later in tl.static_range(turn, min(turn + BATCH, STRIP.turns)):
                others += (thread.load(residual + later * STEP, 4, later < count),)
        if turn < count:
            number = me + turn * STRIP.threads
            vector = thread.load(memory + number * VECTOR, 4)
            plane = (number.to(tl.uint32) * STRIP.vector // STRIP.size).to(tl.int32)
            place = (plane, number * STRIP.vector - plane * STRIP.size, STRIP.size, True)
            dropped = bits_at(masks, place, ALIGNMENT, STRIP.vector)
            factors = scales_at(scales, place, ALIGNMENT, STRIP.vector)
            output = packed.scale_or_drop(vector, factors, dropped, STRIP.dtype)
            if residual is not None:
                output = packed.add_relu(output, others[turn % BATCH], STRIP.dtype)
                thread.store(memory + number * VECTOR, output)
            thread.store(y + turn * STEP, output)


@triton.jit
def bits_at(masks, place, ALIGNMENT: tl.constexpr, ELEMENTS: tl.constexpr):
    """What `packed.drop` takes for a vector of `ELEMENTS`.

    `masks` is an address, and the steps to the next plane and word. `place` is the vector's plane, where it
    begins within that, the planes' size, and whether it exists. `ALIGNMENT` divides that size and `ELEMENTS`.
    """
    first_word, to_next_plane, to_next_word = masks
    plane, start, size, exists = place
    words = first_word + plane.to(first_word.dtype) * to_next_plane
    word = words + (start >> 5) * to_next_word
    low = thread.load(word, 1, exists)[0]
    if ALIGNMENT == ELEMENTS:
        dropped = thread.bits_from(low, low, start)
    else:
        left = size - start  # elements of this plane
        high = thread.load(word + to_next_word, 1, exists & ((start | 31) + 1 < size))[0]
        following = thread.load(words + to_next_plane, 1, exists & (left < ELEMENTS))[0]
        dropped = thread.bits_from(low, high, start) & bits.lowest(left) | following << (left & 31)
    signs = ()
    for k in tl.static_range(0, ELEMENTS, 4):
        signs += ((dropped >> k & 15) * 0x10204080,)  # this moves each of four bits to the top of a byte
    return signs


@triton.jit
def scales_at(scales, place, ALIGNMENT: tl.constexpr, ELEMENTS: tl.constexpr):
    """The scale of each of that vector's elements. `scales` is an address, and the step to the next plane."""
    first_scale, to_next_scale = scales
    plane, start, size, exists = place
    own_scale = first_scale + plane.to(first_scale.dtype) * to_next_scale
    scale = thread.load_floats(own_scale, 1, exists)[0]
    if ALIGNMENT == ELEMENTS:
        factors = (scale,) * ELEMENTS
    else:
        left = size - start
        next_scale = thread.load_floats(own_scale + to_next_scale, 1, exists & (left < ELEMENTS))[0]
        factors = ()
        for k in tl.static_range(ELEMENTS):
            factors += (tl.where(k // ALIGNMENT * ALIGNMENT < left, scale, next_scale),)
    return factors

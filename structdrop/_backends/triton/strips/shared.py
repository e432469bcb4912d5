"""The steps on a strip in shared memory that are the same in both orders.

`STRIP` is a `plan.Strip` or `plan.Band`, `memory` the address of shared memory, and `me` the thread's number.
A quad is four adjacent planes, or all those of a strip that has fewer. Masks lie word by word, so one access
takes a word of each plane of a quad.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..general import bits, steps
from . import packed, thread
from .thread import VECTOR, WARP

_ROW = tl.constexpr(128)  # bytes: shared memory is allocated as rows of a word for each lane

# A shared count has the elements dropped in its low bits, and above them the programs that have added to it.
_COUNT_BITS = tl.constexpr(40)


@gluon.jit
def allocate(BYTES: tl.constexpr, never):
    """The address of the program's shared memory. `never` is false, in a way that the compiler cannot see.

    The compiler drops an allocation that only assembly uses, so there is one store here that never runs.
    """
    ROWS: tl.constexpr = (BYTES + _ROW - 1) // _ROW
    memory = gl.allocate_shared_memory(gl.int32, [ROWS, WARP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if never:
        memory.index(0).store(
            gl.full([WARP], 0, gl.int32, gl.BlockedLayout([1], [WARP], [gl.num_warps()], [0]))
        )
    return thread.compute("mov.u32 $0, global_smem;", ()).to(tl.int32)


@triton.jit
def load_strip(
    memory, me, x, residual, affine, count,
    RELU: tl.constexpr, SUMS: tl.constexpr, STEP: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Bring in the job's source. The thread's `count` vectors lie `STEP` bytes apart, from `x` on.

    With `SUMS`, it returns the thread's part of the mean of |x|, for each place in a vector.
    """
    BATCH: tl.constexpr = STRIP.batch if affine is None else STRIP.batch // 2  # it takes registers too
    mine = memory + me * VECTOR
    for turn in tl.static_range(STRIP.turns):
        thread.start_copy(mine + turn * STRIP.threads * VECTOR, x + turn * STEP, turn < count)
    parts = (tl.cast(0, tl.float32),) * STRIP.vector
    for first in tl.static_range(0, STRIP.turns, BATCH):
        others = ()
        if residual is not None:
            thread.hold_later_loads()
            for turn in tl.static_range(first, min(first + BATCH, STRIP.turns)):
                others += (thread.load(residual + turn * STEP, 4, turn < count),)
        if first == 0:
            thread.await_copies()
        if RELU or SUMS or affine is not None:
            for turn in tl.static_range(first, min(first + BATCH, STRIP.turns)):
                address = mine + turn * STRIP.threads * VECTOR
                inside = me + turn * STRIP.threads < STRIP.vectors
                vector = thread.load(address, 4, inside)
                if affine is not None:
                    vector = packed.scale_and_shift(vector, affine, inside, STRIP.dtype)
                if RELU:
                    vector = packed.add_relu(
                        vector, None if residual is None else others[turn - first], STRIP.dtype
                    )
                if RELU or affine is not None:
                    thread.store(address, vector, inside)
                if SUMS:
                    parts = _add_magnitudes(parts, packed.magnitudes(vector, STRIP.dtype), STRIP)
    return parts


@triton.jit
def _add_magnitudes(parts, values, STRIP: tl.constexpr):
    """Dividing first keeps the sum from overflowing."""
    sums = ()
    for i in tl.static_range(len(parts)):
        sums += (thread.add_product(parts[i], values[i], 1.0 / STRIP.size),)
    return sums


@triton.jit
def post_parts(memory, me, parts, STRIP: tl.constexpr):
    """Begin a sum for each plane. Thread after thread holds `parts` of the next planes, round and round."""
    COLUMNS: tl.constexpr = STRIP.planes // len(parts)
    sums = ()
    for i in tl.static_range(len(parts)):
        sums += (thread.sum_over_lanes(parts[i], COLUMNS, WARP),)
    row, column = me // WARP, me % WARP
    thread.store_floats(
        memory + STRIP.parts + 4 * (row * STRIP.planes + column * len(parts)), sums, column < COLUMNS
    )


@triton.jit
def sum_of_parts(memory, plane, STRIP: tl.constexpr):
    """End that sum, after a barrier."""
    total = tl.cast(0, tl.float32)
    for row in tl.static_range(STRIP.threads // WARP):
        total += thread.load_floats(memory + STRIP.parts + 4 * (row * STRIP.planes + plane), 1)[0]
    return total


@triton.jit
def invert_means(memory, me, STRIP: tl.constexpr):
    """End the sums that are the planes' means, and leave their inverses in the factors."""
    tl.debug_barrier()
    if me < STRIP.planes:
        mean = sum_of_parts(memory, me, STRIP)
        thread.store_floats(memory + STRIP.factors + 4 * me, (steps.inverse_mean(mean),))


@triton.jit
def scale_the_batch(memory, me, live, scale_ptr, dropped_ptr, count, STRIP: tl.constexpr):
    """`count_and_scale` for all programs, from the parts of what each plane has dropped."""
    if me < WARP:
        total = tl.cast(0, tl.float32)
        for each in range(me, live, WARP):
            total += sum_of_parts(memory, each, STRIP)
        total = thread.sum_over_lanes(total, 1, WARP)
        if me == 0:
            count_and_scale(scale_ptr, dropped_ptr, total, count, tl.num_programs(0))


@triton.jit
def count_and_scale(scale_ptr, dropped_ptr, dropped, count, programs):
    """Add to a count that `programs` share. The last to do so stores the scale of `count` elements."""
    added = dropped.to(tl.int64) + (1 << _COUNT_BITS)
    total = thread.add_to(dropped_ptr.to(tl.int64), added) + added
    scale = steps.scale_of(count, total & (1 << _COUNT_BITS) - 1, None, "plane", tl.float32)
    thread.store_floats(scale_ptr.to(tl.int64), (scale,), total >> _COUNT_BITS == programs)


@triton.jit
def byte_of(plane, group, STRIP: tl.constexpr):
    """Where a group's byte lies within a mask."""
    return 4 * ((group >> 2) * STRIP.planes + plane) + (group & 3)


@triton.jit
def quad_at(mask, quad, word, STRIP: tl.constexpr):
    return mask + 4 * (word * STRIP.planes + STRIP.quad * quad)


@triton.jit
def my_word(me, TURN: tl.constexpr, STRIP: tl.constexpr):
    """The quad and the word that a thread dilates in one turn."""
    QUADS: tl.constexpr = STRIP.planes // STRIP.quad
    return me % QUADS, me // QUADS + TURN * (STRIP.threads // QUADS)


@triton.jit
def dilated(memory, me, PASSES: tl.constexpr, AT: tl.constexpr, STRIP: tl.constexpr):
    """The thread's words after one pass: for each of its turns, a quad's. The last pass also trims them."""
    turns = ()
    for turn in tl.static_range(STRIP.word_turns):
        quad, word = my_word(me, turn, STRIP)
        grown = (tl.cast(0, tl.uint32),) * STRIP.quad
        if word < STRIP.words:
            grown = _dilate(memory + STRIP.mask, quad, word, PASSES, AT, STRIP)
        turns += (grown,)
    return turns


@triton.jit
def _dilate(mask, quad, word, PASSES: tl.constexpr, AT: tl.constexpr, STRIP: tl.constexpr):
    STRIDE: tl.constexpr = _stride(STRIP.map, PASSES[AT + bits.AXIS])
    stride, period = (
        tl.cast(STRIDE, tl.int32),
        tl.cast(_stride(STRIP.map, PASSES[AT + bits.AXIS] + 1), tl.int32),
    )
    lines = bits.lines(word, period, PASSES, AT)
    OFFSETS: tl.constexpr = _offsets(PASSES, AT, STRIDE)
    near = ()
    for i in tl.static_range(len(OFFSETS)):
        exists = (word + OFFSETS[i]).to(tl.uint32) < STRIP.words
        near += (thread.load(quad_at(mask, quad, word + OFFSETS[i], STRIP), STRIP.quad, exists),)

    within = bits.lowest(STRIP.size - 32 * word if AT + bits.RECORD == len(PASSES) else tl.cast(32, tl.int32))
    grown = (tl.cast(0, tl.uint32),) * STRIP.quad
    for tap in tl.static_range(len(shifts_of(PASSES, AT))):
        fills = within & bits.fillable(shifts_of(PASSES, AT)[tap], stride, period, lines, PASSES, AT)
        grown = _with_moved(grown, near, fills, OFFSETS, shifts_of(PASSES, AT)[tap] * STRIDE)
    return grown


@triton.jit
def _with_moved(grown, near, fills, OFFSETS: tl.constexpr, DISTANCE: tl.constexpr):
    """Add the bits of the words `near`, moved `DISTANCE` places towards the plane's end."""
    LOW: tl.constexpr = _place(OFFSETS, -DISTANCE >> 5)
    results = ()
    for plane in tl.static_range(len(grown)):
        moved = near[LOW][plane]
        if DISTANCE % 32 != 0:
            moved = thread.bits_from(moved, near[LOW + 1][plane], -DISTANCE & 31)
        results += (grown[plane] | moved & fills,)
    return results


@triton.constexpr_function
def _stride(map, axis):
    stride = 1
    for length in list(map)[::-1][:axis]:
        stride *= int(length)
    return stride


@triton.constexpr_function
def shifts_of(passes, at):
    """A pass's shifts, and the 0 by which bits stay where they are."""
    record = [int(each) for each in passes][at : at + bits.RECORD.value]
    return tuple(sorted({0, *record[bits.SHIFTS.value :]}))


@triton.constexpr_function
def _offsets(passes, at, stride):
    """The words, counted from a thread's own, from which a pass moves bits into it."""
    distances = [shift * stride for shift in shifts_of(passes, at)]
    return tuple(sorted({(bit - distance) // 32 for distance in distances for bit in (0, 31)}))


@triton.constexpr_function
def _place(offsets, offset):
    return [int(each) for each in offsets].index(offset)


@triton.jit
def store_dilated(memory, me, turns, STRIP: tl.constexpr):
    for turn in tl.static_range(STRIP.word_turns):
        quad, word = my_word(me, turn, STRIP)
        thread.store(quad_at(memory + STRIP.mask, quad, word, STRIP), turns[turn], word < STRIP.words)


@triton.jit
def save_words(masks, channels, words, live, quad, word, values, exists, STRIP: tl.constexpr):
    """Store a word of each plane of a quad. `masks` is the address of the first word of the strip's first."""
    if STRIP.interleaved:
        thread.store(masks + 4 * (word * channels + 4 * quad), values, exists & (4 * quad < live))
    else:
        for i in tl.static_range(STRIP.quad):
            plane = STRIP.quad * quad + i
            thread.store(masks + 4 * (plane * words + word), (values[i],), exists & (plane < live))


@triton.jit
def count_bits(turns):
    """For each plane of the quad. Floats count a plane exactly."""
    counts = ()
    for plane in tl.static_range(len(turns[0])):
        count = tl.cast(0, tl.int32)
        for turn in tl.static_range(len(turns)):
            count += bits.popcount(turns[turn][plane])
        counts += (count.to(tl.float32),)
    return counts


@triton.jit
def with_zeros(memory, quad, word, dropped, STRIP: tl.constexpr):
    """A quad's words of the gate."""
    zeros = thread.load(quad_at(memory + STRIP.zeros, quad, word, STRIP), STRIP.quad, word < STRIP.words)
    within = bits.lowest(STRIP.size - 32 * word)
    gate = ()
    for plane in tl.static_range(STRIP.quad):
        gate += (dropped[plane] | zeros[plane] & within,)
    return gate


@triton.jit
def save_zeros(memory, me, gates, live, STRIP: tl.constexpr):
    """Store a gate of the zeros alone. `gates` is as `masks` is for `save_words`."""
    for turn in tl.static_range(STRIP.word_turns):
        quad, word = my_word(me, turn, STRIP)
        words = with_zeros(memory, quad, word, (tl.cast(0, tl.uint32),) * STRIP.quad, STRIP)
        save_words(gates, STRIP.channels, STRIP.words, live, quad, word, words, word < STRIP.words, STRIP)


@triton.jit
def seed_byte(magnitudes, inverse, draws, plane, group, COUNT: tl.constexpr, FRACTION: tl.constexpr):
    """Of a group's first `COUNT` elements.

    `draws` is the seed rate, the key, the strip's first draw, and the bound on saliency.
    """
    seed_rate, key, first = draws[:3]
    if magnitudes is not None:  # the compiler drops all work on the others
        magnitudes = magnitudes[:COUNT] + (magnitudes[0],) * (8 - COUNT)
    words = steps.philox(key, group.to(tl.uint32), (first + plane).to(tl.uint32), thread.multiply)
    seeds = steps.seeds_drawn(words, magnitudes, inverse, seed_rate, FRACTION, draws[3])
    return seeds if COUNT == 8 else seeds & (1 << COUNT) - 1

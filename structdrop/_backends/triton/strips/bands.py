"""The masks of planes that are too large for one program, or whose size keeps changing.

A program takes a band: a run of mask words of each plane of a strip. It also draws the seeds of a halo on
each side, whose blocks reach into the band. Only bits are kept in shared memory. No length is compiled in.

`BAND` is a `plan.Band`. Each thread keeps to one column: four channels, or in NCHW one plane.
"""

import triton
import triton.language as tl
from triton.experimental import gluon

from ..general import bits, steps
from . import interleaved, packed, shared, thread
from .thread import VECTOR

_LENGTHS = ("x_sample_stride", "x_step", "channels", "size", "span", "bands")


@gluon.jit(do_not_specialize=_LENGTHS)
def band_mean_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_step, parts_ptr, dropped_ptr, channels, size, span, bands,
    RELU: tl.constexpr, RESCALE: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """parts[strip, band, plane] = sum(|x|) / size, over the band. It also zeroes the next kernel's counts."""
    me = thread.number(BAND.threads)
    memory = shared.allocate(BAND.bytes, size < 0)
    program = tl.program_id(0)
    sample, channel, live, band = _locate(program, channels, bands, BAND)
    source = _column(x_ptr, residual_ptr, x_sample_stride, x_step, sample, channel, live, me, BAND)
    end, weight = tl.minimum(32 * span * (band + 1), size), 1.0 / size.to(tl.float32)
    parts = (tl.cast(0, tl.float32),) * BAND.column_planes
    for group in range(4 * span * band + me // BAND.columns, (end + 7) >> 3, BAND.rows * BAND.batch):
        parts = _with_groups(parts, _load_groups(source, group, end, RELU, BAND), weight)
    shared.post_parts(memory, me, parts, BAND)
    tl.debug_barrier()
    if me < BAND.planes:
        part = shared.sum_of_parts(memory, me, BAND)
        thread.store_floats((parts_ptr + program * BAND.planes + me).to(tl.int64), (part,))
        if dropped_ptr is not None:
            plane, zero = sample * channels + channel + me, tl.cast(0, tl.uint32)
            is_first = (band == 0) & (me < live) & ((plane == 0) | (RESCALE == "plane"))
            thread.store((dropped_ptr + plane).to(tl.int64), (zero, zero), is_first)


@triton.jit
def _with_groups(parts, groups, weight):
    """Dividing first keeps the sum from overflowing."""
    sums = ()
    for plane in tl.static_range(len(parts)):
        total = parts[plane]
        for i in tl.static_range(plane, len(groups), len(parts)):
            for k in tl.static_range(8):
                total += groups[i][k] * weight
        sums += (total,)
    return sums


@gluon.jit(do_not_specialize=[*_LENGTHS, *steps.SCALARS, "planes", "width", "area", "before", "after"])
def band_mask_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_step, parts_ptr, mask_ptr, scale_ptr, dropped_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound,
    planes, channels, size, width, area, span, bands, before, after,
    RELU: tl.constexpr, FRACTION: tl.constexpr, RESCALE: tl.constexpr,
    PASSES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """mask = dilate(draw < seed_rate * |x| / mean|x|), and scale = count / kept.

    With no x, seeds are uniform. A band is `span` words, and its halo is the `before` words before it and the
    `after` words after it.
    """
    me = thread.number(BAND.threads)
    memory = shared.allocate(BAND.bytes, size < 0)
    # Backwards, to begin with what the last kernel has left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    sample, channel, live, band = _locate(program, channels, bands, BAND)
    plane, words = sample * channels + channel, (size + 31) >> 5
    own_start, own_end = span * band, tl.minimum(span * (band + 1), words)
    start, end = tl.maximum(own_start - before, 0), tl.minimum(own_end + after, words)
    seed_rate = steps.read_chance(chance_bits, chance_ptr)
    draws = (seed_rate, tl.load(key_ptr), plane + first_plane, bound)

    source, inverses = None, None
    if x_ptr is not None:
        source = _column(x_ptr, residual_ptr, x_sample_stride, x_step, sample, channel, live, me, BAND)
        inverses = _inverse_means(memory, me, parts_ptr + (program - band) * BAND.planes, bands, BAND)
    _draw_seeds(memory, me, source, inverses, draws, start, tl.minimum(32 * end, size), RELU, FRACTION, BAND)

    strides = (tl.cast(1, tl.int32), width, area, size)
    for at in tl.static_range(0, len(PASSES), bits.RECORD):
        tl.debug_barrier()
        stride, period = strides[PASSES[at + bits.AXIS]], strides[PASSES[at + bits.AXIS] + 1]
        grown = _dilated(memory, me, start, end - start, stride, period, PASSES, at, BAND)
        if at + bits.RECORD < len(PASSES):
            tl.debug_barrier()
            shared.store_dilated(memory, me, grown, BAND)

    if BAND.interleaved:
        masks = (mask_ptr + sample * channels * words + channel).to(tl.int64)
    else:
        masks = (mask_ptr + plane * words).to(tl.int64)
    owned = ()
    for turn in tl.static_range(BAND.word_turns):
        quad, word = shared.my_word(me, turn, BAND)
        word += start
        is_own = (word >= own_start) & (word < own_end)
        owned += (_within(grown[turn], tl.where(is_own, bits.lowest(size - 32 * word), 0)),)
        shared.save_words(masks, channels, words, live, quad, word, owned[turn], is_own, BAND)

    if dropped_ptr is None:
        thread.store_floats(scale_ptr.to(tl.int64), (tl.cast(1, tl.float32),), (program | me) == 0)
    else:
        shared.post_parts(memory, me, shared.count_bits(owned), BAND)
        tl.debug_barrier()
        if RESCALE == "batch":
            shared.scale_the_batch(memory, me, live, scale_ptr, dropped_ptr, planes.to(tl.int64) * size, BAND)
        elif me < live:
            dropped = shared.sum_of_parts(memory, me, BAND)
            shared.count_and_scale(scale_ptr + plane + me, dropped_ptr + plane + me, dropped, size, bands)


@triton.jit
def _locate(program, channels, bands, BAND: tl.constexpr):
    """A program's sample, its first channel, how many of its planes exist, and its band."""
    strip = (program.to(tl.uint32) // bands.to(tl.uint32)).to(tl.int32)
    strips = (channels.to(tl.uint32) + BAND.planes - 1) // BAND.planes
    sample = (strip.to(tl.uint32) // strips).to(tl.int32)
    channel = (strip - sample * strips.to(tl.int32)) * BAND.planes
    return sample, channel, tl.minimum(channels - channel, BAND.planes), program - strip * bands


@triton.jit
def _column(x_ptr, residual_ptr, sample_stride, step, sample, channel, live, me, BAND: tl.constexpr):
    """The address of the thread's column, `step` in bytes, whether it exists, and any residual's address.

    `step` leads to the next pixel if the band is interleaved, and otherwise to the next plane.
    """
    within = me % BAND.columns * BAND.column_planes
    first = sample.to(tl.int64) * sample_stride
    first += channel + within if BAND.interleaved else (channel + within).to(tl.int64) * step
    column = ((x_ptr + first).to(tl.int64), step * (VECTOR // BAND.vector), within < live)
    if residual_ptr is not None:
        column += ((residual_ptr + first).to(tl.int64),)
    return column


@triton.jit
def _load_groups(source, group, end, RELU: tl.constexpr, BAND: tl.constexpr):
    """|x| in groups of 8, with zeros from element `end` on.

    If the band is interleaved, they are `group` of each of the column's planes. Otherwise they are a batch of
    the plane's groups, `BAND.rows` apart.
    """
    ITEM: tl.constexpr = VECTOR // BAND.vector  # bytes
    left = tl.where(source[2], end - 8 * group, 0)
    groups = ()
    if BAND.interleaved:
        pixels = ()
        for k in tl.static_range(8):
            # As assembly, or LLVM would carry a pointer for each of the 8 pixels through the caller's loop.
            offset = thread.compute("mul.lo.s32 $0, $1, $2;", (8 * group + k, source[1]))
            pixels += (_load_vector(source, offset, left - k, RELU, BAND),)
        for plane in tl.static_range(BAND.column_planes):
            groups += (interleaved.each(pixels, plane),)
    else:
        for turn in tl.static_range(BAND.batch):
            values = ()
            for k in tl.static_range(8 * BAND.rows * turn, 8 * BAND.rows * turn + 8, BAND.vector):
                values += _load_vector(source, (8 * group + k) * ITEM, left - k, RELU, BAND)
            groups += (values,)
    return groups


@triton.jit
def _load_vector(source, offset, count, RELU: tl.constexpr, BAND: tl.constexpr):
    """|x| of the job's source, `offset` bytes into the column. `count` of the elements exist."""
    words = _load_words(source[0] + offset, count, BAND)
    if RELU:
        residual = _load_words(source[3] + offset, count, BAND) if len(source) > 3 else None
        words = packed.add_relu(words, residual, BAND.dtype)
    return packed.magnitudes(words, BAND.dtype)


@triton.jit
def _load_words(address, count, BAND: tl.constexpr):
    """A vector, or if the band is interleaved, the column's elements at one pixel."""
    words = ()
    if BAND.aligned:
        words = thread.load(address, 16 // BAND.vector if BAND.interleaved else 4, count > 0)
    else:  # a plane may begin and end anywhere
        for i in tl.static_range(4):
            if BAND.dtype == tl.float32:
                words += thread.load(address + 4 * i, 1, i < count)
            else:
                low = thread.load_half(address + 4 * i, 2 * i < count)
                words += (low | thread.load_half(address + 4 * i + 2, 2 * i + 1 < count) << 16,)
    return words


@triton.jit
def _inverse_means(memory, me, parts_ptr, bands, BAND: tl.constexpr):
    """Those of the thread's column, from the parts that all of the strip's bands have summed."""
    total = tl.cast(0, tl.float32)
    for each in range(me, bands * BAND.planes, BAND.threads):
        total += thread.load_floats((parts_ptr + each).to(tl.int64), 1)[0]
    shared.post_parts(memory, me, (total,), BAND)
    shared.invert_means(memory, me, BAND)
    tl.debug_barrier()
    first = memory + BAND.factors + 4 * BAND.column_planes * (me % BAND.columns)
    return thread.load_floats(first, BAND.column_planes)


@triton.jit
def _draw_seeds(
    memory, me, source, inverses, draws, start, end,
    RELU: tl.constexpr, FRACTION: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """From word `start` to element `end`."""
    first_plane = me % BAND.columns * BAND.column_planes
    for first in range(4 * start + me // BAND.columns, (end + 7) >> 3, BAND.rows * BAND.batch):
        groups = () if source is None else _load_groups(source, first, end, RELU, BAND)
        for i in tl.static_range(BAND.batch * BAND.column_planes):
            plane, group = first_plane + i % BAND.column_planes, first + i // BAND.column_planes * BAND.rows
            if i < BAND.column_planes or 8 * group < end:
                if inverses is None:
                    seeds = shared.seed_byte(None, None, draws, plane, group, 8, FRACTION)
                else:
                    inverse = inverses[i % BAND.column_planes]
                    seeds = shared.seed_byte(groups[i], inverse, draws, plane, group, 8, FRACTION)
                thread.store_byte(memory + BAND.mask + shared.byte_of(plane, group - 4 * start, BAND), seeds)


@triton.jit
def _dilated(
    memory, me, start, count, stride, period, PASSES: tl.constexpr, AT: tl.constexpr, BAND: tl.constexpr
):
    """The thread's words after one pass over the `count` words from `start` on: a quad's for each turn."""
    SHIFTS: tl.constexpr = shared.shifts_of(PASSES, AT)
    # Or the compiler would keep what the passes have in common in registers, and spill.
    start, count = thread.uniform(start), thread.uniform(count)
    turns = ()
    for turn in tl.static_range(BAND.word_turns):
        quad, word = shared.my_word(me, turn, BAND)
        grown = (tl.cast(0, tl.uint32),) * 4
        if word < count:
            lines = bits.lines(start + word, period, PASSES, AT)
            for tap in tl.static_range(len(SHIFTS)):
                fills = bits.fillable(SHIFTS[tap], stride, period, lines, PASSES, AT)
                grown = _with_moved(grown, memory, quad, word, count, SHIFTS[tap] * stride, fills, BAND)
        turns += (grown,)
    return turns


@triton.jit
def _with_moved(grown, memory, quad, word, count, distance, fills, BAND: tl.constexpr):
    """Add the quad's bits, moved `distance` places towards the planes' end."""
    word += -distance >> 5
    address = shared.quad_at(memory + BAND.mask, quad, word, BAND)
    low = thread.load(address, 4, word.to(tl.uint32) < count.to(tl.uint32))
    high = thread.load(address + 4 * BAND.planes, 4, (word + 1).to(tl.uint32) < count.to(tl.uint32))
    results = ()
    for plane in tl.static_range(4):
        results += (grown[plane] | thread.bits_from(low[plane], high[plane], -distance) & fills,)
    return results


@triton.jit
def _within(words, allowed):
    return words[0] & allowed, words[1] & allowed, words[2] & allowed, words[3] & allowed

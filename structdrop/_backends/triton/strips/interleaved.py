"""The steps for channels_last. A strip is a few adjacent channels of one sample, and lies pixel by pixel.

A column is the channels of one vector. Each thread keeps to one column, and so to the same planes.
"""

import triton
import triton.language as tl

from . import packed, shared, thread
from .thread import VECTOR


@triton.jit
def locate(program, STRIP: tl.constexpr):
    """A strip's sample, its first channel, and how many of its planes exist."""
    STRIPS: tl.constexpr = (STRIP.channels + STRIP.planes - 1) // STRIP.planes
    sample = (program.to(tl.uint32) // STRIPS).to(tl.int32)
    channel = (program - sample * STRIPS) * STRIP.planes
    if STRIP.channels % STRIP.planes == 0:
        return sample, channel, tl.cast(STRIP.planes, tl.int32)
    else:
        return sample, channel, tl.minimum(STRIP.channels - channel, STRIP.planes)


@triton.jit
def column_at(pointer, sample_stride, sample, channel, me, STRIP: tl.constexpr):
    """The address of the thread's column at the first pixel. None, of no pointer."""
    if pointer is not None:
        first = pointer + sample.to(tl.int64) * sample_stride + channel
        return first.to(tl.int64) + me % STRIP.columns * VECTOR


@triton.jit
def prefetch_strip(pointer, sample_stride, program, me, planes, STRIP: tl.constexpr):
    """Ask for each sector of another program's strip."""
    SECTORS: tl.constexpr = max(STRIP.columns // 2, 1)
    ROWS: tl.constexpr = STRIP.threads // SECTORS
    sample, channel, live = locate(program, STRIP)
    row = me // SECTORS
    first = (pointer + sample.to(tl.int64) * sample_stride + channel).to(tl.int64)
    first += me % SECTORS * 2 * VECTOR + row * STRIP.x_step
    exists = (sample * STRIP.channels < planes) & (me % SECTORS * 2 * STRIP.vector < live)
    for turn in tl.static_range((STRIP.size + ROWS - 1) // ROWS):
        thread.prefetch(first + turn * ROWS * STRIP.x_step, exists & (row + turn * ROWS < STRIP.size))


@triton.jit
def is_live(me, live, STRIP: tl.constexpr):
    return me % STRIP.columns * STRIP.vector < live


@triton.jit
def load_affine(affine_ptr, channel, me, live, STRIP: tl.constexpr):
    """The gains and the shifts of the thread's column. None, of no pointer."""
    if affine_ptr is not None:
        first = (affine_ptr + channel + me % STRIP.columns * STRIP.vector).to(tl.int64)
        gains = thread.load_floats(first, STRIP.vector, is_live(me, live, STRIP))
        return gains, thread.load_floats(first + 4 * STRIP.channels, STRIP.vector, is_live(me, live, STRIP))


@triton.jit
def load_strip(
    memory, me, x, residual, affine, live, RELU: tl.constexpr, SALIENT: tl.constexpr, STRIP: tl.constexpr
):
    """Also leaves the inverse of each plane's mean in the factors."""
    ROWS: tl.constexpr = STRIP.threads // STRIP.columns
    row = me // STRIP.columns
    count = tl.where(is_live(me, live, STRIP), (STRIP.size + ROWS - 1 - row) // ROWS, 0)
    x += row * STRIP.x_step
    if residual is not None:
        residual += row * STRIP.x_step
    parts = shared.load_strip(
        memory, me, x, residual, affine, count, RELU, SALIENT, ROWS * STRIP.x_step, STRIP
    )
    if SALIENT:
        shared.post_parts(memory, me, parts, STRIP)
        shared.invert_means(memory, me, STRIP)


@triton.jit
def draw_seeds(
    memory, me, draws, SALIENT: tl.constexpr, GATED: tl.constexpr, FRACTION: tl.constexpr, STRIP: tl.constexpr
):
    """A thread takes a group of each plane of a quad at a time. If `GATED`, it notes their zeros too."""
    QUADS: tl.constexpr = STRIP.planes // 4
    ROWS: tl.constexpr = STRIP.threads // QUADS
    WHOLE: tl.constexpr = STRIP.size // 8  # groups
    quad, row = me % QUADS, me // QUADS
    inverses = thread.load_floats(memory + STRIP.factors + 16 * quad, 4) if SALIENT else None
    for group in range(row, WHOLE, ROWS):
        _draw_group(memory, quad, group, inverses, draws, 8, GATED, FRACTION, STRIP)
    if STRIP.size % 8 != 0 and row == WHOLE % ROWS:
        last = tl.cast(WHOLE, tl.int32)
        _draw_group(memory, quad, last, inverses, draws, STRIP.size % 8, GATED, FRACTION, STRIP)


@triton.jit
def _draw_group(
    memory, quad, group, inverses, draws,
    COUNT: tl.constexpr, GATED: tl.constexpr, FRACTION: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Of `COUNT` pixels. With no `inverses` of the means, all elements are alike."""
    WORDS: tl.constexpr = 16 // STRIP.vector  # that hold a quad's elements at one pixel
    pixels, values = (), ()
    if inverses is not None or GATED:
        for k in tl.static_range(COUNT):
            pixels += (
                thread.load(memory + (8 * group + k) * STRIP.columns * VECTOR + 4 * WORDS * quad, WORDS),
            )
            values += (packed.magnitudes(pixels[k], STRIP.dtype),)
    byte = memory + shared.byte_of(4 * quad, group, STRIP)
    for i in tl.static_range(4):
        if inverses is None:
            seeds = shared.seed_byte(None, None, draws, 4 * quad + i, group, COUNT, FRACTION)
        else:
            seeds = shared.seed_byte(
                each(values, i), inverses[i], draws, 4 * quad + i, group, COUNT, FRACTION
            )
        thread.store_byte(byte + STRIP.mask + 4 * i, seeds)
        if GATED:
            thread.store_byte(byte + STRIP.zeros + 4 * i, _zeros_of_plane(pixels, i, STRIP))


@triton.jit
def each(tuples, AT: tl.constexpr):
    """Item `AT` of each of the tuples."""
    picked = ()
    for i in tl.static_range(len(tuples)):
        picked += (tuples[i][AT],)
    return picked


@triton.jit
def _zeros_of_plane(pixels, PLANE: tl.constexpr, STRIP: tl.constexpr):
    """The lowest byte has a bit for each zero, from some words at each of a group's pixels.

    Planes that share a word share all this work but the last shift.
    """
    SHARING: tl.constexpr = STRIP.vector // 4
    zeros = tl.cast(0, tl.uint32)
    for k in tl.static_range(len(pixels)):
        zeros |= packed.where_zero(pixels[k][PLANE // SHARING], STRIP.dtype) & 0x10001 << k
    return zeros >> 16 * (PLANE % SHARING)


@triton.jit
def store_strip(memory, me, y, residual, live, STRIP: tl.constexpr):
    """Write the output, from the mask and the scales, which are in the factors.

    With a `residual`, it ends in the add and the ReLU, and notes the output's zeros.
    """
    ROWS: tl.constexpr = STRIP.threads // STRIP.columns
    WHOLE: tl.constexpr = STRIP.size // 8  # groups
    column, row = me % STRIP.columns, me // STRIP.columns
    scales = thread.load_floats(memory + STRIP.factors + 4 * STRIP.vector * column, STRIP.vector)
    if is_live(me, live, STRIP):
        for group in range(row, WHOLE, ROWS):
            _store_from_strip(memory, y, residual, column, group, scales, 8, STRIP)
        if STRIP.size % 8 != 0 and row == WHOLE % ROWS:
            _store_from_strip(
                memory, y, residual, column, tl.cast(WHOLE, tl.int32), scales, STRIP.size % 8, STRIP
            )


@triton.jit
def _store_from_strip(memory, y, residual, column, group, scales, COUNT: tl.constexpr, STRIP: tl.constexpr):
    PIXEL: tl.constexpr = STRIP.columns * VECTOR  # bytes in the strip
    x, y = memory + 8 * group * PIXEL + column * VECTOR, y + 8 * group * STRIP.y_step
    words = shared.quad_at(memory + STRIP.mask, column * STRIP.vector // 4, group >> 2, STRIP)
    if residual is None:
        vectors = ()
        for k in tl.static_range(COUNT):
            vectors += (thread.load(x + k * PIXEL, 4),)
        dropped = mask_bytes(words, group, STRIP.vector)
        store_group(y, STRIP.y_step, vectors, dropped, scales, COUNT, STRIP.dtype)
    else:
        residual += 8 * group * STRIP.x_step
        others, outputs = (), ()
        for k in tl.static_range(min(STRIP.batch, COUNT)):
            others += (thread.load(residual + k * STRIP.x_step, 4),)
        dropped = mask_bytes(words, group, STRIP.vector)
        for k in tl.static_range(COUNT):
            if k + STRIP.batch < COUNT:
                others += (thread.load(residual + (k + STRIP.batch) * STRIP.x_step, 4),)
            masked = packed.scale_or_drop(
                thread.load(x + k * PIXEL, 4), scales, at_pixel(dropped, k), STRIP.dtype
            )
            outputs += (packed.add_relu(masked, others[k], STRIP.dtype),)
            thread.store(y + k * STRIP.y_step, outputs[k])
        byte = memory + STRIP.zeros + shared.byte_of(column * STRIP.vector, group, STRIP)
        for i in tl.static_range(STRIP.vector):
            thread.store_byte(byte + 4 * i, _zeros_of_plane(outputs, i, STRIP))


@triton.jit
def mask_bytes(words, group, PLANES: tl.constexpr):
    """A group's byte of each plane in a column, four to a word, from the mask at the address `words`."""
    selector = 0x40 + 0x11 * (group & 3)
    gathered = ()
    for quad in tl.static_range(PLANES // 4):
        a, b, c, d = thread.load(words + 16 * quad, 4)
        gathered += (thread.permute(thread.permute(a, b, selector), thread.permute(c, d, selector), 0x5410),)
    return gathered


@triton.jit
def store_group(y, step, vectors, dropped, scales, count, DTYPE: tl.constexpr):
    """Write a column's output at the first `count` pixels of a group. They lie `step` bytes apart."""
    for k in tl.static_range(len(vectors)):
        output = packed.scale_or_drop(vectors[k], scales, at_pixel(dropped, k), DTYPE)
        thread.store(y + k * step, output, k < count)


@triton.jit
def at_pixel(dropped, K: tl.constexpr):
    """What `packed.drop` takes for pixel `K` of a group, from `mask_bytes`."""
    signs = ()
    for quad in tl.static_range(len(dropped)):
        signs += (dropped[quad] << 7 - K,)
    return signs

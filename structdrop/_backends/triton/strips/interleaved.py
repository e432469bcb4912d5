"""The steps for channels_last. A strip is a few adjacent channels of one sample, and lies pixel by pixel.

A column is the channels of one vector. Each thread keeps to one column, and so to the same planes.
"""

import triton
import triton.language as tl

from .. import steps
from . import packed, shared, thread
from .thread import VECTOR


@triton.jit
def locate(program, channels, STRIP: tl.constexpr):
    """A strip's sample, its first channel, and how many of its planes exist."""
    strips = (channels + STRIP.planes - 1).to(tl.uint32) // STRIP.planes
    sample = (program.to(tl.uint32) // strips).to(tl.int32)
    channel = (program - sample * strips.to(tl.int32)) * STRIP.planes
    return sample, channel, tl.minimum(channels - channel, STRIP.planes)


@triton.jit
def column_at(pointer, sample_stride, sample, channel, me, STRIP: tl.constexpr):
    """The address of the thread's column at the first pixel. None, of no pointer."""
    if pointer is not None:
        first = pointer + sample.to(tl.int64) * sample_stride + channel
        return first.to(tl.int64) + me % STRIP.columns * VECTOR


@triton.jit
def is_live(me, live, STRIP: tl.constexpr):
    return me % STRIP.columns * STRIP.vector < live


@triton.jit
def load_affine(affine_ptr, channel, channels, me, live, STRIP: tl.constexpr):
    """The gains and the shifts of the thread's column."""
    first = affine_ptr + channel + me % STRIP.columns * STRIP.vector
    gains = thread.load_floats(first.to(tl.int64), STRIP.vector, is_live(me, live, STRIP))
    return gains, thread.load_floats((first + channels).to(tl.int64), STRIP.vector, is_live(me, live, STRIP))


@triton.jit
def load_strip(
    memory,
    me,
    x,
    residual,
    affine,
    stride,
    live,
    RELU: tl.constexpr,
    SALIENT: tl.constexpr,
    STRIP: tl.constexpr,
):
    """Also leaves the inverse of each plane's mean in the factors. `stride` is in bytes, between pixels."""
    ROWS: tl.constexpr = STRIP.threads // STRIP.columns
    row = me // STRIP.columns
    count = tl.where(is_live(me, live, STRIP), (STRIP.size + ROWS - 1 - row) // ROWS, 0)
    if residual is not None:
        residual += row * stride
    parts = shared.load_strip(
        memory, me, x + row * stride, residual, affine, ROWS * stride, count, RELU, STRIP
    )
    if SALIENT:
        shared.post_parts(memory, me, parts, STRIP)
        tl.debug_barrier()
        if me < STRIP.planes:
            mean = shared.sum_of_parts(memory, me, STRIP)
            thread.store_floats(memory + STRIP.factors + 4 * me, (steps.inverse_mean(mean),))


@triton.jit
def draw_seeds(
    memory, me, draws, SALIENT: tl.constexpr, GATED: tl.constexpr, FRACTION: tl.constexpr, STRIP: tl.constexpr
):
    """A thread takes a group of each plane of a quad at a time. If `GATED`, it notes their zeros too."""
    QUADS: tl.constexpr = STRIP.planes // 4
    WORDS: tl.constexpr = 16 // STRIP.vector  # that hold a quad's elements at one pixel
    PIXEL: tl.constexpr = STRIP.columns * VECTOR
    quad = me % QUADS
    inverses = thread.load_floats(memory + STRIP.factors + 16 * quad, 4) if SALIENT else ()
    for group in range(me // QUADS, STRIP.groups, STRIP.threads // QUADS):
        pixels, values = (), ()
        if SALIENT or GATED:
            for k in tl.static_range(8):
                pixels += (thread.load(memory + (8 * group + k) * PIXEL + 4 * WORDS * quad, WORDS),)
                values += (packed.unpack(pixels[k], STRIP.dtype),)
        byte = memory + shared.byte_of(4 * quad, group, STRIP)
        for i in tl.static_range(4):
            plane = 4 * quad + i
            if SALIENT:
                seeds = shared.seed_byte(_each(values, i), inverses[i], draws, plane, group, FRACTION)
            else:
                seeds = shared.seed_byte(None, None, draws, plane, group, FRACTION)
            thread.store_byte(byte + STRIP.mask + 4 * i, seeds)
            if GATED:
                zeros = _zeros(_each(pixels, i * WORDS // 4), STRIP.dtype)
                thread.store_byte(byte + STRIP.zeros + 4 * i, zeros >> 16 * (i % (4 // WORDS)))


@triton.jit
def _each(tuples, AT: tl.constexpr):
    picked = ()
    for i in tl.static_range(len(tuples)):
        picked += (tuples[i][AT],)
    return picked


@triton.jit
def _zeros(words, DTYPE: tl.constexpr):
    """Of one word at each of a group's pixels. Each half of the result begins with that half's byte."""
    zeros = tl.cast(0, tl.uint32)
    for k in tl.static_range(8):
        zeros |= packed.where_zero(words[k], DTYPE) & 0x10001 << k
    return zeros


@triton.jit
def store_words(masks, channels, live, quad, word, words, STRIP: tl.constexpr):
    """`masks` is the address of the first word of the strip's first plane."""
    thread.store(masks + 4 * (word * channels + 4 * quad), words, (word < STRIP.words) & (4 * quad < live))


@triton.jit
def store_strip(memory, me, y, stride, live, STRIP: tl.constexpr):
    """Write the output, from the mask and the scales, which are in the factors."""
    PIXEL: tl.constexpr = STRIP.columns * VECTOR
    column = me % STRIP.columns
    scales = thread.load_floats(memory + STRIP.factors + 4 * STRIP.vector * column, STRIP.vector)
    if is_live(me, live, STRIP):
        for group in range(me // STRIP.columns, STRIP.groups, STRIP.threads // STRIP.columns):
            words = shared.quad_at(memory + STRIP.mask, column * STRIP.vector // 4, group >> 2, STRIP)
            vectors = ()
            for k in tl.static_range(8):
                vectors += (thread.load(memory + (8 * group + k) * PIXEL + column * VECTOR, 4),)
            store_group(
                y,
                stride,
                vectors,
                mask_bytes(words, group, STRIP.vector),
                scales,
                group,
                STRIP.size,
                STRIP.dtype,
            )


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
def store_group(y, stride, vectors, dropped, scales, group, size, DTYPE: tl.constexpr):
    """Write a column's output at a group's 8 pixels."""
    for k in tl.static_range(8):
        signs = ()
        for quad in tl.static_range(len(dropped)):
            signs += (dropped[quad] << 7 - k,)
        output = packed.scale_or_drop(vectors[k], scales, signs, DTYPE)
        thread.store(y + 8 * group * stride + k * stride, output, 8 * group + k < size)

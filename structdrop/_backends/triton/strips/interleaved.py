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
    pixels, values = (), ()
    if inverses is not None or GATED:
        pixels = _load_quad(memory, quad, group, COUNT, STRIP)
        for k in tl.static_range(COUNT):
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
            thread.store_byte(byte + STRIP.zeros + 4 * i, _zeros(pixels, i, STRIP))


@triton.jit
def note_zeros(memory, me, STRIP: tl.constexpr):
    """Those of the output, which `store_strip` has left in the strip."""
    QUADS: tl.constexpr = STRIP.planes // 4
    quad = me % QUADS
    for group in range(me // QUADS, STRIP.groups, STRIP.threads // QUADS):
        pixels = _load_quad(memory, quad, group, 8, STRIP, STRIP.size - 8 * group if STRIP.size % 8 else 8)
        byte = memory + STRIP.zeros + shared.byte_of(4 * quad, group, STRIP)
        for i in tl.static_range(4):
            thread.store_byte(byte + 4 * i, _zeros(pixels, i, STRIP))


@triton.jit
def _load_quad(memory, quad, group, COUNT: tl.constexpr, STRIP: tl.constexpr, count=8):
    """A quad's words at `COUNT` pixels of a group. Past the first `count` pixels, they are zeros."""
    WORDS: tl.constexpr = 16 // STRIP.vector
    pixels = ()
    for k in tl.static_range(COUNT):
        address = memory + (8 * group + k) * STRIP.columns * VECTOR + 4 * WORDS * quad
        pixels += (thread.load(address, WORDS, k < count),)
    return pixels


@triton.jit
def each(tuples, AT: tl.constexpr):
    """Item `AT` of each of the tuples."""
    picked = ()
    for i in tl.static_range(len(tuples)):
        picked += (tuples[i][AT],)
    return picked


@triton.jit
def _zeros(pixels, PLANE: tl.constexpr, STRIP: tl.constexpr):
    """The lowest byte has a bit for each zero in one plane of a quad.

    Two planes in a word share all this work but the last shift.
    """
    SHARING: tl.constexpr = STRIP.vector // 4
    zeros = tl.cast(0, tl.uint32)
    for k in tl.static_range(len(pixels)):
        zeros |= packed.where_zero(pixels[k][PLANE // SHARING], STRIP.dtype) & 0x10001 << k
    return zeros >> 16 * (PLANE % SHARING)


@triton.jit
def store_strip(memory, me, y, residual, live, STRIP: tl.constexpr):
    """Write the output, from the mask and the scales, which are in the factors.

    With a `residual`, it ends in the add and the ReLU, and also leaves the output in the strip.
    """
    ROWS: tl.constexpr = STRIP.threads // STRIP.columns
    WHOLE: tl.constexpr = STRIP.size // 8  # groups
    column, row = me % STRIP.columns, me // STRIP.columns
    scales = thread.load_floats(memory + STRIP.factors + 4 * STRIP.vector * column, STRIP.vector)
    if is_live(me, live, STRIP):
        for group in range(row, WHOLE, ROWS):
            _store_from_strip(memory, y, residual, column, group, scales, 8, STRIP)
        if STRIP.size % 8 != 0 and row == WHOLE % ROWS:
            last = tl.cast(WHOLE, tl.int32)
            _store_from_strip(memory, y, residual, column, last, scales, STRIP.size % 8, STRIP)


@triton.jit
def _store_from_strip(memory, y, residual, column, group, scales, COUNT: tl.constexpr, STRIP: tl.constexpr):
    PIXEL: tl.constexpr = STRIP.columns * VECTOR  # bytes in the strip
    AHEAD: tl.constexpr = 4  # vectors of the residual in flight
    x, y = memory + 8 * group * PIXEL + column * VECTOR, y + 8 * group * STRIP.y_step
    words = shared.quad_at(memory + STRIP.mask, column * STRIP.vector // 4, group >> 2, STRIP)
    if residual is None:
        vectors = load_group(x, PIXEL, COUNT, COUNT)
        dropped = mask_bytes(mask_words(words, STRIP.vector), group)
        store_group(y, STRIP.y_step, vectors, dropped, scales, COUNT, STRIP.dtype)
    else:
        residual += 8 * group * STRIP.x_step
        others = load_group(residual, STRIP.x_step, COUNT, min(AHEAD, COUNT))
        dropped = mask_bytes(mask_words(words, STRIP.vector), group)
        for k in tl.static_range(COUNT):
            vector = packed.scale_or_drop(
                thread.load(x + k * PIXEL, 4), scales, _at_pixel(dropped, k), STRIP.dtype
            )
            vector = packed.add_relu(vector, others[k], STRIP.dtype)
            thread.store(x + k * PIXEL, vector)
            thread.store(y + k * STRIP.y_step, vector)
            if k + AHEAD < COUNT:
                others += (thread.load(residual + (k + AHEAD) * STRIP.x_step, 4),)


@triton.jit
def mask_words(address, PLANES: tl.constexpr):
    """A word of each plane in a column, quad by quad."""
    quads = ()
    for quad in tl.static_range(PLANES // 4):
        quads += (thread.load(address + 16 * quad, 4),)
    return quads


@triton.jit
def mask_bytes(quads, group):
    """A group's byte of each of those words, four to a word."""
    selector = 0x40 + 0x11 * (group & 3)
    gathered = ()
    for quad in tl.static_range(len(quads)):
        a, b, c, d = quads[quad]
        gathered += (thread.permute(thread.permute(a, b, selector), thread.permute(c, d, selector), 0x5410),)
    return gathered


@triton.jit
def load_group(x, step, count, MOST: tl.constexpr):
    """A column's vectors at the first `count` pixels of a group. They lie `step` bytes apart."""
    vectors = ()
    for k in tl.static_range(MOST):
        vectors += (thread.load(x + k * step, 4, k < count),)
    return vectors


@triton.jit
def store_passed(passed, step, vectors, closed, count, DTYPE: tl.constexpr):
    """Write the vectors with zeros where the gate is closed, and return them so."""
    gated = ()
    for k in tl.static_range(len(vectors)):
        gated += (packed.drop(vectors[k], _at_pixel(closed, k), DTYPE),)
        thread.store(passed + k * step, gated[k], k < count)
    return gated


@triton.jit
def store_group(y, step, vectors, dropped, scales, count, DTYPE: tl.constexpr):
    """Write a column's output at the first `count` pixels of a group. They lie `step` bytes apart."""
    for k in tl.static_range(len(vectors)):
        output = packed.scale_or_drop(vectors[k], scales, _at_pixel(dropped, k), DTYPE)
        thread.store(y + k * step, output, k < count)


@triton.jit
def _at_pixel(dropped, K: tl.constexpr):
    """What `packed.drop` takes for pixel `K` of a group, from `mask_bytes`."""
    signs = ()
    for quad in tl.static_range(len(dropped)):
        signs += (dropped[quad] << 7 - K,)
    return signs

"""Packed masks. A plane is a string of bits in row-major order, 32 to a word.

`masks` is what `tiles.mask_view` returns, and `live` says which of its planes exist.
"""

import math

import triton
import triton.language as tl

from ...._core.geometry import TAPS, Geometry, Pass
from . import tiles

# A kernel's passes are one flat tuple, since Triton takes no nested ones. These are the places in one pass's
# record. The shifts are padded with zeros.
AXIS = tl.constexpr(0)
_IS_OUTERMOST = tl.constexpr(1)
_MARGIN = tl.constexpr(2)
SHIFTS = tl.constexpr(3)
RECORD = tl.constexpr(3 + 2 * TAPS)


def pass_records(passes: tuple[Pass, ...], axes: int) -> tuple[int, ...]:
    records: list[int] = []
    for each in passes:
        unused = [0] * (2 * TAPS - len(each.shifts))
        records += [each.axis, int(each.axis == axes - 1), each.margin, *each.shifts, *unused]
    return tuple(records)


def passes_of(geometry: Geometry) -> tuple[Pass, ...]:
    """Blocks of 1 need no pass. They get one that shifts nothing, since the last pass also trims the mask."""
    size = math.prod(geometry.map)
    return geometry.passes or (Pass(len(geometry.map) - 1, size // geometry.map[0], size, 0, ()),)


@triton.jit
def unsigned(value):
    return value.to(tl.uint64 if value.dtype == tl.int64 else tl.uint32)


@triton.jit
def _shift_up(bits, count):
    """`bits << count` for any count from 0 up, where a plain shift is undefined past 31."""
    return (bits.to(tl.uint64) << tl.minimum(count, 32).to(tl.uint64)).to(tl.uint32)


@triton.jit
def lowest(count):
    """A word with its lowest `count` bits set, for any count."""
    return _shift_up(tl.cast(1, tl.uint32), tl.maximum(count, 0)) - 1


@triton.jit
def popcount(word):
    """LLVM knows this idiom, and makes it one instruction."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _word_at(masks, word):
    first_word, _, step = masks
    return first_word + word * step


@triton.jit
def _byte_at(masks, group, TILING: tl.constexpr):
    _, first_byte, step = masks
    if TILING.interleaved:
        return first_byte + (group >> 2) * (4 * step) + (group & 3)
    else:
        return first_byte + group


@triton.jit
def load_words(masks, live, size, word):
    """Zeros stand beyond both ends of a plane."""
    within = unsigned(word) < unsigned(tiles.words_in(size))
    return tl.load(_word_at(masks, word), live & within, 0).to(tl.uint32)


@triton.jit
def store_words(masks, live, size, word, values):
    tl.store(_word_at(masks, word), values, live & (word * 32 < size))


@triton.jit
def load_bytes(masks, live, size, start, TILING: tl.constexpr):
    """For each chunk of a tile, words whose low bytes are its groups' masks."""
    loaded = ()
    for chunk in tl.static_range(TILING.chunks):
        group = tiles.groups(start, chunk, TILING)
        exist = live & (group * 8 < size)
        if TILING.interleaved:
            loaded += (tl.load(_word_at(masks, group >> 2), exist) >> (8 * (group & 3)).to(tl.int32),)
        else:
            loaded += (tl.load(_byte_at(masks, group, TILING), exist).to(tl.int32),)
    return loaded


@triton.jit
def _padding_view(padding, sample, size, TILING: tl.constexpr):
    return tiles.mask_view(padding, sample, 0, 1, size, TILING), tl.full((1, 1), 1, tl.int1)


@triton.jit
def load_padding(padding, sample, size, start, TILING: tl.constexpr):
    """`load_bytes` of a sample's padding, or None where there is none."""
    if padding is not None:
        masks, live = _padding_view(padding, sample, size, TILING)
        return load_bytes(masks, live, size, start, TILING)


@triton.jit
def droppable(padding, sample, size, word, TILING: tl.constexpr):
    """The bits of each word that are neither padding nor past the plane's end."""
    within = lowest(size - word * 32)
    if padding is not None:
        masks, live = _padding_view(padding, sample, size, TILING)
        within ^= load_words(masks, live, size, word)
    return within


@triton.jit
def store_bytes(masks, live, size, start, values, TILING: tl.constexpr):
    for chunk in tl.static_range(TILING.chunks):
        group = tiles.groups(start, chunk, TILING)
        exist = live & (group < 4 * tiles.words_in(size))
        tl.store(_byte_at(masks, group, TILING), values[chunk].to(tl.uint8), exist)


@triton.jit
def _moved(masks, live, size, word, distance):
    """The plane's bits, moved `distance` places towards its end."""
    low = load_words(masks, live, size, word + (-distance >> 5)).to(tl.uint64)
    high = load_words(masks, live, size, word + (-distance >> 5) + 1).to(tl.uint64)
    return ((high << 32 | low) >> tl.cast(-distance & 31, tl.uint64)).to(tl.uint32)


@triton.jit
def _line_starts(word, period):
    """How far into a line of `period` bits each word begins, and the bits at which later lines begin."""
    phase = (unsigned(word * 32) % unsigned(period)).to(word.dtype)
    starts = tl.cast(1, tl.uint32)
    for doubling in tl.static_range(5):
        starts |= _shift_up(starts, tl.minimum(period, 32) << doubling)
    return phase, _shift_up(starts, period - phase)


@triton.jit
def _line_heads(count, phase, starts):
    """The bits that are among the first `count` of their line, for a count from 0 to the period."""
    return lowest(count - phase) | (_shift_up(starts, count) - starts)


@triton.jit
def _inner(margin, distance, period, phase, starts):
    """The bits that a move by `distance` fills from outside the margins of their line."""
    return _line_heads(period - margin + distance, phase, starts) ^ _line_heads(
        margin + distance, phase, starts
    )


@triton.jit
def lines(word, period, PASSES: tl.constexpr, AT: tl.constexpr):
    """`_line_starts`, for the pass whose record is at `AT`."""
    if PASSES[AT + _IS_OUTERMOST] == 1 and PASSES[AT + _MARGIN] == 0:
        return word * 32, tl.cast(0, tl.uint32)
    else:
        return _line_starts(word, period)


@triton.jit
def fillable(SHIFT: tl.constexpr, stride, period, lines, PASSES: tl.constexpr, AT: tl.constexpr):
    """The bits of a word that a move by `SHIFT` steps fills from their own line, outside its margins."""
    MARGIN: tl.constexpr = PASSES[AT + _MARGIN]
    phase, starts = lines
    distance = SHIFT * stride
    if MARGIN > 0:
        return _inner(MARGIN * stride, distance, period, phase, starts)
    elif SHIFT < 0:
        return _line_heads(tl.maximum(period + distance, 0), phase, starts)
    elif SHIFT > 0 and PASSES[AT + _IS_OUTERMOST] == 0:
        return _line_heads(tl.minimum(distance, period), phase, starts) ^ 0xFFFFFFFF
    else:
        return tl.cast(0xFFFFFFFF, tl.uint32)


@triton.jit
def dilate(masks, live, size, word, stride, period, PASSES: tl.constexpr, AT: tl.constexpr):
    """The pass whose record is at `AT`. Bits past the plane's end may hold anything, before and after."""
    where = lines(word, period, PASSES, AT)
    grown = load_words(masks, live, size, word) & fillable(0, stride, period, where, PASSES, AT)
    for i in tl.static_range(AT + SHIFTS, AT + RECORD):
        if PASSES[i] != 0:
            moved = _moved(masks, live, size, word, PASSES[i] * stride)
            grown |= moved & fillable(PASSES[i], stride, period, where, PASSES, AT)
    return grown


@triton.jit
def dilate_in_place(masks, live, size, word, droppable, width, area, PASSES: tl.constexpr):
    """Every pass, on whole planes. Triton lends no shared memory, so threads trade bits through the mask."""
    strides = (1, width, area, size)
    tl.debug_barrier()
    for at in tl.static_range(0, len(PASSES), RECORD):
        stride = strides[PASSES[at + AXIS]]
        period = strides[PASSES[at + AXIS] + 1]
        grown = dilate(masks, live, size, word, stride, period, PASSES, at)
        if at + RECORD == len(PASSES):
            grown &= droppable
        tl.debug_barrier()
        store_words(masks, live, size, word, grown)
        tl.debug_barrier()
    return grown

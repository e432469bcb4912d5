"""The per-token form's mask on one tile of scores, from its seeds to the weights that it leaves.

A tile has 32 or 64 keys, so the bits of a row are one integer, its **string**. The tile's weights are held by
element, as `scores.by_element` gives them: a `(rows, groups)` tensor for each element of a group.
"""

import triton
import triton.language as tl

from ..causal import runs
from ..general import steps, tiles
from ..strips import packed, thread
from . import scores


@triton.jit
def _groups(TILE: tl.constexpr):
    return tl.arange(0, TILE.keys // 8)[None, :]


@triton.jit
def no_bits(TILE: tl.constexpr):
    return tl.zeros((TILE.queries,), tl.uint64 if TILE.keys == 64 else tl.uint32)


@triton.jit
def for_groups(values, TILE: tl.constexpr):
    """Each row's value, for all its groups. A plain broadcast would move the groups to other threads."""
    return scores.by_element(values[:, None].broadcast_to(TILE.queries, TILE.keys), TILE)[0]


@triton.jit
def draw(thresholds, key, plane, run, first, TILE: tl.constexpr):
    """A byte for each group of the tile at key `first`, set where a draw is under its threshold."""
    thresholds = scores.by_element(thresholds, TILE)
    words = steps.philox(key, runs.counter(run, (first >> 3) + _groups(TILE)), plane, thread.multiply)
    byte = tl.cast(0, tl.uint32)
    for k in tl.static_range(7, -1, -1):
        byte = steps.with_sign_of(byte, steps.draw_of(words, k) - thresholds[k])
    return byte


@triton.jit
def where_negative(tile, TILE: tl.constexpr):
    """A byte for each group."""
    values = scores.by_element(tile, TILE)
    byte = tl.cast(0, tl.uint32)
    for k in tl.static_range(7, -1, -1):
        byte = steps.with_sign_of(byte, values[k])
    return byte


@triton.jit
def by_row(bytes, TILE: tl.constexpr):
    """The strings, from a byte for each group."""
    STRING: tl.constexpr = no_bits(TILE).dtype
    return tl.xor_sum(bytes.to(STRING) << (8 * _groups(TILE)).to(STRING), 1)


@triton.jit
def grown_forward(earlier, strings, AFTER: tl.constexpr, TILE: tl.constexpr):
    """What blocks cover from their seeds on, given this tile's seeds and the `earlier` tile's."""
    grown = strings
    for shift in tl.static_range(1, AFTER + 1):
        grown |= strings << shift | earlier >> (TILE.keys - shift)
    return grown


@triton.jit
def grown_back(strings, later, BEFORE: tl.constexpr, TILE: tl.constexpr):
    """What they cover up to their seeds, given this tile's seeds and the `later` tile's."""
    grown = strings
    for shift in tl.static_range(1, BEFORE + 1):
        grown |= strings >> shift | later << (TILE.keys - shift)
    return grown


@triton.jit
def by_group(strings, TILE: tl.constexpr):
    """A byte for each group."""
    return (strings[:, None] >> (8 * _groups(TILE)).to(strings.dtype)).to(tl.uint32) & 255


@triton.jit
def without(pairs, dropped, DTYPE: tl.constexpr, TILE: tl.constexpr):
    """The tile in `key_order`, from its weights as `packed.pack` gives them, with zeros where `dropped`."""
    values = ()
    for i in tl.static_range(4):
        # Each copy of the byte lies 9 bits above the last, so four of its bits become the signs of bytes.
        signs = dropped * tl.cast(0x80402010 if i < 2 else 0x08040201, tl.uint32)
        pair = pairs[i] ^ (pairs[i] & thread.permute(signs, signs, 0x8899 if i % 2 else 0xAABB))
        values += packed.halves(pair, DTYPE)
    return scores.in_key_order(tiles.zipped(values), TILE)


@triton.jit
def store(mask, first_row, first, queries, keys, strings, TILE: tl.constexpr):
    """Into a plane's mask, in which each row begins a word. A tile before the first key is skipped."""
    words_a_row = tl.cdiv(keys, 32)
    row, word = tl.arange(0, TILE.queries)[:, None], tl.arange(0, TILE.keys // 32)[None, :]
    exists = (first_row + row < queries) & (((first >> 5) + word).to(tl.uint32) < words_a_row.to(tl.uint32))
    mask += scores.wide_product(first_row, words_a_row)
    values = (strings[:, None] >> (32 * word).to(strings.dtype)).to(tl.uint32)
    # `tl.store` would first pass the words to other threads, through shared memory.
    thread.store((mask + (row * words_a_row + word + (first >> 5))).to(tl.int64), (values,), exists)

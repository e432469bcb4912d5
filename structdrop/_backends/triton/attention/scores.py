"""What the attention kernels share: where a program works, and one tile of scores or of the mask.

A plane is one head of one sample: a row for each query, and a column for each key. `TILE` is a `tuning.Tile`.

Strides of inputs arrive divided by 8, and are multiplied back here. That tells the compiler that rows begin
on 16 bytes, with no compilation for each length. Outputs have no strides: they are dense `(N, T, heads, D)`.
"""

import triton
import triton.language as tl

from . import tuning

ALIGNMENT = tl.constexpr(tuning.ALIGNMENT)
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))

# The integer arguments, none of whose values may cause a compilation.
INTEGERS = [
    *(
        f"{tensor}_{axis}"
        for tensor in ("query", "key", "value", "bias", "d_out")
        for axis in ("sample", "head", "row")
    ),
    *(f"{tensor}_{axis}" for tensor in ("mask", "scale") for axis in ("sample", "head")),
    *("heads", "group", "queries", "keys"),
]


@triton.jit
def locate(first_plane, programs_a_plane, heads):
    """The program's plane, that plane's sample and head, and the program's number within the plane."""
    plane = first_plane + tl.program_id(0) // programs_a_plane
    part = tl.program_id(0) % programs_a_plane
    return plane.to(tl.int64), (plane // heads).to(tl.int64), plane % heads, part


@triton.jit
def input_plane(pointer, sample_stride, head_stride, row_stride, sample, head):
    """A plane of an input, as its first element and its row stride. None if there is no such input."""
    if pointer is not None:
        start = sample * sample_stride + head.to(tl.int64) * head_stride
        return pointer + start * ALIGNMENT, row_stride * ALIGNMENT


@triton.jit
def output_plane(pointer, sample, head, length, heads, TILE: tl.constexpr):
    return pointer + (sample * length * heads + head) * TILE.head, heads * TILE.head


@triton.jit
def _token_pointers(plane, first, offsets, length, TILE: tl.constexpr):
    start, row_stride = plane
    channel = tl.arange(0, TILE.channels)[None, :]
    exists = ((first + offsets).to(tl.uint32) < length.to(tl.uint32))[:, None]
    if TILE.head < TILE.channels:
        exists &= channel < TILE.head
    return start + tl.cast(first, tl.int64) * row_stride + (offsets[:, None] * row_stride + channel), exists


@triton.jit
def load_tokens(plane, first, offsets, length, TILE: tl.constexpr):
    """The tokens `first + offsets`. Zeros stand beyond both ends, and beyond a head's last channel."""
    pointers, exists = _token_pointers(plane, first, offsets, length, TILE)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def store_tokens(plane, first, values, length, TILE: tl.constexpr):
    pointers, exists = _token_pointers(plane, first, tl.arange(0, values.shape[0]), length, TILE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), exists)


@triton.jit
def is_real(real_ptr, sample, tokens, length):
    """Which tokens exist and are not padding."""
    exists = tokens.to(tl.uint32) < length.to(tl.uint32)
    if real_ptr is not None:
        exists = tl.load(real_ptr + sample * length + tokens, exists, 0) != 0
    return exists


@triton.jit
def score_pointers(plane, first_row, first_column, queries, keys, TILE: tl.constexpr):
    """A tile of the bias or of its gradient. Their rows are padded to a multiple of 8 with finite numbers."""
    start, row_stride = plane
    row = tl.arange(0, TILE.queries)[:, None]
    column = first_column + tl.arange(0, TILE.keys)[None, :]
    exists = (first_row + row < queries) & (column < tl.cdiv(keys, ALIGNMENT) * ALIGNMENT)
    return start + tl.cast(first_row, tl.int64) * row_stride + (row * row_stride + column), exists


@triton.jit
def tile_of_scores(
    q, k, softmax_scale, bias, real_keys, first_row, first_column, queries, keys,
    CAUSAL: tl.constexpr, BY_KEY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Minus infinity where a key is hidden. `BY_KEY` transposes the tile, to have a row for each key."""
    row = first_row + tl.arange(0, TILE.queries)
    column = first_column + tl.arange(0, TILE.keys)
    hidden = tl.where(real_keys, 0.0, -INFINITY)
    scores = tl.dot(k, q.T) if BY_KEY else tl.dot(q, k.T)
    scores = scores * softmax_scale + for_keys(hidden, BY_KEY)
    if bias is not None:
        pointers, exists = score_pointers(bias, first_row, first_column, queries, keys, TILE)
        added = tl.load(pointers, exists, 0.0)
        scores += (added.T if BY_KEY else added).to(tl.float32)
    if CAUSAL:
        scores = tl.where(for_keys(column, BY_KEY) <= for_queries(row, BY_KEY), scores, -INFINITY)
    return scores


@triton.jit
def for_queries(values, BY_KEY: tl.constexpr):
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def for_keys(values, BY_KEY: tl.constexpr):
    return values[:, None] if BY_KEY else values[None, :]


@triton.jit
def exp_of_difference(scores, peak, BIASED: tl.constexpr):
    """One instruction fewer with no bias. A bias may be the lowest float, which times log2(e) overflows."""
    return tl.exp2((scores - peak) * LOG2_E if BIASED else scores * LOG2_E - peak * LOG2_E)


@triton.jit
def load_log_sums(log_sums_ptr, plane, rows, exists, queries, BIASED: tl.constexpr):
    """The terms of each row's log-sum-exp. A row that does not exist gets probabilities of 0."""
    if BIASED:
        pointers = log_sums_ptr + 2 * plane * queries + rows
        return tl.load(pointers, exists, 0.0), tl.load(pointers + queries, exists, INFINITY)
    else:
        return (tl.load(log_sums_ptr + plane * queries + rows, exists, INFINITY),)


@triton.jit
def probabilities(scores, terms, BY_KEY: tl.constexpr):
    """The softmax of a tile, from what `load_log_sums` gave."""
    if len(terms) == 2:
        scores -= for_queries(terms[0], BY_KEY)
    return exp_of_difference(scores, for_queries(terms[len(terms) - 1], BY_KEY), False)


@triton.jit
def is_dropped(mask, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """A tile of one plane's mask. Beyond the plane's edges it may hold anything.

    A row begins at any bit of a word, so each run of 32 columns is joined from two words.
    """
    first_bit = tl.cast(first_row, tl.int64) * keys + first_column
    last_word = ((queries.to(tl.int64) * keys - 1) >> 5) - (first_bit >> 5)
    last_word = tl.minimum(last_word, 2**30).to(tl.int32)
    mask += first_bit >> 5
    bit = (first_bit & 31).to(tl.int32) + tl.arange(0, TILE.queries) * keys
    column = for_keys(tl.arange(0, TILE.keys), BY_KEY)
    low = tl.load(mask + tl.minimum(bit >> 5, last_word)).to(tl.uint32)
    for run in tl.static_range(TILE.keys // 32):
        high = tl.load(mask + tl.minimum((bit >> 5) + run + 1, last_word)).to(tl.uint32)
        joined = ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> (bit & 31).to(tl.uint64)).to(tl.uint32)
        if run == 0:
            words = for_queries(joined, BY_KEY)
        else:
            words = tl.where(column < 32 * run, words, for_queries(joined, BY_KEY))
        low = high
    return (words & (1 << (column & 31)).to(tl.uint32)) != 0

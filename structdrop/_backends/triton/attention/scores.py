"""What the attention kernels share: where a program works, and one tile of scores or of the mask.

A plane is one head of one sample: a row for each query, and a column for each key. `TILE` is a `tuning.Tile`.
A tile's columns are in `key_order`. `BY_KEY`, it is transposed, and has a row for each key in turn.

Strides of inputs arrive divided by 8, and are multiplied back here. That tells the compiler that rows begin
on 16 bytes, with no compilation for each length. Outputs have no strides: they are dense `(N, T, heads, D)`.
"""

import triton
import triton.language as tl

from ..general import tiles
from . import tuning

ALIGNMENT = tl.constexpr(tuning.ALIGNMENT)
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)

# The bits of `key_order` that depend on the thread. The rest is a constant if it is kept apart, and otherwise
# takes a register for each column.
_OF_LANE = tl.constexpr(24)

# The integer arguments, none of whose values may cause a compilation.
INTEGERS = [
    *(
        f"{tensor}_{axis}"
        for tensor in ("query", "key", "value", "bias", "d_out")
        for axis in ("sample", "head", "row")
    ),
    *(f"{tensor}_{axis}" for tensor in ("mask", "scale") for axis in ("sample", "head")),
    *("parts", "heads", "by_parts", "by_heads", "by_group", "queries", "keys"),
]


@triton.jit
def _quotient(number, reciprocal):
    """Of a number below 2**31. `reciprocal` is the divisor's, as `launch` works it out."""
    return (number.to(tl.uint32).to(tl.uint64) * reciprocal.to(tl.uint32) >> (reciprocal >> 32)).to(tl.int32)


@triton.jit
def locate(first_plane, parts, heads, by_parts, by_heads, by_group):
    """The program's plane, that plane's sample, head and head of keys, and its number within the plane."""
    planes_before = _quotient(tl.program_id(0), by_parts)
    plane = first_plane + planes_before
    sample = _quotient(plane, by_heads)
    head = plane - sample * heads
    part = tl.program_id(0) - planes_before * parts
    return plane.to(tl.int64), sample.to(tl.int64), head, _quotient(head, by_group), part


@triton.jit
def log2(x):
    """To 22 bits, in one instruction where `tl.log2` takes thirty."""
    return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", (x,), tl.float32, True, 1)


@triton.jit
def inverse(x):
    """To 23 bits, for a number that is neither tiny nor huge."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", (x,), tl.float32, True, 1)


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
def wide_product(a, b):
    """Of two 32-bit numbers. Given a plain product of a loop's counter, LLVM counts the loop in 64 bits."""
    operands = (tl.cast(a, tl.int32), b)
    return tl.inline_asm_elementwise("mul.wide.s32 $0, $1, $2;", "=l,r,r", operands, tl.int64, True, 1)


@triton.jit
def _token_pointers(plane, first, offsets, TILE: tl.constexpr):
    """And which of their channels exist."""
    start, row_stride = plane
    channel = tl.arange(0, TILE.channels)[None, :]
    start += wide_product(first, row_stride // ALIGNMENT) * ALIGNMENT
    return start + (offsets[:, None] * row_stride + channel), channel < TILE.head


@triton.jit
def load_tokens(plane, first, offsets, length, TILE: tl.constexpr):
    """The tokens `first + offsets`, with zeros beyond a head's last channel.

    The last token stands for any beyond it, which takes fewer instructions and registers than zeros would.
    """
    pointers, exists = _token_pointers(plane, first, tl.minimum(offsets, length - 1 - first), TILE)
    return tl.load(pointers, exists, 0.0) if TILE.head < TILE.channels else tl.load(pointers)


@triton.jit
def store_tokens(plane, first, values, length, TILE: tl.constexpr):
    offsets = tl.arange(0, values.shape[0])
    pointers, exists = _token_pointers(plane, first, offsets, TILE)
    tl.store(pointers, values.to(pointers.dtype.element_ty), exists & (offsets < length - first)[:, None])


@triton.jit
def is_real(real_ptr, sample, tokens, length):
    """Which tokens exist and are not padding."""
    exists = tokens.to(tl.uint32) < length.to(tl.uint32)
    if real_ptr is not None:
        exists = tl.load(real_ptr + sample * length + tokens, exists, 0) != 0
    return exists


@triton.jit
def key_order(TILE: tl.constexpr):
    """The key in each column of a tile.

    Tensor cores leave a thread with 2 adjacent columns of every 8. In this order, its 8 columns of every 32
    are adjacent keys: one group, and so one Philox call and one byte of mask.
    """
    column = tl.arange(0, TILE.keys)
    return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2


@triton.jit
def in_key_order(tile, TILE: tl.constexpr):
    """A tile with its columns put in `key_order`, or back from it."""
    tile = tile.reshape(TILE.queries, TILE.keys // 32, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return tile.reshape(TILE.queries, TILE.keys)


@triton.jit
def by_element(tile, TILE: tl.constexpr):
    """From `key_order`, a `(rows, groups)` tensor for each element of a group, as `steps` takes them."""
    return tiles.unzip(in_key_order(tile, TILE))


@triton.jit
def score_pointers(plane, first_row, first_column, queries, keys, TILE: tl.constexpr):
    """A tile of the bias or of its gradient. Their rows are padded to a multiple of 8 with finite numbers."""
    start, row_stride = plane
    row = tl.arange(0, TILE.queries)[:, None]
    column = first_column + tl.arange(0, TILE.keys)[None, :]
    exists = (first_row + row < queries) & (column < tl.cdiv(keys, ALIGNMENT) * ALIGNMENT)
    start += wide_product(first_row, row_stride // ALIGNMENT) * ALIGNMENT
    return start + (row * row_stride + column), exists


@triton.jit
def load_bias(bias, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """A tile of the bias, or None if there is none."""
    if bias is not None:
        pointers, exists = score_pointers(bias, first_row, first_column, queries, keys, TILE)
        added = tl.load(pointers, exists, 0.0)
        return added.T if BY_KEY else in_key_order(added, TILE)


@triton.jit
def load_real(real_ptr, sample, tokens, length):
    """`is_real`, or None if there is no padding."""
    if real_ptr is not None:
        return is_real(real_ptr, sample, tokens, length)


@triton.jit
def keys_in_reach(first_row, keys, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """Where a tile of queries can stop, since all later keys are hidden from it."""
    end = tl.minimum(keys, first_row + TILE.queries) if CAUSAL else keys
    # If a loop might take no turn, the assembler may wait for each of its tensor-core instructions in turn.
    tl.assume(end > 0)
    return end


@triton.jit
def tile_of_scores(q, k, softmax_scale, added, BY_KEY: tl.constexpr):
    """`added` is from `load_bias`."""
    products = tl.dot(k, q.T) if BY_KEY else tl.dot(q, k.T)
    if added is None:
        return products * softmax_scale
    else:
        return tl.fma(products, softmax_scale, added.to(tl.float32))


@triton.jit
def is_at_edge(first_row, first_column, keys, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """Whether a tile runs past the last key or, if causal, has a key later than one of its queries."""
    return first_column + TILE.keys > (tl.minimum(keys, first_row + 1) if CAUSAL else keys)


@triton.jit
def hide(
    tile, real_keys, first_row, first_column, keys,
    CAUSAL: tl.constexpr, BY_KEY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The tile, with minus infinity for each key that is padding, later than the query, or past the last one.

    `real_keys` is from `load_real`. `BY_KEY`, keys past the last may stay, since nothing sums over keys.
    """
    if real_keys is not None:
        tile = tl.where(for_keys(real_keys, BY_KEY), tile, -INFINITY)
    # Few tiles are at an edge, so a branch costs less than a comparison for each score.
    if (CAUSAL or (real_keys is None and not BY_KEY)) and is_at_edge(
        first_row, first_column, keys, CAUSAL, TILE
    ):
        end = keys
        if CAUSAL:
            end = for_queries(tl.minimum(keys, first_row + 1 + tl.arange(0, TILE.queries)), BY_KEY)
        column = _keys_of_tile(BY_KEY, TILE)
        tile = tl.where(column & ~_OF_LANE < end - first_column - (column & _OF_LANE), tile, -INFINITY)
    return tile


@triton.jit
def for_queries(values, BY_KEY: tl.constexpr):
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def for_keys(values, BY_KEY: tl.constexpr):
    return values[:, None] if BY_KEY else values[None, :]


@triton.jit
def _keys_of_tile(BY_KEY: tl.constexpr, TILE: tl.constexpr):
    return for_keys(tl.arange(0, TILE.keys) if BY_KEY else key_order(TILE), BY_KEY)


@triton.jit
def start_softmax(BIASED: tl.constexpr, ROWS: tl.constexpr):
    """Each row's peak and total. The peak is finite, so that a row with no key so far gives no NaN."""
    return tl.full((ROWS,), LOWEST if BIASED else -1e38, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def weights_of(tile, peak, BIASED: tl.constexpr, rate):
    """2 to the power of `rate * (tile - peak)`."""
    if BIASED:  # a bias may be the lowest float, which times the rate overflows
        return tl.exp2((tile - peak[:, None]) * rate)
    else:
        return tl.exp2(tl.fma(tile, rate, (peak * -rate)[:, None]))


@triton.jit
def update_softmax(peak, total, tile, BIASED: tl.constexpr, rate):
    """The new peak and total, the factor for what was summed so far, and the tile's exponentials."""
    new_peak = tl.maximum(peak, tl.max(tile, 1))
    decay = tl.exp2((peak - new_peak) * rate)
    weights = weights_of(tile, new_peak, BIASED, rate)
    return new_peak, total * decay + tl.sum(weights, 1), decay, weights


@triton.jit
def store_log_sums(log_sums_ptr, plane, rows, queries, peak, total, BIASED: tl.constexpr):
    """Each row's log-sum-exp."""
    log_sum = tl.where(total == 0, INFINITY, log2(total) * (1 / LOG2_E))
    if BIASED:
        tl.store(log_sums_ptr + 2 * plane * queries + rows, peak, rows < queries)
        tl.store(log_sums_ptr + (2 * plane + 1) * queries + rows, log_sum, rows < queries)
    else:
        log_sum += peak
        tl.store(log_sums_ptr + plane * queries + rows, log_sum, rows < queries)


@triton.jit
def load_log_sums(log_sums_ptr, plane, rows, exists, queries, BIASED: tl.constexpr):
    """Each row's log-sum-exp, as its peak and the rest in base 2. With no bias the second is all of it.

    A row that does not exist gets probabilities of 0.
    """
    if BIASED:
        pointers = log_sums_ptr + 2 * plane * queries + rows
        return tl.load(pointers, exists, 0.0), tl.load(pointers + queries, exists, INFINITY) * LOG2_E
    else:
        return 0.0, tl.load(log_sums_ptr + plane * queries + rows, exists, INFINITY) * LOG2_E


@triton.jit
def log2_probabilities(q, k, softmax_scale, added, peak, log2_sum, BY_KEY: tl.constexpr):
    """The logarithms of a tile's probabilities, with no key hidden yet."""
    if added is None:
        return tile_of_scores(q, k, softmax_scale * LOG2_E, None, BY_KEY) - for_queries(log2_sum, BY_KEY)
    else:
        scores = tile_of_scores(q, k, softmax_scale, added, BY_KEY) - for_queries(peak, BY_KEY)
        return scores * LOG2_E - for_queries(log2_sum, BY_KEY)


@triton.jit
def _in_whole_words(mask, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """The per-token form's mask, in which each row begins a word."""
    words_a_row = tl.cdiv(keys, 32)
    mask += wide_product(first_row, words_a_row) + (first_column >> 5)
    row = tl.minimum(tl.arange(0, TILE.queries), queries - 1 - first_row) * words_a_row
    last_run = words_a_row - 1 - (first_column >> 5)
    column = _keys_of_tile(BY_KEY, TILE)
    if BY_KEY:
        # A warp's 16 keys are all in one word, so this way it loads no other.
        run = tl.minimum(tl.arange(0, TILE.keys // 16) >> 1, last_run)
        words = tl.load(mask + (run[:, None, None] + row[None, None, :]))
        words = words.broadcast_to(TILE.keys // 16, 16, TILE.queries).reshape(TILE.keys, TILE.queries)
    else:
        words = tl.load(mask + row)[:, None]
        for run in tl.static_range(1, TILE.keys // 32):
            later = tl.load(mask + (row + tl.minimum(run, last_run)))
            words = tl.where(column < 32 * run, words, later[:, None])
    return (words & 1 << (column & 31)) != 0


@triton.jit
def _in_any_words(mask, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """A row begins at any bit of a word, so each run of 32 columns is joined from two words."""
    first_bit = wide_product(first_row, keys) + first_column
    last_word = ((queries.to(tl.int64) * keys - 1) >> 5) - (first_bit >> 5)
    last_word = tl.minimum(last_word, 2**30).to(tl.int32)
    mask += first_bit >> 5
    bit = (first_bit & 31).to(tl.int32) + tl.arange(0, TILE.queries) * keys
    column = _keys_of_tile(BY_KEY, TILE)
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


@triton.jit
def is_dropped(
    mask, first_row, first_column, queries, keys,
    BY_ROWS: tl.constexpr, BY_KEY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A tile of one plane's mask. Beyond the plane's edges it may hold anything."""
    if BY_ROWS:
        return _in_whole_words(mask, first_row, first_column, queries, keys, BY_KEY, TILE)
    else:
        return _in_any_words(mask, first_row, first_column, queries, keys, BY_KEY, TILE)

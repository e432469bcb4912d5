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
def load_bias(bias, first_row, first_column, queries, keys, TILE: tl.constexpr):
    """A tile of the bias, or None if there is none."""
    if bias is not None:
        pointers, exists = score_pointers(bias, first_row, first_column, queries, keys, TILE)
        return tl.load(pointers, exists, 0.0)


@triton.jit
def load_real(real_ptr, sample, tokens, length):
    """`is_real`, or None if there is no padding."""
    if real_ptr is not None:
        return is_real(real_ptr, sample, tokens, length)


@triton.jit
def keys_in_reach(first_row, keys, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """Where a tile of queries can stop, since all later keys are hidden from it."""
    return tl.minimum(keys, first_row + TILE.queries) if CAUSAL else keys


@triton.jit
def tile_of_scores(q, k, softmax_scale, added, BY_KEY: tl.constexpr):
    """`added` is from `load_bias`. `BY_KEY` transposes the tile, to have a row for each key."""
    products = tl.dot(k, q.T) if BY_KEY else tl.dot(q, k.T)
    if added is None:
        return products * softmax_scale
    else:
        return tl.fma(products, softmax_scale, (added.T if BY_KEY else added).to(tl.float32))


@triton.jit
def is_at_edge(first_row, first_column, keys, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """Whether a tile runs past the last key or, if causal, has a key later than one of its queries."""
    return first_column + TILE.keys > (tl.minimum(keys, first_row + 1) if CAUSAL else keys)


@triton.jit
def hide(
    tile, real_keys, first_row, first_column, columns, keys,
    CAUSAL: tl.constexpr, BY_KEY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The tile, with minus infinity for each key that is padding, later than the query, or past the last one.

    The tile's keys are `first_column + columns`, and `real_keys` is from `load_real`.
    """
    if real_keys is not None:
        tile = tl.where(for_keys(real_keys, BY_KEY), tile, -INFINITY)
    # Few tiles are at an edge, so a branch costs less than a comparison for each score.
    if (CAUSAL or real_keys is None) and is_at_edge(first_row, first_column, keys, CAUSAL, TILE):
        end = keys
        if CAUSAL:
            end = for_queries(tl.minimum(keys, first_row + 1 + tl.arange(0, TILE.queries)), BY_KEY)
        tile = tl.where(for_keys(columns, BY_KEY) < end - first_column, tile, -INFINITY)
    return tile


@triton.jit
def for_queries(values, BY_KEY: tl.constexpr):
    return values[None, :] if BY_KEY else values[:, None]


@triton.jit
def for_keys(values, BY_KEY: tl.constexpr):
    return values[:, None] if BY_KEY else values[None, :]


@triton.jit
def start_softmax(BIASED: tl.constexpr, TILE: tl.constexpr):
    """Each row's peak and total. The peak is finite, so that a row with no key so far gives no NaN."""
    peak = tl.full((TILE.queries,), -3.4028234663852886e38 if BIASED else -1e38, tl.float32)
    return peak, tl.zeros((TILE.queries,), tl.float32)


@triton.jit
def update_softmax(peak, total, tile, BIASED: tl.constexpr):
    """The new peak and total, the factor for what was summed so far, and the tile's exponentials."""
    new_peak = tl.maximum(peak, tl.max(tile, 1))
    decay = tl.exp2((peak - new_peak) * LOG2_E)
    if BIASED:  # a bias may be the lowest float, which times log2(e) overflows
        weights = tl.exp2((tile - new_peak[:, None]) * LOG2_E)
    else:
        weights = tl.exp2(tile * LOG2_E - new_peak[:, None] * LOG2_E)
    return new_peak, total * decay + tl.sum(weights, 1), decay, weights


@triton.jit
def store_log_sums(log_sums_ptr, plane, rows, queries, peak, total, BIASED: tl.constexpr):
    """Stores each row's log-sum-exp, and returns it as `load_log_sums` would."""
    log_sum = tl.where(total == 0, INFINITY, tl.log(total))
    if BIASED:
        tl.store(log_sums_ptr + 2 * plane * queries + rows, peak, rows < queries)
        tl.store(log_sums_ptr + (2 * plane + 1) * queries + rows, log_sum, rows < queries)
    else:
        log_sum += peak
        tl.store(log_sums_ptr + plane * queries + rows, log_sum, rows < queries)
    return peak, log_sum * LOG2_E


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
    """The logarithms of a tile's probabilities, with no key hidden yet.

    Taking `log2(c)` from a row's `log2_sum` multiplies its probabilities by `c` at no cost.
    """
    if added is None:
        return tile_of_scores(q, k, softmax_scale * LOG2_E, None, BY_KEY) - for_queries(log2_sum, BY_KEY)
    else:
        scores = tile_of_scores(q, k, softmax_scale, added, BY_KEY) - for_queries(peak, BY_KEY)
        return scores * LOG2_E - for_queries(log2_sum, BY_KEY)


@triton.jit
def _in_whole_words(mask, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """The causal form's mask, in which each row begins a word."""
    words_a_row = tl.cdiv(keys, 32)
    mask += tl.cast(first_row, tl.int64) * words_a_row + (first_column >> 5)
    row = tl.minimum(tl.arange(0, TILE.queries), queries - 1 - first_row) * words_a_row
    last_run = words_a_row - 1 - (first_column >> 5)
    column = for_keys(tl.arange(0, TILE.keys), BY_KEY)
    if BY_KEY:
        # A warp's keys are all in one word, so this way it loads no other.
        run = tl.minimum(tl.arange(0, TILE.keys // 32), last_run)
        words = tl.load(mask + (run[:, None, None] + row[None, None, :]))
        words = words.broadcast_to(TILE.keys // 32, 32, TILE.queries).reshape(TILE.keys, TILE.queries)
    else:
        words = tl.load(mask + row)[:, None]
        for run in tl.static_range(1, TILE.keys // 32):
            later = tl.load(mask + (row + tl.minimum(run, last_run)))
            words = tl.where(column < 32 * run, words, later[:, None])
    return (words & 1 << (column & 31)) != 0


@triton.jit
def _in_any_words(mask, first_row, first_column, queries, keys, BY_KEY: tl.constexpr, TILE: tl.constexpr):
    """A row begins at any bit of a word, so each run of 32 columns is joined from two words."""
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

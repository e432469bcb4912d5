"""Attention's backward, in two kernels so that no sum depends on timing. Neither draws a number.

With probabilities P and weights W = P * mask * scale, the scores' gradient is
scale * P * (dW * mask - delta). A row's delta is its sum of P * mask * dW, which equals its sum of
out * d_out / scale. The scale is below 1 only where all is padding.

A plane's scale is applied once the sums are done. In the per-token form, `BY_ROWS`, each row has its own,
which the key's gradient cannot take out of its sum over rows. There it is multiplied into P.
"""

import triton
import triton.language as tl

from . import scores, tuning

_ROWS_ROUNDED_TO = tl.constexpr(tuning.ROWS_ROUNDED_TO)


@triton.jit
def _row_terms(terms_ptr, plane, queries, BIASED: tl.constexpr):
    """Where the first kernel leaves the second each row's `log2_sum`, delta and, with a bias, peak.

    Each runs on to a whole number of tiles, so the second loads them with no bounds check.
    """
    length = tl.cdiv(queries, _ROWS_ROUNDED_TO) * _ROWS_ROUNDED_TO
    start = terms_ptr + plane * (3 if BIASED else 2) * length
    return start, start + length, start + 2 * length, length


@triton.jit(do_not_specialize=[*scores.INTEGERS, "first_plane"])
def query_gradient_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, queries, keys, softmax_scale,
    parts, heads, by_parts: tl.int64, by_heads: tl.int64, by_group: tl.int64,
    value_ptr, value_sample, value_head, value_row,
    mask_ptr, mask_sample, mask_head, scale_ptr, scale_sample, scale_head,
    d_out_ptr, d_out_sample, d_out_head, d_out_row, log_sums_ptr, terms_ptr,
    out_ptr, d_query_ptr, d_scores_ptr, first_plane,
    BY_ROWS: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """d_query = softmax_scale * d_scores @ key, where d_scores = scale * P * (dW * mask - delta).

    dW is d_out @ value.T. A program takes one tile of queries, from `first_plane` on. It stores each row's
    terms for `key_gradient_kernel`, and `d_scores` too if it is given that pointer.
    """
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, shared, part = scores.locate(first_plane, parts, heads, by_parts, by_heads, by_group)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, shared)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, shared)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    d_out = scores.input_plane(d_out_ptr, d_out_sample, d_out_head, d_out_row, sample, head)
    mask = mask_ptr + sample * mask_sample + head.to(tl.int64) * mask_head
    if d_scores_ptr is not None:
        row_stride = tl.cdiv(keys, scores.ALIGNMENT) * scores.ALIGNMENT
        d_scores = d_scores_ptr + (plane - first_plane) * queries * row_stride, row_stride

    first_row = part * TILE.queries
    offsets = tl.arange(0, TILE.queries)
    rows = first_row + offsets
    q = scores.load_tokens(query, first_row, offsets, queries, TILE)
    d_o = scores.load_tokens(d_out, first_row, offsets, queries, TILE)
    out = scores.output_plane(out_ptr, sample, head, queries, heads, TILE)
    o = scores.load_tokens(out, first_row, offsets, queries, TILE)
    scale_ptr += sample * scale_sample + head.to(tl.int64) * scale_head
    scale = tl.load(scale_ptr + (rows if BY_ROWS else 0 * rows), rows < queries, 1.0)
    delta = tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1) * scores.inverse(tl.maximum(scale, 1.0))
    peak, log2_sum = scores.load_log_sums(log_sums_ptr, plane, rows, rows < queries, queries, BIASED)
    log2_sums, deltas, peaks, length = _row_terms(terms_ptr, plane, queries, BIASED)
    tl.store(log2_sums + rows, log2_sum - scores.log2(scale) if BY_ROWS else log2_sum, rows < length)
    tl.store(deltas + rows, delta, rows < length)
    if BIASED:
        tl.store(peaks + rows, peak, rows < length)

    columns = scores.key_order(TILE)
    d_q = tl.zeros((TILE.queries, TILE.channels), tl.float32)
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        v = scores.load_tokens(value, first, columns, keys, TILE)
        added = scores.load_bias(bias, first_row, first, queries, keys, False, TILE)
        real_keys = scores.load_real(real_ptr, sample, first + columns, keys)
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, log2_sum, False)
        tile = scores.hide(tile, real_keys, first_row, first, keys, CAUSAL, False, TILE)
        d_weights = tl.dot(d_o, v.T)
        dropped = scores.is_dropped(mask, first_row, first, queries, keys, BY_ROWS, False, TILE)
        d_tile = tl.exp2(tile) * (tl.where(dropped, 0.0, d_weights) - delta[:, None])
        d_q = tl.dot(d_tile.to(k.dtype), k, d_q)
        if d_scores_ptr is not None:
            pointers, exists = scores.score_pointers(d_scores, first_row, first, queries, keys, TILE)
            tl.store(pointers, scores.in_key_order(d_tile * scale[:, None], TILE), exists)
    d_query = scores.output_plane(d_query_ptr, sample, head, queries, heads, TILE)
    scores.store_tokens(d_query, first_row, d_q * (softmax_scale * scale)[:, None], queries, TILE)


@triton.jit(do_not_specialize=scores.INTEGERS)
def key_gradient_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, queries, keys, softmax_scale,
    parts, heads, by_parts: tl.int64, by_heads: tl.int64, by_group: tl.int64,
    value_ptr, value_sample, value_head, value_row,
    mask_ptr, mask_sample, mask_head, scale_ptr, scale_sample, scale_head,
    d_out_ptr, d_out_sample, d_out_head, d_out_row, terms_ptr,
    d_key_ptr, d_value_ptr, BY_ROWS: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """d_key = softmax_scale * d_scores.T @ query, and d_value = (P * mask * scale).T @ d_out.

    A program takes one tile of keys for one of the query's heads. Its tiles have a row for each key.
    """
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, shared, part = scores.locate(0, parts, heads, by_parts, by_heads, by_group)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, shared)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, shared)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    d_out = scores.input_plane(d_out_ptr, d_out_sample, d_out_head, d_out_row, sample, head)
    mask = mask_ptr + sample * mask_sample + head.to(tl.int64) * mask_head
    scale = 1.0 if BY_ROWS else tl.load(scale_ptr + sample * scale_sample + head * scale_head)

    first_column = part * TILE.keys
    columns = tl.arange(0, TILE.keys)
    k = scores.load_tokens(key, first_column, columns, keys, TILE)
    v = scores.load_tokens(value, first_column, columns, keys, TILE)
    real_keys = scores.load_real(real_ptr, sample, first_column + columns, keys)
    log2_sums, deltas, peaks, _ = _row_terms(terms_ptr, plane, queries, BIASED)

    offsets = tl.arange(0, TILE.queries)
    d_k = tl.zeros((TILE.keys, TILE.channels), tl.float32)
    d_v = tl.zeros((TILE.keys, TILE.channels), tl.float32)
    if not CAUSAL:
        tl.assume(queries > 0)  # see `keys_in_reach`
    for first in range(first_column if CAUSAL else 0, queries, TILE.queries):
        rows = first + offsets
        q = scores.load_tokens(query, first, offsets, queries, TILE)
        d_o = scores.load_tokens(d_out, first, offsets, queries, TILE)
        added = scores.load_bias(bias, first, first_column, queries, keys, True, TILE)
        peak = tl.load(peaks + rows) if BIASED else 0.0
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, tl.load(log2_sums + rows), True)
        tile = scores.hide(tile, real_keys, first, first_column, keys, CAUSAL, True, TILE)
        probabilities = tl.exp2(tile)
        dropped = scores.is_dropped(mask, first, first_column, queries, keys, BY_ROWS, True, TILE)
        kept = tl.where(dropped, 0.0, probabilities)
        d_v = tl.dot(kept.to(q.dtype), d_o, d_v)
        d_tile = kept * tl.dot(v, d_o.T) - probabilities * tl.load(deltas + rows)[None, :]
        d_k = tl.dot(d_tile.to(q.dtype), q, d_k)
    d_key = scores.output_plane(d_key_ptr, sample, head, keys, heads, TILE)
    scores.store_tokens(d_key, first_column, d_k * (softmax_scale * scale), keys, TILE)
    d_value = scores.output_plane(d_value_ptr, sample, head, keys, heads, TILE)
    scores.store_tokens(d_value, first_column, d_v * scale, keys, TILE)

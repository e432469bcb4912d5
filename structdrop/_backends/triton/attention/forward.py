"""Attention's forward: a program for each tile of queries, with a softmax that is updated as keys go by."""

import triton
import triton.language as tl

from . import scores
from .scores import INFINITY


@triton.jit(do_not_specialize=scores.INTEGERS)
def attend_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, heads, group, queries, keys, softmax_scale,
    value_ptr, value_sample, value_head, value_row,
    mask_ptr, mask_sample, mask_head, scale_ptr, scale_sample, scale_head,
    out_ptr, log_sums_ptr, masses_ptr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Writes `log_sums` and `out`. With no value there is no `out`, and `masses` gets each plane's sum."""
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, part = scores.locate(0, tl.cdiv(queries, TILE.queries), heads)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, head // group)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, head // group)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    if value is not None:
        mask = mask_ptr + sample * mask_sample + head.to(tl.int64) * mask_head

    first_row = part * TILE.queries
    columns = tl.arange(0, TILE.keys)
    q = scores.load_tokens(query, first_row, tl.arange(0, TILE.queries), queries, TILE)
    # Finite, so that a row whose keys are all hidden so far gives no NaN.
    peak = tl.full((TILE.queries,), -3.4028234663852886e38 if BIASED else -1e38, tl.float32)
    total = tl.zeros((TILE.queries,), tl.float32)
    result = tl.zeros((TILE.queries, TILE.channels), tl.float32)
    for first in range(0, tl.minimum(keys, first_row + TILE.queries) if CAUSAL else keys, TILE.keys):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        real_keys = scores.is_real(real_ptr, sample, first + columns, keys)
        tile = scores.tile_of_scores(
            q, k, softmax_scale, bias, real_keys, first_row, first, queries, keys, CAUSAL, False, TILE
        )
        new_peak = tl.maximum(peak, tl.max(tile, 1))
        decay = scores.exp_of_difference(peak, new_peak, True)
        weights = scores.exp_of_difference(tile, new_peak[:, None], BIASED)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        if value is not None:
            dropped = scores.is_dropped(mask, first_row, first, queries, keys, False, TILE)
            v = scores.load_tokens(value, first, columns, keys, TILE)
            result = tl.dot(tl.where(dropped, 0.0, weights).to(v.dtype), v, result * decay[:, None])

    rows = first_row + tl.arange(0, TILE.queries)
    blind = total == 0  # the query sees no key
    log_total = tl.where(blind, INFINITY, tl.log(total))
    if BIASED:
        tl.store(log_sums_ptr + 2 * plane * queries + rows, peak, rows < queries)
        tl.store(log_sums_ptr + (2 * plane + 1) * queries + rows, log_total, rows < queries)
    else:
        tl.store(log_sums_ptr + plane * queries + rows, peak + log_total, rows < queries)
    if value is not None:
        scale = tl.load(scale_ptr + sample * scale_sample + head * scale_head)
        result *= tl.where(blind, 0.0, scale / total)[:, None]
        out = scores.output_plane(out_ptr, sample, head, queries, heads, TILE)
        scores.store_tokens(out, first_row, result, queries, TILE)
    else:
        # A row sums to 1, 0 or NaN. Sums of those are exact, so the order of the additions does not matter.
        row_sums = tl.where(total > 0, 1.0, total)
        row_sums = tl.where(scores.is_real(real_ptr, sample, rows, queries), row_sums, 0.0)
        tl.atomic_add(masses_ptr + plane, tl.sum(row_sums), sem="relaxed")

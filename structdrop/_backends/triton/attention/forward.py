"""Attention's forward: a program for each tile of queries, with a softmax that is updated as keys go by."""

import triton
import triton.language as tl

from . import scores


@triton.jit(do_not_specialize=scores.INTEGERS)
def attend_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, queries, keys, softmax_scale,
    parts, heads, by_parts: tl.int64, by_heads: tl.int64, by_group: tl.int64,
    value_ptr, value_sample, value_head, value_row,
    mask_ptr, mask_sample, mask_head, scale_ptr, scale_sample, scale_head,
    out_ptr, log_sums_ptr, masses_ptr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out = (P * mask * scale) @ value, where P = softmax(softmax_scale * query @ key.T + bias).

    It also writes `log_sums`. Without a value it writes no `out`, and adds each plane's sum of P to `masses`.
    """
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, shared, part = scores.locate(0, parts, heads, by_parts, by_heads, by_group)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, shared)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, shared)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    if value is not None:
        mask = mask_ptr + sample * mask_sample + head.to(tl.int64) * mask_head

    first_row = part * TILE.queries
    columns = scores.key_order(TILE)
    q = scores.load_tokens(query, first_row, tl.arange(0, TILE.queries), queries, TILE)
    peak, total = scores.start_softmax(BIASED, TILE.queries)
    result = tl.zeros((TILE.queries, TILE.channels), tl.float32)
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        added = scores.load_bias(bias, first_row, first, queries, keys, False, TILE)
        real_keys = scores.load_real(real_ptr, sample, first + columns, keys)
        tile = scores.tile_of_scores(q, k, softmax_scale, added, False)
        tile = scores.hide(tile, real_keys, first_row, first, keys, CAUSAL, False, TILE)
        peak, total, decay, weights = scores.update_softmax(peak, total, tile, BIASED, scores.LOG2_E)
        if value is not None:
            dropped = scores.is_dropped(mask, first_row, first, queries, keys, False, False, TILE)
            v = scores.load_tokens(value, first, columns, keys, TILE)
            result = tl.dot(tl.where(dropped, 0.0, weights).to(v.dtype), v, result * decay[:, None])

    rows = first_row + tl.arange(0, TILE.queries)
    scores.store_log_sums(log_sums_ptr, plane, rows, queries, peak, total, BIASED)
    if value is not None:
        scale = tl.load(scale_ptr + sample * scale_sample + head * scale_head)
        result *= tl.where(total == 0, 0.0, scale / total)[:, None]
        out = scores.output_plane(out_ptr, sample, head, queries, heads, TILE)
        scores.store_tokens(out, first_row, result, queries, TILE)
    else:
        # A row sums to 1, 0 or NaN. Sums of those are exact, so the order of the additions does not matter.
        row_sums = tl.where(total > 0, 1.0, total)
        row_sums = tl.where(scores.is_real(real_ptr, sample, rows, queries), row_sums, 0.0)
        tl.atomic_add(masses_ptr + plane, tl.sum(row_sums), sem="relaxed")

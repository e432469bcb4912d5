"""The forward of ProbDropBlock's causal form: a kernel for the seeds and, after `dilation`, one that attends.

A row's seeds and its scale depend on no other row. Each row of seeds or of the mask begins a word.
"""

import math

import triton
import triton.language as tl

from ...._core.spec import LEAST_VISIBLE
from ..general import steps
from . import scores, seeds
from .scores import INFINITY, LOG2_E

_LOG2_LEAST = tl.constexpr(math.log2(LEAST_VISIBLE))
_LOG_LEAST = tl.constexpr(math.log(LEAST_VISIBLE))

# Probabilities are multiplied by 2 to this power for the tensor cores, or a long row's would be subnormal in
# float16.
_LOG2_BOOST = tl.constexpr(8)
_LEAST_BOOSTED = tl.constexpr(LEAST_VISIBLE * 2**_LOG2_BOOST.value)


@triton.jit
def _count(flags):
    """How many are set in each row. Floats are exact at these lengths, and take an instruction fewer."""
    return tl.sum(flags.to(tl.float32), 1)


@triton.jit
def _sum_and_count(
    q, key, bias, real_ptr, sample, first_row, queries, keys, softmax_scale,
    CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Returns each row's peak and total, a count of its keys, and the least score among those counted.

    A key is visible if its probability is `LEAST_VISIBLE` or more, which takes the total to tell. Judged by
    the peak so far, the count misses no visible key. It is exact if the least score turns out to be visible.
    """
    BIASED: tl.constexpr = bias is not None
    columns = tl.arange(0, TILE.keys)
    peak, total = scores.start_softmax(BIASED, TILE)
    count = tl.zeros((TILE.queries,), tl.float32)
    least = tl.full((TILE.queries,), INFINITY, tl.float32)
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        added = scores.load_bias(bias, first_row, first, queries, keys, TILE)
        real_keys = scores.load_real(real_ptr, sample, first + columns, keys)
        tile = scores.tile_of_scores(q, k, softmax_scale, added, False)
        tile = scores.hide(tile, real_keys, first_row, first, columns, keys, CAUSAL, False, TILE)
        old_peak = peak
        peak, total, _, _ = scores.update_softmax(peak, total, tile, BIASED)
        faintest = peak + _LOG_LEAST
        if BIASED:  # all keys so far were hidden by a finite bias, as padding on the left is
            count = tl.where(old_peak < faintest, 0, count)
            least = tl.where(old_peak < faintest, INFINITY, least)
        if BIASED or real_ptr is not None or scores.is_at_edge(first_row, first, keys, CAUSAL, TILE):
            counted = tile >= faintest[:, None]
            count += _count(counted)
            least = tl.minimum(least, tl.min(tl.where(counted, tile, INFINITY), 1))
        else:
            count += TILE.keys
            least = tl.minimum(least, tl.min(tile, 1))
    return peak, total, count, least


@triton.jit
def _count_visible(
    q, key, bias, real_ptr, sample, first_row, queries, keys, softmax_scale, peak, log2_sum,
    CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The exact count, in one more sweep. Few tiles of queries need it."""
    columns = tl.arange(0, TILE.keys)
    count = tl.zeros((TILE.queries,), tl.float32)
    for first in tl.range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys, num_stages=1):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        added = scores.load_bias(bias, first_row, first, queries, keys, TILE)
        real_keys = scores.load_real(real_ptr, sample, first + columns, keys)
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, log2_sum, False)
        tile = scores.hide(tile, real_keys, first_row, first, columns, keys, CAUSAL, False, TILE)
        count += _count(tile >= _LOG2_LEAST)
    return count


@triton.jit(do_not_specialize=[*scores.INTEGERS, "chance_bits", "rescales"])
def row_seed_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, heads, group, queries, keys, softmax_scale,
    log_sums_ptr, counts_ptr, seeds_ptr, draw_key_ptr, chance_bits: tl.int64, chance_ptr, bound, rescales,
    FRACTION: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Writes `log_sums`, the `seeds` as bytes, and `counts`: a row's visible keys, or 0 if its scale is 1."""
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, part = scores.locate(0, tl.cdiv(queries, TILE.queries), heads)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, head // group)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    first_row = part * TILE.queries
    offsets = tl.arange(0, TILE.queries)
    rows = first_row + offsets
    q = scores.load_tokens(query, first_row, offsets, queries, TILE)

    peak, total, count, least = _sum_and_count(
        q, key, bias, real_ptr, sample, first_row, queries, keys, softmax_scale, CAUSAL, TILE
    )
    peak, log2_sum = scores.store_log_sums(log_sums_ptr, plane, rows, queries, peak, total, BIASED)
    # A row has no seeds if it is padding, sees no key, or is not finite.
    has_seeds = scores.is_real(real_ptr, sample, rows, queries) & (total > 0)
    too_high = has_seeds & ((least - peak) * LOG2_E - tl.log2(total) < _LOG2_LEAST)
    if tl.max(too_high.to(tl.int32)) != 0:
        exact = _count_visible(
            q, key, bias, real_ptr, sample, first_row, queries, keys, softmax_scale, peak, log2_sum,
            CAUSAL, TILE,
        )  # fmt: skip
        # The two counts round differently. So which one a row takes must not depend on later rows.
        count = tl.where(too_high, exact, count)
    count = tl.where(has_seeds, count, 0)
    tl.store(counts_ptr + plane * queries + rows, count * rescales, rows < queries)

    # A row sums to 1, so a key's saliency is its probability times the count.
    log2_mean = log2_sum - tl.log2(tl.maximum(count, 1))
    # A bound of 0 gives no seeds, even from NaN. Going through `by_element` leaves it in the right threads.
    bounds = tl.where(has_seeds, bound, 0.0)[:, None].broadcast_to(TILE.queries, TILE.keys)
    bounds = seeds.by_element(bounds, TILE)[0]
    seed_rate, draw_key = steps.read_chance(chance_bits, chance_ptr), tl.load(draw_key_ptr)
    bytes_a_row = 4 * tl.cdiv(keys, 32)
    seeds_ptr += (plane * queries + first_row) * bytes_a_row
    order = seeds.key_order(TILE)
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        k = scores.load_tokens(key, first, order, keys, TILE)
        added = seeds.in_key_order(scores.load_bias(bias, first_row, first, queries, keys, TILE), TILE)
        real_keys = scores.load_real(real_ptr, sample, first + order, keys)
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, log2_mean, False)
        tile = scores.hide(tile, real_keys, first_row, first, order, keys, CAUSAL, False, TILE)
        saliencies = seeds.by_element(tl.exp2(tile), TILE)
        groups = (first >> 3) + tl.arange(0, TILE.keys // 8)[None, :]
        counters = rows.to(tl.uint64)[:, None] << 32 | groups.to(tl.uint32).to(tl.uint64)
        chosen = steps.seed_byte(saliencies, 1.0, seed_rate, draw_key, plane, counters, FRACTION, 0, bounds)
        exists = (rows < queries)[:, None] & (groups < bytes_a_row)
        tl.store(seeds_ptr + (offsets[:, None] * bytes_a_row + groups), chosen.to(tl.uint8), exists)


@triton.jit(do_not_specialize=scores.INTEGERS)
def row_attend_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, heads, group, queries, keys, softmax_scale,
    value_ptr, value_sample, value_head, value_row, mask_ptr, log_sums_ptr, counts_ptr, scale_ptr, out_ptr,
    CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Writes `scale` and `out`. The rows' log-sum-exp is known, so no sum is rescaled as keys go by.

    A row is still divided by its total, which cancels the rounding of a large log-sum-exp.
    """
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, part = scores.locate(0, tl.cdiv(queries, TILE.queries), heads)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, head // group)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, head // group)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    mask = mask_ptr + plane * queries * tl.cdiv(keys, 32)

    first_row = part * TILE.queries
    rows = first_row + tl.arange(0, TILE.queries)
    columns = tl.arange(0, TILE.keys)
    q = scores.load_tokens(query, first_row, tl.arange(0, TILE.queries), queries, TILE)
    peak, log2_sum = scores.load_log_sums(log_sums_ptr, plane, rows, rows < queries, queries, BIASED)
    total = tl.zeros((TILE.queries,), tl.float32)
    kept = tl.zeros((TILE.queries,), tl.float32)
    result = tl.zeros((TILE.queries, TILE.channels), tl.float32)
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        k = scores.load_tokens(key, first, columns, keys, TILE)
        added = scores.load_bias(bias, first_row, first, queries, keys, TILE)
        real_keys = scores.load_real(real_ptr, sample, first + columns, keys)
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, log2_sum - _LOG2_BOOST, False)
        tile = scores.hide(tile, real_keys, first_row, first, columns, keys, CAUSAL, False, TILE)
        probabilities = tl.exp2(tile)
        total += tl.sum(probabilities, 1)
        dropped = scores.is_dropped(mask, first_row, first, queries, keys, True, False, TILE)
        weights = tl.where(dropped, 0.0, probabilities)
        kept += _count(weights >= _LEAST_BOOSTED)
        v = scores.load_tokens(value, first, columns, keys, TILE)
        result = tl.dot(weights.to(v.dtype), v, result)

    # The scale is 1 where the count is 0, or where rounding has left it short of what is kept.
    count = tl.load(counts_ptr + plane * queries + rows, rows < queries, 0)
    kept = tl.maximum(kept, 1)
    scale = tl.div_rn(tl.maximum(count, kept), kept)
    tl.store(scale_ptr + plane * queries + rows, scale, rows < queries)
    result *= tl.where(total == 0, 0.0, scale / total)[:, None]
    out = scores.output_plane(out_ptr, sample, head, queries, heads, TILE)
    scores.store_tokens(out, first_row, result, queries, TILE)

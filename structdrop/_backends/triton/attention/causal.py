"""The forward of ProbDropBlock's per-token form, in one kernel that sweeps the keys twice.

A **weight** is a probability times its row's total, so the row's peak has a weight of 1. With no bias, a tile
holds the bare products of queries and keys, and the softmax's scale, which must be positive, is part of the
`rate` by which they become powers of two.
"""

import math

import triton
import triton.language as tl

from ...._core.spec import LEAST_VISIBLE
from ..causal import runs
from ..general import bits, steps
from ..strips import packed, thread
from . import row_masks, scores
from .scores import INFINITY, LOG2_E, LOWEST

_LEAST_VISIBLE = tl.constexpr(LEAST_VISIBLE)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LOG2_LEAST = tl.constexpr(math.log2(LEAST_VISIBLE))


@triton.jit
def _tile(q, key, bias, real_ptr, where, first, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """The tile at key `first`, with minus infinity for hidden keys."""
    sample, first_row, queries, keys, softmax_scale = where
    k = scores.load_tokens(key, first, scores.key_order(TILE), keys, TILE)
    added = scores.load_bias(bias, first_row, first, queries, keys, False, TILE)
    real_keys = scores.load_real(real_ptr, sample, first + scores.key_order(TILE), keys)
    tile = tl.dot(q, k.T) if bias is None else scores.tile_of_scores(q, k, softmax_scale, added, False)
    # Before sm_90, Triton keeps a row within a warp only if it sees that this product and the one with the
    # values share an operation. They share `first`, by this factor of 1, which only LLVM folds away.
    tile *= 1.0 + steps.zeros_laid_out_as(first)
    return scores.hide(tile, real_keys, first_row, first, keys, CAUSAL, False, TILE)


@triton.jit
def _by_lane(tile, TILE: tl.constexpr):
    """With a row for each of the four threads that share a query, so that a sum along it needs no shuffle."""
    tile = tile.reshape(TILE.queries, TILE.keys // 8, 4, 2).permute(0, 2, 1, 3)
    return tile.reshape(4 * TILE.queries, TILE.keys // 4)


@triton.jit
def _sum_and_count(q, key, bias, real_ptr, where, rate, CAUSAL: tl.constexpr, TILE: tl.constexpr):
    """Returns each row's peak and total, a count of its keys, and the least score among those counted.

    A key is visible if its probability is `LEAST_VISIBLE` or more, which takes the total to tell. Judged by
    the peak so far, the count misses no visible key. It is exact if the least score turns out to be visible.
    """
    BIASED: tl.constexpr = bias is not None
    LANES: tl.constexpr = 4 * TILE.queries
    _, first_row, _, keys, _ = where
    peak, total = scores.start_softmax(BIASED, LANES)
    if not BIASED:  # it must stay finite when multiplied by the rate
        peak *= scores.inverse(tl.maximum(rate, 1.0))
    count, least = tl.zeros((LANES,), tl.int32), tl.full((LANES,), INFINITY, tl.float32)
    span = _LOG2_LEAST / rate
    for first in range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys):
        tile = _by_lane(_tile(q, key, bias, real_ptr, where, first, CAUSAL, TILE), TILE)
        old_peak = peak
        peak, total, _decay, _weights = scores.update_softmax(peak, total, tile, BIASED, rate)
        faintest = tl.maximum(peak + span, LOWEST)
        if BIASED:
            count, least = _unless_hidden(count, least, old_peak < faintest)
        count += TILE.keys // 4
        if BIASED or real_ptr is not None or scores.is_at_edge(first_row, first, keys, CAUSAL, TILE):
            # As unsigned integers, negative margins are above all others.
            margins = (tile - faintest[:, None]).to(tl.uint32, bitcast=True)
            count -= tl.sum(margins >> 31, 1).to(tl.int32)
            margin = tl.minimum(tl.min(margins, 1), _INFINITY_BITS).to(tl.float32, bitcast=True)
            least = tl.minimum(least, faintest + margin)
        else:
            least = tl.minimum(least, tl.min(tile, 1))

    peaks = peak.reshape(TILE.queries, 4)
    peak = tl.max(peaks, 1)
    total = tl.sum(total.reshape(peaks.shape) * tl.exp2((peaks - peak[:, None]) * rate), 1)
    count, least = count.reshape(peaks.shape), least.reshape(peaks.shape)
    if BIASED:
        count, least = _unless_hidden(count, least, peaks < peak[:, None] + span)
    return peak, total, tl.sum(count, 1), tl.min(least, 1)


@triton.jit
def _unless_hidden(count, least, hidden):
    """Forgets the keys so far where a finite bias turns out to have hidden them all, as it does padding."""
    return tl.where(hidden, 0, count), tl.where(hidden, INFINITY, least)


@triton.jit
def _count_visible(
    q, key, bias, real_ptr, where, rate, peak, total, CAUSAL: tl.constexpr, TILE: tl.constexpr
):
    """The exact count, in one more sweep. Few tiles of queries need it."""
    _, first_row, _, keys, _ = where
    count = tl.zeros((TILE.queries,), tl.int32)
    for first in tl.range(0, scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys, num_stages=1):
        tile = _tile(q, key, bias, real_ptr, where, first, CAUSAL, TILE)
        weights = scores.weights_of(tile, peak, bias is not None, rate)
        count += tl.sum((weights >= _LEAST_VISIBLE * total[:, None]).to(tl.int32), 1)
    return count


@triton.jit
def _attend(sums, held, later, value, mask, where, first, BEFORE: tl.constexpr, TILE: tl.constexpr):
    """Finishes the tile at key `first`, once the seeds of the `later` one are known.

    `sums` are the result and the count of visible keys that are kept. `held` is the tile's seeds, those
    `grown_forward`, its keys that are not visible, and its weights in pairs.
    """
    _, first_row, queries, keys, _ = where
    result, kept = sums
    strings, grown, faint, pairs = held
    blocks = grown | row_masks.grown_back(strings, later, BEFORE, TILE)
    row_masks.store(mask, first_row, first, queries, keys, blocks, TILE)
    dropped = row_masks.by_group(blocks, TILE)
    v = scores.load_tokens(value, tl.maximum(first, 0), scores.key_order(TILE), keys, TILE)
    result = tl.dot(row_masks.without(pairs, dropped, v.dtype, TILE), v, result)
    return result, kept + bits.popcount((faint | dropped) ^ 255)


@triton.jit(do_not_specialize=[*scores.INTEGERS, "chance_bits", "rescales"])
def row_attend_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, queries, keys, softmax_scale,
    parts, heads, by_parts: tl.int64, by_heads: tl.int64, by_group: tl.int64,
    value_ptr, value_sample, value_head, value_row, mask_ptr, log_sums_ptr, scale_ptr, out_ptr,
    draw_key_ptr, chance_bits: tl.int64, chance_ptr, bound, rescales,
    FRACTION: tl.constexpr, RUN: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    CAUSAL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """out = (P * kept * scale) @ value, where kept = not dilate(draw < rate * min(P * count, bound)).

    P is the softmax of the scores, `count` is a row's visible keys, and `scale` is that over the number kept.
    It also writes `log_sums`, `mask` and `scale`. The first sweep sums and counts. In the second, a block can
    reach back from the next tile, so each turn draws one tile's seeds and attends with the tile before.
    """
    BIASED: tl.constexpr = bias_ptr is not None
    plane, sample, head, shared, part = scores.locate(0, parts, heads, by_parts, by_heads, by_group)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, shared)
    value = scores.input_plane(value_ptr, value_sample, value_head, value_row, sample, shared)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    first_row = part * TILE.queries
    rows = first_row + tl.arange(0, TILE.queries)
    where = (sample, first_row, queries, keys, softmax_scale)
    q = scores.load_tokens(query, first_row, tl.arange(0, TILE.queries), queries, TILE)
    seed_rate, draw_key = steps.read_chance(chance_bits, chance_ptr), tl.load(draw_key_ptr)

    rate = LOG2_E if BIASED else softmax_scale * LOG2_E
    peak, total, count, least = _sum_and_count(q, key, bias, real_ptr, where, rate, CAUSAL, TILE)
    top_score = peak if BIASED else peak * softmax_scale
    scores.store_log_sums(log_sums_ptr, plane, rows, queries, top_score, total, BIASED)
    # A row has no seeds if it is padding, sees no key, or is not finite.
    has_seeds = scores.is_real(real_ptr, sample, rows, queries) & (total > 0)
    too_high = has_seeds & ((least - peak) * rate - scores.log2(total) < _LOG2_LEAST)
    has_faint_keys = has_seeds & (count != (tl.minimum(keys, rows + 1) if CAUSAL else keys))
    doubt = thread.uniform(tl.max(tl.where(too_high, 2, has_faint_keys.to(tl.int32))))
    if doubt == 2:
        exact = _count_visible(q, key, bias, real_ptr, where, rate, peak, total, CAUSAL, TILE)
        # The two counts round differently. So which one a row takes must not depend on other rows.
        count = tl.where(too_high, exact, count)
    count = tl.where(has_seeds, count, 0).to(tl.float32)

    # A row's probabilities sum to 1, so a key's saliency is its weight over the mean weight.
    threshold = tl.where((seed_rate == 1) & FRACTION, INFINITY, seed_rate.to(tl.float32) * 4294967296.0)
    factor = tl.where(has_seeds, threshold * count * scores.inverse(total), 0.0)
    most = tl.where(has_seeds, bound * total * scores.inverse(count), 0.0)
    nothing = row_masks.no_bits(TILE)
    run = (rows + runs.phase(draw_key, sample.to(tl.int32), RUN)).to(tl.uint32) // RUN
    run = row_masks.for_groups(run, TILE)
    mask = mask_ptr + plane * queries * tl.cdiv(keys, 32)

    zeros = tl.zeros((TILE.queries, TILE.keys // 8), tl.uint32)
    sums = (tl.zeros((TILE.queries, TILE.channels), tl.float32), zeros.to(tl.int32))
    held = (nothing, nothing, zeros + 255, (zeros, zeros, zeros, zeros))
    turns = tl.cdiv(scores.keys_in_reach(first_row, keys, CAUSAL, TILE), TILE.keys)
    tl.assume(turns > 0)
    for turn in range(turns):
        first = turn * TILE.keys
        tile = _tile(q, key, bias, real_ptr, where, first, CAUSAL, TILE)
        weights = scores.weights_of(tile, peak, BIASED, rate)
        faint = zeros
        at_edge = scores.is_at_edge(first_row, first, keys, CAUSAL, TILE)
        if BIASED or real_ptr is not None or at_edge | (doubt != 0):
            faint = row_masks.where_negative(weights - _LEAST_VISIBLE * total[:, None], TILE)
        thresholds = tl.minimum(weights, most[:, None]) * factor[:, None]
        chosen = row_masks.draw(thresholds, draw_key, plane.to(tl.uint32), run, first, TILE)
        strings = row_masks.by_row(chosen, TILE)
        sums = _attend(sums, held, strings, value, mask, where, first - TILE.keys, BEFORE, TILE)
        grown = row_masks.grown_forward(held[0], strings, AFTER, TILE)
        held = (strings, grown, faint, packed.pack(scores.by_element(weights, TILE), q.dtype))
    last = (turns - 1) * TILE.keys
    result, kept = _attend(sums, held, nothing, value, mask, where, last, BEFORE, TILE)
    if CAUSAL:  # no kernel reads the rest, but an operator's outputs must be the same in every run
        for first in range(last + TILE.keys, keys, TILE.keys):
            row_masks.store(mask, first_row, first, queries, keys, nothing, TILE)

    # The scale is 1 where the count is 0, or where rounding has left it short of what is kept.
    kept = tl.maximum(tl.sum(kept, 1), 1).to(tl.float32)
    scale = tl.div_rn(tl.maximum(count * rescales, kept), kept)
    tl.store(scale_ptr + plane * queries + rows, scale, rows < queries)
    result *= tl.where(total == 0, 0.0, scale * scores.inverse(total))[:, None]
    out = scores.output_plane(out_ptr, sample, head, queries, heads, TILE)
    scores.store_tokens(out, first_row, result, queries, TILE)

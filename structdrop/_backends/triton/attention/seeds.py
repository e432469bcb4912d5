"""ProbDropBlock's seeds, drawn from each tile of probabilities while it is in registers."""

import triton
import triton.language as tl

from ..general import steps, tiles
from . import scores


@triton.jit(do_not_specialize=[*scores.INTEGERS, "chance_bits", "row_step"])
def attention_seed_kernel(
    query_ptr, query_sample, query_head, query_row, key_ptr, key_sample, key_head, key_row,
    bias_ptr, bias_sample, bias_head, bias_row, real_ptr, queries, keys, softmax_scale,
    parts, heads, by_parts: tl.int64, by_heads: tl.int64, by_group: tl.int64,
    log_sums_ptr, masses_ptr, counts_ptr, seeds_ptr, draw_key_ptr,
    chance_bits: tl.int64, chance_ptr, bound, row_step,
    FRACTION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """seeds |= draw < seed_rate * min(P / mean(P), bound), where P is one plane of attention probabilities.

    `seeds` must start as zeros. A group can continue from one row into the next. Rows that are `row_step`
    apart start at the same offset within a group, so a program takes such rows, and starts that many columns
    early.
    """
    plane, sample, head, shared, part = scores.locate(0, parts, heads, by_parts, by_heads, by_group)
    query = scores.input_plane(query_ptr, query_sample, query_head, query_row, sample, head)
    key = scores.input_plane(key_ptr, key_sample, key_head, key_row, sample, shared)
    bias = scores.input_plane(bias_ptr, bias_sample, bias_head, bias_row, sample, head)
    size = queries.to(tl.int64) * keys
    seeds = seeds_ptr + plane * tiles.words_in(size)
    seed_rate = steps.read_chance(chance_bits, chance_ptr if real_ptr is None else chance_ptr + sample)
    draw_key = tl.load(draw_key_ptr)
    inverse = steps.inverse_mean(
        tl.load(masses_ptr + plane) / steps.count_of(counts_ptr, sample, size).to(tl.float32)
    )

    first_row = part // row_step * row_step * TILE.queries + part % row_step
    row_offsets = row_step * tl.arange(0, TILE.queries)
    rows = first_row + row_offsets
    q = scores.load_tokens(query, first_row, row_offsets, queries, TILE)
    real_rows = scores.is_real(real_ptr, sample, rows, queries)
    peak, log2_sum = scores.load_log_sums(log_sums_ptr, plane, rows, real_rows, queries, bias is not None)
    early = (first_row & 7) * keys & 7
    first_groups = (rows.to(tl.int64) * keys >> 3).to(tl.uint32)[:, None] + tl.arange(0, TILE.keys // 8).to(
        tl.uint32
    )
    order = scores.key_order(TILE)
    for first in range(-early, keys, TILE.keys):
        k = scores.load_tokens(key, first, tl.maximum(order, -first), keys, TILE)
        real_keys = scores.is_real(real_ptr, sample, first + order, keys)
        added = None
        if bias is not None:
            start = bias[0] + first_row.to(tl.int64) * bias[1] + first
            offsets = row_offsets[:, None] * bias[1] + order[None, :]
            added = tl.load(start + offsets, real_rows[:, None] & real_keys[None, :], 0.0)
        tile = scores.log2_probabilities(q, k, softmax_scale, added, peak, log2_sum, False)
        # Not a NaN, which padded tokens may give, and whose sign would decide whether it is a seed.
        chances = scores.by_element(tl.where(real_keys[None, :], tl.maximum(tl.exp2(tile), 0.0), 0.0), TILE)
        groups = first_groups + ((first + early) >> 3).to(tl.uint32)
        chosen = steps.seed_byte(chances, inverse, seed_rate, draw_key, plane, groups, FRACTION, 0, bound)
        # Two rows may share a word. Few groups have a seed, so few of these are issued.
        wanted = (chosen != 0) & (groups < ((size + 7) >> 3).to(tl.uint32))
        tl.atomic_or(seeds + (groups >> 2), (chosen << 8 * (groups & 3)).to(tl.int32), wanted, sem="relaxed")

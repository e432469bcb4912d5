"""The kernels that work on tokens: Attention Dropout's two, and the one that finds padding.

Lengths are loops, never constants, so that each kernel is compiled once for all of them.
"""

import triton
import triton.language as tl

from ..._core.spec import ROUNDING_SLACK
from .general import steps, tiles

_SLACK = tl.constexpr(ROUNDING_SLACK)
_INFINITY = tl.constexpr(float("inf"))
_CHUNK = tl.constexpr(256)  # tokens that a loop takes at once


@triton.jit
def _is_real(real_ptr, token, tokens):
    within = (token >= 0) & (token < tokens)
    if real_ptr is not None:
        within &= tl.load(real_ptr + token, within, 0) != 0
    return within


@triton.jit
def _pairs(real_ptr, tokens, before, after):
    """The sum, over the real tokens, of how many real tokens' blocks reach each."""
    pairs = tl.zeros((_CHUNK,), tl.int64)
    start = tl.zeros_like(tokens)
    while start < tokens:
        token = start + tl.arange(0, _CHUNK)
        offset = -after
        while offset <= before:
            pairs += (_is_real(real_ptr, token, tokens) & _is_real(real_ptr, token + offset, tokens)).to(
                tl.int64
            )
            offset += 1
        start += _CHUNK
    return tl.sum(pairs)


@triton.jit(
    do_not_specialize=[
        "chance_bits",
        "row_cover_bits",
        "tokens",
        "row",
        "before",
        "after",
        "row_before",
        "row_after",
    ]
)
def padding_kernel(
    real_ptr, padding_ptr, counts_ptr, seed_rates_ptr,
    chance_bits: tl.int64, chance_ptr, row_cover_bits: tl.int64,
    tokens, row, before, after, row_before, row_after,
    SQUARE: tl.constexpr, FRACTION: tl.constexpr, WORDS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """padding = pack(not real), count = the real elements, and seed_rate = 1 - (1 - p) ** (1 / cover).

    Each is for one sample, and without `FRACTION` the seed rate is p. A program fills `WORDS` words of
    padding, and a sample's first program also computes the count and the seed rate.
    """
    words = tiles.words_in(tokens.to(INDEX) * row)
    parts = tl.cdiv(words, WORDS)
    sample, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    real_ptr += sample * tokens

    word, bit = part * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)[None, :]
    element = word[:, None] * 32 + bit
    token = element // row
    is_real = _is_real(real_ptr, token, tokens)
    if SQUARE:
        is_real &= _is_real(real_ptr, element - token * row, tokens)
    packed = tl.sum(tl.where(is_real | (token >= tokens), 0, 1).to(tl.uint32) << bit.to(tl.uint32), 1)
    tl.store(padding_ptr + sample * words + word, packed, word < words)

    if part == 0:
        count = _pairs(real_ptr, tokens, tl.zeros_like(before), tl.zeros_like(after))
        tl.store(counts_ptr + sample, count * (count if SQUARE else row))
        seed_rate = steps.read_chance(chance_bits, chance_ptr)  # so far, p
        if FRACTION:
            some = tl.maximum(count, 1).to(tl.float64)
            cover = _pairs(real_ptr, tokens, before, after).to(tl.float64) / some
            if SQUARE:
                cover *= _pairs(real_ptr, tokens, row_before, row_after).to(tl.float64) / some
            else:
                cover *= row_cover_bits.to(tl.int64).to(tl.float64, bitcast=True)
            seed_rate = 1 - tl.exp(tl.log(1 - seed_rate) / tl.maximum(cover, 1))
        tl.store(seed_rates_ptr + sample, seed_rate)


@triton.jit(do_not_specialize=["tokens", "total"])
def copy_tokens_kernel(
    x_ptr, x_sample_stride, x_token_stride, y_ptr, y_sample_stride, y_token_stride,
    other_ptr, other_sample_stride, other_token_stride, dropped_ptr, dots_ptr,
    tokens, total, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """y = where(dropped, 0, x), and dots = sum(x * other) over each token's channels.

    `dropped` and `dots` are optional. A program takes `ROWS` of the batch's `total` tokens.
    """
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    sample, token, live = index // tokens, index % tokens, index < total
    if dropped_ptr is not None:
        zero = tl.load(dropped_ptr + index, live, 0) != 0
    if dots_ptr is not None:
        products = tl.zeros((ROWS, COLUMNS), dots_ptr.dtype.element_ty)
    for start in range(0, CHANNELS, COLUMNS):
        channel = start + tl.arange(0, COLUMNS)[None, :]
        exist = live & (channel < CHANNELS)
        values = tl.load(x_ptr + sample * x_sample_stride + token * x_token_stride + channel, exist, 0.0)
        if dots_ptr is not None:
            others = tl.load(
                other_ptr + sample * other_sample_stride + token * other_token_stride + channel, exist, 0.0
            )
            products += steps.widen(values) * steps.widen(others)
        if dropped_ptr is not None:
            values = tl.where(zero, tl.zeros_like(values), values)
        tl.store(y_ptr + sample * y_sample_stride + token * y_token_stride + channel, values, exist)
    if dots_ptr is not None:
        tl.store(dots_ptr + index, tl.sum(products, 1, keep_dims=True), live)


@triton.jit
def _priority(score, key, sample, token):
    """Minus the score, plus Gumbel noise. The K largest are a draw of K from the softmax. NaN comes last."""
    # 23 bits and a half are exact in a float, which is so never 0 or 1.
    uniform = ((steps.philox(key, token, sample)[0] >> 9).to(tl.float32) + 0.5) * 2.0**-23
    noisy = -score - tl.log(-tl.log(uniform))
    return tl.where(noisy == noisy, noisy, -_INFINITY)


@triton.jit(do_not_specialize=["chance_bits", "tokens", "prefix"])
def choose_tokens_kernel(
    y_ptr, y_sample_stride, y_token_stride, scores_ptr, real_ptr, dropped_ptr, logits_ptr,
    key_ptr, chance_bits: tl.int64, chance_ptr, tokens, prefix,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """dropped = top_k(gumbel_noise - scores), with k = max(floor(p * real tokens), 1), and y[dropped] = 0.

    Padding and the first `prefix` real tokens are never dropped. Their `logits` are -inf, and the others' are
    -scores. A program ranks `ROWS` tokens against all the tokens of their sample.
    """
    parts = tl.cdiv(tokens, ROWS)
    sample = (tl.program_id(0) // parts).to(tl.int64)
    own = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)[:, None]
    scores_ptr += sample * tokens
    if real_ptr is not None:
        real_ptr += sample * tokens
    key = tl.load(key_ptr)
    score = tl.load(scores_ptr + own, own < tokens, 0.0)
    # A trip through memory, or Triton would work out all ROWS priorities again in every thread.
    logits_ptr += sample * tokens + own
    tl.store(logits_ptr, _priority(score, key, sample, own), own < tokens)
    tl.debug_barrier()
    mine = tl.load(logits_ptr, own < tokens, 0.0)

    ahead = tl.zeros((ROWS, _CHUNK), tl.int32)
    # `guarded` is how many tokens it takes to hold the prefix.
    start, count, guarded = tl.zeros_like(tokens), tl.zeros_like(tokens), tl.zeros_like(tokens)
    while start < tokens:
        token = start + tl.arange(0, _CHUNK)
        flags = _is_real(real_ptr, token, tokens).to(tl.int32)
        earlier = count + tl.cumsum(flags, 0) - flags
        rival = ((flags != 0) & (earlier >= prefix))[None, :]
        theirs = _priority(tl.load(scores_ptr + token, token < tokens, 0.0), key, sample, token)[None, :]
        ahead += (rival & ((theirs > mine) | ((theirs == mine) & (token[None, :] < own)))).to(tl.int32)
        guarded += tl.sum((earlier < prefix).to(tl.int32))
        count += tl.sum(flags)
        start += _CHUNK

    p = steps.read_chance(chance_bits, chance_ptr)
    wanted = (p * count.to(tl.float64) * tl.full((), _SLACK, tl.float64)).to(tl.int32)
    candidate = _is_real(real_ptr, own, tokens) & (own >= guarded)
    chosen = candidate & (tl.sum(ahead, 1, keep_dims=True) < tl.maximum(wanted, (p > 0).to(tl.int32)))
    tl.store(dropped_ptr + sample * tokens + own, chosen, own < tokens)
    tl.debug_barrier()  # every thread must have read `mine` before it is overwritten
    tl.store(logits_ptr, tl.where(candidate, -score, -_INFINITY), own < tokens)
    y_ptr += sample * y_sample_stride + own.to(tl.int64) * y_token_stride
    for first in range(0, CHANNELS, COLUMNS):
        channel = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(
            y_ptr + channel, tl.zeros((ROWS, COLUMNS), y_ptr.dtype.element_ty), chosen & (channel < CHANNELS)
        )

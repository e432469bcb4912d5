"""The kernels that work on tokens: Attention Dropout's two, and the one that finds padding.

Lengths are loops, never constants, so that each kernel is compiled once for all of them.
"""

import triton
import triton.language as tl

from ..._spec import ROUNDING_SLACK
from . import steps, tiles

_SLACK = tl.constexpr(ROUNDING_SLACK)
_INFINITY = tl.constexpr(float("inf"))
_CHUNK = tl.constexpr(256)  # tokens that a loop takes at once


@triton.jit
def _is_real(real, token, tokens):
    within = (token >= 0) & (token < tokens)
    if real is not None:
        within &= tl.load(real + token, within, 0) != 0
    return within


@triton.jit
def _pairs(real, tokens, before, after):
    """The sum, over the real tokens, of how many real tokens' blocks reach each."""
    pairs = tl.zeros((_CHUNK,), tl.int64)
    start = tl.zeros_like(tokens)
    while start < tokens:
        token = start + tl.arange(0, _CHUNK)
        offset = -after
        while offset <= before:
            pairs += (_is_real(real, token, tokens) & _is_real(real, token + offset, tokens)).to(tl.int64)
            offset += 1
        start += _CHUNK
    return tl.sum(pairs)


@triton.jit(
    do_not_specialize=["p", "row_cover", "tokens", "row", "before", "after", "row_before", "row_after"]
)
def padding_kernel(
    real, bits, counts, rates, p: tl.int64, live_p, row_cover: tl.int64,
    tokens, row, before, after, row_before, row_after,
    SQUARE: tl.constexpr, FRACTION: tl.constexpr, WORDS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program fills `WORDS` of one sample. The sample's first also finds its count and its seed rate."""
    words = tiles.words_in(tokens.to(INDEX) * row)
    parts = tl.cdiv(words, WORDS)
    sample, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    real += sample * tokens

    word, bit = part * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)[None, :]
    element = word[:, None] * 32 + bit
    token = element // row
    is_real = _is_real(real, token, tokens)
    if SQUARE:
        is_real &= _is_real(real, element - token * row, tokens)
    packed = tl.sum(tl.where(is_real | (token >= tokens), 0, 1).to(tl.uint32) << bit.to(tl.uint32), 1)
    tl.store(bits + sample * words + word, packed, word < words)

    if part == 0:
        count = _pairs(real, tokens, tl.zeros_like(before), tl.zeros_like(after))
        tl.store(counts + sample, count * (count if SQUARE else row))
        rate = steps.read_rate(p, live_p)
        if FRACTION:
            some = tl.maximum(count, 1).to(tl.float64)
            cover = _pairs(real, tokens, before, after).to(tl.float64) / some
            if SQUARE:
                cover *= _pairs(real, tokens, row_before, row_after).to(tl.float64) / some
            else:
                cover *= row_cover.to(tl.int64).to(tl.float64, bitcast=True)
            rate = 1 - tl.exp(tl.log(1 - rate) / tl.maximum(cover, 1))
        tl.store(rates + sample, rate)


@triton.jit(do_not_specialize=["tokens", "total"])
def copy_tokens_kernel(
    x, x_samples, x_tokens, y, y_samples, y_tokens, other, other_samples, other_tokens, dropped, dots,
    tokens, total, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program copies `ROWS` of the batch's `total` tokens."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    sample, token, live = index // tokens, index % tokens, index < total
    if dropped is not None:
        zero = tl.load(dropped + index, live, 0) != 0
    if dots is not None:
        products = tl.zeros((ROWS, COLUMNS), dots.dtype.element_ty)
    for start in range(0, CHANNELS, COLUMNS):
        channel = start + tl.arange(0, COLUMNS)[None, :]
        exist = live & (channel < CHANNELS)
        values = tl.load(x + sample * x_samples + token * x_tokens + channel, exist, 0.0)
        if dots is not None:
            others = tl.load(other + sample * other_samples + token * other_tokens + channel, exist, 0.0)
            products += steps.widen(values) * steps.widen(others)
        if dropped is not None:
            values = tl.where(zero, tl.zeros_like(values), values)
        tl.store(y + sample * y_samples + token * y_tokens + channel, values, exist)
    if dots is not None:
        tl.store(dots + index, tl.sum(products, 1, keep_dims=True), live)


@triton.jit
def _priority(score, key, sample, token):
    """Minus the score, plus Gumbel noise. The K largest are a draw of K from the softmax. NaN comes last."""
    # 23 bits and a half are exact in a float, which is so never 0 or 1.
    uniform = ((steps.philox(key, token, sample)[0] >> 9).to(tl.float32) + 0.5) * 2.0**-23
    noisy = -score - tl.log(-tl.log(uniform))
    return tl.where(noisy == noisy, noisy, -_INFINITY)


@triton.jit(do_not_specialize=["p", "tokens", "prefix"])
def choose_tokens_kernel(
    y, y_samples, y_tokens, scores, real, dropped, logits, key, p: tl.int64, live_p, tokens, prefix,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program ranks `ROWS` tokens among their sample's, and zeroes those of them that are in the top K."""
    parts = tl.cdiv(tokens, ROWS)
    sample = (tl.program_id(0) // parts).to(tl.int64)
    own = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)[:, None]
    scores += sample * tokens
    if real is not None:
        real += sample * tokens
    key = tl.load(key)
    score = tl.load(scores + own, own < tokens, 0.0)
    # A trip through memory, or Triton would work out all ROWS priorities again in every thread.
    logits += sample * tokens + own
    tl.store(logits, _priority(score, key, sample, own), own < tokens)
    tl.debug_barrier()
    mine = tl.load(logits, own < tokens, 0.0)

    ahead = tl.zeros((ROWS, _CHUNK), tl.int32)
    # `guarded` is how many tokens it takes to hold the prefix.
    start, count, guarded = tl.zeros_like(tokens), tl.zeros_like(tokens), tl.zeros_like(tokens)
    while start < tokens:
        token = start + tl.arange(0, _CHUNK)
        flags = _is_real(real, token, tokens).to(tl.int32)
        earlier = count + tl.cumsum(flags, 0) - flags
        rival = ((flags != 0) & (earlier >= prefix))[None, :]
        theirs = _priority(tl.load(scores + token, token < tokens, 0.0), key, sample, token)[None, :]
        ahead += (rival & ((theirs > mine) | ((theirs == mine) & (token[None, :] < own)))).to(tl.int32)
        guarded += tl.sum((earlier < prefix).to(tl.int32))
        count += tl.sum(flags)
        start += _CHUNK

    rate = steps.read_rate(p, live_p)
    share = (rate * count.to(tl.float64) * tl.full((), _SLACK, tl.float64)).to(tl.int32)
    candidate = _is_real(real, own, tokens) & (own >= guarded)
    chosen = candidate & (tl.sum(ahead, 1, keep_dims=True) < tl.maximum(share, (rate > 0).to(tl.int32)))
    tl.store(dropped + sample * tokens + own, chosen, own < tokens)
    tl.debug_barrier()
    tl.store(logits, tl.where(candidate, -score, -_INFINITY), own < tokens)
    y += sample * y_samples + own.to(tl.int64) * y_tokens
    for first in range(0, CHANNELS, COLUMNS):
        channel = first + tl.arange(0, COLUMNS)[None, :]
        tl.store(y + channel, tl.zeros((ROWS, COLUMNS), y.dtype.element_ty), chosen & (channel < CHANNELS))

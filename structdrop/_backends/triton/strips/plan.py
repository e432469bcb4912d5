"""How planes are cut into strips, and how a strip lies in shared memory."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Strip(NamedTuple):
    interleaved: Any
    dtype: Any
    map: Any
    size: Any
    groups: Any
    words: Any
    planes: Any
    threads: Any
    vector: Any
    columns: Any
    vectors: Any
    turns: Any
    batch: Any
    word_turns: Any
    mask: Any
    zeros: Any
    parts: Any
    factors: Any
    bytes: Any
    hint: Any
    early: Any
    ahead: Any
    reverse: Any


def lay_out(interleaved, dtype, map, planes, threads, reads, gated, batch=7, hint="", early=False, ahead=0, reverse=False, pad=0):
    size = math.prod(map)
    vector = 16 // dtype.itemsize
    groups, words = cdiv(size, 8), cdiv(size, 32)
    vectors = planes * size // vector
    data = 0 if not reads else planes * groups * 8 * dtype.itemsize if interleaved else 16 * vectors + 32
    mask_bytes = 4 * words * planes
    zeros = data + mask_bytes
    parts = zeros + mask_bytes * gated
    factors = parts + 4 * planes * (threads // 32)
    return Strip(
        interleaved, DTYPES[dtype], tuple(map), size, groups, words, planes, threads, vector, max(planes // vector, 1), vectors,
        cdiv(vectors, threads), batch, cdiv(words * planes // 4, threads), data, zeros, parts, factors, factors + 4 * planes + pad,
        hint, early, ahead, reverse,
    )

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
    registers: Any

    def compiled_in(self):
        return Strip(*map(tl.constexpr, self))


class Tuning(NamedTuple):
    apply_threads: int = 128
    apply_turns: int = 4


TUNING = Tuning()


class Work(NamedTuple):
    interleaved: bool
    dtype: torch.dtype
    map: tuple[int, ...]
    channels: int
    reads: bool
    gated: bool


OVERRIDE = {}


def strip_for(work, room):
    size = math.prod(work.map)
    if size > 4096:
        return None
    if work.interleaved:
        planes, threads = (128, 128) if size <= 64 else (64, 256) if size <= 256 else (32, 256) if size <= 1024 else (16, 512)
        planes = planes * 2 // work.dtype.itemsize
    else:
        planes, threads = (128, 128) if size <= 64 else (64, 128) if size <= 256 else (16, 128) if size <= 1024 else (4, 128)
        if planes * size * work.dtype.itemsize % 16:
            planes, threads = 8, 256
    options = dict(planes=planes, threads=threads) | OVERRIDE
    strip = lay_out(work.interleaved, work.dtype, work.map, reads=work.reads, gated=work.gated, **options)
    return strip if strip.bytes <= room else None


def lay_out(interleaved, dtype, map, planes, threads, reads, gated, batch=7, hint="", early=False, ahead=0, reverse=False, pad=0, registers=64):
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
        hint, early, ahead, reverse, registers,
    )

"""The backend's entry points for tokens."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..._plan import Plan
from ..._spec import Rate
from ..interface import Choice, Padding
from . import tokens
from .arguments import OPTIONS, float_bits, rate_arguments

_PADDING_WORDS = 32
_COPIED, _RANKED = 4, 16  # tokens a program; the first is one a warp


def find_padding(real: Tensor, square: bool, padding: Padding, rates: Tensor, p: Rate, plan: Plan) -> None:
    samples, _, words = padding.bits.shape
    reaches = (min(side, plan.map[0]) for reach in plan.reaches for side in reach)
    index = tl.int32 if math.prod(plan.map) < 2**30 else tl.int64
    with torch.cuda.device_of(real):
        tokens.padding_kernel[(samples * cdiv(words, _PADDING_WORDS),)](
            real, *padding, rates, *rate_arguments(p, padding.counts), float_bits(plan.covers[1]),
            *plan.map, *reaches, square, plan.spec.rate == "fraction", _PADDING_WORDS, index, **OPTIONS,
        )  # fmt: skip


def copy_tokens(
    x: Tensor, y: Tensor, dropped: Tensor | None, other: Tensor | None, dots: Tensor | None
) -> None:
    total = x.shape[0] * x.shape[1]
    with torch.cuda.device_of(x):
        tokens.copy_tokens_kernel[(cdiv(total, _COPIED),)](
            *_view(x),
            *_view(y),
            *_view(other),
            dropped,
            dots,
            x.shape[1],
            total,
            *_tile(x, _COPIED),
            **OPTIONS,
        )


def choose_tokens(
    y: Tensor, scores: Tensor, real: Tensor | None, prefix: int, key: Tensor, p: Rate, choice: Choice
) -> None:
    samples, length = scores.shape
    with torch.cuda.device_of(y):
        tokens.choose_tokens_kernel[(samples * cdiv(length, _RANKED),)](
            *_view(y), scores, real, *choice, key, *rate_arguments(p, key), length, prefix,
            *_tile(y, _RANKED), **OPTIONS,
        )  # fmt: skip


def _view(x: Tensor | None) -> tuple[Any, int, int]:
    return (None, 0, 0) if x is None else (x, x.stride(0), x.stride(1))


def _tile(x: Tensor, rows: int) -> tuple[int, int, int]:
    """A warp takes 16 bytes a thread of one token."""
    return x.shape[2], rows, min(next_power_of_2(x.shape[2]), 32 * 16 // x.itemsize)

"""Launches the kernels that work on tokens. Their lengths change from call to call, so nothing is kept."""

import math

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..interface import PaddingJob, TokenCopy, TokenSampling
from . import tokens
from .general import tuning
from .launcher import Arguments, Launcher, chance_arguments, float_bits

_WARPS = 4
_PADDING_WORDS = 32  # that a program fills
_COPIED = _WARPS  # tokens that a program copies
_RANKED = 16  # tokens that a program ranks


def find_padding(job: PaddingJob, device: int | None) -> None:
    samples, _, words = job.padding.shape
    length, row = job.geometry.map
    down, across = job.geometry.reaches
    _, row_cover = job.geometry.covers
    arguments = {
        "real_ptr": job.real,
        "padding_ptr": job.padding,
        "counts_ptr": job.counts,
        "seed_rates_ptr": job.seed_rates,
        **chance_arguments(job.p, job.counts.new_empty(1)),
        "row_cover_bits": float_bits(row_cover),
        "tokens": length,
        "row": row,
        "before": min(down.before, length),
        "after": min(down.after, length),
        "row_before": min(across.before, length),
        "row_after": min(across.after, length),
        "SQUARE": job.square,
        "FRACTION": job.geometry.spec.fraction,
        "WORDS": _PADDING_WORDS,
        "INDEX": tl.int64 if math.prod(job.geometry.map) >= tuning.FAR else tl.int32,
    }
    Launcher(tokens.padding_kernel, device, samples * cdiv(words, _PADDING_WORDS), _WARPS)(arguments)


def copy_tokens(job: TokenCopy, device: int | None) -> None:
    samples, length, _ = job.x.shape
    arguments = {
        **_view("x", job.x),
        **_view("y", job.y),
        **_view("other", job.other),
        "dropped_ptr": job.dropped,
        "dots_ptr": job.dots,
        "tokens": length,
        "total": samples * length,
        **_tile(job.x, _COPIED),
    }
    Launcher(tokens.copy_tokens_kernel, device, cdiv(samples * length, _COPIED), _WARPS)(arguments)


def choose_tokens(sampling: TokenSampling, device: int | None) -> None:
    samples, length = sampling.scores.shape
    arguments = {
        **_view("y", sampling.y),
        "scores_ptr": sampling.scores,
        "real_ptr": sampling.real,
        "dropped_ptr": sampling.dropped,
        "logits_ptr": sampling.logits,
        "key_ptr": sampling.key,
        **chance_arguments(sampling.p, sampling.key),
        "tokens": length,
        "prefix": sampling.prefix,
        **_tile(sampling.y, _RANKED),
    }
    Launcher(tokens.choose_tokens_kernel, device, samples * cdiv(length, _RANKED), _WARPS)(arguments)


def _view(name: str, tensor: Tensor | None) -> Arguments:
    sample_stride, token_stride, _ = (0, 0, 0) if tensor is None else tensor.stride()
    return {
        f"{name}_ptr": tensor,
        f"{name}_sample_stride": sample_stride,
        f"{name}_token_stride": token_stride,
    }


def _tile(x: Tensor, rows: int) -> Arguments:
    """A warp takes 16 bytes a thread of one token."""
    channels = x.shape[2]
    return {
        "CHANNELS": channels,
        "ROWS": rows,
        "COLUMNS": min(next_power_of_2(channels), 32 * 16 // x.itemsize),
    }

"""Attention Dropout."""

import math

import torch
from torch import Tensor

from ..._core.spec import ROUNDING_SLACK, Chance, has_float64
from ..interface import TokenCopy, TokenSampling
from .draws import words


def copy_tokens(job: TokenCopy) -> None:
    if job.other is not None and job.dots is not None:
        job.dots.copy_((job.x.to(job.dots.dtype) * job.other).sum(2))
    job.y.copy_(job.x if job.dropped is None else job.x.masked_fill(job.dropped[..., None], 0))


def choose_tokens(sampling: TokenSampling) -> None:
    scores = sampling.scores
    real = torch.ones_like(sampling.dropped) if sampling.real is None else sampling.real
    candidate = real & (real.cumsum(1) > sampling.prefix)

    # The K largest of logit plus Gumbel noise are a draw of K, without replacement, from the softmax.
    samples, tokens = scores.shape
    uniform = ((words(sampling.key, range(samples), tokens)[..., 0] >> 9) + 0.5).float() / 2**23
    priority = (-scores - (-uniform.log()).log()).nan_to_num(-math.inf, math.inf, -math.inf)
    order = priority.argsort(dim=1, descending=True, stable=True)
    in_order = candidate.gather(1, order)
    sampling.dropped.scatter_(1, order, in_order & (in_order.cumsum(1) <= _how_many(sampling.p, real)))

    sampling.logits.copy_(torch.where(candidate, -scores, -math.inf))
    sampling.y.masked_fill_(sampling.dropped[..., None], 0)


def _how_many(p: Chance, real: Tensor) -> Tensor:
    """K, for each sample. It takes float64, so it is looked up in a table that the CPU can make."""
    device = real.device if has_float64(real.device) else "cpu"
    counts = torch.arange(real.shape[1] + 1, dtype=torch.float64, device=device)
    table = (p * counts * ROUNDING_SLACK).floor().clamp(min=1) * (p > 0)
    return table.long().to(real.device)[real.sum(1, keepdim=True)]

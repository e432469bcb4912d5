"""Attention Dropout."""

import math

import torch
from torch import Tensor

from ..._spec import ROUNDING_SLACK, Rate
from ..interface import Choice
from .draws import words


def copy_tokens(
    x: Tensor, y: Tensor, dropped: Tensor | None, other: Tensor | None, dots: Tensor | None
) -> None:
    if other is not None and dots is not None:
        dots.copy_((x.to(dots.dtype) * other).sum(2))
    y.copy_(x if dropped is None else x.masked_fill(dropped[..., None], 0))


def choose_tokens(
    y: Tensor, scores: Tensor, real: Tensor | None, prefix: int, key: Tensor, p: Rate, choice: Choice
) -> None:
    real = torch.ones_like(choice.dropped) if real is None else real
    candidate = real & (real.cumsum(1) > prefix)
    wanted = (p * real.sum(1, keepdim=True).double() * ROUNDING_SLACK).floor().clamp(min=1) * (p > 0)

    # The K largest of logit plus Gumbel noise are a draw of K, without replacement, from the softmax.
    uniform = ((words(key, *scores.shape)[..., 0] >> 9) + 0.5).float() / 2**23
    priority = (-scores - (-uniform.log()).log()).nan_to_num(-math.inf, math.inf, -math.inf)
    order = priority.argsort(dim=1, descending=True, stable=True)
    in_order = candidate.gather(1, order)
    choice.dropped.scatter_(1, order, in_order & (in_order.cumsum(1) <= wanted))

    choice.logits.copy_(torch.where(candidate, -scores, -math.inf))
    y.masked_fill_(choice.dropped[..., None], 0)

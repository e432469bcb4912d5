"""Runs a backend's Attention Dropout kernels on `(N, T, C)` of any strides, and allocates what they write."""

import torch
from torch import Tensor

from ._backends import load_backend
from ._backends.interface import Choice
from ._spec import Rate, wide_dtype


def allocate(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An output whose channels are adjacent, and a flag and a number for each token."""
    y = torch.empty_like(x) if x.stride(2) == 1 else x.new_empty(x.shape)
    return y, x.new_empty(x.shape[:2], dtype=torch.bool), x.new_empty(x.shape[:2], dtype=wide_dtype(x))


def drop(
    x: Tensor, weight: Tensor, attention_mask: Tensor | None, key: Tensor, p: Rate,
    backend: str | None, prefix: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, and the two parts of the `Choice`."""
    y, dropped, logits = allocate(x)
    if x.numel() > 0:
        kernels, scores = load_backend(x, backend), torch.empty_like(logits)
        real = None if attention_mask is None else attention_mask.bool().contiguous()
        kernels.copy_tokens(_packed(x), y, None, weight.to(scores.dtype).contiguous().expand_as(x), scores)
        kernels.choose_tokens(y, scores, real, min(prefix, x.shape[1]), key, p, Choice(dropped, logits))
    return y, dropped, logits


def apply_mask(
    x: Tensor, dropped: Tensor, other: Tensor | None, backend: str | None
) -> tuple[Tensor, Tensor]:
    """`x` less its dropped tokens, and each token's product with `other`'s, or zeros with no `other`."""
    y, _, dots = allocate(x)
    if x.numel() > 0:
        products = (None, None) if other is None else (_packed(other), dots)
        load_backend(x, backend).copy_tokens(_packed(x), y, dropped.contiguous(), *products)
    return y, dots.zero_() if other is None else dots


def _packed(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()

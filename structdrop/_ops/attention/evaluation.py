"""Attention in eval mode: torch's own, with zeros for a query that may see no key."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..._backends.attention import Inputs
from ..._core.torch_internals import is_jit_tracing, is_ordinary
from .arguments import is_autocasting


def attend(inputs: Inputs) -> Tensor:
    query, key, value, *_ = inputs
    scale, shares_heads = inputs.softmax_scale, bool(key.shape[1] != query.shape[1])
    mask = _one_mask(inputs)
    if mask is None:
        return scaled_dot_product_attention(
            query, key, value, is_causal=inputs.causal, scale=scale, enable_gqa=shares_heads
        )
    # torch's kernels differ on a query that sees no key: cuDNN's attends to the hidden ones, and others may
    # give NaN, which backward would spread. So such a query is shown every key, and its result is discarded.
    if mask.dtype == torch.bool:
        blind = ~mask.any(3, keepdim=True)
        mask = mask | blind
    else:
        blind = (mask == -torch.inf).all(3, keepdim=True)
        mask = mask.masked_fill(blind, 0)
        if not query.is_cpu:  # a GPU's kernels need one dtype, and rounding would ruin a bias such as ALiBi
            query, key, value = (each.to(mask.dtype) for each in (query, key, value))
    out = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=shares_heads)
    return out.where(~blind, 0).to(inputs.query.dtype)


def _one_mask(inputs: Inputs) -> Tensor | None:
    """Joins `attn_mask`, the padding and causality in a mask of 4 axes. Causality alone needs none."""
    query, key, _, attn_mask, real, _, causal, *_ = inputs
    if attn_mask is None and real is None:
        return None
    visible = None if real is None else real[:, None, None, :]
    if causal:  # torch takes a mask or the flag, and not both
        earlier = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_()
        visible = earlier if visible is None else earlier & visible
    if attn_mask is None:
        return visible
    attn_mask = _unexpanded(attn_mask)
    if attn_mask.dtype == torch.bool:
        return attn_mask if visible is None else attn_mask & visible
    # Autocast would round it anyway, and must do so first, since that can hide a key.
    rounds = is_autocasting(query)
    attn_mask = attn_mask.to(query.dtype if rounds else torch.promote_types(attn_mask.dtype, query.dtype))
    return attn_mask if visible is None else attn_mask.where(visible, -torch.inf)


def _unexpanded(mask: Tensor) -> Tensor:
    """With length 1 where it was expanded over samples, heads or queries, so that its copies stay small."""
    # A traced graph may later be given other strides, and a gradient is owed to every element.
    if torch.compiler.is_compiling() or is_jit_tracing() or not is_ordinary(mask) or mask.requires_grad:
        return mask
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])]

"""Attention's plain steps, which hold all the probabilities and have every derivative."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._backends.attention import Gradients, Inputs, Results
from ..._core.masks import unpack
from ..._core.spec import wide_dtype
from ..._core.torch_internals import is_transforming


def widened(inputs: Inputs) -> Inputs:
    """In float32 or wider, with a key and a value for each of the query's heads."""
    query, key, value = (each.to(wide_dtype(each.dtype)) for each in (inputs.query, inputs.key, inputs.value))
    if inputs.group > 1:
        key, value = (each.repeat_interleave(inputs.group, 1) for each in (key, value))
    return inputs._replace(query=query, key=key, value=value)


def scores_of(inputs: Inputs, first_row: int = 0) -> Tensor:
    """Minus infinity where a key is hidden. `first_row` is the first query's place in its sequence.

    The inputs have as many heads as each other.
    """
    scores = (inputs.query * inputs.factor) @ inputs.key.mT
    for bias in _biases(inputs, first_row):
        # In place, a piece takes half the memory. `torch.func` may batch a mask and not the scores.
        scores = scores + bias if torch.is_grad_enabled() or is_transforming() else scores.add_(bias)
    return scores


def _biases(inputs: Inputs, first_row: int) -> Iterator[Tensor]:
    _, _, queries, keys = inputs.shape
    zero = inputs.query.new_zeros(())
    if inputs.attn_mask is not None:
        boolean = inputs.attn_mask.dtype == torch.bool
        yield zero.where(inputs.attn_mask, -torch.inf) if boolean else inputs.attn_mask
    if inputs.real is not None:
        yield zero.where(inputs.real[:, None, None, :], -torch.inf)
    if inputs.causal:
        yield zero.new_full((queries, keys), -torch.inf).triu_(first_row + 1)


def probabilities_of(inputs: Inputs) -> Tensor:
    """Zeros where a query sees no key."""
    scores = scores_of(inputs)
    if inputs.attn_mask is None and inputs.real is None:
        return scores.softmax(3)
    blind = scores.isneginf().all(3, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)


def unpacked(results: Results, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """Which probabilities are dropped, and what the others are multiplied by. Both broadcast to them."""
    if results.by_rows:
        return unpack(results.mask, keys), results.scale[..., None]
    return unpack(results.mask, queries * keys).unflatten(2, (queries, keys)), results.scale[..., None, None]


def gradients_of(inputs: Inputs, results: Results, d_out: Tensor, learns_mask: bool) -> Gradients:
    """Backward, in steps that can themselves be differentiated."""
    inputs = widened(inputs)
    d_out = d_out.to(inputs.query.dtype)
    probabilities = probabilities_of(inputs)
    dropped, scale = unpacked(results, *inputs.shape[2:])
    weights = probabilities.masked_fill(dropped, 0) * scale
    d_scores = weights * (d_out @ inputs.value.mT)
    d_scores = d_scores - probabilities * d_scores.sum(3, keepdim=True)
    d_mask = None
    if learns_mask and inputs.attn_mask is not None:
        d_mask = d_scores.sum_to_size(inputs.attn_mask.shape)
    d_products = d_scores * inputs.factor
    return Gradients(d_products @ inputs.key, d_products.mT @ inputs.query, weights.mT @ d_out, d_mask)

"""Gives the four axes that kernels take to tensors of any shapes that torch's attention takes.

A tensor's **batch** is its axes before the last two. The first of those holds the samples, and the others
are joined as the heads.
"""

import math

from torch import Tensor

Batch = tuple[int, ...]


def broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Batch, tuple[Tensor, Tensor, Tensor]]:
    """The batch that they broadcast to, and each as `(N, heads, tokens, channels)`.

    The key and the value get as many heads as each other, which may be a divisor of the query's.
    """
    if query.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return tuple(query.shape[:2]), (query, key, value)
    batch = _common_batch(query, key, value, enable_gqa)
    query, key, value = (_with_axes(each, batch) for each in (query, key, value))
    shared = batch
    if len(batch) > 1 and key.shape[-3] == value.shape[-3] and batch[-1] > 0:
        shared = (*batch[:-1], key.shape[-3])  # kernels share these heads with no copy
    return batch, (_joined(query, batch), _joined(key, shared), _joined(value, shared))


def broadcast_mask(attn_mask: Tensor, batch: Batch) -> Tensor:
    """With four axes, each of length 1 wherever it can stay so."""
    attn_mask = _with_axes(attn_mask, batch)
    own = tuple(attn_mask.shape[:-2])
    if len(batch) == 2:
        return attn_mask
    return _joined(attn_mask, own if math.prod(own[1:]) == 1 else (*own[:1], *batch[1:]))


def with_batch(x: Tensor, batch: Batch | None) -> Tensor:
    """A result of four axes, with those that the caller gave."""
    return x if batch is None else x.reshape(*batch, *x.shape[2:])


def _common_batch(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Batch:
    tensors = (query, key, value)
    batch = []
    for axis in range(-max(query.dim(), key.dim(), value.dim()), -2):
        full, *others = (each.shape[axis] if each.dim() >= -axis else 1 for each in tensors)
        for name, length in zip(("key", "value"), others, strict=True):
            if axis == -3 and full != 1 and length != 1:
                _check_heads(full, name, length, enable_gqa)
            elif full == 1:
                full = length
            elif length != 1 and length != full:
                raise ValueError(f"{shapes_of(*tensors)}; the axes before the last two must broadcast")
        batch.append(full)
    return tuple(batch)


def shapes_of(query: Tensor, key: Tensor, value: Tensor) -> str:
    """The start of an error's message."""
    return (
        f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    )


def _check_heads(heads: int, name: str, fewer: int, enable_gqa: bool) -> None:
    if fewer == heads:
        return
    if fewer == 0 or heads % fewer:
        raise ValueError(
            f"there are {heads} heads, but {name} has {fewer}; its head count must be a divisor of {heads}"
        )
    if not enable_gqa:
        raise ValueError(
            f"there are {heads} heads, but {name} has {fewer}; pass enable_gqa=True to share them"
        )


def _with_axes(x: Tensor, batch: Batch) -> Tensor:
    missing = len(batch) + 2 - x.dim()
    return x[(None,) * missing] if missing else x


def _joined(x: Tensor, batch: Batch) -> Tensor:
    """Broadcast to `batch`, with shared heads repeated, and then with four axes."""
    if batch and x.shape[-3] != 1 and x.shape[-3] != batch[-1]:
        x = x.repeat_interleave(batch[-1] // x.shape[-3], -3)
    matrix = x.shape[-2:]
    return x.expand(*batch, *matrix).reshape(math.prod(batch[:1]), math.prod(batch[1:]), *matrix)

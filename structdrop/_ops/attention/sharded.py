"""Attention on `DTensor`s. Each rank attends with its own samples and heads, to all of their keys."""

from typing import TYPE_CHECKING

from torch import Tensor

from ..._backends.attention import Inputs
from ..._core.layouts import AttentionMap
from ..._core.spec import Spec
from ..._core.torch_internals import is_context_parallel, is_dtensor
from ..blocks import independent_axes

if TYPE_CHECKING:
    from ..shards import Shards

_HEADS = 1


def check_whole_sequences(*tensors: Tensor) -> None:
    """Gathering the keys would not do: to balance the load, context parallelism also reorders the tokens."""
    is_split = is_context_parallel()
    for x in tensors:
        if type(x) is not Tensor and is_dtensor(x):
            axes = [each.dim % x.dim() for each in x.placements if hasattr(each, "dim")]  # type: ignore[attr-defined]
            is_split = is_split or x.dim() - 2 in axes
    if is_split:
        raise RuntimeError(
            "structdrop's attention needs all of a sequence on one rank, but context parallelism has sharded "
            "the tokens; attach without attention=True, or call torch's attention in place of fused.attention"
        )


def local_inputs(inputs: Inputs, spec: Spec) -> tuple["Shards", Inputs]:
    """How the ranks share the work, and this rank's part of it."""
    from ..shards import Shards

    query, key, value, attn_mask, real, *_ = inputs
    axes = independent_axes(spec, AttentionMap(), 4)
    shards = Shards(query, axes)
    heads, shared, count = query.shape[_HEADS], key.shape[_HEADS], shards.count(_HEADS)
    if shared != heads and (heads if shared == 1 else shared) % count:  # a rank would lack its heads' keys
        shards = Shards(query, [axis for axis in axes if axis != _HEADS])

    def local(x: Tensor) -> Tensor:
        return shards.local(x, [axis for axis in axes if x.shape[axis] != 1 or query.shape[axis] == 1])

    return shards, inputs._replace(
        query=local(query),
        key=local(key),
        value=local(value),
        attn_mask=None if attn_mask is None else local(attn_mask),
        real=shards.local_padding(real, [0]),
        batch=None,
    )

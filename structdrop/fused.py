"""Functions that fuse a layer with the operations around it, to read and write less memory.

Each function takes the layer as an argument. The layer remains a submodule of your model, so `train()`,
`eval()`, schedules and `monitor` work as usual. With the same random seed, each function gives the same mask,
output and gradients as the unfused operations.
"""

from typing import Literal as _Literal

import torch
from torch import Tensor

from ._core import checks as _checks
from ._layers import attention as _attention
from ._layers import fusion as _fusion
from ._layers import modules as _modules

__all__ = ["add_relu", "attention"]


def add_relu(
    layer: _modules.Layer,
    x: Tensor,
    residual: Tensor | None = None,
    *,
    where: _Literal["block", "branch"] = "block",
) -> Tensor:
    """Apply a layer together with the add and the ReLU that end a residual block.

    The sum is never written to memory, and the backward pass is a single kernel. The function saves one bit
    per element for the backward pass with `where="block"`, and two with `where="branch"`. `attach` uses it
    automatically in blocks that end with an add and a ReLU.

    Args:
        layer: a `ProbDropBlock`, `DropBlock`, `BatchDropBlock` or `Dropout`. The operations run unfused for
            other structdrop layers, for layers on tokens, and for layers with hooks, since a hook must see
            the layer's input.
        x: the output of the residual branch, in any shape that the layer accepts. It is never overwritten.
        residual: a tensor that is broadcastable with `x`, or `None` to skip the add. If its dtype, shape or
            strides differ from those of `x`, the add runs as a separate operation.
        where: `"block"` to compute `layer(relu(x + residual))`, or `"branch"` to compute
            `relu(layer(x) + residual)`.

    Returns:
        A new tensor with the same shape, dtype and memory format as `x + residual`.

    Examples:
        >>> layer = sd.ProbDropBlock(0.1)
        >>> x, residual = torch.randn(2, 2, 8, 14, 14)
        >>> y = sd.fused.add_relu(layer, x, residual)
        >>> y = sd.fused.add_relu(layer, x, residual, where="branch")
    """
    if not isinstance(layer, _modules.Layer):
        raise TypeError(f"layer is a {_checks.full_name(type(layer))}; pass a structdrop layer")
    _checks.check_choice("where", where, ("block", "branch"))
    if isinstance(x, torch.fx.Proxy):  # the layer is then a leaf, so that the graph follows its mode
        if where == "branch":
            x = layer(x.clone() if getattr(layer, "inplace", False) else x)
        y = (x if residual is None else x + residual).relu()
        return y if where == "branch" else layer(y)
    _checks.check_tensor(x)
    if residual is not None:
        _checks.check_tensor(residual, "residual")
    fuse = _fusion.layer_before_add_relu if where == "branch" else _fusion.layer_after_add_relu
    return fuse(layer, x, residual)


def attention(
    layer: _modules.Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute scaled dot product attention, with a layer applied to the attention probabilities.

    The result is `layer(softmax(query @ key.mT * scale + attn_mask), attention_mask) @ value`, but the matrix
    of probabilities is not materialized. Only one bit per probability is saved for the backward pass. If the
    layer is in evaluation mode, this calls PyTorch's `scaled_dot_product_attention`.

    Dropping blocks of attention probabilities is described in Zhao et al., "Revisiting Structured Dropout"
    (2024), https://arxiv.org/abs/2210.02570.

    Args:
        layer: a `ProbDropBlock`, `DropBlock`, `BatchDropBlock` or `Dropout`. Its `layout`, if it has one,
            must be `AttentionMap()` or `None`. If it has hooks, the operations run unfused, since a hook must
            see the probabilities.
        query: a tensor of shape `(N, heads, T, D)`, with any strides. Other batch dimensions are accepted
            too, and broadcast as in `scaled_dot_product_attention`.
        key: a tensor of shape `(N, heads, S, D)`.
        value: a tensor of shape `(N, heads, S, E)`.
        attn_mask: a mask that is broadcastable to `(N, heads, T, S)`. A boolean mask is `True` where a query
            may attend to a key. A floating-point mask is added to the scores, and may require grad. The
            biases in `torch.nn.attention.bias` are accepted too. A query that may attend to no key returns
            zeros.
        attention_mask: a padding mask of shape `(N, T)` that is nonzero for real tokens. It needs `S == T`.
            Padded keys are masked out, and the layer's rate and scaling count only real tokens. The output
            for a padded query is finite, but otherwise unspecified.
        is_causal: if `True`, query `i` attends only to keys 0 to `i`. This raises an error if the layer has
            `causal=False`.
        scale: the factor that is applied to the scores before the softmax. The default is `1 / sqrt(D)`.
        enable_gqa: if `True`, use grouped query attention: `key` and `value` may have fewer heads than
            `query`, and adjacent query heads share one of theirs.

    Returns:
        A tensor of shape `(N, heads, T, E)`. In training mode it is stored in the order `(N, T, heads, E)`,
        so merging the heads needs no copy.

    Examples:
        >>> layer = sd.ProbDropBlock(0.1, layout=sd.AttentionMap())
        >>> query, key, value = torch.randn(3, 2, 12, 128, 64)
        >>> out = sd.fused.attention(layer, query, key, value)
    """
    inputs = _attention.checked_inputs(
        query, key, value, attn_mask, attention_mask, is_causal, scale, enable_gqa
    )
    return _attention.attend(layer, inputs)

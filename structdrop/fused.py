"""A layer together with the steps around it, in fewer passes over memory than those steps take alone.

Each function takes a layer that stays a module of the model, so its mode, its schedule and `monitor` work as
ever. For one seed, each gives the mask, the values and the gradients of the plain steps.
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
    """A layer, and the add and the ReLU that end a residual block, without ever writing the sum.

    Backward is one kernel. It keeps one bit per element with `where="block"`, and two with `"branch"`.
    `attach` calls this by itself, in blocks that end so.

    Args:
        layer: a `ProbDropBlock`, `DropBlock`, `BatchDropBlock` or `Dropout`. Other structdrop layers, those
            on tokens, and those with hooks, which must see their input, run the plain steps.
        x: `(N, C, *map)`, or whatever else the layer takes. It is never overwritten.
        residual: broadcasts with `x`, or is None to add nothing. If its dtype, shape or strides are not
            those of `x`, the sum is a pass of its own.
        where: `"block"` for `layer(relu(x + residual))`, or `"branch"` for `relu(layer(x) + residual)`.

    Returns:
        A new tensor, with the shape, dtype and memory format of the sum.

    Example:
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
    """`layer(softmax(query @ key.mT * scale + attn_mask), attention_mask) @ value`, without the matrix.

    Backward keeps one bit for each probability. In eval mode this is torch's `scaled_dot_product_attention`.
    Dropping blocks of attention is from Zhao et al., "Revisiting Structured Dropout" (2022).

    Args:
        layer: a `ProbDropBlock`, `DropBlock`, `BatchDropBlock` or `Dropout`. A block layer's layout is
            `AttentionMap()` or None. One with hooks, which must see the probabilities, runs the plain steps.
        query: `(N, heads, T, D)`, with any strides; or with other leading axes, which broadcast as in torch.
        key: `(N, heads, S, D)`.
        value: `(N, heads, S, E)`.
        attn_mask: broadcasts to `(N, heads, T, S)`. It is True where a query may see a key, or is added to
            the scores, and may then be learned. It may be one of `torch.nn.attention.bias`'s. A query that
            may see no key gives zeros.
        attention_mask: `(N, T)`, nonzero for a real token, where `S == T`. Padded keys are hidden, and the
            layer's rate and scale count only real tokens. What a padded query returns is finite, and
            otherwise unspecified.
        is_causal: query `i` sees keys up to `i` only. It is an error with a layer of `causal=False`.
        scale: by default `1 / sqrt(D)`.
        enable_gqa: let `key` and `value` have fewer heads, each for several adjacent ones of `query`.

    Returns:
        `(N, heads, T, E)`. In training it lies as `(N, T, heads, E)`, so joining the heads needs no copy.

    Example:
        >>> layer = sd.ProbDropBlock(0.1, layout=sd.AttentionMap())
        >>> query, key, value = torch.randn(3, 2, 12, 128, 64)
        >>> out = sd.fused.attention(layer, query, key, value)
    """
    inputs = _attention.checked_inputs(
        query, key, value, attn_mask, attention_mask, is_causal, scale, enable_gqa
    )
    return _attention.attend(layer, inputs)

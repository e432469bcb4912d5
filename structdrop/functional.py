"""The layers as functions.

Each returns `x` itself when `training` is false or `p` is 0. Otherwise it draws one key from `generator`, by
default torch's own for `x`'s device.
"""

from torch import Generator, Tensor

from ._core import checks as _checks
from ._core import layouts as _layouts
from ._core import spec as _spec
from ._ops import blocks as _blocks
from ._ops import token_drop as _token_drop
from ._ops.draw import DrawSettings as _DrawSettings

__all__ = ["attention_dropout", "batch_drop_block", "drop_block", "dropout", "prob_drop_block"]


def prob_drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _checks.BlockSize = 4,
    training: bool = True,
    *,
    layout: _layouts.LayoutOption = None,
    attention_mask: Tensor | None = None,
    rate: str = "fraction",
    rescale: str = "plane",
    causal: bool | None = None,
    max_saliency: float | None = None,
    inplace: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Drop blocks from each plane of `x`, more often where `|x|` is large.

    From Zhao et al., "Revisiting Structured Dropout" (2024), https://arxiv.org/abs/2210.02570.

    Args:
        x: `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says.
        p: the fraction of a flat map that is dropped.
        block_size: an int, or one int for each axis of the map. It may be even, or larger than the map.
        training: whether to drop at all.
        layout: `"NCL"`, `"NCHW"`, `"NCDHW"`, `"NHWC"`, or a `Tokens`, `TokenGrid` or `AttentionMap`.
            4-D and 5-D inputs need none.
        attention_mask: `(N, T)`, and nonzero for a real token. It needs `Tokens`, `AttentionMap` or
            `"NCL"`.
        rate: `"fraction"`, or `"seed"` to make `p` the chance of a seed itself, which drops far more.
        rescale: multiply what is kept by `count / kept`, counted over the `"plane"` or the `"batch"`;
            or `"none"`. The per-token form counts over each token's row instead.
        causal: let no output depend on another token's value, or in `"NCL"` on a later one's. By default,
            true for `Tokens`, `AttentionMap` and `"NCL"`. Other layouts are maps, which cannot be causal.
        max_saliency: an element is at most this many times as likely to be a seed as an average one. By
            default 2 for those three layouts, and `math.inf` for maps.
        inplace: overwrite `x`.
        generator: the source of randomness, on `x`'s device.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> y = sd.functional.prob_drop_block(torch.randn(8, 64, 14, 14), p=0.1, block_size=4)
    """
    spec = _spec.salient_spec(block_size, rate, rescale, layout, causal, max_saliency)
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _blocks.drop_blocks(x, _blocks.Request(spec, layout, settings, training, inplace), attention_mask)


def drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _checks.BlockSize = 4,
    training: bool = True,
    *,
    layout: _layouts.LayoutOption = None,
    attention_mask: Tensor | None = None,
    rate: str = "fraction",
    rescale: str = "batch",
    inplace: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Drop blocks from each plane of `x`, anywhere alike.

    From Ghiasi et al., "DropBlock: A regularization method for convolutional networks" (2018),
    https://arxiv.org/abs/1810.12890.

    Args:
        x: `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says.
        p: the fraction of the map that is dropped.
        block_size: an int, or one int for each axis of the map.
        training, layout, attention_mask, rate, rescale, inplace, generator: as in `prob_drop_block`.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> y = sd.functional.drop_block(torch.randn(8, 64, 1000), 0.1, 20, layout="NCL")
    """
    spec = _spec.block_spec(block_size, rate, rescale)
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _blocks.drop_blocks(x, _blocks.Request(spec, layout, settings, training, inplace), attention_mask)


def batch_drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _checks.BlockSize = 4,
    training: bool = True,
    *,
    share: str = "channels",
    layout: _layouts.LayoutOption = None,
    attention_mask: Tensor | None = None,
    rate: str = "fraction",
    rescale: str = "batch",
    inplace: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Drop the same blocks from every channel of a sample, or of the whole batch.

    After Dai et al., "Batch DropBlock Network for Person Re-identification and Beyond" (2019),
    https://arxiv.org/abs/1811.07130.

    Args:
        x: `(N, C, *map)`, with a map of 1 to 3 axes, or what `layout` says.
        p: the fraction of the map that is dropped.
        block_size: an int, or one int for each axis of the map.
        share: `"channels"` for one mask a sample, or `"batch"` for one in all.
        training, layout, attention_mask, rate, rescale, inplace, generator: as in `prob_drop_block`.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> y = sd.functional.batch_drop_block(torch.randn(8, 64, 24, 8), 0.3, (6, 8), share="batch")
    """
    spec = _spec.shared_spec(block_size, rate, rescale, share)
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _blocks.drop_blocks(x, _blocks.Request(spec, layout, settings, training, inplace), attention_mask)


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Drop each element of `x` with chance `p`, and multiply the rest by `1 / (1 - p)`.

    From Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting" (2014).

    Args:
        x: of any shape.
        p: the chance that an element is dropped.
        training: whether to drop at all.
        inplace: overwrite `x`.
        generator: the source of randomness, on `x`'s device.

    Returns:
        A tensor with the shape, dtype and memory format of `x`.

    Example:
        >>> y = sd.functional.dropout(torch.randn(8, 768), 0.1)
    """
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _blocks.drop_blocks(
        x, _blocks.Request(_spec.DROPOUT, _layouts.ELEMENTS, settings, training, inplace)
    )


def attention_dropout(
    x: Tensor,
    weight: Tensor,
    p: float = 0.1,
    training: bool = True,
    *,
    attention_mask: Tensor | None = None,
    prefix: int = 0,
    generator: Generator | None = None,
) -> Tensor:
    """Zero whole tokens of `x`, more often where `x @ weight` is low. Nothing is rescaled.

    From Gebotys, "Improving Dropout with Attention".

    Args:
        x: `(N, T, C)`.
        weight: the layer vector, `(C,)`. If it requires grad it learns, and the result at `p == 0` is a copy.
        p: of each sample's real tokens, `max(floor(p * count), 1)` are dropped.
        training: whether to drop at all.
        attention_mask: `(N, T)`, and nonzero for a real token.
        prefix: how many of the first real tokens, such as a class token, are never dropped.
        generator: the source of randomness, on `x`'s device.

    Returns:
        `(N, T, C)`, with each token's channels side by side.

    Example:
        >>> y = sd.functional.attention_dropout(torch.randn(2, 10, 64), torch.randn(64), 0.2, prefix=1)
    """
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _token_drop.drop_tokens(
        x, weight, attention_mask, settings=settings, prefix=prefix, training=training
    )

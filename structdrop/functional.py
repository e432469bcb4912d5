"""Functional versions of the layers.

Each function returns `x` itself if `training` is `False` or `p` is 0. Otherwise it draws one random key from
`generator`, which defaults to PyTorch's generator for the device of `x`.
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
    """Randomly zero blocks of `x`, with a higher probability where `abs(x)` is large.

    See `ProbDropBlock` for details. Described in Zhao et al., "Revisiting Structured Dropout" (2024),
    https://arxiv.org/abs/2210.02570.

    Args:
        x: the input, of shape `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        p: the expected fraction of elements that are zeroed when all have the same magnitude, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        training: apply dropout if `True`.
        layout (str or layout object): how the input is divided into planes. See `ProbDropBlock`.
        attention_mask: a padding mask of shape `(N, T)`, or `(..., T)` with `Tokens`, that is nonzero for
            real tokens. It needs a sequence layout: `Tokens`, `AttentionMap` or `"NCL"`.
        rate: `"fraction"` or `"seed"`, which sets the meaning of `p`. See `ProbDropBlock`.
        rescale: `"plane"`, `"batch"` or `"none"`, which sets how kept elements are scaled. See
            `ProbDropBlock`.
        causal: if `True`, a token's output does not depend on the values of other tokens, or with `"NCL"`, on
            later positions. The default is `True` for sequence layouts. Other layouts cannot be causal.
        max_saliency: an upper bound on an element's magnitude relative to the mean, when blocks are sampled.
            The default is 2 for sequence layouts, and `math.inf` otherwise.
        inplace: if `True`, overwrite the input and return it.
        generator: the random number generator, on the same device as `x`.

    Returns:
        A tensor with the same shape, dtype and memory format as `x`.

    Examples:
        >>> y = sd.functional.prob_drop_block(torch.randn(8, 64, 14, 14), p=0.1, block_size=4)
        >>> audio, generator = torch.randn(8, 64, 1000), torch.Generator().manual_seed(0)
        >>> y = sd.functional.prob_drop_block(audio, 0.1, 20, layout="NCL", generator=generator)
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
    """Randomly zero blocks of `x`, at uniformly sampled positions.

    See `DropBlock` for details. Described in Ghiasi et al., "DropBlock: A regularization method for
    convolutional networks" (2018), https://arxiv.org/abs/1810.12890.

    Args:
        x: the input, of shape `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        p: the expected fraction of elements that are zeroed, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        training: apply dropout if `True`.
        layout (str or layout object): how the input is divided into planes. See `ProbDropBlock`.
        attention_mask: a padding mask of shape `(N, T)`, or `(..., T)` with `Tokens`, that is nonzero for
            real tokens. It needs a sequence layout: `Tokens`, `AttentionMap` or `"NCL"`.
        rate: `"fraction"` or `"seed"`, which sets the meaning of `p`. See `ProbDropBlock`.
        rescale: `"plane"`, `"batch"` or `"none"`, which sets how kept elements are scaled. See
            `ProbDropBlock`.
        inplace: if `True`, overwrite the input and return it.
        generator: the random number generator, on the same device as `x`.

    Returns:
        A tensor with the same shape, dtype and memory format as `x`.

    Examples:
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
    """Randomly zero the same blocks in every channel of a sample, or of the whole batch.

    See `BatchDropBlock` for details. Based on Dai et al., "Batch DropBlock Network for Person
    Re-identification and Beyond" (2019), https://arxiv.org/abs/1811.07130.

    Args:
        x: the input, of shape `(N, C, H, W)`, `(N, C, D, H, W)`, or the shape that `layout` describes.
        p: the expected fraction of elements that are zeroed, from 0 to 1.
        block_size (int or sequence of ints): the size of a block, as one int for all dimensions of a plane or
            one int per dimension. It may be even, or larger than the plane, and is at most 65,536.
        training: apply dropout if `True`.
        share: `"channels"` to use one mask per sample, or `"batch"` to use one mask for the whole batch.
        layout (str or layout object): how the input is divided into planes. See `ProbDropBlock`.
        attention_mask: a padding mask of shape `(N, T)`, or `(..., T)` with `Tokens`, that is nonzero for
            real tokens. It needs a sequence layout: `Tokens`, `AttentionMap` or `"NCL"`.
        rate: `"fraction"` or `"seed"`, which sets the meaning of `p`. See `ProbDropBlock`.
        rescale: `"plane"`, `"batch"` or `"none"`, which sets how kept elements are scaled. See
            `ProbDropBlock`.
        inplace: if `True`, overwrite the input and return it.
        generator: the random number generator, on the same device as `x`.

    Returns:
        A tensor with the same shape, dtype and memory format as `x`.

    Examples:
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
    """Randomly zero each element of `x` with probability `p`, and scale the others by `1 / (1 - p)`.

    Described in Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting"
    (2014).

    Args:
        x: the input, of any shape.
        p: the probability that an element is zeroed.
        training: apply dropout if `True`.
        inplace: if `True`, overwrite the input and return it.
        generator: the random number generator, on the same device as `x`.

    Returns:
        A tensor with the same shape, dtype and memory format as `x`.

    Examples:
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
    """Randomly zero whole tokens of `x`, with a higher probability where `x @ weight` is low.

    The kept tokens are not scaled. See `AttentionDropout` for details. Described in Gebotys, "Improving
    Dropout with Attention".

    Args:
        x: the input, of shape `(N, T, C)`.
        weight: the layer vector, of shape `(C,)`. If it requires grad, it receives a gradient, and the result
            for `p == 0` is a copy of `x` rather than `x` itself.
        p: the fraction of tokens to zero. If `p > 0`, a sample with `count` real tokens loses
            `max(floor(p * count), 1)` of them.
        training: apply dropout if `True`.
        attention_mask: a padding mask of shape `(N, T)` that is nonzero for real tokens.
        prefix: the number of leading real tokens, such as a class token, that are never dropped.
        generator: the random number generator, on the same device as `x`.

    Returns:
        A tensor of shape `(N, T, C)`. In training, its last dimension is contiguous in memory.

    Examples:
        >>> y = sd.functional.attention_dropout(torch.randn(2, 10, 64), torch.randn(64), 0.2, prefix=1)
    """
    settings = _DrawSettings(_checks.check_p(p), generator=generator)
    return _token_drop.drop_tokens(
        x, weight, attention_mask, settings=settings, prefix=prefix, training=training
    )

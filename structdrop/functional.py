"""The layers as functions. The modules of the same names describe the arguments.

Each returns `x` itself when `training` is false or `p` is 0. Otherwise it draws one key from
`generator`, by default torch's own for `x`'s device.
"""

from torch import Generator, Tensor

from . import _layer, _layouts, _spec

__all__ = ["attention_dropout", "batch_drop_block", "drop_block", "dropout", "prob_drop_block"]


def prob_drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _spec.BlockSize = 4,
    training: bool = True,
    *,
    layout: _layouts.LayoutOption = None,
    attention_mask: Tensor | None = None,
    rate: str = "fraction",
    rescale: str = "plane",
    inplace: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Drop blocks from each plane of `x`, `(N, C, *map)`, more often where `|x|` is large."""
    spec = _spec.block_spec(block_size, rate, rescale, salient=True)
    return _layer.run_layer(
        x, _spec.check_p(p), spec, layout, training, inplace, generator, None, attention_mask
    )


def drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _spec.BlockSize = 4,
    training: bool = True,
    *,
    layout: _layouts.LayoutOption = None,
    attention_mask: Tensor | None = None,
    rate: str = "fraction",
    rescale: str = "batch",
    inplace: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """Drop blocks from each plane of `x`, `(N, C, *map)`, anywhere alike."""
    spec = _spec.block_spec(block_size, rate, rescale)
    return _layer.run_layer(
        x, _spec.check_p(p), spec, layout, training, inplace, generator, None, attention_mask
    )


def batch_drop_block(
    x: Tensor,
    p: float = 0.1,
    block_size: _spec.BlockSize = 4,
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
    """Drop the same blocks from every channel of a sample of `x`, `(N, C, *map)`, or of the whole batch."""
    spec = _spec.shared_spec(block_size, rate, rescale, share)
    return _layer.run_layer(
        x, _spec.check_p(p), spec, layout, training, inplace, generator, None, attention_mask
    )


def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Drop each element of `x`, of any shape, with chance `p`, and multiply the rest by `1 / (1 - p)`."""
    return _layer.run_layer(x, _spec.check_p(p), _spec.DROPOUT, None, training, inplace, generator)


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
    """Zero whole tokens of `x`, `(N, T, C)`, more often where `x @ weight` is low.

    A `weight` that requires grad learns, and then the result at `p == 0` is a copy of `x`.
    """
    return _layer.run_attention_dropout(
        x, weight, attention_mask, _spec.check_p(p), prefix, training, generator
    )

"""Inputs that between them take every branch by which the Triton backend chooses its launches.

They take each branch in each element size and memory order in which it can be reached, and the commonest come
first. `tests/backends/triton/test_branches.py` fails if a branch has no case.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .._core.layouts import AttentionMap, TokenGrid, Tokens
from .._layers.modules import AttentionDropout, BatchDropBlock, DropBlock, Dropout, ProbDropBlock
from ..compat.torchvision import DropBlock2d
from .comparison import Arrange, Case, channels_last, contiguous

_PROB = partial(ProbDropBlock, 0.3)
_PAPER = partial(_PROB, causal=False, max_saliency=math.inf)
_BOUNDED = partial(_PROB, causal=False, max_saliency=1.5)
_UNIFORM = partial(DropBlock, 0.3)
_SHARED = partial(BatchDropBlock, 0.3)

_ELEMENT_SIZES = (torch.bfloat16, torch.float32, torch.float64)

# Offsets of this many elements are past what the Triton backend keeps in 32 bits.
_FAR = 2**29
_FAR_NAME = "64-bit offsets"


def unaligned(x: Tensor) -> Tensor:
    """`x`, beginning one element into its storage."""
    return x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def triangle(x: Tensor) -> Tensor:
    """Attention that hides later keys."""
    return x.tril()


_RESNET = [
    Case("ResNet's stage", _PROB, (2, 64, side, side), fused=fused)
    for fused in (None, "add_relu", "branch")
    for side in (7, 14, 28, 56)
]

_MAPS = [
    Case("DropBlock", _UNIFORM, (2, 64, 14, 14), fused="add_relu"),
    Case("Dropout", partial(Dropout, 0.3), (2, 64, 14, 14), fused="add_relu"),
    Case("a mask for each sample", partial(_SHARED, rescale="plane"), (2, 64, 20, 20), fused="relu"),
    Case("a mask for the batch", partial(_SHARED, share="batch"), (2, 64, 4, 4)),
    Case("a small map", _PROB, (2, 64, 4, 4), fused="add_relu"),
    Case("odd channels, in place", partial(_PROB, 3, inplace=True), (3, 5, 3, 5)),
    Case("a last, short strip", partial(_PROB, rescale="batch"), (2, 34, 4, 6), fused="add_relu"),
    Case("a map of over 32x32", _PROB, (1, 8, 34, 36), fused="add_relu"),
    Case("changing sizes, odd", _PROB, (2, 24, 5, 7), varying=True),
    Case("changing sizes, shared", _SHARED, (2, 24, 5, 7), varying=True),
    Case("changing sizes, even", _PROB, (1, 24, 32, 34), fused="add_relu", varying=True),
    Case("a map of over 64x64", _PROB, (1, 8, 66, 70), fused="add_relu"),
    Case("a large map", _PROB, (1, 3, 67, 71), fused="add_relu"),
    Case("bands", _PROB, (2, 24, 100, 84), fused="add_relu", varying=True),
    Case("a large map, in place", partial(_UNIFORM, rescale="none", inplace=True), (1, 4, 66, 70)),
    Case("a long line", partial(_PAPER, 1, layout="NCL", rescale="none"), (1, 3, 4621)),
    Case("blocks of 1, in place", partial(_UNIFORM, 1, inplace=True), (2, 3, 4, 4)),
    Case("a branch", _PROB, (2, 40, 5, 6), fused="branch"),
    Case("a branch with DropBlock", _UNIFORM, (2, 64, 4, 4), fused="branch"),
    Case("a branch with a mask for each sample", _SHARED, (2, 64, 4, 4), fused="branch"),
    Case("a branch with Dropout", partial(Dropout, 0.3), (2, 64, 4, 4), fused="branch"),
]

# Their branches are the same in every element size.
_RARE_MAPS = [
    Case("a map of less than a vector", _PROB, (2, 16, 1, 3)),
    Case(
        "strips of odd planes, the last short", partial(_PROB, rescale="none"), (3, 24, 23, 25), fused="relu"
    ),
    Case("float16", _PROB, (2, 64, 4, 4), torch.float16, fused="add_relu"),
    Case("one channel", _PROB, (3, 1, 8, 8)),
    Case("one plane for a program", _PROB, (1, 8, 160, 128)),
    Case("bands of odd planes", partial(_PROB, 11, rescale="batch"), (1, 8, 259, 257)),
    Case("uniform bands", partial(_UNIFORM, rescale="none"), (1, 8, 90, 90), torch.float32, varying=True),
    Case("a halo that is too large", partial(_UNIFORM, 9), (1, 8, 3, 70, 70), varying=True),
    Case("a volume", partial(_BOUNDED, (2, 3, 11)), (2, 4, 3, 4, 12), torch.float32),
    Case("threads to spare", _PROB, (2, 3, 3, 5), torch.float32, fused="add_relu"),
    Case("a branch in float16", _PROB, (3, 24, 23, 25), torch.float16, fused="branch"),
    Case("a branch of changing sizes", _PROB, (2, 24, 5, 7), fused="branch", varying=True),
    Case("seeds inside the map", partial(DropBlock2d, 0.3, 3), (2, 64, 14, 14)),
]

# The kernel takes the first two. For the others, torch applies the scale and the shift.
_AFTER_BATCH_NORM = [
    Case("after a BatchNorm", _PROB, (2, 40, 14, 14)),
    Case("after a BatchNorm", _PROB, (2, 40, 14, 14), torch.float32),
    Case("after a BatchNorm, scaled by batch", partial(_PROB, rescale="batch"), (2, 64, 4, 4)),
    Case("after a BatchNorm, changing sizes", _PROB, (1, 24, 32, 34), varying=True),
    Case("after a BatchNorm, large", _PROB, (1, 4, 66, 70)),
]

_SEQUENCES = [
    Case("heads", partial(_BOUNDED, layout=Tokens(2)), (5, 24, 128), padded=True),
    Case("attention", partial(_PAPER, layout=AttentionMap()), (5, 2, 24, 24), padded=True),
    Case("Attention Dropout", partial(AttentionDropout, 64, 0.3, prefix=1), (5, 45, 64), padded=True),
    Case("unpadded tokens", partial(AttentionDropout, 7, 0.3, learn=False), (1, 300, 7)),
    Case("unpadded heads", partial(_UNIFORM, 1, layout=Tokens(3)), (2, 171, 39)),
    Case("long heads", partial(_BOUNDED, layout=Tokens(2), rescale="batch"), (2, 130, 512), padded=True),
    Case("shared by heads", partial(_SHARED, layout=Tokens(2), share="batch"), (2, 24, 128), padded=True),
    Case("odd attention", partial(_SHARED, layout=AttentionMap()), (2, 2, 13, 13), padded=True),
    Case("blocks of 1", partial(_UNIFORM, 1, layout=Tokens(2), rescale="none"), (2, 24, 128), padded=True),
    Case("salient elements", partial(_PAPER, 1, layout=Tokens(2), rescale="none"), (2, 24, 128)),
    Case("scaled by sample", partial(_SHARED, layout=Tokens(2), rescale="plane"), (2, 24, 128)),
    Case("unscaled", partial(_UNIFORM, (1, 6), layout=AttentionMap(), rescale="none"), (4, 2, 13, 13)),
    Case("scaled by head", partial(_UNIFORM, layout=AttentionMap(), rescale="plane"), (2, 2, 24, 24)),
    Case("shared attention", partial(_SHARED, layout=AttentionMap()), (2, 2, 24, 24)),
    Case("a grid", partial(_PROB, layout=TokenGrid(4, prefix=1)), (2, 17, 64)),
]

_CAUSAL = [
    Case("causal heads", partial(_PROB, layout=Tokens(2)), (5, 45, 128), padded=True),
    Case("causal tokens", partial(_PROB, (5, 19), layout=Tokens()), (2, 21, 768)),
    Case(
        "causal attention",
        partial(_PROB, layout=AttentionMap()),
        (5, 2, 40, 40),
        arrange=triangle,
        padded=True,
    ),
    Case(
        "causal, odd attention",
        partial(_PROB, 1, layout=AttentionMap(), rescale="none", max_saliency=math.inf),
        (1, 3, 13, 37),
    ),
    Case("causal, tall blocks", partial(_PROB, (33, 1), layout=Tokens(3), inplace=True), (2, 50, 39)),
    Case("causal, wide blocks", partial(_PROB, (1, 33), layout=Tokens(2), inplace=True), (2, 9, 150)),
    Case("signals", partial(_PROB, layout="NCL"), (5, 6, 600), padded=True),
    Case("short signals", partial(_PROB, 2, layout="NCL"), (2, 16, 3)),
    Case("long signals", partial(_PROB, 70, layout="NCL"), (1, 5, 17001)),
]

# Other tiles and paths of the causal kernels, and padded NCL. One element size stands for all.
_RARE_SEQUENCES = [
    Case(
        "causal rows of several warps", partial(_PROB, (7, 4), layout=Tokens()), (2, 19, 3072), torch.float16
    ),
    Case("causal, very long rows", partial(_PROB, (2, 4), layout=Tokens()), (2, 5, 16500), padded=True),
    Case("causal, the longest rows", partial(_PROB, layout=Tokens()), (1, 6, 16384)),
    Case("causal, one token", partial(_PROB, layout=Tokens(3)), (7, 1, 240)),
    Case(
        "causal attention, wide blocks",
        partial(_PROB, (3, 35), layout=AttentionMap()),
        (4, 1, 72, 72),
        arrange=triangle,
        padded=True,
    ),
    Case("causal, unaligned", partial(_PROB, layout=Tokens(2)), (2, 24, 48), arrange=unaligned),
    Case("long, padded signals", partial(_PROB, 600, layout="NCL"), (2, 4, 33000), padded=True),
    Case("padded signals in the paper's form", partial(_PAPER, layout="NCL"), (5, 6, 75), padded=True),
]

# The kernels only draw the mask, as in a compiled transformer.
_MASKS_ALONE = [
    Case("the mask of causal heads", partial(_PROB, layout=Tokens(2)), (5, 45, 128)),
    Case("the mask of wide blocks", partial(_PROB, (1, 33), layout=Tokens(2)), (2, 9, 150), torch.float32),
    Case("the mask of Dropout", partial(Dropout, 0.3), (2, 24, 136)),
    Case("the mask of uniform heads", partial(_UNIFORM, layout=Tokens(2)), (2, 24, 128)),
    Case("the mask of the paper's form", partial(_PAPER, layout=Tokens(2)), (2, 24, 128)),
]

# In float64, which few train in, the other cases take all the branches that these do.
_NOT_IN_FLOAT64 = {
    "a small map",
    "a last, short strip",
    "changing sizes, odd",
    "a large map, in place",
    "heads",
    "shared by heads",
    "odd attention",
    "shared attention",
    "causal heads",
    "causal attention",
    "short signals",
}


def cases() -> Iterator[Case]:
    orders = (channels_last, contiguous)
    for case, arrange in product(_RESNET, orders):
        yield case._replace(arrange=arrange)
    for dtype in _ELEMENT_SIZES:
        maps = [case._replace(arrange=arrange) for case, arrange in product(_MAPS, orders)]
        for case in maps + _SEQUENCES + _CAUSAL:
            if dtype != torch.float64 or case.name not in _NOT_IN_FLOAT64:
                yield case._replace(dtype=dtype)
    for case, arrange in product(_RARE_MAPS, orders):
        yield case._replace(arrange=arrange)
    yield Case("a narrowed strip", _PROB, (1, 16, 46, 60), torch.float32, channels_last, "add_relu")
    yield from _RARE_SEQUENCES
    for case in _MASKS_ALONE:
        yield case._replace(fused="mask")
    for case in _AFTER_BATCH_NORM:
        yield case._replace(arrange=channels_last, fused="affine_add_relu")
    yield Case("after a BatchNorm", _PROB, (2, 64, 4, 4), fused="affine_add_relu")
    for layer, dtype in ((_PROB, torch.bfloat16), (_PROB, torch.float32), (_UNIFORM, torch.bfloat16)):
        name = f"a BatchNorm and {layer.func.__name__} on a branch"
        yield Case(name, layer, (2, 40, 14, 14), dtype, channels_last, "affine_branch")
    yield Case("a BatchNorm on a branch", _PROB, (2, 64, 4, 4), fused="affine_branch")
    for dtype in _ELEMENT_SIZES:
        for arrange in (unaligned_channels_last, unaligned):
            yield Case("an unaligned input", _PROB, (2, 8, 4, 4), dtype, arrange)
        for case in _far_cases():
            yield case._replace(dtype=dtype)
    # Its rows touch every huge page of its gigabytes, so it is not made larger still.
    yield Case(_FAR_NAME, _PROB, (1, 2, 64, 66), arrange=far_channels_last)
    yield Case(_FAR_NAME, partial(_PROB, layout=Tokens(2)), (1, 45, 128), arrange=far_tokens, padded=True)


def _far_cases() -> Iterator[Case]:
    yield Case(_FAR_NAME, _PROB, (1, 2, 2, 8), arrange=far_channels_last)
    yield Case(_FAR_NAME, _PROB, (1, 2, 2, 8), arrange=far)
    yield Case(_FAR_NAME, _PROB, (1, 2, 64, 66), arrange=far)
    yield Case(_FAR_NAME, partial(_PAPER, layout=Tokens(2)), (1, 24, 128), arrange=far_tokens, padded=True)


def unaligned_channels_last(x: Tensor) -> Tensor:
    return unaligned(channels_last(x))


def far(x: Tensor) -> Tensor:
    return _spread(x, contiguous, run=math.prod(x.shape[2:]), steps=1)


def far_channels_last(x: Tensor) -> Tensor:
    return _spread(x, channels_last, run=x.shape[1], steps=math.prod(x.shape[2:]))


def far_tokens(x: Tensor) -> Tensor:
    return _spread(x, contiguous, run=x.shape[2], steps=x.shape[1])


def _spread(x: Tensor, arrange: Arrange, run: int, steps: int) -> Tensor:
    """One sample, with gaps between its runs of adjacent elements, so that `steps` of them reach `_FAR`."""
    factor = math.ceil(_FAR / (run * steps))
    strides = [stride * factor if stride >= run else stride for stride in arrange(x).stride()]
    return x.new_empty_strided(x.shape, strides).copy_(x)

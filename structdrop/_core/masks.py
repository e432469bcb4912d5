"""The format of masks and scales, which is the same on every backend.

Bit `i % 32` of `mask[n, c, i // 32]` is set where element `i` of that plane is dropped. Words lie in the
order of the input: plane by plane, or interleaved. A mask or scale that planes share has axes of length 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._layouts import Layout
from .frames import is_interleaved
from .spec import Spec, wide_dtype

WORD = 32  # elements in one word of a mask


class Planes(NamedTuple):
    """How many planes, masks or scales there are along N and along C."""

    samples: int
    channels: int


class Saved(NamedTuple):
    """What backward needs of a block layer."""

    mask: Tensor
    scale: Tensor
    padding: Tensor | None  # `(N, 1, words)`, packed as a mask is, and set where an element is padding


class Storage(NamedTuple):
    """The shapes of what is saved."""

    planes: Planes
    masks: Planes
    scales: Planes
    words: int  # of each mask
    interleaved: bool
    padded: bool

    def new_mask(self, like: Tensor, masks: Planes) -> Tensor:
        channels, words = masks.channels, self.words
        strides = (channels * words, 1, channels) if self.interleaved else (channels * words, words, 1)
        return like.new_empty_strided((masks.samples, channels, words), strides, dtype=torch.int32)

    def allocate(self, like: Tensor) -> Saved:
        scale = like.new_empty(self.scales, dtype=wide_dtype(like.dtype))
        padding = (
            like.new_empty(self.masks.samples, 1, self.words, dtype=torch.int32) if self.padded else None
        )
        return Saved(self.new_mask(like, self.masks), scale, padding)

    def allocate_gate(self, like: Tensor) -> Saved:
        """With a ReLU, what is saved has bits for every plane, even where the layer's mask is shared."""
        scale = like.new_empty(self.scales, dtype=wide_dtype(like.dtype))
        return Saved(self.new_mask(like, self.planes), scale, None)


def storage_for(y: Tensor, layout: Layout, spec: Spec, padded: bool) -> Storage:
    """For the output `y`. Padded samples that share a mask each have their own, made from the same draws."""
    planes = layout._planes(y)
    samples, channels, *map = planes.shape
    masks = Planes(
        samples=1 if spec.share == "batch" and not padded else samples,
        channels=channels if spec.share == "none" else 1,
    )
    scales = masks if spec.rescale == "plane" else Planes(1, 1)
    words = (math.prod(map) + WORD - 1) // WORD
    return Storage(Planes(samples, channels), masks, scales, words, is_interleaved(planes, layout), padded)


def pack(flags: Tensor) -> Tensor:
    """Words, from a flag for each element along the last axis."""
    words = pad(flags, (0, -flags.shape[-1] % WORD)).unflatten(-1, (-1, WORD))
    return (words << torch.arange(WORD, device=flags.device)).sum(-1).to(torch.int32)


def unpack(mask: Tensor, size: int) -> Tensor:
    bits = mask[..., None] >> torch.arange(WORD, dtype=torch.int32, device=mask.device) & 1
    return bits.flatten(-2)[..., :size].bool()

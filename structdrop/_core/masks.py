"""The format of masks and scales, which is the same on every backend.

Bit `i % 32` of `mask[n, c, i // 32]` is set where element `i` of that plane is dropped. Words lie in the
order of the input: plane by plane, or interleaved. A mask or scale that planes share has axes of length 1.

In the per-token form, each row is such a plane, with words and a scale of its own. A sample's rows are in
the order in which they lie in a contiguous input.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .frames import is_interleaved
from .layouts import SIGNALS, Layout
from .spec import Spec, wide_dtype

WORD = 32  # elements in one word of a mask


class Planes(NamedTuple):
    """How many masks, or scales, there are along N and along C."""

    samples: int
    channels: int


class Saved(NamedTuple):
    """What backward needs of a block layer."""

    mask: Tensor
    scale: Tensor
    padding: Tensor | None  # `(N, 1, words)`, packed as a mask is, and set where an element is padding


class Gated(NamedTuple):
    """What backward needs of `relu(layer(x) + residual)`."""

    mask: Tensor
    scale: Tensor
    gate: Tensor  # a mask for each plane, which is set where the ReLU gave zero

    def of_layer(self) -> Saved:
        return Saved(self.mask, self.scale, None)

    def of_relu(self) -> Saved:
        return Saved(self.gate, self.scale.new_ones(1, 1), None)


class Storage(NamedTuple):
    """How a `Saved` is allocated."""

    masks: Planes
    mask_shape: tuple[int, int, int]
    mask_strides: tuple[int, int, int]
    scales: Planes
    scale_dtype: torch.dtype
    padded: bool

    def allocate(self, like: Tensor) -> Saved:
        _, shape, strides, scales, scale_dtype, padded = self
        device = like.device
        # Both by one function, whose code the host then has in its cache.
        mask = torch.empty_strided(shape, strides, dtype=torch.int32, device=device)
        scale = torch.empty_strided(scales, (scales.channels, 1), dtype=scale_dtype, device=device)
        if not padded:
            return Saved(mask, scale, None)
        samples, _, words = shape
        return Saved(mask, scale, mask.new_empty(samples, 1, words))


def storage_for(y: Tensor, layout: Layout, spec: Spec, padded: bool, gated: bool = False) -> Storage:
    """For the output `y`.

    Padded samples that share a mask each have their own, made from the same draws. If `gated`, the mask that
    is allocated is a ReLU's gate, which has bits for every plane even where the layer's masks are shared.
    """
    if spec.causal:
        spec = spec._replace(rescale="none" if layout is SIGNALS else "plane")  # one scale, or one a row
        layout = layout._for_causal_masks()
        padded = padded and layout._is_sequence  # a padded row needs no bits: its scale is 1
    planes = layout._planes(y)
    samples, channels, *map = planes.shape
    masks = Planes(
        samples=1 if spec.share == "batch" and not padded else samples,
        channels=channels if spec.share == "none" else 1,
    )
    if not gated:
        samples, channels = masks
    words = (math.prod(map) + WORD - 1) // WORD
    strides = (
        (channels * words, 1, channels) if is_interleaved(planes, layout) else (channels * words, words, 1)
    )
    scales = masks if spec.rescale == "plane" else Planes(1, 1)
    return Storage(masks, (samples, channels, words), strides, scales, wide_dtype(y.dtype), padded)


def pack(flags: Tensor) -> Tensor:
    """Words, from a flag for each element along the last axis."""
    words = pad(flags, (0, -flags.shape[-1] % WORD)).unflatten(-1, (-1, WORD))
    return (words << torch.arange(WORD, device=flags.device)).sum(-1).to(torch.int32)


def unpack(mask: Tensor, size: int) -> Tensor:
    bits = mask[..., None] >> torch.arange(WORD, dtype=torch.int32, device=mask.device) & 1
    return bits.flatten(-2)[..., :size].bool()


def count_bits(mask: Tensor) -> Tensor:
    """How many are set along the last axis. Each byte adds pairs of bits, and then pairs of those sums."""
    counts = mask.reshape(-1).view(torch.uint8).view(*mask.shape[:-1], -1)
    counts = counts - (counts >> 1 & 0x55)
    counts = (counts & 0x33) + (counts >> 2 & 0x33)
    return (counts + (counts >> 4) & 0x0F).sum(-1)

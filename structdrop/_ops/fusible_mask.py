"""`apply_mask` in torch's own operations, for a compiled backward pass.

Inductor cannot see into an operator, so it must write the operator's input to memory first. These steps it
fuses with whatever makes the gradient, such as the sum of a residual block's two branches. Run one at a time,
they are far slower than the operator.
"""

import math

import torch
from torch import Tensor

from .._core.masks import WORD, Saved
from .._layouts import Layout
from .._torch import is_fake, is_transforming

# The types of device on which this is used. On a CPU, Inductor's code for it is slower than our kernel.
DEVICES = ("cuda",)


def is_worthwhile(dy: Tensor) -> bool:
    """Whether a compiler is tracing this gradient, for a device on which fusing pays."""
    # On torch 2.11, `is_compiling` is false while backward is traced.
    return dy.device.type in DEVICES and is_fake(dy) and not is_transforming()


def apply_mask(x: Tensor, saved: Saved, layout: Layout) -> Tensor:
    """Returns the values that the operator gives, with the same strides."""
    mask, scale, padding = saved
    planes = layout._planes(x)
    map = planes.shape[2:]

    scaled = planes * scale.view(*scale.shape, *[1] * len(map))
    masked = torch.where(_flags(mask, map), 0, scaled).to(x.dtype)
    if padding is not None:
        masked = torch.where(_flags(padding, map), planes, masked)

    y = x.clone()  # so that a prefix of tokens passes through
    layout._planes(y).copy_(masked)
    # This view changes nothing, but makes Inductor store the result. Otherwise each kernel that reads it
    # applies the mask again, and may grow so long that Inductor splits it and stores float32 in between.
    return y.as_strided(y.shape, y.stride())


def _flags(words: Tensor, map: torch.Size) -> Tensor:
    """Returns each element's bit, as `(N, C, *map)`.

    Each element looks up its word. `masks.unpack` cuts whole words to size, which is slow to trace with
    dynamic shapes.
    """
    place = torch.arange(math.prod(map), device=words.device).view(map)
    bit = 1 << (place % WORD).to(words.dtype)
    return words[:, :, place // WORD] & bit != 0

"""`apply_mask` in torch's own operations, for a compiled backward pass and for `fusible_drop`.

Inductor cannot see into an operator, so it must write the operator's input to memory first. These steps it
fuses with whatever makes the gradient, such as the sum of a residual block's two branches. Run one at a time,
they are far slower than the operator.
"""

import math

import torch
from torch import Tensor

from .._core.frames import is_interleaved
from .._core.layouts import Layout
from .._core.masks import WORD, Saved
from .._core.torch_internals import is_fake, is_transforming, stored, stored_as_it_lies

# The types of device on which this may be used.
DEVICES = ("cpu", "cuda")

_HALF_WORD = WORD // 2


def is_worthwhile(dy: Tensor, ends_a_block: bool) -> bool:
    """Whether a compiler is tracing this gradient, and fusing it pays."""
    # On torch 2.11, `is_compiling` is false while backward is traced.
    if dy.device.type not in DEVICES or not is_fake(dy) or is_transforming():
        return False
    if not _is_for_cpu(dy):
        return True
    # On a CPU, Inductor's loop is slower than our kernel, and much slower if a map's size is dynamic. It wins
    # at the end of a residual block, where there are two gradients to sum. But it must be written for the
    # memory format, which for an NCHW map is not yet known: Inductor may choose channels_last.
    is_static = all(isinstance(side, int) for side in dy.shape[1:])
    return ends_a_block and is_static and not (dy.dim() == 4 and dy.is_contiguous())


def is_fast_on(x: Tensor) -> bool:
    """Whether Inductor's kernel for these steps is bound by memory alone, as on a GPU."""
    return x.device.type in DEVICES and not _is_for_cpu(x)


def _is_for_cpu(x: Tensor) -> bool:
    return x.is_cpu


def apply_mask(x: Tensor, saved: Saved, layout: Layout) -> Tensor:
    """Returns the values that the operator gives, with the same strides."""
    x = layout._viewable(x)
    if x.dim() == 4 and not layout._is_sequence and not _is_for_cpu(x):
        # Inductor may run an NCHW map in channels_last. Interleaved words are quick to read in either format.
        saved = saved._replace(mask=_interleaved(saved.mask))
    y = x.clone()  # so that a prefix of tokens passes through
    layout._planes(y).copy_(masked_planes(x, saved, layout))
    # Otherwise each kernel that reads the result applies the mask again, and may grow so long that Inductor
    # splits it and stores float32 in between.
    return stored(y)


def masked_planes(x: Tensor, saved: Saved, layout: Layout, in_forward: bool = False) -> Tensor:
    """Returns those values as `(N, C, *map)`."""
    mask, scale, padding = saved
    planes = layout._planes(x)
    map = planes.shape[2:]
    scaled = planes * scale.view(*scale.shape, *[1] * len(map))
    flags = _flags_from_floats if _is_for_cpu(x) and is_interleaved(planes, layout) else _flags
    flags = _flags_in_forward if in_forward else flags
    masked = torch.where(flags(mask, map), 0, scaled).to(x.dtype)
    return masked if padding is None else torch.where(_flags(padding, map), planes, masked)


def _interleaved(words: Tensor) -> Tensor:
    return words if words.mT.is_contiguous() else stored_as_it_lies(words.mT.contiguous()).mT


def _flags(words: Tensor, map: torch.Size) -> Tensor:
    """Returns each element's bit, as `(N, C, *map)`.

    Each element looks up its word. `masks.unpack` cuts whole words to size, which is slow to trace with
    dynamic shapes.
    """
    place = torch.arange(math.prod(map), device=words.device).view(map)
    bit = 1 << (place % WORD).to(words.dtype)
    return words[:, :, place // WORD] & bit != 0


def _flags_in_forward(words: Tensor, map: torch.Size) -> Tensor:
    """`_flags` by other steps. The compiler would merge equal ones, and save their result for backward."""
    place = torch.arange(math.prod(map), device=words.device).view(map)
    return words[:, :, place.div(WORD, rounding_mode="trunc")] >> place.fmod(WORD).to(words.dtype) & 1 != 0


def _flags_from_floats(words: Tensor, map: torch.Size) -> Tensor:
    """`_flags`, for a CPU's vectors of adjacent channels, which Inductor loads slowly if they are integers.

    A float32 holds half a word exactly, and every step here is exact too.
    """
    shifts = torch.arange(0, WORD, _HALF_WORD, dtype=words.dtype, device=words.device)
    halves = words.mT[:, :, None] >> shifts[:, None] & 2**_HALF_WORD - 1
    halves = stored_as_it_lies(halves.float().flatten(1, 2)).mT
    place = torch.arange(math.prod(map), device=words.device).view(map)
    # This brings the element's bit to the first place after the point.
    shifted = halves[:, :, place // _HALF_WORD] * (2 << (place % _HALF_WORD).int()).float().reciprocal()
    return shifted - shifted.floor() >= 0.5

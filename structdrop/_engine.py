"""Runs a backend's block kernels on tensors of any strides, and allocates what they write.

NCHW, channels_last, tokens, and their slices along N or C have a frame as they are. Anything else is
copied once, into the output if it can be, and worked on there.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backends.interface import Backend, Kept, Padding
from ._frames import Frame, frame_for, is_interleaved
from ._layouts import SEQUENCES, Layout, as_planes
from ._plan import Plan, mask_shape, plan_for, scale_shape, seed_rate
from ._spec import Rate, Spec, wide_dtype


class _Storage(NamedTuple):
    mask: tuple[int, int, int]
    mask_strides: tuple[int, int, int]
    scale: tuple[int, int]
    padded: bool

    def allocate(self, y: Tensor) -> Kept:
        return (
            y.new_empty_strided(self.mask, self.mask_strides, dtype=torch.int32),
            y.new_empty(self.scale, dtype=wide_dtype(y)),
            y.new_empty(self.mask[0], 1, self.mask[2], dtype=torch.int32) if self.padded else None,
        )


def storage_for(y: Tensor, layout: Layout, spec: Spec, padded: bool) -> _Storage:
    """The shapes of what backward will need of the output `y`."""
    planes = as_planes(y, layout)
    _, channels, words = shape = mask_shape(spec, planes.shape, padded)
    strides = (1, channels) if is_interleaved(planes, layout) else (words, 1)
    return _Storage(shape, (channels * words, *strides), scale_shape(spec, shape), padded)


@lru_cache(maxsize=4096)
def _prepare(
    layout: Layout, spec: Spec, padded: bool, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[_Storage, Plan | None]:
    """An empty output has no plan."""
    y = torch.empty_strided(shape, strides, device="meta")
    plan = (
        plan_for(spec, tuple(as_planes(y, layout).shape[2:]), layout.name in SEQUENCES) if y.numel() else None
    )
    return storage_for(y, layout, spec, padded), plan


def drop(
    kernels: Backend, x: Tensor, y: Tensor, attention_mask: Tensor | None, key: Tensor, p: Rate,
    layout: Layout, spec: Spec,
) -> Kept:  # fmt: skip
    """Write the layer's output to `y`, which may be `x`."""
    storage, plan = _prepare(layout, spec, attention_mask is not None, y.shape, y.stride())
    mask, scale, bits = kept = storage.allocate(y)
    if plan is None:
        return mask.zero_(), scale.fill_(1), bits
    if attention_mask is None or bits is None:
        rate, padding = seed_rate(p, plan), None
    else:
        rate, padding = _find_padding(kernels, attention_mask, bits, p, layout, plan)
    _run(kernels.drop, x, y, layout, mask, scale, padding, key, rate, plan)
    return kept


def apply_mask(
    kernels: Backend, x: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None, layout: Layout
) -> Tensor:
    y = torch.empty_like(x)
    if x.numel() > 0:
        # A forward-mode tangent need not have the dtype that the scale was made for.
        scale = scale if scale.dtype == (wide := wide_dtype(x)) else scale.to(wide)
        padding = None if padding is None else padding.contiguous()
        _run(kernels.apply_mask, x, y, layout, mask, scale.contiguous(), padding)
    return y


def _find_padding(
    kernels: Backend, attention_mask: Tensor, bits: Tensor, p: Rate, layout: Layout, plan: Plan
) -> tuple[Tensor, Padding]:
    rates = bits.new_empty(len(bits), dtype=torch.float64)
    padding = Padding(bits, bits.new_empty(len(bits), dtype=torch.int64))
    real = attention_mask.bool().contiguous()
    kernels.find_padding(real, layout.name == "attention", padding, rates, p, plan)
    return rates, padding


def _run(kernel: Callable[..., None], x: Tensor, y: Tensor, layout: Layout, mask: Tensor, *rest: Any) -> None:
    """A mask that is to be written is in the order of `y` already. One that is read may not be."""
    if layout.name == "grid" and (prefix := layout.numbers[0]):
        if y is not x:
            y[:, :prefix] = x[:, :prefix]
        x, y = x[:, prefix:], y[:, prefix:]
    frame: Frame | None = frame_for(layout, x.shape, x.stride(), y.stride())
    if frame is None and (frame := frame_for(layout, y.shape, y.stride(), y.stride())):
        x = y.copy_(x)
    if frame:
        kernel(frame, x, y, _dense(mask, frame.interleaved), *rest)
        return
    interleaved = is_interleaved(as_planes(y, layout), layout)
    if layout.name not in SEQUENCES:
        x, y, layout = as_planes(x, layout), as_planes(y, layout), Layout("planes")
    work = _dense(x.clone(), interleaved)
    _run(kernel, work, work, layout, mask, *rest)
    y.copy_(work)


def _dense(tensor: Tensor, interleaved: bool) -> Tensor:
    if not interleaved:
        return tensor.contiguous()
    if tensor.dim() == 3 and tensor.stride() == (tensor.shape[1] * tensor.shape[2], 1, tensor.shape[1]):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

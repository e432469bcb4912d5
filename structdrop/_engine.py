"""Runs a backend's block kernels on tensors of any strides, and allocates what they write.

NCHW, channels_last, tokens, and their slices along N or C have a frame as they are. Anything else is
copied once, into the output if it can be, and worked on there.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ._backends import load_backend
from ._backends.interface import Backend, Kept, Padding
from ._frames import Frame, frame_for, is_interleaved
from ._layouts import SEQUENCES, Layout, as_planes
from ._plan import Plan, mask_shape, plan_for, scale_shape, seed_rate
from ._spec import Rate, Spec, wide_dtype


def allocate(y: Tensor, layout: Layout, spec: Spec, padded: bool) -> Kept:
    """What backward will need of the output `y`, still empty."""
    planes = as_planes(y, layout)
    _, channels, words = shape = mask_shape(spec, planes.shape, padded)
    strides = (1, channels) if is_interleaved(planes, layout) else (words, 1)
    return (
        y.new_empty_strided(shape, (channels * words, *strides), dtype=torch.int32),
        y.new_empty(scale_shape(spec, shape), dtype=wide_dtype(y)),
        y.new_empty(planes.shape[0], 1, words, dtype=torch.int32) if padded else None,
    )


def drop(
    x: Tensor, y: Tensor, attention_mask: Tensor | None, key: Tensor, p: Rate,
    backend: str | None, layout: Layout, spec: Spec,
) -> Kept:  # fmt: skip
    """Write the layer's output to `y`, which may be `x`."""
    mask, scale, bits = kept = allocate(y, layout, spec, attention_mask is not None)
    if x.numel() == 0:
        return mask.zero_(), scale.fill_(1), bits
    kernels = load_backend(x, backend)
    plan = plan_for(spec, tuple(as_planes(x, layout).shape[2:]), layout.name in SEQUENCES)
    if attention_mask is None or bits is None:
        rate, padding = seed_rate(p, plan), None
    else:
        rate, padding = _find_padding(kernels, attention_mask, bits, p, layout, plan)
    _run(lambda frame, x, y: kernels.drop(frame, x, y, mask, scale, padding, key, rate, plan), x, y, layout)
    return kept


def apply_mask(
    x: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None, backend: str | None, layout: Layout
) -> Tensor:
    y = torch.empty_like(x)
    if x.numel() > 0:
        kernels = load_backend(x, backend)
        mask = _dense(mask, is_interleaved(as_planes(y, layout), layout))
        # A forward-mode tangent need not have the dtype that the scale was made for.
        scale = scale.to(wide_dtype(x)).contiguous()
        padding = None if padding is None else padding.contiguous()
        _run(lambda frame, x, y: kernels.apply_mask(frame, x, y, mask, scale, padding), x, y, layout)
    return y


def _find_padding(
    kernels: Backend, attention_mask: Tensor, bits: Tensor, p: Rate, layout: Layout, plan: Plan
) -> tuple[Tensor, Padding]:
    rates = bits.new_empty(len(bits), dtype=torch.float64)
    padding = Padding(bits, bits.new_empty(len(bits), dtype=torch.int64))
    kernels.find_padding(
        attention_mask.bool().contiguous(), layout.name == "attention", padding, rates, p, plan
    )
    return rates, padding


def _run(kernel: Callable[[Frame, Tensor, Tensor], None], x: Tensor, y: Tensor, layout: Layout) -> None:
    if layout.name == "grid" and (prefix := layout.numbers[0]):
        if y is not x:
            y[:, :prefix] = x[:, :prefix]
        x, y = x[:, prefix:], y[:, prefix:]
    if frame := frame_for(layout, x.shape, x.stride(), y.stride()):
        kernel(frame, x, y)
    elif frame := frame_for(layout, y.shape, y.stride(), y.stride()):
        kernel(frame, y.copy_(x), y)
    else:
        interleaved = is_interleaved(as_planes(y, layout), layout)
        if layout.name not in SEQUENCES:
            x, y, layout = as_planes(x, layout), as_planes(y, layout), Layout("planes")
        work = _dense(x.clone(), interleaved)
        _run(kernel, work, work, layout)
        y.copy_(work)


def _dense(tensor: Tensor, interleaved: bool) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if interleaved else tensor.contiguous()

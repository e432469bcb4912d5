"""Runs a backend on tensors of any strides, and allocates what it writes.

Kernels take `(N, C, size)` views in one of two orders: planar, where a plane's elements are adjacent,
and interleaved, where channels are. NCHW, channels_last and their slices along N or C are such views.
Anything else is copied once, into the output, and worked on there.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from ._backends import load_backend
from ._layouts import as_planes, is_interleaved
from ._plan import mask_shape, plan_for, scale_shape, seed_rate
from ._spec import Rate, Spec, wide_dtype


def allocate(y: Tensor, layout: str, spec: Spec) -> tuple[Tensor, Tensor]:
    """An empty mask and scale for the output `y`."""
    planes = as_planes(y, layout)
    _, channels, words = shape = mask_shape(spec, planes.shape)
    strides = (channels * words, 1, channels) if is_interleaved(planes) else (channels * words, words, 1)
    mask = y.new_empty_strided(shape, strides, dtype=torch.int32)
    return mask, y.new_empty(scale_shape(spec, planes.shape), dtype=wide_dtype(y))


def drop(
    x: Tensor, y: Tensor, key: Tensor, p: Rate, backend: str | None, layout: str, spec: Spec
) -> tuple[Tensor, Tensor]:
    """Write the layer's output to `y`, which may be `x`, and return the mask and scale."""
    mask, scale = allocate(y, layout, spec)
    if x.numel() == 0:
        return mask.zero_(), scale.fill_(1)
    kernels = load_backend(x, backend)
    x, y = as_planes(x, layout), as_planes(y, layout)
    plan = plan_for(spec, tuple(x.shape[2:]))
    rate = seed_rate(p, plan.cover)
    _run(lambda x, y: kernels.drop(x, y, mask, scale, key, rate, plan), x, y)
    return mask, scale


def apply_mask(x: Tensor, mask: Tensor, scale: Tensor, backend: str | None, layout: str) -> Tensor:
    y = torch.empty_like(x)
    if x.numel() > 0:
        kernels = load_backend(x, backend)
        planes = as_planes(y, layout)
        # A forward-mode tangent need not have the dtype that the scale was made for.
        mask, scale = _in_order_of(planes, mask), scale.to(wide_dtype(x)).contiguous()
        _run(lambda x, y: kernels.apply_mask(x, y, mask, scale), as_planes(x, layout), planes)
    return y


def _run(kernel: Callable[[Tensor, Tensor], None], x: Tensor, y: Tensor) -> None:
    interleaved = is_interleaved(y)
    source, target = _flatten(x, interleaved), _flatten(y, interleaved)
    if target is None:
        work = _in_order_of(y, x.clone()).flatten(2)
        kernel(work, work)
        y.copy_(work.view(y.shape))
    elif source is None:
        y.copy_(x)
        kernel(target, target)
    else:
        kernel(source, target)


def _in_order_of(planes: Tensor, tensor: Tensor) -> Tensor:
    if is_interleaved(planes):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()


def _flatten(planes: Tensor, interleaved: bool) -> Tensor | None:
    view = _flat_view(planes.shape, planes.stride(), interleaved)
    return None if view is None else planes.as_strided(*view)


@lru_cache(maxsize=4096)
def _flat_view(
    shape: tuple[int, ...], strides: tuple[int, ...], interleaved: bool
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Shape and strides of a view in the given order, if there is one."""
    samples, channels = shape[:2]
    size, step = 1, 0 if interleaved else 1
    for length, stride in zip(shape[:1:-1], strides[:1:-1], strict=True):
        if length > 1:
            if size == 1:
                step = stride
            elif stride != size * step:
                return None
            size *= length
    if interleaved != (channels > 1 and strides[1] == 1) or not (interleaved or step == 1):
        return None
    # An axis of length 1 may have any stride. These keep the alignment, and let N merge with C.
    sample_stride = strides[0] if samples > 1 else 0
    return (samples, channels, size), (sample_stride, strides[1] if channels > 1 else sample_stride, step)

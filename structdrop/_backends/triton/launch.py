"""The backend's two entry points: which kernels run, in what order, on what."""

import math
import struct
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from ..._layouts import is_interleaved
from ..._plan import Plan
from ..._spec import Rate, wide_dtype
from . import tiled, tiling
from .fused import fused_kernel

_SCALE_LANES = 256

# Given no limit, NVIDIA's assembler aims at a round number of registers and will spill to reach it.
_OPTIONS = {"enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 255})


def drop(x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan) -> None:
    spec, size = plan.spec, x.shape[2]
    own_masks = spec.share == "none"
    counted = spec.rescale in ("plane", "batch")
    counts = None
    with torch.cuda.device_of(x):
        if own_masks and not (plan.passes or counted or spec.salient):
            _draw_seeds(x, y, mask, scale, key, rate, plan)
            return
        source = x if spec.salient else None
        if size > tiling.LARGEST_FUSED:
            counts = torch.zeros_like(scale, dtype=torch.int64) if counted else None
            _tiled_mask(source, mask, counts, key, rate, plan)
            if not counted:
                scale.fill_(1)
        elif own_masks and spec.rescale != "batch":
            _fused(x, y, mask, scale, None, key, rate, plan)
            return
        else:
            counts = torch.zeros_like(scale, dtype=torch.int64) if spec.rescale == "batch" else None
            _fused(source, None, mask, scale, counts, key, rate, plan)
        if counts is not None:
            count = mask.shape[0] * mask.shape[1] * size // scale.numel()
            grid = (cdiv(scale.numel(), _SCALE_LANES),)
            tiled.scale_kernel[grid](counts, scale, count, scale.numel(), _SCALE_LANES, **_OPTIONS)
    apply_mask(x, y, mask, scale)


def apply_mask(x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
    mask_for, scale_for = _one_for(mask, x), _one_for(scale, x)
    launch = tiling.tiled(_planes(mask, x.shape[2], x, y, merge="sample" not in (mask_for, scale_for)))
    with torch.cuda.device_of(x):
        _run(tiled.apply_kernel, launch, (x, y), (mask, scale), (mask_for, scale_for))


def _fused(
    x: Tensor | None, y: Tensor | None, mask: Tensor, scale: Tensor, total: Tensor | None,
    key: Tensor, rate: Rate, plan: Plan,
) -> None:  # fmt: skip
    spec, size = plan.spec, math.prod(plan.map)
    launch = tiling.fused(_planes(mask, size, x, y))
    geometry = (plan.map[-1], math.prod(plan.map[-2:]))
    method = (spec.salient, spec.rate == "fraction", spec.rescale, tiling.records(plan.passes, size))
    _run(fused_kernel, launch, (x, y), (mask, scale, total, *_randomness(key, rate)), geometry + method)


def _draw_seeds(
    x: Tensor | None,
    y: Tensor | None,
    mask: Tensor,
    scale: Tensor | None,
    key: Tensor,
    rate: Rate,
    plan: Plan,
) -> None:
    planes = _planes(mask, math.prod(plan.map), x, y)
    launch = tiling.tiled(planes)
    means = None
    if x is not None and plan.spec.salient:
        strip = launch.strip
        shape = (planes.samples, cdiv(planes.channels, strip), -1, strip)
        shares = x.new_empty(launch.programs * strip, dtype=wide_dtype(x))
        _run(tiled.mean_kernel, launch, (x,), (shares,), ())
        means = shares.view(shape).sum(2)
    method = (plan.spec.rate == "fraction", plan.spec.rescale)
    _run(tiled.seed_kernel, launch, (x, y), (means, mask, scale, *_randomness(key, rate)), method)


def _tiled_mask(
    x: Tensor | None, mask: Tensor, counts: Tensor | None, key: Tensor, rate: Rate, plan: Plan
) -> None:
    size = math.prod(plan.map)
    launch = tiling.tiled(_planes(mask, size, None, None), groups_a_thread=16)
    passes = [(each.stride, each.period, tiling.records((each,), size)) for each in plan.passes]
    passes = passes or [(1, size, tiling.records((), size))]
    # Passes go back and forth between two masks, and the last ends in the real one.
    spare = torch.empty_like(mask)
    source, target = (spare, mask) if len(passes) % 2 else (mask, spare)
    _draw_seeds(x, None, source, None, key, rate, plan)
    for left, (stride, period, record) in zip(range(len(passes) - 1, -1, -1), passes, strict=True):
        tensors = (source, target, None if left else counts)
        _run(tiled.dilate_kernel, launch, (), tensors, (stride, period, plan.spec.rescale, record))
        source, target = target, source


def _randomness(key: Tensor, rate: Rate) -> tuple[Tensor, int, Tensor]:
    """The key, and the arguments of `steps.read_rate`. By value, the key fills the pointer's place."""
    if isinstance(rate, Tensor):
        return key, -1, rate.view(torch.int64)
    return key, struct.unpack("q", struct.pack("d", abs(rate)))[0], key


def _one_for(shared: Tensor, x: Tensor) -> str:
    if shared.shape[:2] == x.shape[:2]:
        return "plane"
    return "sample" if shared.shape[0] > 1 else "batch"


def _planes(mask: Tensor, size: int, x: Tensor | None, y: Tensor | None, merge: bool = True) -> tiling.Planes:
    """Describe the planes of `x` and `y`, or of `mask` where there is no `x`."""
    like = mask if x is None else x
    samples, channels = like.shape[:2]
    interleaved = is_interleaved(like)
    # With no x, nothing but the mask's own words is accessed, and one at a time.
    alignment, extent = 1 if x is None else 16, max(size, mask.numel())
    for view in (x, y):
        if view is not None:
            stride = view.stride(2 if interleaved else 1)
            aligned = 16 if view.data_ptr() % 16 == 0 else 1  # Triton knows of no lesser alignment
            alignment = math.gcd(alignment, aligned, view.stride(0), stride)
            extent = max(extent, stride * size if interleaved else stride)
            merge = merge and view.stride(0) == channels * stride
    if merge and not interleaved:
        # Strips that run on from one sample into the next stay full when there are few channels.
        samples, channels = 1, samples * channels
    return tiling.Planes(
        samples, channels, size, interleaved, like.itemsize, alignment, max(extent, samples * channels)
    )


def _run(
    kernel: Any,
    launch: tiling.Launch,
    views: tuple[Tensor | None, ...],
    tensors: tuple[Any, ...],
    rest: tuple[Any, ...],
) -> None:
    """Every kernel takes: views with their strides, other tensors, the lengths, the rest, the tiling."""
    arguments: list[Any] = []
    for view in views:
        if view is None:
            arguments += [None, 0, 0]
        else:
            stride = view.stride(2 if is_interleaved(view) else 1)
            arguments += [view, view.stride(0) // launch.vector, stride // launch.vector]
    kernel[(launch.programs,)](
        *arguments, *tensors, launch.channels, launch.size, *rest, launch.tiling,
        num_warps=launch.warps, **_OPTIONS,
    )  # fmt: skip

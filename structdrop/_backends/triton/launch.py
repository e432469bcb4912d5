"""The backend's entry points for block layers: which kernels run, in what order, on what."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ..._frames import Frame, Strides
from ..._plan import Plan
from ..._spec import Rate, wide_dtype
from ..interface import Padding
from . import tiled, tiling
from .arguments import OPTIONS, rate_arguments
from .fused import fused_kernel

_SCALE_LANES = 256


class _Job(NamedTuple):
    """A step that does not read `x` or write `y` has None for it. With no `x`, planes are the mask's."""

    frame: Frame
    x: Tensor | None
    y: Tensor | None
    mask: Tensor
    padding: Tensor | None
    counts: Tensor | None


def drop(
    frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Padding | None,
    key: Tensor, rate: Rate, plan: Plan,
) -> None:  # fmt: skip
    spec, job = plan.spec, _Job(frame, x, y, mask, *(padding or (None, None)))
    randomness = (key, *rate_arguments(rate, key))
    own_masks = spec.share == "none"
    counted = spec.rescale in ("plane", "batch")
    dropped = None
    with torch.cuda.device_of(x):
        if own_masks and not (plan.passes or counted or spec.salient):
            _draw_seeds(job, scale, randomness, plan)
            return
        masking = job._replace(x=x if spec.salient else None, y=None)
        if not tiling.fits_one_program(frame):
            dropped = torch.zeros_like(scale, dtype=torch.int64) if counted else None
            _tiled_mask(masking, dropped, randomness, plan)
            if not counted:
                scale.fill_(1)
        elif own_masks and spec.rescale != "batch":
            _fused(job, scale, None, randomness, plan)
            return
        else:
            dropped = torch.zeros_like(scale, dtype=torch.int64) if spec.rescale == "batch" else None
            _fused(masking, scale, dropped, randomness, plan)
        if dropped is not None:
            _scales(job, dropped, scale, spec.rescale == "plane")
    apply_mask(frame, x, y, mask, scale, job.padding)


def apply_mask(
    frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None
) -> None:
    job, shared = _Job(frame, x, y, mask, padding, None), (_one_for(mask, frame), _one_for(scale, frame))
    launch = tiling.tiled(_planes(job, merge="sample" not in shared))
    with torch.cuda.device_of(x):
        _run(tiled.apply_kernel, launch, _views(job, launch), (mask, scale, padding), shared)


def _fused(job: _Job, scale: Tensor, total: Tensor | None, randomness: tuple[Any, ...], plan: Plan) -> None:
    spec, launch = plan.spec, tiling.fused(_planes(job))
    tensors = (job.mask, scale, total, job.padding, job.counts, *randomness)
    geometry = (plan.map[-1], math.prod(plan.map[-2:]))
    method = (spec.salient, *_method(plan), tiling.records(plan.passes, len(plan.map)))
    _run(fused_kernel, launch, _views(job, launch), tensors, geometry + method)


def _draw_seeds(job: _Job, scale: Tensor | None, randomness: tuple[Any, ...], plan: Plan) -> None:
    planes = _planes(job)
    launch = tiling.tiled(planes)
    views, means = _views(job, launch), None
    if job.x is not None and plan.spec.salient:
        strip = launch.strip
        shares = job.x.new_empty(launch.programs * strip, dtype=wide_dtype(job.x))
        _run(tiled.mean_kernel, launch, views[:3], (shares, job.padding, job.counts), ())
        means = shares.view(planes.samples, cdiv(planes.channels, strip), -1, strip).sum(2)
    _run(tiled.seed_kernel, launch, views, (means, job.mask, scale, job.padding, *randomness), _method(plan))


def _tiled_mask(job: _Job, dropped: Tensor | None, randomness: tuple[Any, ...], plan: Plan) -> None:
    axes = len(plan.map)
    launch = tiling.tiled(_planes(job._replace(x=None)), groups_a_thread=16)
    passes = [(each.stride, each.period, tiling.records((each,), axes)) for each in plan.passes]
    passes = passes or [(1, job.frame.size, tiling.records((), axes))]
    # Passes go back and forth between two masks, and the last ends in the real one.
    spare = torch.empty_like(job.mask)
    source, target = (spare, job.mask) if len(passes) % 2 else (job.mask, spare)
    _draw_seeds(job._replace(mask=source), None, randomness, plan)
    for left, (stride, period, record) in zip(range(len(passes) - 1, -1, -1), passes, strict=True):
        tensors = (source, target, None, None) if left else (source, target, dropped, job.padding)
        _run(tiled.dilate_kernel, launch, [], tensors, (stride, period, plan.spec.rescale, record))
        source, target = target, source


def _scales(job: _Job, dropped: Tensor, scale: Tensor, by_plane: bool) -> None:
    """Each scale is for `factor` elements, times its sample's count if there is padding."""
    samples, channels = job.mask.shape[:2]
    if job.counts is None:
        counts, factor = None, job.frame.size * (1 if by_plane else samples * channels)
    else:
        counts, factor = (job.counts, 1) if by_plane else (job.counts.sum(), channels)
    tiled.scale_kernel[(cdiv(scale.numel(), _SCALE_LANES),)](
        dropped, scale, counts, factor, channels, scale.numel(), _SCALE_LANES, **OPTIONS
    )


def _method(plan: Plan) -> tuple[bool, bool, str]:
    return plan.spec.rate == "fraction", plan.spec.share == "batch", plan.spec.rescale


def _one_for(shared: Tensor, frame: Frame) -> str:
    if shared.shape[:2] == frame[:2]:
        return "plane"
    return "sample" if shared.shape[0] > 1 else "batch"


def _stride(frame: Frame, strides: Strides) -> int:
    """Of the channels' and the step, the one that the order leaves open."""
    return strides[2 if frame.interleaved or frame.row else 1]


def _planes(job: _Job, merge: bool = True) -> tiling.Planes:
    frame, like = job.frame, job.mask if job.x is None else job.x
    samples, channels = job.mask.shape[:2] if job.x is None else frame[:2]
    interleaved, row = frame.interleaved and channels > 1, 0 if job.x is None else frame.row
    # With no x, nothing but the mask's own words is accessed, and one at a time.
    alignment, extent = 1 if job.x is None else 16, max(frame.size, job.mask.numel())
    for view, strides in ((job.x, frame.x), (job.y, frame.y)):
        if view is not None:
            stride = _stride(frame, strides)
            aligned = 16 if view.data_ptr() % 16 == 0 else 1  # Triton knows of no lesser alignment
            alignment = math.gcd(alignment, aligned, strides[0], stride)
            extent = max(extent, stride * frame.size // (row or 1) if interleaved or row else stride)
            merge = merge and strides[0] == channels * stride
    if merge and not interleaved and not frame.sequence:
        # Strips that run on from one sample into the next stay full when there are few channels.
        samples, channels = 1, samples * channels
    extent = max(extent, samples * channels)
    return tiling.Planes(
        samples, channels, frame.size, interleaved, row, frame.sequence, like.itemsize, alignment, extent
    )


def _views(job: _Job, launch: tiling.Launch) -> list[Any]:
    arguments: list[Any] = []
    for view, strides in ((job.x, job.frame.x), (job.y, job.frame.y)):
        steps = (strides[0] // launch.vector, _stride(job.frame, strides) // launch.vector)
        arguments += [None, 0, 0] if view is None else [view, *steps]
    return arguments


def _run(
    kernel: Any, launch: tiling.Launch, views: list[Any], tensors: tuple[Any, ...], rest: tuple[Any, ...]
) -> None:
    """Every kernel takes: views with their strides, other tensors, the lengths, the rest, the tiling."""
    kernel[(launch.programs,)](
        *views, *tensors, launch.channels, launch.size, *rest, launch.tiling,
        num_warps=launch.warps, **OPTIONS,
    )  # fmt: skip

"""The block layers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.geometry import Geometry, Reach
from ..._core.masks import pack, unpack
from ..._core.spec import LiveRate, SeedRate, Spec
from ..interface import Job, Operands, PaddingJob
from .draws import draws


def draw_mask(job: Job, operands: Operands) -> None:
    assert job.geometry is not None
    assert operands.key is not None
    frame, spec, scale = job.frame, job.geometry.spec, operands.scale
    if operands.padding is None:
        real = scale.new_ones(1, 1, frame.size, dtype=torch.bool)
    else:
        real = ~unpack(operands.padding, frame.size)
    count = real.sum(2, keepdim=True)

    seed_rate = as_tensor(operands.seed_rate)
    if job.padded:
        seed_rate = seed_rate.view(-1, 1, 1)
    chance = seed_rate.to(scale.dtype)
    if spec.salient:
        magnitude = frame.planes(operands.x, frame.x).flatten(2).abs().to(scale.dtype).where(real, 0)
        mean = (magnitude / count).sum(2, keepdim=True)
        chance = saliency(magnitude, mean, spec) * chance

    samples, channels = job.masks
    first = operands.first_plane
    planes = range(1) if spec.share == "batch" else range(first, first + samples * channels)
    seeds = draws(operands.key, planes, frame.size).view(-1, channels, frame.size) < chance * 2.0**32
    if spec.fraction:
        seeds |= seed_rate == 1
    dropped = blocks(seeds & real, job.geometry) & real
    operands.mask.copy_(pack(dropped))

    count = count[..., 0].expand(samples, channels)
    kept = (real & ~dropped).sum(2)
    if spec.rescale == "plane":
        scale.copy_(count).div_(kept.clamp(min=1))
    elif spec.rescale == "batch":
        scale.copy_(count.sum()).div_(kept.sum().clamp(min=1))
    elif spec.rescale == "expected":
        scale.fill_(1).div_(torch.where(seed_rate < 1, 1 - seed_rate, 1).to(scale.dtype))
    else:
        scale.fill_(1)


def apply_mask(job: Job, operands: Operands) -> None:
    frame = job.frame
    x = frame.planes(operands.x, frame.x).flatten(2)
    masked = torch.where(unpack(operands.mask, frame.size), 0, x * operands.scale[..., None])
    if operands.padding is not None:
        masked = torch.where(unpack(operands.padding, frame.size), x, masked)
    y = frame.planes(operands.y, frame.y)
    y.copy_(masked.reshape(y.shape))


def find_padding(job: PaddingJob) -> None:
    rows = job.real
    columns = rows if job.square else rows.new_ones(1, job.geometry.map[1])
    elements = (rows[:, :, None] & columns[:, None, :]).flatten(1)
    job.padding.copy_(pack(~elements[:, None]))
    job.counts.copy_(elements.sum(1))

    dtype = job.seed_rates.dtype
    cover = torch.ones_like(job.seed_rates)
    if job.geometry.spec.fraction:
        for line, reach in zip((rows, columns), job.geometry.reaches, strict=True):
            cover *= ((_reaching(line, reach) * line).sum(1).to(dtype) / line.sum(1).clamp(min=1)).clamp(
                min=1
            )
    # 1 - (1 - p) ** (1 / cover), in a form that keeps a small p in float32 too.
    log_kept = torch.as_tensor(-job.p, dtype=dtype).log1p()
    job.seed_rates.copy_(-(log_kept / cover).expm1())


def as_tensor(chance: SeedRate) -> Tensor:
    """One number stays on the CPU if it is there, since not every device has float64."""
    if isinstance(chance, LiveRate):
        return chance.value()
    return chance if isinstance(chance, Tensor) else torch.tensor(chance, dtype=torch.float64, device="cpu")


def saliency(magnitude: Tensor, mean: Tensor, spec: Spec) -> Tensor:
    bounded = (magnitude / mean).clamp(max=min(spec.max_saliency, torch.finfo(mean.dtype).max))
    return torch.where((mean > 0) & mean.isfinite(), bounded, 0)


def blocks(seeds: Tensor, geometry: Geometry) -> Tensor:
    """The elements that these `(N, C, size)` seeds drop."""
    dropped = seeds.unflatten(2, geometry.map)
    for axis, (reach, margin) in enumerate(zip(geometry.reaches, geometry.margins, strict=True), start=2):
        line = dropped.movedim(axis, -1)
        line = pad(line[..., margin : line.shape[-1] - margin], (margin, margin))
        dropped = (_reaching(line, reach) > 0).movedim(-1, axis)
    return dropped.flatten(2)


def _reaching(seeds: Tensor, reach: Reach) -> Tensor:
    """How many blocks reach element `i` of the last axis: the seeds from `i - after` to `i + before`."""
    length = seeds.shape[-1]
    i = torch.arange(length, device=seeds.device)
    up_to = pad(seeds.cumsum(-1), (1, 0))
    return up_to[..., (i + reach.before + 1).clamp(max=length)] - up_to[..., (i - reach.after).clamp(min=0)]

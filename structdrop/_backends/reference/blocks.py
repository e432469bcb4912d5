"""The block layers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._frames import Frame
from ..._plan import WORD, Plan, Reach
from ..._spec import Rate
from ..interface import Padding
from .draws import draws


def drop(
    frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Padding | None,
    key: Tensor, rate: Rate, plan: Plan,
) -> None:  # fmt: skip
    spec, size, (samples, channels, _) = plan.spec, frame.size, mask.shape
    rate = rate.view(-1, 1, 1) if isinstance(rate, Tensor) else torch.tensor(rate, dtype=torch.float64)
    real = ~_unpack(padding.bits, size) if padding else x.new_ones(1, 1, size, dtype=torch.bool)
    count = real.sum(2, keepdim=True)

    chance = rate.to(scale.dtype)
    if spec.salient:
        magnitude = frame.planes(x, frame.x).flatten(2).abs().to(scale.dtype).where(real, 0)
        mean = (magnitude / count).sum(2, keepdim=True)
        chance = torch.where((mean > 0) & mean.isfinite(), magnitude / mean * chance, 0)

    planes = 1 if spec.share == "batch" else samples * channels
    seeds = draws(key, planes, size).view(-1, channels, size) < chance * 2.0**32
    if spec.rate == "fraction":
        seeds |= rate == 1
    dropped = (seeds & real).unflatten(2, plan.map)
    for axis, (reach, margin) in enumerate(zip(plan.reaches, plan.margins, strict=True), start=2):
        line = dropped.movedim(axis, -1)
        line = pad(line[..., margin : line.shape[-1] - margin], (margin, margin))
        dropped = (_reaching(line, reach) > 0).movedim(-1, axis)
    dropped = dropped.flatten(2) & real

    count, kept = count[..., 0].expand(samples, channels), (real & ~dropped).sum(2)
    if spec.rescale == "plane":
        scale.copy_(count).div_(kept.clamp(min=1))
    elif spec.rescale == "batch":
        scale.copy_(count.sum()).div_(kept.sum().clamp(min=1))
    elif spec.rescale == "expected":
        scale.fill_(1).div_(torch.where(rate < 1, 1 - rate, 1).to(scale.dtype).view(()))
    else:
        scale.fill_(1)

    mask.copy_(_pack(dropped))
    apply_mask(frame, x, y, mask, scale, padding.bits if padding else None)


def apply_mask(
    frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None
) -> None:
    x, y = frame.planes(x, frame.x).flatten(2), frame.planes(y, frame.y)
    masked = torch.where(_unpack(mask, frame.size), 0, x * scale[..., None])
    if padding is not None:
        masked = torch.where(_unpack(padding, frame.size), x, masked)
    y.copy_(masked.reshape(y.shape))


def find_padding(real: Tensor, square: bool, padding: Padding, rates: Tensor, p: Rate, plan: Plan) -> None:
    columns = real if square else real.new_ones(1, plan.map[1])
    elements = (real[:, :, None] & columns[:, None, :]).flatten(1)
    padding.bits.copy_(_pack(~elements[:, None]))
    padding.counts.copy_(elements.sum(1))

    cover = torch.ones_like(rates)
    if plan.spec.rate == "fraction":
        for line, reach in zip((real, columns), plan.reaches, strict=True):
            cover *= ((_reaching(line, reach) * line).sum(1).double() / line.sum(1).clamp(min=1)).clamp(min=1)
    rates.copy_(1 - (1 - p) ** (1 / cover))


def _reaching(seeds: Tensor, reach: Reach) -> Tensor:
    """How many blocks reach element `i` of the last axis: the seeds from `i - after` to `i + before`."""
    (before, after), length = reach, seeds.shape[-1]
    i = torch.arange(length, device=seeds.device)
    up_to = pad(seeds.cumsum(-1), (1, 0))
    return up_to[..., (i + before + 1).clamp(max=length)] - up_to[..., (i - after).clamp(min=0)]


def _pack(bits: Tensor) -> Tensor:
    words = pad(bits, (0, -bits.shape[-1] % WORD)).unflatten(-1, (-1, WORD))
    return (words << torch.arange(WORD, device=bits.device)).sum(-1).to(torch.int32)


def _unpack(mask: Tensor, size: int) -> Tensor:
    bits = mask[..., None] >> torch.arange(WORD, dtype=torch.int32, device=mask.device) & 1
    return bits.flatten(-2)[..., :size].bool()

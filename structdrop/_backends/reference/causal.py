"""ProbDropBlock's causal forms: the per-token form, and the running mean of "NCL"."""

import torch
from torch import Tensor

from ..._core.geometry import Geometry
from ..._core.masks import pack
from ..._core.spec import LEAST_KEPT, LEAST_KEPT_IN_FLOAT16, Spec, has_float64, is_visible
from ..interface import Job, Operands
from .blocks import apply_mask, as_tensor, blocks, saliency
from .draws import draws, row_draws


def drop_rows(job: Job, operands: Operands, first_row: int = 0) -> None:
    """`first_row` is for a band of attention's rows: the first one's place in its plane."""
    assert job.geometry is not None
    assert operands.key is not None
    frame, geometry, wide = job.frame, job.geometry, operands.scale.dtype
    rows, row = geometry.map
    x = frame.planes(operands.x, frame.x).reshape(frame.samples, frame.channels, rows, row)
    real = x.new_ones((), dtype=torch.bool)
    if operands.real is not None:
        real = operands.real[:, None, :, None]
        real = real[:, :, first_row : first_row + rows] & real.mT if geometry.attention else real

    # A row's mean and scale count its real elements, and of attention's only the keys that the query sees.
    magnitude = x.abs().to(wide).where(real, 0)
    counted = is_visible(magnitude) if geometry.attention else real.expand_as(x)
    count = counted.sum(3, keepdim=True)
    mean = (magnitude / count).sum(3, keepdim=True)

    samples = range(operands.first_sample, operands.first_sample + frame.samples)
    tokens = range(first_row, first_row + rows)
    draw = row_draws(operands.key, samples, _planes(job, operands), tokens, row, geometry.run)
    dropped = _dropped(draw, saliency(magnitude, mean, geometry.spec), real, geometry, operands)

    kept = (counted & ~dropped).sum(3, keepdim=True)
    scale = count.clamp(min=1).to(wide) / kept.clamp(min=1)
    if geometry.spec.rescale == "none":
        scale.fill_(1)
    y = frame.planes(operands.y, frame.y)
    y.copy_(torch.where(dropped, 0, x * scale).where(real, x).reshape(y.shape))
    for target, by_row in ((operands.mask, pack(dropped)), (operands.scale, scale)):
        in_order = by_row if geometry.attention else by_row.transpose(1, 2)
        target.copy_(in_order.reshape(target.shape))


def drop_signals(job: Job, operands: Operands) -> None:
    assert job.geometry is not None
    assert operands.key is not None
    frame, geometry, wide = job.frame, job.geometry, operands.scale.dtype
    x = frame.planes(operands.x, frame.x)
    real = x.new_ones(1, frame.size, dtype=torch.bool) if operands.real is None else operands.real
    real = real[:, None, :, None]

    magnitude = x.abs().to(wide).where(real, 0)
    running_sum = magnitude.cumsum(2, dtype=torch.float64 if has_float64(x.device) else wide)
    mean = (running_sum / real.cumsum(2)).to(wide)

    draw = draws(operands.key, _planes(job, operands), frame.size).view(x.shape)
    dropped = _dropped(draw, saliency(magnitude, mean, geometry.spec), real, geometry, operands)
    operands.mask.copy_(pack(dropped.flatten(2)))
    operands.scale.fill_(_signal_scale(as_tensor(operands.seed_rate), geometry.spec, x.dtype))
    apply_mask(job, operands)


def _signal_scale(seed_rate: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    """One over the chance that no seed's block reaches an element.

    Every backend takes the rate in float32, as draws do, and the power by squaring, so that all round alike.
    """
    power, kept = 1 - seed_rate.float().double(), torch.ones_like(seed_rate)
    for bit in reversed(f"{spec.block[0] * spec.counts_drops:b}"):
        kept, power = kept * power if bit == "1" else kept, power * power
    least = LEAST_KEPT_IN_FLOAT16 if dtype == torch.float16 else LEAST_KEPT
    return 1 / kept.where(kept > least, 1)


def _planes(job: Job, operands: Operands) -> range:
    return range(operands.first_plane, operands.first_plane + job.frame.samples * job.frame.channels)


def _dropped(
    draw: Tensor, saliencies: Tensor, real: Tensor, geometry: Geometry, operands: Operands
) -> Tensor:
    """All of `(N, C, rows, elements in each)`."""
    seed_rate = as_tensor(operands.seed_rate)
    seeds = draw < saliencies * seed_rate.to(saliencies.dtype) * 2.0**32
    if geometry.spec.fraction:
        seeds |= seed_rate == 1
    return blocks((seeds & real).flatten(2), geometry).view(draw.shape) & real

"""The definition in plain torch, for any device. The other backends are tested against it."""

import torch
from torch import Tensor

from .._plan import WORD, Plan
from .._spec import Rate

_LOW = 0xFFFFFFFF


def drop(x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan) -> None:
    spec, size = plan.spec, x.shape[2]
    rate = torch.as_tensor(rate, dtype=torch.float64)

    chance = rate.to(scale.dtype)
    if spec.salient:
        magnitude = x.abs().to(scale.dtype)
        mean = (magnitude / size).sum(2, keepdim=True)
        chance = torch.where((mean > 0) & mean.isfinite(), magnitude / mean * chance, 0)

    seeds = _draws(key, mask.shape[0] * mask.shape[1], size).view(*mask.shape[:2], size) < chance * 2.0**32
    if spec.rate == "fraction":
        seeds |= rate == 1
    dropped = _dilate(seeds.unflatten(2, plan.map), plan.reaches).flatten(2)

    kept = (~dropped).sum(2)
    if spec.rescale == "plane":
        scale.fill_(size).div_(kept.clamp(min=1))
    elif spec.rescale == "batch":
        scale.fill_(dropped.numel()).div_(kept.sum().clamp(min=1))
    elif spec.rescale == "expected":
        scale.fill_(1).div_(torch.where(rate < 1, 1 - rate, 1).to(scale.dtype))
    else:
        scale.fill_(1)

    mask.copy_(_pack(dropped))
    apply_mask(x, y, mask, scale)


def apply_mask(x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
    y.copy_(torch.where(_unpack(mask, x.shape[2]), 0, x * scale[..., None]))


def philox(key: Tensor, counter: list[Tensor]) -> list[Tensor]:
    """Philox4x32-7. Words are held in int64, whose products wrap around and so keep all 64 bits."""
    k0, k1 = key & _LOW, (key >> 32) & _LOW
    c0, c1, c2, c3 = counter
    for _ in range(7):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((b >> 32) ^ c1 ^ k0) & _LOW, b & _LOW, ((a >> 32) ^ c3 ^ k1) & _LOW, a & _LOW
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def _draws(key: Tensor, planes: int, size: int) -> Tensor:
    """A 32-bit draw for each element. Eight share a counter: each word serves as it is, then rotated."""
    plane = torch.arange(planes, device=key.device)[:, None]
    group = torch.arange((size + 7) // 8, device=key.device)[None, :]
    words = torch.stack(philox(key, [group & _LOW, group >> 32, plane & _LOW, plane >> 32]), -1)
    rotated = (words << 16 | words >> 16) & _LOW
    return torch.stack([words, rotated], -1).flatten(1)[:, :size]


def _dilate(seeds: Tensor, reaches: tuple[tuple[int, int], ...]) -> Tensor:
    """On each axis, element `i` is dropped if a seed lies from `i - after` to `i + before`."""
    for axis, (before, after) in enumerate(reaches, start=2):
        line = seeds.movedim(axis, -1)
        length = line.shape[-1]
        i = torch.arange(length, device=seeds.device)
        up_to = torch.nn.functional.pad(line.cumsum(-1), (1, 0))
        within = up_to[..., (i + before + 1).clamp(max=length)] - up_to[..., (i - after).clamp(min=0)]
        seeds = (within > 0).movedim(-1, axis)
    return seeds


def _pack(bits: Tensor) -> Tensor:
    words = torch.nn.functional.pad(bits, (0, -bits.shape[-1] % WORD)).unflatten(-1, (-1, WORD))
    return (words << torch.arange(WORD, device=bits.device)).sum(-1).to(torch.int32)


def _unpack(mask: Tensor, size: int) -> Tensor:
    bits = mask[..., None] >> torch.arange(WORD, dtype=torch.int32, device=mask.device) & 1
    return bits.flatten(-2)[..., :size].bool()

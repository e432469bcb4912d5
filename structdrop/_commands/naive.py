"""ProbDropBlock as a competent user would write it for NCHW or NCDHW. It is only a baseline for timing."""

import torch
import torch.nn.functional as F
from torch import Tensor


def naive_prob_drop_block(x: Tensor, p: float, block_size: int) -> Tensor:
    axes, pool = ((2, 3), F.max_pool2d) if x.dim() == 4 else ((2, 3, 4), F.max_pool3d)
    with torch.no_grad():
        magnitude = x.abs().float()
        rate = p / block_size ** len(axes)
        chance = magnitude * (rate / magnitude.mean(axes, keepdim=True).clamp(min=1e-12))
        seeds = (torch.rand_like(chance) < chance).to(x.dtype)
        blocks = pool(seeds, block_size, stride=1, padding=block_size // 2)
        kept = 1 - blocks[tuple(slice(length) for length in x.shape)]
        factor = kept / kept.mean(axes, keepdim=True).clamp(min=1e-4)
    return x * factor

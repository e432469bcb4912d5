"""ProbDropBlock as a competent user would write it for NCHW. It is only ever a baseline for timing."""

import torch
import torch.nn.functional as F
from torch import Tensor


def naive_prob_drop_block(x: Tensor, p: float, block_size: int) -> Tensor:
    with torch.no_grad():
        magnitude = x.abs().float()
        chance = magnitude * (p / block_size**2 / magnitude.mean((2, 3), keepdim=True).clamp(min=1e-12))
        seeds = (torch.rand_like(chance) < chance).to(x.dtype)
        blocks = F.max_pool2d(seeds, block_size, stride=1, padding=block_size // 2)
        kept = 1 - blocks[:, :, : x.shape[2], : x.shape[3]]
        factor = kept / kept.mean((2, 3), keepdim=True).clamp(min=1e-4)
    return x * factor

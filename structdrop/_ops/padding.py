"""Works out what a padding mask means for each sample's planes."""

import torch
from torch import Tensor

from .._backends.interface import Backend, PaddingJob
from .._core.geometry import Geometry
from .._core.layouts import Layout, real_tokens
from .._core.spec import Chance, has_float64


def find_padding(
    backend: Backend, attention_mask: Tensor, padding: Tensor, p: Chance, layout: Layout, geometry: Geometry
) -> PaddingJob:
    """Fill `padding`. The record that is returned also holds each sample's count and seed rate."""
    samples = len(padding)
    rate_dtype = torch.float64 if has_float64(padding.device) else torch.float32
    job = PaddingJob(
        real=real_tokens(attention_mask),
        square=layout._pads_columns,
        geometry=geometry,
        p=p,
        padding=padding,
        counts=padding.new_empty(samples, dtype=torch.int64),
        seed_rates=padding.new_empty(samples, dtype=rate_dtype),
    )
    backend.find_padding(job)
    return job

"""A sequence for each path through the CPU's causal kernels. Each is large enough for several threads."""

import math
from functools import partial

import torch

from structdrop import AttentionMap, Tokens
from structdrop.functional import drop_block, prob_drop_block
from tests.support.causal_cases import ARRANGEMENTS
from tests.support.samples import bf16, f16, f32, f64, padded
from tests.support.targets import assert_agrees


def _layer(layout, block_size=4, function=prob_drop_block, p=0.3, **options):
    return partial(function, p=p, block_size=block_size, layout=layout, **options)


def _padded(layout, *arguments, **options):
    return padded(_layer(layout, *arguments, **options), axis=1 if isinstance(layout, Tokens) else 2)


_MAP = AttentionMap()

# name: layer, shape, dtype
SEQUENCES = {
    "heads of 64": (_layer(Tokens(3)), (1, 301, 192), bf16),
    "heads of 32": (_layer(Tokens(4)), (2, 200, 128), f32),
    "ragged heads": (_padded(Tokens(5), (3, 12)), (5, 70, 185), f16),
    "pairs that end within a vector": (_layer(Tokens(3), (2, 5)), (2, 200, 135), bf16),
    "pairs of whole groups": (_layer(Tokens(2), max_saliency=math.inf), (2, 200, 176), bf16),
    "heads of 1": (_layer(Tokens(70), 2), (2, 400, 70), f32),
    "a token longer than a band": (_layer(Tokens(), (2, 90), rescale="none"), (1, 23, 2311), f64),
    "a run longer than a thread's part": (_layer(Tokens(2), (500, 2)), (1, 700, 80), f32),
    "one token": (_layer(Tokens(4)), (130, 1, 400), bf16),
    "everything": (_padded(Tokens(2), p=1.0), (5, 120, 90), f32),
    "attention": (_layer(_MAP, 5), (1, 2, 130, 203), f32),
    "padded attention": (_padded(_MAP, (9, 40)), (5, 1, 101, 101), bf16),
    "short signals": (_layer("NCL", 3), (3, 500, 37), f16),
    "one long signal": (_layer("NCL", 33), (1, 1, 60_001), bf16),
    "padded signals": (_padded("NCL", 5), (5, 1, 11_003), f32),
    "a block longer than a chunk": (_padded("NCL", 1500), (2, 1, 30_000), f64),
    "bounded, not causal": (_padded(Tokens(3), causal=False), (2, 150, 192), bf16),
    "bounded signals, not causal": (_padded("NCL", causal=False), (5, 3, 4001), f32),
    "uniform, rows across words": (_padded(Tokens(3), function=drop_block), (5, 90, 120), bf16),
}


def sequence_input(shape, dtype):
    """With outliers, so that the bound matters, and zeros, which attention takes for hidden keys."""
    return (torch.randn(shape) ** 3).relu().to(dtype)


def agree_on_sequences():
    for layer, shape, dtype in SEQUENCES.values():
        for arrangement in ("contiguous", "cropped"):
            assert_agrees(layer, ARRANGEMENTS[arrangement](sequence_input(shape, dtype)))

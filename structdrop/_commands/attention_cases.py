"""Inputs that between them take every kernel of `fused.attention`, and every tile of Triton's.

The commonest come first. `tests/commands/test_check_attention.py` fails if a kernel or a tile has no case.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch

from .._core.layouts import AttentionMap
from .._layers.modules import BatchDropBlock, DropBlock, Dropout, Layer, ProbDropBlock

_PROB = partial(ProbDropBlock, 0.3, layout=AttentionMap(), causal=False, max_saliency=math.inf)
_BOUNDED = partial(_PROB, max_saliency=2)
_ROWS = partial(ProbDropBlock, 0.3, layout=AttentionMap())
_ROWS_OF_SEEDS = partial(_ROWS, rate="seed", rescale="none", block_size=(1, 2))
_ROWS_OF_LARGE_BLOCKS = partial(_ROWS, block_size=(7, 40), max_saliency=math.inf)
_UNIFORM = partial(DropBlock, 0.3, layout=AttentionMap())
_SHARED = partial(BatchDropBlock, 0.3, layout=AttentionMap())
_DROPOUT = partial(Dropout, 0.3)


class AttentionCase(NamedTuple):
    name: str
    layer: Callable[[], Layer]
    shape: tuple[int, int, int, int]  # samples, heads, queries and keys
    head_size: int
    dtype: torch.dtype = torch.bfloat16
    attn_mask: Literal["boolean", "learned"] | None = None
    padded: bool = False
    causal: bool = False
    grouped: bool = False  # whether all heads share one key and value

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"fused.attention, {self.name}: {'x'.join(map(str, self.shape))}, {dtype}"


ATTENTION_CASES = (
    AttentionCase("no mask", _ROWS, (1, 2, 139, 75), 64),
    AttentionCase("a decoder", _ROWS_OF_LARGE_BLOCKS, (1, 2, 133, 133), 80, torch.float16, causal=True),
    AttentionCase("masked", _ROWS_OF_SEEDS, (2, 1, 70, 70), 32, attn_mask="boolean"),
    AttentionCase("every mask", _ROWS, (2, 1, 70, 70), 128, attn_mask="learned", padded=True, causal=True),
    AttentionCase("the paper's form", _PROB, (1, 2, 139, 75), 64),
    AttentionCase("padded", _PROB, (2, 1, 70, 70), 80, torch.float16, padded=True),
    AttentionCase("a learned bias", _BOUNDED, (2, 2, 49, 49), 32, attn_mask="learned"),
    AttentionCase("shared keys", _DROPOUT, (1, 2, 133, 133), 16, torch.float16, causal=True, grouped=True),
    AttentionCase("a mask for each sample", _SHARED, (2, 2, 20, 33), 61),
    AttentionCase("wide and masked", _PROB, (2, 1, 70, 40), 128, attn_mask="boolean"),
    # On a GPU these go piece by piece, through torch's products and the kernels for maps.
    AttentionCase("padded", _PROB, (2, 2, 37, 37), 16, torch.float32, padded=True),
    AttentionCase("a decoder", _UNIFORM, (2, 2, 37, 37), 16, torch.float32, causal=True, grouped=True),
    AttentionCase("a padded decoder", _ROWS, (2, 2, 37, 37), 16, torch.float32, padded=True, causal=True),
    AttentionCase("masked", _PROB, (2, 2, 21, 40), 16, torch.float64, attn_mask="boolean"),
)

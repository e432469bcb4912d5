"""What a layer computes, apart from any tensor: its arguments, checked and frozen."""

import math
from typing import Literal, NamedTuple

import torch

from .checks import LARGEST_BLOCK, BlockSize, check_block, check_choice, check_flag, check_max_saliency
from .layouts import LayoutOption, is_sequence

# A probability as a float, or as a float64 tensor, which a compiled or captured graph reads on each run.
Chance = float | torch.Tensor


class LiveRate(NamedTuple):
    """The seed rate `1 - (1 - p) ** exponent`, of a `p` in memory. Kernels work it out, to save launches."""

    p: torch.Tensor
    exponent: float

    def value(self) -> torch.Tensor:
        return 1 - (1 - self.p) ** self.exponent


SeedRate = Chance | LiveRate

Share = Literal["none", "channels", "batch"]
Rescale = Literal["plane", "batch", "none", "expected"]

# 0.29 * 100 is 28.999999999999996. Times this, it rounds down to 29.
ROUNDING_SLACK = 1 + 2.0**-40

# ProbDropBlock's bound on sequences, where the user gives none.
SEQUENCE_MAX_SALIENCY = 2.0

# In the per-token form, a key with less than this probability counts as hidden from the query. It is far
# above the least float32, so that backends agree however they treat an underflow.
LEAST_VISIBLE = 2.0**-100

# Below this chance of being kept, a causal "NCL" signal is not rescaled, since the scale could overflow.
LEAST_KEPT = 1e-30
LEAST_KEPT_IN_FLOAT16 = 2.0**-8

_SHARES: tuple[Share, ...] = ("channels", "batch")
_RESCALES: tuple[Rescale, ...] = ("plane", "batch", "none")
_WITHOUT_FLOAT64 = ("mps",)

NOT_A_SEQUENCE = (
    "causal=True needs a sequence layout, but got layout={layout!r}; pass layout=Tokens(), AttentionMap() or "
    "'NCL', or leave causal out"
)


class Spec(NamedTuple):
    """One method of dropping. Operators take these fields as keywords."""

    salient: bool  # whether |x| sets an element's chance of being a seed
    block: tuple[int, ...]  # one size for every axis, or one for each
    share: Share  # what has one mask in common
    fraction: bool  # whether p is the fraction dropped; if not, it is the seed rate
    rescale: Rescale  # "expected" is by 1 / (1 - p)
    leans_back: bool = False  # whether an even block runs further before its seed than after it
    stays_inside: bool = False  # whether seeds lie only where their whole block fits; the block is odd
    # Only for a salient spec:
    causal: bool = False  # whether it takes the per-token form, or on "NCL" the running mean
    max_saliency: float = math.inf

    @property
    def counts_drops(self) -> bool:
        """Whether the scale depends on how many elements were dropped."""
        return self.rescale in ("plane", "batch")

    @property
    def has_independent_planes(self) -> bool:
        """Whether a plane's output needs nothing from any other, so that one launch or sweep can write it."""
        return self.share == "none" and self.rescale != "batch"


DROPOUT = Spec(salient=False, block=(1,), share="none", fraction=True, rescale="expected")


def block_spec(
    block_size: BlockSize,
    rate: str,
    rescale: str,
    salient: bool = False,
    causal: bool = False,
    bound: float = math.inf,
) -> Spec:
    """The spec of a layer with one mask for each plane."""
    # A layer's attributes may be set at any time, so each call checks them. The usual ones pass at a glance.
    if (
        type(block_size) is int
        and rate == "fraction"
        and rescale in _RESCALES
        and 0 < block_size <= LARGEST_BLOCK
    ):
        return Spec(salient, (block_size,), "none", True, rescale, False, False, causal, bound)
    fraction = check_choice("rate", rate, ("fraction", "seed")) == "fraction"
    block = check_block(block_size)
    checked = check_choice("rescale", rescale, _RESCALES)
    return Spec(salient, block, "none", fraction, checked, causal=causal, max_saliency=bound)


def salient_spec(
    block_size: BlockSize,
    rate: str,
    rescale: str,
    layout: LayoutOption,
    causal: bool | None,
    max_saliency: float | None,
) -> Spec:
    """ProbDropBlock's spec. Where `causal` or `max_saliency` is None, the layout decides."""
    sequence = layout is not None and is_sequence(layout)
    default = SEQUENCE_MAX_SALIENCY if sequence else math.inf
    bound = default if max_saliency is None else check_max_saliency(max_saliency)
    causal = sequence if causal is None else check_flag("causal", causal)
    if causal and layout is not None and not sequence:
        raise ValueError(NOT_A_SEQUENCE.format(layout=layout))
    return block_spec(block_size, rate, rescale, True, causal, bound)


def shared_spec(block_size: BlockSize, rate: str, rescale: str, share: str) -> Spec:
    """The spec of a layer whose planes have a mask in common."""
    own = block_spec(block_size, rate, rescale)
    return Spec(False, own.block, check_choice("share", share, _SHARES), own.fraction, own.rescale)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic on elements of `dtype`, and of their scales."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_visible(probabilities: torch.Tensor) -> torch.Tensor:
    """Which keys each query sees."""
    return probabilities.abs().to(wide_dtype(probabilities.dtype)) >= LEAST_VISIBLE


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT_FLOAT64

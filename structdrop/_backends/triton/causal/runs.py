"""The random numbers of the per-token form, which a run of `RUN` rows shares."""

import triton
import triton.language as tl

from ..general import bits, steps


@triton.jit
def phase(key, sample, RUN: tl.constexpr):
    """How many rows shorter than the others the sample's first run is."""
    word = steps.philox(key, tl.full((), 0xFFFFFFFF << 32, tl.uint64), bits.unsigned(sample))[0]
    return (word.to(tl.uint64) * RUN >> 32).to(tl.int32)


@triton.jit
def counter(run, group):
    """The first half of a group's counter. The second is the number of its plane."""
    return bits.unsigned(run).to(tl.uint64) << 32 | group.to(tl.uint32).to(tl.uint64)

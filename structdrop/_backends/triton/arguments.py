"""What every launch has in common."""

import struct

import torch
from torch import Tensor

from ..._spec import Rate

# Given no limit, NVIDIA's assembler aims at a round number of registers and will spill to reach it.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 255}

# Outside its debug mode Triton writes overflow checks only to remove them, which slows compiling.
OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False, **_REGISTERS}


def float_bits(value: float) -> int:
    """Triton would round a float argument to 32 bits."""
    return struct.unpack("q", struct.pack("d", abs(value)))[0]


def rate_arguments(rate: Rate, spare: Tensor) -> tuple[int, Tensor]:
    """The arguments of `steps.read_rate`. By value, any `spare` int64 tensor fills the pointer's place."""
    return (float_bits(rate), spare) if isinstance(rate, float) else (-1, rate.view(torch.int64))

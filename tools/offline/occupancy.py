"""How much of a launch an H100 holds at once."""

from typing import NamedTuple

from .sass import WARP

_SMS = 132
# What one SM has. Its registers are in four banks, and a warp takes all of its own from one.
_BLOCKS, _WARPS, _SHARED_BYTES = 32, 64, 228 * 1024
_BANKS, _BANK_REGISTERS = 4, 16384
# Each is handed out in multiples of these.
_REGISTER_UNIT, _SHARED_UNIT = 8, 128


class Occupancy(NamedTuple):
    warps: int  # that an SM has room for
    waves: float  # how many times over the launch fills the GPU


def occupancy(blocks: int, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """`registers` are a thread's, and `shared_bytes` are all that a block takes."""
    warps = _round_up(threads, WARP) // WARP
    warps_by_registers = _BANKS * (_BANK_REGISTERS // (WARP * _round_up(registers, _REGISTER_UNIT)))
    resident = min(
        _BLOCKS,
        min(_WARPS, warps_by_registers) // warps,
        _SHARED_BYTES // _round_up(shared_bytes, _SHARED_UNIT),
    )
    return Occupancy(resident * warps, blocks / (resident * _SMS))


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit

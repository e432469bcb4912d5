"""The sm_90 instructions that branches and addresses are computed with, for many threads at once.

Each function takes an instruction's flags and its source operands' 32-bit values, and gives what it writes:
registers, and then predicates. A negated operand is `2**32 - value`, so that sums carry as on a GPU.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Values = Any  # an int64 array, with an element for each thread
Flags = list[str]
Results = tuple[list[Values], list[Values]]

WORD = 2**32 - 1


def _number(value: Values, flags: Flags) -> Values:
    return value & WORD if "U32" in flags else (value & WORD ^ 2**31) - 2**31


def _add(flags: Flags, *terms: Values) -> Results:
    total = sum(terms)
    return [total], [total >> 32 > 0, total >> 32 > 1]


def _multiply_add(flags: Flags, a: Values, b: Values, c: Values, *rest: Values) -> Results:
    """If it is wide, `rest` begins with the upper word of `c`."""
    if "WIDE" not in flags and "HI" not in flags:
        return [a * b + c + sum(rest)], []
    product = _number(a, flags) * _number(b, flags)
    low = (product & WORD) + c + sum(rest[1:])
    high = (product >> 32 & WORD) + rest[0] + (low >> 32)
    return [high] if "HI" in flags else [low, high], [high >> 32 > 0]


def _shift_add(flags: Flags, a: Values, b: Values, *rest: Values) -> Results:
    if "HI" not in flags:
        return _add(flags, a << rest[0] & WORD, b)
    upper, shift, *carry = (-(a >> 31), *rest) if "SX32" in flags else rest
    return _add(flags, (upper << 32 | a) << shift >> 32 & WORD, b, *carry)


def _funnel(flags: Flags, low: Values, shift: Values, high: Values) -> Results:
    width = 64 if "U64" in flags or "S64" in flags else 32
    shift = shift % width if "W" in flags else np.minimum(shift, width)
    both = high << 32 | low
    if "L" in flags:
        both <<= shift
    elif "S32" in flags or "S64" in flags:
        both >>= shift
    else:
        both = (both.astype(np.uint64) >> shift.astype(np.uint64)).astype(np.int64)
    return [both >> 32 if "HI" in flags else both], []


def _look_up(a: Values, b: Values, c: Values, table: Values) -> Values:
    rows = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum((row & WORD for i, row in enumerate(rows) if table[0] >> i & 1), 0 * a)


def _logic(flags: Flags, a: Values, b: Values, c: Values, table: Values, also: Values) -> Results:
    result = _look_up(a, b, c, table)
    return [result], [(result != 0) | also]


def _compare(flags: Flags, a: Values, b: Values, other: Values, low: Values = None) -> Results:
    """`low` is the result for the lower words of 64-bit numbers."""
    holds = getattr(operator, flags[0].lower())(_number(a, flags), _number(b, flags))
    holds = holds if low is None else np.where(a == b, low > 0, holds)
    combine = operator.and_ if "AND" in flags else operator.or_ if "OR" in flags else operator.xor
    return [], [combine(holds, other), combine(~holds, other)]


def _extreme(flags: Flags, a: Values, b: Values, least: Values) -> Results:
    return [np.where((_number(a, flags) < _number(b, flags)) == least, a, b)], []


def _extend(flags: Flags, a: Values, bits: Values) -> Results:
    sign = 0 if "U32" in flags else 1 << bits >> 1
    return [(a & (1 << bits) - 1 ^ sign) - sign], []


def _permute(flags: Flags, a: Values, choice: Values, b: Values) -> Results:
    nibbles = [choice >> 4 * i for i in range(4)]
    picked = [(b << 32 | a) >> 8 * (nibble & 7) & 255 for nibble in nibbles]
    return [sum(np.where(nibbles[i] & 8, 255 * (picked[i] >> 7), picked[i]) << 8 * i for i in range(4))], []


def _float_bits(value: Values) -> Results:
    return [value.astype(np.float32).view(np.uint32).astype(np.int64)], []


def _as_float(bits: Values) -> Values:
    return bits.astype(np.uint32).view(np.float32)


OPERATIONS: dict[str, Callable[..., Results]] = {
    "MOV": lambda flags, a: ([a], []),
    "R2UR": lambda flags, a: ([a], []),
    "SEL": lambda flags, a, b, first: ([np.where(first, a, b)], []),
    "IABS": lambda flags, a: ([abs(_number(a, []))], []),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _funnel,
    "LOP3": _logic,
    "PLOP3": lambda flags, a, b, c, *tables: ([], [_look_up(a, b, c, table) & 1 for table in tables]),
    "ISETP": _compare,
    "VIMNMX": _extreme,
    "VIADDMNMX": lambda flags, a, b, c, least: _extreme(flags, a + b, c, least),
    "SGXT": _extend,
    "PRMT": _permute,
    # Division begins with a reciprocal in floating point, and then corrects it.
    "I2F.RP": lambda flags, a: _float_bits(_number(a, flags)),
    "I2F.U32.RP": lambda flags, a: _float_bits(a),
    "MUFU.RCP": lambda flags, a: _float_bits(1 / _as_float(a)),
    "F2I.FTZ.U32.TRUNC.NTZ": lambda flags, a: ([np.minimum(_as_float(a).astype(np.int64), WORD)], []),
}

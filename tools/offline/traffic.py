"""Tallies the accesses to global memory that a trace meets."""

from collections import Counter, defaultdict

import numpy as np

from .integers import Values
from .sass import WARP, Instruction

_SECTOR, _PIECE = 32, 64  # bytes
_ADDRESS_BITS = 48  # above these goes the number of a warp or a block, to keep its addresses apart


class Traffic:
    """What warps ask for, and how well that fills the units in which memory moves."""

    def __init__(self, block_threads: int) -> None:
        self.asked = Counter[int]()  # bytes, by the width of a thread's access
        self.in_sectors = 0  # the same, rounded up to the sectors that each request touches
        self._block_threads = block_threads
        # For loads and for stores: the pieces of each access, each with a bit for each byte that is used.
        self._pieces: dict[bool, list[tuple[Values, Values]]] = defaultdict(list)

    def note(self, active: Values, addresses: Values, width: int, stores: bool) -> Values:
        """Returns the distinct bytes that each warp asks for. `addresses` are those of the active threads."""
        threads = np.flatnonzero(active)
        distinct = np.unique(addresses + (threads // WARP << _ADDRESS_BITS))
        self.asked[width] += width * len(distinct)
        self.in_sectors += _SECTOR * len(np.unique(distinct // _SECTOR))

        pieces, offsets = np.divmod(addresses + (threads // self._block_threads << _ADDRESS_BITS), _PIECE)
        self._pieces[stores].append(_merged(pieces, (1 << width) - 1 << offsets))
        return width * np.bincount(distinct >> _ADDRESS_BITS, minlength=len(active) // WARP)

    def pieces(self) -> tuple[int, int]:
        """The distinct bytes that each block loads or stores, and those of the 64-byte pieces they lie in."""
        used = whole = 0
        for accesses in self._pieces.values():
            pieces, bits = _merged(*map(np.concatenate, zip(*accesses, strict=True)))
            used += int(np.unpackbits(bits.view(np.uint8)).sum())
            whole += _PIECE * len(pieces)
        return used, whole


def _merged(pieces: Values, bits: Values) -> tuple[Values, Values]:
    """Each piece once, with all of its bits."""
    order = pieces.argsort()
    distinct, starts = np.unique(pieces[order], return_index=True)
    return distinct, np.bitwise_or.reduceat(bits[order], starts)


class InFlight:
    """The bytes that each warp has begun to load, and has not yet waited for.

    The assembler gives a load one of six scoreboards, and marks the instructions that wait for each. A load
    with none arrives with the next that has one. Asynchronous copies get theirs as a group, at `LDGDEPBAR`,
    and `DEPBAR` waits for all but the latest few on a scoreboard.
    """

    _SCOREBOARDS, _DEPTH = 6, 16

    def __init__(self, warps: int) -> None:
        self.most = np.zeros(warps, np.int64)
        # The latest come first, and the last place holds all that are older.
        self._queues = np.zeros((self._SCOREBOARDS, self._DEPTH, warps), np.int64)
        self._loads, self._copies = self._without_scoreboard = np.zeros((2, warps), np.int64)

    def issue(self, instruction: Instruction, warps: Values, loaded: Values | int) -> None:
        """The flagged `warps` run an instruction, by which each loads so many bytes."""
        for scoreboard in instruction.awaits:
            self._queues[scoreboard][:, warps] = 0
        if instruction.opcode == "DEPBAR":
            scoreboard, spared, *_ = instruction.operands
            self._queues[int(scoreboard.removeprefix("SB"))][int(spared, 16) :, warps] = 0
        elif instruction.opcode in ("LDG", "LDGSTS", "LDGDEPBAR"):
            group = self._loads if instruction.opcode == "LDG" else self._copies
            group += loaded
            self.most = np.maximum(self.most, self._queues.sum((0, 1)) + self._without_scoreboard.sum(0))
            if instruction.signals is not None:
                queue = self._queues[instruction.signals]
                queue[:, warps] = np.vstack([group, queue[:-2], queue[-2:].sum(0)])[:, warps]
                group[warps] = 0

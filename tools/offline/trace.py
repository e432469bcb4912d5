"""Follows a launch's first blocks through its sm_90 code, and counts what they issue.

Only integers are computed. Whatever comes from memory or from floating point is unknown. A branch on an
unknown value is not taken, which is right for the short ones that guard a slow path, and otherwise an error.
Subroutines, which are such slow paths, are not entered. Nor is a whole loop that such a branch jumps over,
or a long stretch of bare arithmetic.

The key is an exception, since it decides which rows a thread takes: 64 bits that every thread loads from one
address count as zero.
"""

import re
from typing import NamedTuple

import numpy as np

from .integers import OPERATIONS, WORD, Values
from .sass import WARP, Instruction, Launch
from .traffic import InFlight, Traffic

_UNKNOWN, _DONE = -1, 2**30
_SAMPLE, _LONGEST_GUESS = 8192, 24
_PARAMETERS = 0x210  # their place in constant memory
_GLOBAL = ("LDG", "LDGSTS", "STG")


class Counts(NamedTuple):
    """Of a whole launch. Accesses are those to global memory."""

    instructions: float  # 32 for each that a warp issues, however many of its threads take part
    barriers: int  # that a block passes
    moved: float  # bytes that warps load or store
    in_sectors: float  # the same bytes, rounded up to the 32-byte sectors that each request touches
    distinct: float  # bytes that blocks load or store, each counted once for a block
    in_pieces: float  # the same bytes, rounded up to the 64-byte pieces that each block touches
    width: int  # bytes a thread, of the width of access that moves the most
    in_flight: float  # the most bytes that a warp is loading at once, averaged over the warps


def trace(launch: Launch) -> Counts:
    code, threads = launch.code(), _Threads(launch)
    place, issued, barriers = np.zeros(threads.count, np.int64), 0, np.zeros(threads.count // WARP, np.int64)
    traffic, in_flight = Traffic(launch.threads), InFlight(len(barriers))
    # Those that are furthest behind go first, so a warp that has diverged joins again as soon as it can.
    while (at := place.min()) != _DONE:
        instruction, here = code[at], place == at
        warps, loaded = _any_lane(here), 0
        issued += warps.sum()
        guard = threads.read(instruction.guard)
        place[here] = at + 1
        if instruction.opcode in ("BRA", "EXIT"):
            _branch(code, at, threads, here, place)
        elif (active := here & (guard != 0)).any():
            if instruction.opcode == "BAR":
                if (warps & _any_lane(~here & (place != _DONE))).any():
                    raise ValueError(f"cannot tell where a warp joins again before {16 * at:#x}")
                barriers += _any_lane(active)
            elif instruction.opcode in _GLOBAL:
                loaded = _access(instruction, threads, active, traffic)
            with np.errstate(all="ignore"):
                threads.execute(instruction, active, guard < 0)
        in_flight.issue(instruction, warps, loaded)
    scale = launch.blocks * launch.threads / threads.count
    distinct, in_pieces = traffic.pieces()
    return Counts(
        instructions=WARP * issued * scale,
        barriers=barriers.max(),
        moved=traffic.asked.total() * scale,
        in_sectors=traffic.in_sectors * scale,
        distinct=distinct * scale,
        in_pieces=in_pieces * scale,
        width=traffic.asked.most_common(1)[0][0],
        in_flight=in_flight.most.mean(),
    )


def _any_lane(flags: Values) -> Values:
    return flags.reshape(-1, WARP).any(1)


def _branch(code: list[Instruction], at: int, threads: "_Threads", here: Values, place: Values) -> None:
    instruction = code[at]
    if "DIV" in instruction.flags:  # taken only by a warp that has diverged at a shuffle
        return
    *conditions, last = instruction.operands
    target = _DONE if instruction.opcode == "EXIT" else int(last, 16) // 16
    names = [name for name in (instruction.guard, *conditions, last) if "P" in name]
    values = np.array([threads.read(name) for name in names])
    possible = here & (values != 0).all(0)
    unknown = possible & (values < 0).any(0)
    if unknown.any() and (_has_a_loop(code, at + 1, target) or _is_long_arithmetic(code, at + 1, target)):
        place[possible] = target
        return
    ends_soon = target == _DONE and ("PT", "EXIT") in [each[:2] for each in code[at : at + _LONGEST_GUESS]]
    if unknown.any() and not (ends_soon or at < target < at + _LONGEST_GUESS):
        raise ValueError(f"cannot tell where the branch at {16 * at:#x} goes")
    place[possible & ~unknown] = target


def _has_a_loop(code: list[Instruction], start: int, end: int) -> bool:
    branches = ((at, each) for at, each in enumerate(code[start:end], start) if each.opcode == "BRA")
    return end != _DONE and any(start <= int(each.operands[-1], 16) // 16 < at for at, each in branches)


def _is_long_arithmetic(code: list[Instruction], start: int, end: int) -> bool:
    others = (*_GLOBAL, "BRA", "BAR", "EXIT")
    return end - start >= _LONGEST_GUESS and not any(each.opcode in others for each in code[start:end])


def _access(instruction: Instruction, threads: "_Threads", active: Values, traffic: Traffic) -> Values | int:
    """Notes it in `traffic`, and returns the bytes that each warp asks for."""
    if instruction.opcode == "LDGSTS" and re.fullmatch(r"!?P\w", instruction.operands[-1]):
        active = active & (threads.read(instruction.operands[-1]) != 0)  # the others only write zeros
        if not active.any():
            return 0
    addresses = threads.addresses(instruction)[active]
    if addresses.min() < 0:
        raise ValueError(f"cannot tell the address of {instruction}")
    return traffic.note(active, addresses, _bytes(instruction.flags), stores=instruction.opcode == "STG")


def _bytes(flags: list[str]) -> int:
    return next((int(flag.lstrip("US")) // 8 for flag in flags if re.fullmatch(r"[US]?\d+", flag)), 4)


def _run_of(name: str, count: int) -> list[str]:
    """An operand, and those that hold its upper words."""
    if found := re.fullmatch(r"(U?R)(\d+)", name):
        return [f"{found[1]}{int(found[2]) + i}" for i in range(count)]
    return [name] * count


class _Threads:
    """Their registers and predicates. The uniform ones too are kept for each thread."""

    def __init__(self, launch: Launch) -> None:
        sample = min(launch.blocks, max(_SAMPLE // launch.threads, 1))
        self.count = sample * launch.threads
        block, thread = np.divmod(np.arange(self.count), launch.threads)
        self.values = {"SR_TID.X": thread, "SR_LANEID": thread % WARP, "SR_CTAID.X": block}
        self.values |= {name: self._all(0) for name in ("RZ", "URZ", "SRZ", "SR_CgaCtaId", "SR_SWINHI")}
        self.values |= {name: self._all(1) for name in ("PT", "UPT")}
        shape = np.array([launch.threads, 1, 1, launch.blocks, 1, 1], np.uint32).tobytes()
        self.constants = shape.ljust(_PARAMETERS, b"\0") + launch.parameters

    def read(self, name: str) -> Values:
        if re.fullmatch(r"-?0x\w+", name):
            return self._all(int(name, 16) & WORD)
        if name[0] in "-~!":
            value = self.read(name[1:])
            return np.where(value < 0, _UNKNOWN, {"-": WORD + 1, "~": WORD, "!": 1}[name[0]] - value)
        return self.values[name] if name in self.values else self._all(_UNKNOWN)

    def addresses(self, instruction: Instruction) -> Values:
        """Of an access to global memory."""
        found = re.search(r"\[(R\d+)\.64(?:\+(-?\w+))?\]", ",".join(instruction.operands))
        low, high = map(self.read, _run_of(found[1], 2))
        return np.where(np.minimum(low, high) < 0, _UNKNOWN, (high << 32 | low) + int(found[2] or "0", 16))

    def execute(self, instruction: Instruction, active: Values, doubtful: Values) -> None:
        for name, value in self._results(instruction).items():
            if name not in ("RZ", "URZ", "PT", "UPT"):
                self.values[name] = np.where(active, np.where(doubtful, _UNKNOWN, value), self.read(name))

    def _results(self, instruction: Instruction) -> dict[str, Values]:
        _, opcode, flags, operands, *_ = instruction
        opcode, first = opcode.removeprefix("U"), operands[0]
        if opcode in ("S2R", "S2UR", "CS2R"):
            return dict.fromkeys(_run_of(first, 2 if opcode == "CS2R" else 1), self.read(operands[1]))
        if opcode == "LDC":
            return self._constant(first, operands[1], flags)
        if opcode == "LDG" and _bytes(flags) == 8 and np.ptp(self.addresses(instruction)) == 0:
            return dict.fromkeys(_run_of(first, 2), self._all(0))
        if opcode == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:  # a way to load a constant
            return {first: int(np.array(operands[:2:-1], np.float16).view(np.uint32)[0])}
        if opcode in ("P2R", "R2P"):
            return self._predicates_as_bits(opcode, operands)
        if (opcode, flags) == ("VOTE", ["ANY"]) and "P" in first:
            votes = self.read(operands[1])
            return {first: np.where(_any_lane(votes < 0), _UNKNOWN, _any_lane(votes > 0)).repeat(WARP)}

        # What is written comes first: a register and predicates, in either order.
        count = re.match(
            r"p*r?p*" if "SETP" not in opcode and opcode != "FCHK" else "p*", _kinds(operands)
        ).end()
        count = {"PLOP3": 2, "LOP3": 1 + ("P" in first)}.get(opcode, count)
        predicates = [name for name in operands[:count] if "P" in name]
        registers = [name for name in operands[:count] if "P" not in name]
        operation = OPERATIONS.get(opcode) or OPERATIONS.get(".".join([opcode, *flags]))
        if not operation:
            words = max(_bytes(flags) // 4, 1) if opcode.startswith("LD") else 1
            return dict.fromkeys(
                predicates + [each for name in registers for each in _run_of(name, words)], _UNKNOWN
            )
        sources = operands[count:]
        if opcode == "IMAD" and ("WIDE" in flags or "HI" in flags):
            sources[2:3] = _run_of(sources[2], 2)
            registers = _run_of(registers[0], 1 + ("WIDE" in flags))
        values = [self.read(name) for name in sources]
        unknown = np.min(values, 0) < 0
        if unknown.all():
            return dict.fromkeys(registers + predicates, _UNKNOWN)
        words, truths = operation(flags, *values)
        results = [*zip(registers, words, strict=True), *zip(predicates, truths, strict=False)]
        return {name: np.where(unknown, _UNKNOWN, value.astype(np.int64) & WORD) for name, value in results}

    def _constant(self, register: str, address: str, flags: list[str]) -> dict[str, Values]:
        bank, offset = re.fullmatch(r"c\[(\w+)\]\[(.*)\]", address).groups()
        terms, size = np.array([self.read(term) for term in offset.split("+")]), _bytes(flags)
        memory = np.frombuffer(self.constants, np.uint8).astype(np.int64)
        data = memory.take((terms.sum(0) & WORD) + np.arange(size)[:, None], mode="clip")
        known = (terms >= 0).all(0) & (bank == "0x0")
        return {
            name: np.where(known, sum(byte << 8 * k for k, byte in enumerate(data[4 * i :][:4])), _UNKNOWN)
            for i, name in enumerate(_run_of(register, max(size // 4, 1)))
        }

    def _predicates_as_bits(self, opcode: str, operands: list[str]) -> dict[str, Values]:
        mask = int(operands[-1], 16)
        bits = [bit for bit in range(7) if mask >> bit & 1]
        name, _, byte = operands[-2].partition(".B")
        word = self.read(name)
        if opcode == "R2P":
            return {
                f"P{bit}": np.where(word < 0, _UNKNOWN, word >> 8 * int(byte or 0) + bit & 1) for bit in bits
            }
        packed = word & ~mask
        for bit in bits:
            packed |= self.read(f"P{bit}") << bit
        return {operands[0]: np.maximum(packed, _UNKNOWN)}

    def _all(self, value: int) -> Values:
        return np.full(self.count, value, np.int64)


def _kinds(operands: list[str]) -> str:
    """A letter for each: p for a predicate, r for a register, and a dot for anything else."""
    found = (re.fullmatch(r"U?([PR])(\d+|[TZ])", name) for name in operands)
    return "".join(each[1].lower() if each else "." for each in found)

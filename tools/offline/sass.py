"""Reads a compiled GPU binary, with the disassembler that Triton ships."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"

WARP = 32  # threads
_RESERVED = 1024  # bytes of shared memory that the system takes for each block


class Resources(NamedTuple):
    registers: int
    stack: int  # bytes; spilled registers go there
    shared: int  # bytes that a block takes besides those that its launch asks for


class Instruction(NamedTuple):
    guard: str  # the predicate under which it runs
    opcode: str
    flags: list[str]
    operands: list[str]
    signals: int | None = None  # the scoreboard that tells when its result has arrived
    awaits: tuple[int, ...] = ()  # the scoreboards that it waits for


class Launch(NamedTuple):
    name: str
    binary: Path
    symbol: str
    blocks: int
    threads: int
    shared: int  # bytes
    parameters: bytes

    def resources(self) -> Resources:
        return resources(self.binary)[self.symbol]

    def code(self) -> list[Instruction]:
        """Instruction `i` is at address `16 * i`."""
        listing = _cuobjdump(self.binary, "-sass", "-fun", self.symbol).replace(".reuse", "")
        return [_instruction(*line) for line in _LINE.findall(listing)]


# An address, an instruction, and the two words of its encoding.
_LINE = re.compile(
    r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?(\w+)(\S*?)(?: ([^;]*))?;\s*/\* \w+ \*/\s*/\* (\w+) \*/"
)


def _instruction(guard: str, opcode: str, flags: str, operands: str, upper_word: str) -> Instruction:
    """The listing does not spell out the scoreboards, so they are read from the encoding."""
    signals, awaits = int(upper_word, 16) >> 46 & 7, int(upper_word, 16) >> 52
    return Instruction(
        guard or "PT",
        opcode,
        flags.split(".")[1:],
        operands.strip().split(", "),
        None if signals == 7 else signals,
        tuple(scoreboard for scoreboard in range(6) if awaits >> scoreboard & 1),
    )


@cache
def _cuobjdump(binary: Path, *options: str) -> str:
    environment = os.environ | {"PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [_TOOLS / "cuobjdump", *options, binary]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def resources(binary: Path) -> dict[str, Resources]:
    """Of each kernel in a binary for one architecture."""
    usage = _cuobjdump(binary, "-res-usage")
    return {
        # A kernel that uses shared memory lists the reserved bytes among its own.
        name: Resources(int(registers), int(stack), max(int(shared), _RESERVED))
        for name, registers, stack, shared in re.findall(
            r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage
        )
    }

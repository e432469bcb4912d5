"""Reads a compiled GPU binary, with the disassembler that Triton ships."""

import os
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


class Resources(NamedTuple):
    registers: int
    stack: int  # bytes; spilled registers go there


class Instruction(NamedTuple):
    guard: str  # the predicate under which it runs
    opcode: str
    flags: list[str]
    operands: list[str]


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
        lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?(\w+)(\S*?)(?: ([^;]*))?;", listing)
        return [
            Instruction(guard or "PT", opcode, flags.split(".")[1:], rest.strip().split(", "))
            for guard, opcode, flags, rest in lines
        ]


@cache
def _cuobjdump(binary: Path, *options: str) -> str:
    environment = os.environ | {"PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [_TOOLS / "cuobjdump", *options, binary]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def resources(binary: Path) -> dict[str, Resources]:
    """Of each kernel in a binary for one architecture."""
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _cuobjdump(binary, "-res-usage"))
    return {name: Resources(int(registers), int(stack)) for name, registers, stack in found}

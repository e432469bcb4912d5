"""Reads a compiled GPU binary, with the disassembler that Triton ships."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


class Resources(NamedTuple):
    registers: int
    stack: int  # bytes; spilled registers go there


def _cuobjdump(option: str, binary: Path) -> str:
    environment = os.environ | {"PATH": f"{_TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [_TOOLS / "cuobjdump", option, binary]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def resources(binary: Path) -> list[tuple[str, Resources]]:
    """Each kernel's name and what it uses, once for each architecture in the binary."""
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _cuobjdump("-res-usage", binary))
    return [(name, Resources(int(registers), int(stack))) for name, registers, stack in found]


def instructions(cubin: Path, trips: int) -> int:
    """What one thread of a cubin's only kernel issues, if each of its loops runs `trips` times."""
    lines = re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9_]+)([^;]*);", _cuobjdump("-sass", cubin)
    )
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    # After the last EXIT come padding, and the slow path of division.
    end = max(address for address, opcode, _ in code if opcode == "EXIT")
    jumps = [
        (int(operands.split()[-1], 16), at) for at, opcode, operands in code if opcode == "BRA" and at < end
    ]
    loops = [range(target, at + 1) for target, at in jumps if target < at]
    return sum(trips if any(at in loop for loop in loops) else 1 for at, _, _ in code if at <= end)

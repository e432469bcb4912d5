"""Runs Triton kernels on a CPU, as Triton compiles them for a GPU.

    with tools.ptx.running(order="reverse") as launches:
        kernel[grid](x, y, n)  # on CPU tensors, in a process without TRITON_INTERPRET

Triton specialises and compiles each kernel. Its PTX is translated to C++, built by g++ 12 or later, and run a
thread at a time. Registers and shared memory begin as garbage. `Fault` is raised for:

- an access that is misaligned, outside the storages of the launch's tensors, or past the shared memory;
- a race: a thread changes a byte that another loads or changes, with no barrier between the two;
- threads that wait at different barriers;
- a launch that needs more than a GPU has, or has an empty grid, which Triton would silently skip.

An instruction that is not modelled raises `Unsupported`.
Nothing after PTX is tested: not ptxas, which may also fuse a multiply with an add, nor the
driver, streams or speed. Approximate instructions, such as `div.full` and `ex2.approx`, are exact here. A
racing load is reported even if its value goes unused.
"""

import ctypes
import hashlib
import os
import re
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from tools.offline.driver import Kernel
from tools.offline.triton_kernels import on_triton

from .translate import Program, Unsupported, translate

__all__ = ["ORDERS", "Fault", "Launch", "Unsupported", "running"]

ORDERS = ("forward", "reverse")

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")
_MOST_REGISTERS = 65536
_MOST_GRID = (2**31 - 1, 65535, 65535)


class Fault(RuntimeError):
    """A GPU would refuse the launch, trap, or give an answer that depends on timing."""


class Launch(NamedTuple):
    name: str
    blocks: int
    warps: int
    barriers: int  # that a block passed, on average
    sector_bytes: int  # of the 32-byte sectors of global memory that each instruction of each warp touched
    useful_bytes: int  # those of them that it asked for
    spilled_bytes: int  # of each thread

    def __str__(self) -> str:
        share = self.useful_bytes / max(self.sector_bytes, 1)
        counts = f"{self.blocks} x {self.warps} warps, {self.barriers} barriers, {share:.0%} useful"
        return f"{self.name}({counts})"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "parameters", "storages")),
        *((name, ctypes.c_uint64) for name in ("storage_count", "registers", "threads", "shared")),
        ("grid", ctypes.c_uint64 * 3),
        *((name, ctypes.c_uint64) for name in ("reverse", "races", "barriers", "sectors", "useful", "line")),
        ("fault", ctypes.c_char * 256),
    )


@contextmanager
def running(
    order: str = "forward", races: bool = True, capability: int = 90, verified: bool = False
) -> Iterator[list[Launch]]:
    """Within it, layers take the Triton backend, and every launch of Triton's runs here, on CPU tensors.

    It yields the list to which each launch is added.

    Blocks, warps and lanes run in `order`, each as far as it can go. With `races=False` a race is left to
    show in the results. Kernels skip their trial on first use, unless they are to be `verified`.
    """
    if order not in ORDERS:
        raise ValueError(f"order={order!r} is not one of {ORDERS}")
    launches = []
    with on_triton(capability, lambda *launch: launches.append(_launch(*launch, order, races)), verified):
        yield launches


def _launch(kernel: Kernel, grid: tuple[int, ...], arguments: Any, order: str, races: bool) -> Launch:
    about, ptx = kernel.metadata, kernel.file("ptx").read_text()
    _check_limits(kernel, grid)
    machine, (program, library) = _machine(), _load(ptx)
    parameters, storages = [], {}
    for kind, value in kernel.parameters(arguments):
        if kind[0] == "*":
            storage = getattr(value, "base", value).untyped_storage()
            storages[storage.data_ptr()], value = storage.nbytes(), value.data_ptr()
        elif kind in ("fp32", "fp64"):
            value = int.from_bytes(struct.pack("f" if kind == "fp32" else "d", value), "little")
        elif not re.fullmatch(r"[iu]\d+", kind):
            raise Unsupported(f"an argument of type {kind}")
        parameters.append(value % 2**64)
    parameters += [0, 0]  # Triton's two scratch buffers
    if len(parameters) != program.parameters:
        raise Unsupported(f"{kernel.name} takes {program.parameters} parameters, not {len(parameters)}")
    pointers = (library.kernel, _array(parameters), _array([n for pair in storages.items() for n in pair]))
    job = _Job(
        *(ctypes.cast(each, ctypes.c_void_p) for each in pointers),
        len(storages), program.registers, 32 * about.num_warps, about.shared, grid, order == "reverse", races,
    )  # fmt: skip
    machine.launch(ctypes.byref(job))
    if job.fault:
        lines = ptx.split("\n")[: job.line]
        place = "".join([line.partition("//")[2] for line in lines if line.lstrip().startswith(".loc")][-1:])
        raise Fault(
            f"{kernel.name}, {job.fault.decode()}\nPTX line {job.line}: {lines[-1].strip()} //{place}"
        )
    blocks = grid[0] * grid[1] * grid[2]
    counts = (job.barriers // blocks, job.sectors, job.useful, kernel.resources()["STACK"])
    return Launch(kernel.name, blocks, about.num_warps, *counts)


def _check_limits(kernel: Kernel, grid: tuple[int, ...]) -> None:
    about = kernel.metadata
    if about.num_ctas > 1:
        raise Unsupported("clusters of blocks")
    if not all(0 < side <= most for side, most in zip(grid, _MOST_GRID, strict=True)):
        raise Fault(f"{kernel.name} has the grid {grid}")
    # Triton itself checks the threads and the shared memory.
    registers = triton.cdiv(kernel.resources()["REG"], 8) * 8 * 32 * about.num_warps
    if registers > _MOST_REGISTERS:
        raise Fault(f"{kernel.name} needs {registers} registers, and a block has {_MOST_REGISTERS}")


def _array(values: list[int]) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)


@cache
def _machine() -> ctypes.CDLL:
    return ctypes.CDLL(_build((_HERE / "machine.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)


@cache
def _load(ptx: str) -> tuple[Program, ctypes.CDLL]:
    program = translate(ptx)
    return program, ctypes.CDLL(_build(program.source, "-O0"))  # optimising would take longer than running


def _build(source: str, level: str) -> str:
    """Libraries are kept in Triton's cache."""
    digest = hashlib.sha256(
        f"{source}{(_HERE / 'machine.h').read_text()}{_FLAGS}{level}".encode()
    ).hexdigest()
    library = Path(triton.knobs.cache.dir, __name__, f"{digest}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "g++"), *_FLAGS, level, f"-I{_HERE}", "-xc++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        partial.replace(library)
    return str(library)

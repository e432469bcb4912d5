"""Compiles the CUDA backend for sm_90, and lists the kernels that a call would launch. It needs nvcc."""

import ctypes
import re
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from unittest import mock

import triton

import structdrop as sd
from structdrop._backends.native import build, recipes, toolchain
from structdrop._backends.native.binding import Native

from .sass import Launch


@cache
def _recorder() -> tuple[Native, Path, dict[int, str]]:
    """The backend, its binary, and the names of that binary's functions by their places."""
    recipe, source = recipes.cuda(90), Path(__file__).with_name("recorder.cu")
    (_, step), bindings = recipe.sources
    # The cache's key does not cover a source outside csrc/, so its time of change goes into a flag.
    flags = (*step.flags, f"-I{toolchain.SOURCES}", f"-DCHANGED={source.stat().st_mtime_ns}")
    recipe = recipe._replace(
        backend="recorder", sources=((str(source), step._replace(flags=flags)), bindings)
    )
    binary = build.ensure_built(recipe)
    symbols = re.findall(r"^(\w+) [tTwW] (_ZN\S+)$", subprocess.check_output(["nm", binary], text=True), re.M)
    return Native(build.load(recipe)), binary, {int(place, 16): name for place, name in symbols}


def kernel_names() -> set[str]:
    """Those of all the kernels in the binary."""
    _, binary, _ = _recorder()
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return {_name_of(symbol) for symbol in re.findall(r"Function (\w+):", listing)}


def _name_of(symbol: str) -> str:
    return re.search(r"[a-z_]+_kernel", symbol)[0]


def compile_launches(call: Callable[[], object]) -> list[Launch]:
    """Run `call`, on CPU tensors, and write down each kernel in place of launching it."""
    backend, binary, symbols = _recorder()
    with mock.patch("structdrop._backends.try_load", return_value=backend), sd.use_backend("cuda"):
        call()
    take_notes = ctypes.CDLL(str(binary)).take_notes
    take_notes.restype = ctypes.c_char_p
    launches = []
    for place, *shape, parameters in map(str.split, take_notes().decode().splitlines()):
        symbol = symbols[int(place)].replace("structdropL", "structdrop")  # on the host it is static
        launches.append(Launch(_name_of(symbol), binary, symbol, *map(int, shape), bytes.fromhex(parameters)))
    return launches

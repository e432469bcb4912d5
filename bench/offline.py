"""Compiles the Triton kernels that a call would launch, for a GPU that need not be there.

The call goes through Triton's own launcher, so each kernel is specialised as it would be on that GPU.
This needs a process without TRITON_INTERPRET.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import structdrop as sd
from structdrop._backends.triton import entries

from . import sass


class Compiled(NamedTuple):
    name: str
    registers: int
    stack: int
    shared: int
    instructions: int  # of all threads together


@contextmanager
def _posing_as(capability: int) -> Iterator[None]:
    """Within it, CPU tensors go to the Triton backend, and Triton sees a GPU."""
    # Triton keeps its kernels by device, so each architecture poses as another one.
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch("structdrop._backends.try_load", return_value=entries),
        sd.use_backend("triton"),
    ):
        yield


def compile_launches(call: Callable[[], object], capability: int) -> list[Compiled]:
    """Run `call`, on CPU tensors, and compile each kernel in place of launching it."""
    run, launches = triton.JITFunction.run, []

    def compile_only(function: Any, *arguments: Any, grid: tuple[int], warmup: bool, **options: Any) -> None:
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        launches.append(_describe(kernel, grid[0], dict(zip(function.arg_names, arguments, strict=True))))

    with _posing_as(capability), mock.patch.object(triton.JITFunction, "run", compile_only):
        call()
    return launches


def count_compilations(call: Callable[[], object]) -> int:
    """How many kernels `call` would make Triton compile, of those that this process has not."""
    keys = set()

    def note(function: Any, key: str, *_: Any) -> None:
        keys.add((function.__name__, key))

    with _posing_as(90), mock.patch.object(triton.JITFunction, "_do_compile", note):
        call()
    return len(keys)


def _describe(kernel: Any, programs: int, arguments: dict[str, Any]) -> Compiled:
    trips = 1
    if kernel.name == "fused_kernel":
        tiling = type(arguments["TILING"])(*(field.value for field in arguments["TILING"]))
        size = arguments["size"] * (1 if tiling.interleaved else tiling.vector)
        trips = triton.cdiv(size, 8 * tiling.groups * tiling.chunks)
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        ((_, used),) = sass.resources(cubin)
        issued = sass.instructions(cubin, trips) * kernel.metadata.num_warps * 32 * programs
    return Compiled(kernel.name, *used, kernel.metadata.shared, issued)

"""Compiles the Triton kernels that a call would launch, for a GPU that need not be there.

The call goes through Triton's own launcher, so each kernel is specialised as it would be on that GPU.
This needs a process without TRITON_INTERPRET.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import structdrop as sd
from structdrop._backends.triton import entries

from .sass import Launch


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


def compile_launches(call: Callable[[], object], capability: int) -> list[Launch]:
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


def _describe(kernel: Any, programs: int, arguments: dict[str, Any]) -> Launch:
    parameters = b""
    for name, kind in kernel.src.signature.items():
        if isinstance(kind, str) and kind != "constexpr":
            size, value = 4 if kind == "i32" else 8, arguments[name]
            parameters += bytes(-len(parameters) % size)
            parameters += (value.data_ptr() if kind[0] == "*" else value).to_bytes(
                size, "little", signed=True
            )
    cubin, about = Path(kernel.metadata_group[f"{kernel.name}.cubin"]), kernel.metadata
    return Launch(kernel.name, cubin, kernel.name, programs, 32 * about.num_warps, about.shared, parameters)

"""Compiles the Triton kernels that a call would launch, for a GPU that need not be there.

The call takes the backend's real way to Triton's launcher, so each kernel is specialised as on that GPU.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import triton

import structdrop as sd
from structdrop import _backends
from structdrop._backends import first_use
from structdrop._backends.interface import Backend
from structdrop._backends.triton.backend import Triton

from .driver import Kernel, OnLaunch, posing_as
from .sass import Launch

# Triton keeps its kernels by device, and none is ever compiled for this one.
_UNUSED_CAPABILITY = 87

# How `struct` packs each kind of number that a kernel takes.
_FORMS = {"i32": "<i", "i64": "<q", "fp32": "<f"}


@contextmanager
def standing_in(name: str, backend: Backend) -> Iterator[None]:
    """Within it, the backend called `name` is `backend`."""
    real = _backends.try_load

    def try_load(asked: str, device: Any) -> Backend | str:
        return backend if asked == name else real(asked, device)

    with mock.patch.object(_backends, "try_load", try_load):
        yield


@contextmanager
def on_triton(capability: int, on_launch: OnLaunch, verified: bool = False) -> Iterator[None]:
    """Within it, layers run on a new Triton backend on any device, and `on_launch` gets the launches.

    Kernels are admitted with no trial, unless they are to be `verified`.
    """
    with (
        nullcontext() if verified else first_use.unchecked(),
        posing_as(capability, on_launch),
        standing_in("triton", Triton(capability)),
        sd.use_backend("triton"),
    ):
        yield


def compile_launches(call: Callable[[], object], capability: int) -> list[Launch]:
    """Run `call`, on CPU tensors, and compile each kernel in place of launching it."""
    launches = []
    with on_triton(capability, lambda *launch: launches.append(_describe(*launch))):
        call()
    return launches


@contextmanager
def compiling_nothing(verified: bool = False) -> Iterator[set[tuple[str, str]]]:
    """Within it, no kernel is compiled or run. It yields a set of those that a new process would compile."""
    keys = set()

    def note(function: Any, key: str, *_: Any) -> None:
        keys.add((function.__name__, key))
        raise _Noted(function.__name__, key.encode())

    def warmup(function: Any, *arguments: Any, **options: Any) -> _Idle:
        try:
            return real_warmup(function, *arguments, **options)
        except _Noted as noted:
            return _Idle(*noted.args)

    real_warmup = triton.JITFunction.warmup
    with (
        on_triton(_UNUSED_CAPABILITY, lambda *_: None, verified),
        mock.patch.object(triton.JITFunction, "_do_compile", note),
        mock.patch.object(triton.JITFunction, "warmup", warmup),
    ):
        yield keys


class _Noted(Exception):
    """It ends a compilation before its start, and carries the kernel's name and key."""


class _Idle:
    """A compiled kernel that does nothing."""

    function = packed_metadata = None

    def __init__(self, name: str, kernel: bytes) -> None:
        self.name, self.kernel = name, kernel

    def run(self, *_: Any) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self.run


def _describe(kernel: Kernel, grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> Launch:
    parameters = b""
    for kind, value in kernel.parameters(arguments):
        form, number = ("<Q", value.data_ptr()) if kind[0] == "*" else (_FORMS[kind], value)
        parameters += bytes(-len(parameters) % struct.calcsize(form)) + struct.pack(form, number)
    about, programs = kernel.metadata, grid[0] * grid[1] * grid[2]
    threads = 32 * about.num_warps
    return Launch(kernel.name, kernel.file("cubin"), kernel.name, programs, threads, about.shared, parameters)

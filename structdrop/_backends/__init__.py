"""Chooses a backend for a tensor, loads it on first use, and goes on to the next one if it fails."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.checks import check_choice
from .interface import Backend, Unavailable
from .reference import Reference

NAMES = ("triton", "cuda", "cpu", "reference")

PREFERENCE = {"cuda": ("triton", "cuda", "reference"), "cpu": ("cpu", "reference")}

_Result = TypeVar("_Result")

# One for the whole process, since autograd and DataParallel run layers on threads of their own.
_requested: str | None = None

_defaults: dict[torch.device, str] = {}

# Why a backend that loaded has since been given up.
_failures: dict[tuple[str, torch.device], str] = {}


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run layers on one backend, and raise where that one cannot run.

    It holds for every thread, and overrides the `STRUCTDROP_BACKEND` variable.

    Args:
        name: `"triton"`, `"cuda"`, `"cpu"` or `"reference"`.

    Example:
        >>> with sd.use_backend("reference"):
        ...     y = sd.DropBlock()(torch.randn(2, 8, 16, 16))
    """
    global _requested
    check_choice("backend", name, NAMES)
    previous, _requested = _requested, name
    try:
        yield
    finally:
        _requested = previous


def backend_for(x: Tensor) -> str:
    """The name of the backend that would run for a tensor. The first call may build it.

    Args:
        x: any tensor. Only its device matters.

    Example:
        >>> sd.backend_for(torch.ones(1, device="meta"))
        'reference'
    """
    name = _asked_for()
    if not name:
        return _defaults.get(x.device) or _choose_default(x.device)
    if name not in NAMES:
        check_choice("STRUCTDROP_BACKEND", name, NAMES)
    backend = try_load(name, x.device)
    if isinstance(backend, str):
        raise _cannot_run(name, x.device, backend)
    return name


def on_backend(name: str | None, work: Callable[..., _Result], x: Tensor, *arguments: Any) -> _Result:
    """`work(backend, x, *arguments)`, on the backend called `name`, or else on `backend_for(x)`.

    Triton compiles as it goes, and so can fail at any call. Only a call's last launch writes its output, so
    the next backend can start the call again.
    """
    name = name or backend_for(x)
    backend = try_load(name, x.device)
    if isinstance(backend, str):
        raise _cannot_run(name, x.device, backend)
    try:
        return work(backend, x, *arguments)
    except Unavailable as error:
        if _asked_for():
            raise _cannot_run(name, x.device, str(error)) from error
        if (name, x.device) not in _failures:
            _failures[name, x.device] = str(error)
            _choose_default(x.device)
    return on_backend(None, work, x, *arguments)


@cache
def try_load(name: str, device: torch.device) -> Backend | str:
    """The backend, or the reason that it cannot run on `device`."""
    try:
        if name == "reference":
            return Reference()
        if name == "triton":
            from . import triton

            return triton.load(device)
        from . import native

        return native.load(name, device)
    except Unavailable as error:
        return str(error)
    except ImportError as error:
        return f"a package that it needs does not import ({error}). Install structdrop with its dependencies."


def _asked_for() -> str | None:
    return _requested or os.environ.get("STRUCTDROP_BACKEND")


def _cannot_run(name: str, device: torch.device, reason: str) -> RuntimeError:
    return RuntimeError(f"structdrop's {name!r} backend cannot run on {device}: {reason}")


def _choose_default(device: torch.device) -> str:
    passed_over = []
    for name in PREFERENCE.get(device.type, ("reference",)):
        backend = _failures.get((name, device)) or try_load(name, device)
        if not isinstance(backend, str):
            break
        passed_over.append(f"The {name!r} backend cannot run: {backend}")
    if passed_over:
        warnings.warn(
            "\n".join([f"structdrop falls back to {name!r} on {device}.", *passed_over]), stacklevel=2
        )
    _defaults[device] = name
    return name

"""Chooses a backend for a tensor, and loads it on first use."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from .._spec import check_choice
from . import reference
from .interface import Backend, Unavailable

NAMES = ("triton", "cuda", "cpu", "reference")

PREFERENCE = {"cuda": ("triton", "cuda", "reference"), "cpu": ("cpu", "reference")}

# One for the whole process, since autograd and DataParallel run layers on threads of their own.
_requested: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run layers on `"triton"`, `"cuda"`, `"cpu"` or `"reference"`, and raise where that one cannot run.

    It holds for every thread, and overrides the `STRUCTDROP_BACKEND` variable.
    """
    global _requested
    check_choice("backend", name, NAMES)
    previous, _requested = _requested, name
    try:
        yield
    finally:
        _requested = previous


def backend_for(x: Tensor) -> str:
    """The name of the backend that would run for `x`. The first call may build it."""
    name = _requested or os.environ.get("STRUCTDROP_BACKEND")
    if not name:
        return _default(x.device)
    check_choice("STRUCTDROP_BACKEND", name, NAMES)
    load_backend(x, name)
    return name


def load_backend(x: Tensor, name: str | None) -> Backend:
    """The backend called `name`, or else the one that `backend_for` names."""
    backend = try_load(name or backend_for(x), x.device)
    if isinstance(backend, str):
        raise RuntimeError(f"structdrop's {name!r} backend cannot run on {x.device}: {backend}")
    return backend


@cache
def try_load(name: str, device: torch.device) -> Backend | str:
    """The backend, or the reason that it cannot run on `device`."""
    try:
        if name == "reference":
            return reference
        if name == "triton":
            from . import triton

            return triton.load(device)
        from . import native

        return native.load(name, device)
    except Unavailable as error:
        return str(error)
    except ImportError as error:
        return f"a package that it needs does not import ({error}). Install structdrop with its dependencies."


@cache
def _default(device: torch.device) -> str:
    passed_over = []
    for name in PREFERENCE.get(device.type, ("reference",)):
        backend = try_load(name, device)
        if not isinstance(backend, str):
            break
        passed_over.append(f"The {name!r} backend cannot run: {backend}")
    if passed_over:
        warnings.warn(
            "\n".join([f"structdrop falls back to {name!r} on {device}.", *passed_over]), stacklevel=2
        )
    return name

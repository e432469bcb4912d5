"""Chooses a backend for a tensor, loads it on first use, and goes on to the next one if it fails."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.checks import check_choice
from .first_use import CannotVerify, call_verified
from .interface import Backend, Unavailable
from .reference import Reference

NAMES = ("triton", "cuda", "cpu", "reference")

PREFERENCE = {"cuda": ("triton", "cuda", "reference"), "cpu": ("cpu", "reference")}

_REPORTED = ("structdrop", "torch", "triton")

_Result = TypeVar("_Result")

# One for the whole process, since autograd and DataParallel run layers on threads of their own.
_requested: str | None = None

_defaults: dict[torch.device, str] = {}

# Each device, with each fallback on it of which the user has been told.
_warned: set[tuple[torch.device, str]] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """A context manager that runs layers on one backend, and raises an error if that backend cannot run.

    It applies to all threads, and overrides the `STRUCTDROP_BACKEND` environment variable. In eager mode,
    the backward pass runs on the same backend as its forward pass.

    Args:
        name: `"triton"`, `"cuda"`, `"cpu"` or `"reference"`.

    Examples:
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
    """Return the name of the backend that layers would use for a tensor. The first call may compile it.

    Args:
        x: any tensor. Only its device matters.

    Examples:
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

    Kernels are compiled and verified as they are first needed, and so can fail at any call. Only a call's
    last launch overwrites its input, so the next backend can start the call again.
    """
    name = name or backend_for(x)
    backend = try_load(name, x.device)
    if isinstance(backend, str):
        raise _cannot_run(name, x.device, backend)
    try:
        return work(backend, x, *arguments)
    except Unavailable:
        pass
    return _verify_or_fall_back(name, work, x, *arguments)


def _verify_or_fall_back(name: str, work: Callable[..., _Result], x: Tensor, *arguments: Any) -> _Result:
    faults: dict[str, str] = {}  # each with the first backend that had it
    for label, backend in _in_order_from(name, x.device):
        try:
            if isinstance(backend, str):
                raise Unavailable(backend)
            result = call_verified(partial(work, backend, x, *arguments), work, backend, x, *arguments)
            break
        except Unavailable as error:
            if _asked_for():
                raise _cannot_run(name, x.device, f"{error} {_how_to_report()}") from error
            faults.setdefault(str(error), label)
            if isinstance(error, CannotVerify):  # nor could the kernels of any other backend
                label, result = _label("reference"), work(try_load("reference", x.device), x, *arguments)
                break
    if faults and (x.device, label) not in _warned:
        causes = [f"{each.capitalize()} cannot run: {fault}" for fault, each in faults.items()]
        _warn(x.device, label, [*causes, _how_to_report()], " for some inputs")
    return result


def _in_order_from(name: str, device: torch.device) -> Iterator[tuple[str, Backend | str]]:
    """Each is loaded only if it is reached. The last is the reference, which always runs."""
    order = PREFERENCE.get(device.type, ("reference",))
    for each in order[order.index(name) :] if name in order else (name, *order):
        backend = try_load(each, device)
        yield _label(each), backend
        if not isinstance(backend, str) and backend.simpler is not None:
            yield f"the general kernels of {each!r}", backend.simpler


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
        return (
            f"a required package could not be imported ({error}). Reinstall structdrop with its dependencies."
        )


def _asked_for() -> str | None:
    return _requested or os.environ.get("STRUCTDROP_BACKEND")


def _cannot_run(name: str, device: torch.device, reason: str) -> RuntimeError:
    return RuntimeError(f"structdrop's {name!r} backend cannot run on {device}: {reason}")


def _choose_default(device: torch.device) -> str:
    passed_over = []
    for name in PREFERENCE.get(device.type, ("reference",)):
        backend = try_load(name, device)
        if not isinstance(backend, str):
            break
        passed_over.append(f"The {name!r} backend cannot run: {backend}")
    if passed_over:
        _warn(device, _label(name), passed_over)
    _defaults[device] = name
    return name


def _label(name: str) -> str:
    return f"the {name!r} backend"


def _warn(device: torch.device, fallback: str, causes: list[str], scope: str = "") -> None:
    _warned.add((device, fallback))
    warnings.warn(
        "\n".join([f"structdrop falls back to {fallback} on {device}{scope}.", *causes]), stacklevel=2
    )


def _how_to_report() -> str:
    versions = [f"{name} {sys.modules[name].__version__}" for name in _REPORTED if sys.modules.get(name)]
    return (
        f"Versions: {', '.join(versions)}. In a bug report, include this message and the output of "
        "`python -m structdrop check`."
    )

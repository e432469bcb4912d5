"""Keeps a GPU kernel from running on a user's data until it has agreed with the reference.

Before a backend first launches a compiled kernel, it calls `admit`, which raises `Unverified` for a new one.
`call_verified` catches that, runs a trial on generated input, and starts the call again. That is safe because
only a call's last launch overwrites its input. The trials themselves are in `structdrop._verification`.
"""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .folders import cache_folder
from .interface import Backend, Unavailable, is_out_of_memory

_Result = TypeVar("_Result")


class Kernel(NamedTuple):
    name: str
    device: int  # the GPU's index
    code: bytes  # its binary, or something that identifies that


class Unverified(Unavailable):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(f"{kernel.name} has not been verified.")
        self.kernel = kernel


class CannotVerify(Unavailable):
    """A kernel is first needed during a CUDA graph's capture, where no trial can run."""


# Takes a backend and the arguments of a call. It yields comparisons with the reference, the cheapest first,
# which should launch the kernels that the call does. Each raises an AssertionError on a wrong result.
Trial = Callable[..., Iterable[Callable[[], None]]]

# By the function that does the call's work.
TRIALS: dict[Callable[..., Any], Trial] = {}

_passed: set[Kernel] = set()
_faults: dict[Kernel, str] = {}
_this_thread = threading.local()
_is_unchecked = False


def admit(kernel: Kernel) -> bool:
    """Raise unless the kernel may run. Returns False if it may do so only this once, as part of a trial."""
    if kernel in _passed or _is_unchecked:
        return True
    if kernel in _faults:
        raise Unavailable(_faults[kernel])
    if _has_passed_before(kernel):
        _passed.add(kernel)
        return True
    if getattr(_this_thread, "launched", None) is None:
        raise Unverified(kernel)
    _this_thread.launched.add(kernel)
    return False


def call_verified(
    call: Callable[[], _Result], work: Callable[..., Any], backend: Backend, *arguments: Any
) -> _Result:
    """`call()`, which launches the kernels that `work(backend, *arguments)` would."""
    while True:
        try:
            return call()
        except Unverified as error:
            kernel = error.kernel
        if arguments[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise CannotVerify(
                f"{kernel.name} cannot be verified while a CUDA graph is being captured. Run one warm-up "
                "step before the capture."
            )
        # A new thread has none of the caller's modes, transforms, autocast, stream or memory pool.
        with _allowing_synchronisation(arguments[0].device):
            _on_a_new_thread(_verify, kernel, TRIALS[work](work, backend, *arguments))


@contextmanager
def on_trial() -> Iterator[set[Kernel]]:
    """Within it, this thread may launch unverified kernels. It yields the set to which they are added."""
    before, _this_thread.launched = getattr(_this_thread, "launched", None), set()
    try:
        yield _this_thread.launched
    finally:
        _this_thread.launched = before


@contextmanager
def unchecked() -> Iterator[None]:
    """Within it, every kernel is admitted. It is for callers that compare the results themselves."""
    global _is_unchecked
    before, _is_unchecked = _is_unchecked, True
    try:
        yield
    finally:
        _is_unchecked = before


@cache
def describe(device: int) -> tuple[str, str | None]:
    """The GPU's name, and its driver's version if NVIDIA's management library can tell it."""
    name, version = torch.cuda.get_device_name(device), ctypes.create_string_buffer(80)
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        if library.nvmlInit_v2() == 0:
            library.nvmlSystemGetDriverVersion(version, len(version))
            library.nvmlShutdown()
    return name, version.value.decode() or None


def _on_a_new_thread(function: Callable[..., None], *arguments: Any) -> None:
    """An executor would refuse this once the main thread has ended, though another may still be training."""
    errors = []

    def run() -> None:
        try:
            function(*arguments)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()


def _verify(kernel: Kernel, comparisons: Iterable[Callable[[], None]]) -> None:
    """Leave the kernel among those that have passed, or among the faults."""
    try:
        for compare in comparisons:
            with torch.no_grad(), on_trial() as launched:
                compare()
            for each in launched:
                _record_pass(each)
            if kernel in _passed:
                return
        fault = "it is only used for inputs that are too large to compare with the reference"
    except Exception as error:  # kernels and their launches fail in many ways
        # After an error on the device, no backend can run.
        if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
            raise
        fault = " ".join(str(error).split()).rstrip(".")
    gpu, driver = describe(kernel.device)
    digest = hashlib.sha256(kernel.code).hexdigest()[:12]
    _faults[kernel] = f"{kernel.name} ({digest}) failed verification on {gpu}, driver {driver}: {fault}."


def _record_pass(kernel: Kernel) -> None:
    _passed.add(kernel)
    # With a cache that cannot be written, each process verifies again.
    with suppress(OSError, Unavailable):
        if file := _file_of(kernel):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()


def _has_passed_before(kernel: Kernel) -> bool:
    with suppress(OSError, Unavailable):
        file = _file_of(kernel)
        return file is not None and file.exists()
    return False


def _file_of(kernel: Kernel) -> Path | None:
    """The empty file that records a pass. Under an unknown driver, none is recorded."""
    gpu, driver = describe(kernel.device)
    if driver is None:
        return None
    return cache_folder() / "verified" / hashlib.sha256(f"{gpu}, {driver}".encode() + kernel.code).hexdigest()


@contextmanager
def _allowing_synchronisation(device: torch.device) -> Iterator[None]:
    """A trial waits for its results, which torch's debug mode would report as the caller's fault."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)

"""A Triton driver for a GPU that is not there.

Triton specialises, compiles and loads each kernel as it would for that GPU, and all its ways of launching
one end here, in a function of the caller's. This needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

# The most that one block can have, by compute capability.
_SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}
SHARED_BYTES = {capability: 1024 * size for capability, size in _SHARED_KIB.items()}
THREADS = 1024
PROCESSORS = 132  # an H100's


class Kernel(NamedTuple):
    """One compilation."""

    name: str
    metadata: Any
    kinds: tuple[Any, ...]  # of each argument, such as "*bf16", "i32" or "constexpr"

    def file(self, suffix: str) -> Path:
        """One of the compiler's products, such as "ptx" or "cubin"."""
        files = get_cache_manager(self.metadata.hash).get_group(f"{self.name}.json")
        return Path(files[f"{self.name}.{suffix}"])

    def parameters(self, arguments: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
        """The kind and the value of each argument that is not compiled in."""
        return _flatten(self.kinds, arguments)

    def resources(self) -> dict[str, int]:
        """What a thread needs, such as "REG" and "STACK"."""
        return _resources(self.file("cubin"))


OnLaunch = Callable[[Kernel, tuple[int, int, int], tuple[Any, ...]], None]


@contextmanager
def posing_as(capability: int, on_launch: OnLaunch) -> Iterator[None]:
    """Within it, Triton sees a GPU, and a launch is a call of `on_launch(kernel, grid, arguments)`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton compiles nothing while TRITON_INTERPRET is set")
    driver = SimpleNamespace(
        # Triton keeps its kernels by device, so each architecture poses as another one.
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {
                "max_shared_mem": SHARED_BYTES[device],
                "multiprocessor_count": PROCESSORS,
            },
            load_binary=lambda *_: (None, None, 0, 0, THREADS),
        ),
        launcher_cls=_Launcher,
        on_launch=on_launch,
    )
    with mock.patch.object(type(triton.runtime.driver), "active", driver):
        yield


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._kernel = Kernel(metadata.name, metadata, tuple(source.signature.values()))

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The kernel's own arguments come last, after the stream, the hooks and the like."""
        triton.runtime.driver.active.on_launch(self._kernel, (x, y, z), rest[-len(self._kernel.kinds) :])


def _flatten(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair)
    elif kind != "constexpr":
        yield kind, value


@cache
def _resources(cubin: Path) -> dict[str, int]:
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}

"""Host time of forward plus backward, over that of `F.dropout` on a tiny tensor. It needs gcc, and no GPU.

python -m bench.host > bench/results/host.csv

Triton's rows go through its real launcher, to a driver that runs nothing.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd
import torch
import torch._dynamo  # before the stub is loaded, or it would look for a GPU
import triton
from torch import Tensor
from triton.backends.nvidia.driver import CudaDriver

import structdrop as sd
from structdrop import _backends
from structdrop._backends import first_use
from structdrop._backends.triton.backend import Triton
from tools.offline.triton_kernels import standing_in

from .machine import describe

ROUNDS, CALLS = 31, 100
FLOOR = "F.dropout"


class Contender(NamedTuple):
    backend: str
    name: str
    layer: Callable[[Tensor], Tensor]
    x: Tensor


def contenders() -> list[Contender]:
    tiny = torch.randn(2, 4, 8, 8, requires_grad=True)
    stage = torch.empty(2, 2048, 7, 7, dtype=torch.bfloat16, requires_grad=True)
    found = [Contender("cpu", FLOOR, torch.nn.Dropout(0.1), tiny)]
    for backend, x in (("triton", stage), ("cpu", tiny)):
        layers = {kind.__name__: kind(0.1) for kind in (sd.ProbDropBlock, sd.DropBlock, sd.Dropout)}
        found += [Contender(backend, name, layer, x) for name, layer in layers.items()]
        found.append(Contender(backend, "add_relu", _tail(layers["ProbDropBlock"], x.detach().clone()), x))
    return found


def _tail(layer: torch.nn.Module, residual: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: sd.fused.add_relu(layer, x, residual)


def load_stub_driver(folder: str) -> ctypes.c_long:
    """Returns the driver's count of launches."""
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).parents[1] / "tools/offline/stub_driver.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    torch.cuda.is_available()  # so that torch has looked before the stub is there
    # Triton's launcher is linked against the stub, so it must not land in the real cache.
    os.environ |= {"TRITON_LIBCUDA_PATH": folder, "TRITON_CACHE_DIR": folder}
    stub = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    return ctypes.c_long.in_dll(stub, "launches")


def microseconds(contender: Contender) -> float:
    backend, _, layer, x = contender
    dy = torch.zeros_like(x)
    # As the default, since a backend that is asked for by name takes another way.
    with mock.patch.dict(_backends._defaults, {x.device: backend}):
        start = time.thread_time()
        for _ in range(CALLS):
            torch.autograd.grad(layer(x), x, dy)
        return (time.thread_time() - start) * 1e6 / CALLS


def main() -> None:
    torch.set_num_threads(1)
    every = contenders()
    with tempfile.TemporaryDirectory() as folder, standing_in("triton", Triton(0)), first_use.unchecked():
        launches = load_stub_driver(folder)
        rounds = [[microseconds(each) for each in every] for _ in range(ROUNDS)]
    on_triton = sum(each.backend == "triton" for each in every)
    assert launches.value >= 2 * on_triton * ROUNDS * CALLS, "the kernels were not launched"
    floors, *others = zip(*rounds, strict=True)
    rows = [
        {
            "backend": contender.backend,
            "contender": contender.name,
            "microseconds": round(statistics.median(times), 1),
            "times_dropout": round(statistics.median(a / b for a, b in zip(times, floors, strict=True)), 2),
            **describe("cpu"),
        }
        for contender, times in zip(every, [floors, *others], strict=True)
    ]
    pd.DataFrame(rows, dtype=object).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    main()

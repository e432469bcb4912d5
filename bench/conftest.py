"""Options of the benchmark, and its CSV file."""

import ctypes
import platform
from pathlib import Path
from typing import Any

import pandas as pd
import pytest
import torch

from tools.gpu_faults import RESUMED

from .machine import describe

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_PR_SET_THP_DISABLE = 41
_HEAP_BYTES_A_SAMPLE = 2**28


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.addoption("--batch", type=int, help="default: 256 on a GPU, 16 on a CPU")
    parser.addoption(
        "--csv", type=Path, help="write the results to this file, each as soon as it is measured"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.option.batch = config.option.batch or (256 if config.option.device == "cuda" else 16)
    # glibc then keeps all that is freed, so no timed loop has page faults. And with huge pages off, the CPU
    # kernel's request for them gives it nothing that the others lack.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        if config.option.device == "cpu":
            # Otherwise the heap still grows in the first timed loops, and the floor pays for that most.
            torch.ones(config.option.batch * _HEAP_BYTES_A_SAMPLE, dtype=torch.uint8)


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> str:
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session")
def record(pytestconfig: pytest.Config, device: str) -> Any:
    if pytestconfig.getoption("csv") and pytestconfig._benchmarksession.disabled:
        pytest.exit(
            "timing is off, so --csv would stay empty; leave out -n, --dist and --benchmark-disable", 4
        )
    rows, machine, path = [], describe(device), pytestconfig.getoption("csv")
    # A run that goes on after a fault on the GPU keeps the rows from before it.
    if path and path.exists() and pytestconfig.stash.get(RESUMED, False):
        rows = pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")

    def add(group: str, workload: object, contender: str, **results: float) -> None:
        rows.append({"group": group, "workload": workload, "contender": contender} | results | machine)
        if path:
            pd.DataFrame(rows, dtype=object).to_csv(path, index=False)

    return add

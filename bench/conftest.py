"""Options of the benchmark, and its CSV file."""

import csv
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest
import torch
from cpuinfo import get_cpu_info

from .contenders import contenders, workloads


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.addoption("--batch", type=int, help="default: 256 on a GPU, 32 on a CPU")
    parser.addoption(
        "--csv", type=Path, help="write the results to this file, each as soon as it is measured"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    device = metafunc.config.getoption("device")
    batch = metafunc.config.getoption("batch") or (256 if device == "cuda" else 32)
    cases = [
        (each, name)
        for each in workloads(batch, (torch.bfloat16, torch.float32))
        for name in contenders(device)
    ]
    metafunc.parametrize(("workload", "contender"), cases, ids=str)


def _machine(device: str) -> dict[str, str]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        hardware = f"{get_cpu_info().get('brand_raw', 'CPU')}, {vectors}, {threads} threads"
    versions = " ".join(f"{name}={version(name)}" for name in ("torch", "triton", "torchvision", "timm"))
    return {"hardware": hardware, "versions": versions}


@pytest.fixture(scope="session")
def record(pytestconfig: pytest.Config) -> Any:
    rows, machine = [], _machine(pytestconfig.getoption("device"))

    def add(row: dict[str, Any]) -> None:
        rows.append(row | machine)
        if path := pytestconfig.getoption("csv"):
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)

    return add

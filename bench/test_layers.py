"""Forward plus backward of each contender, on each workload."""

from functools import lru_cache
from typing import Any

import pytest
import torch
from torch import Tensor

import structdrop as sd

from .contenders import FLOOR, backend_of, contenders
from .memory import saved_bytes
from .timing import forward_and_backward, measure
from .workloads import Workload, workloads


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    device, chosen = metafunc.config.getoption("device"), workloads(metafunc.config.getoption("batch"))
    if device == "cpu":
        # Small outputs leave gaps in the heap. A large one placed there would escape its page faults.
        chosen.sort(key=lambda each: -each.bytes)
    cases = [(each, name) for each in chosen for name in contenders(each, device)]
    metafunc.parametrize(("workload", "contender"), cases, ids=str)


@lru_cache(maxsize=1)
def _inputs(workload: Workload, device: str) -> tuple[Tensor, Tensor]:
    x = workload.activations(device)
    return x, torch.randn_like(x)


def test_layer(benchmark: Any, record: Any, device: str, workload: Workload, contender: str) -> None:
    makers, (x, dy) = contenders(workload, device), _inputs(workload, device)
    layer, floor = makers[contender](), makers[FLOOR]()
    benchmark.group = str(workload)
    with sd.use_backend(backend_of(contender)):
        if results := measure(benchmark, *(forward_and_backward(f, x, dy) for f in (layer, floor)), device):
            bits = round(8 * saved_bytes(layer, x) / x.numel(), 2)
            record(workload.group, workload, contender, **results, saved_bits_an_element=bits)

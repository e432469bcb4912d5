"""Forward plus backward of each contender, on each workload: alone, and as the end of a residual block."""

from functools import lru_cache
from typing import Any

import pytest
import torch

import structdrop as sd

from .agreement import assert_agrees_with_the_reference
from .contenders import FLOOR, PLAIN_TAIL, backend_of, contenders, is_headline, tails
from .memory import saved_bytes
from .timing import Batch, batches_past_the_cache, measure_layer
from .workloads import Workload, workloads


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    device, chosen = metafunc.config.getoption("device"), workloads(metafunc.config.getoption("batch"))
    makers = contenders
    if metafunc.function is test_tail:
        chosen, makers = [each for each in chosen if each.group == "ResNet-50"], tails
    cases = [
        pytest.param(each, name, marks=[pytest.mark.headline] * (each.is_headline and is_headline(name)))
        for each in chosen
        for name in makers(each, device)
    ]
    metafunc.parametrize(("workload", "contender"), cases, ids=str)


@lru_cache(maxsize=1)
def _batches(workload: Workload, device: str, tail: bool) -> list[Batch]:
    def new_batch() -> Batch:
        if tail:
            inputs = tuple(workload.empty(device).normal_().requires_grad_() for _ in ("x", "residual"))
        else:
            inputs = (workload.activations(device),)
        return Batch(inputs, torch.randn_like(inputs[0]))

    return batches_past_the_cache(new_batch)


def _measure(benchmark: Any, workload: Workload, contender: str, layer: Any, floor: Any, batches: Any) -> Any:
    benchmark.group = str(workload)
    with sd.use_backend(backend_of(contender)):
        if workload.is_headline and backend_of(contender) != "reference":
            assert_agrees_with_the_reference(layer, batches[0])
        results = measure_layer(benchmark, layer, floor, batches)
        if results:
            inputs = batches[0].inputs
            bits = 8 * saved_bytes(lambda: layer(*inputs)) / inputs[0].numel()
            results["saved_bits_an_element"] = round(bits, 2)
    return results


def test_layer(benchmark: Any, record: Any, device: str, workload: Workload, contender: str) -> None:
    makers, batches = contenders(workload, device), _batches(workload, device, tail=False)
    if results := _measure(benchmark, workload, contender, makers[contender](), makers[FLOOR](), batches):
        record(workload.group, workload, contender, **results)


def test_tail(benchmark: Any, record: Any, device: str, workload: Workload, contender: str) -> None:
    makers, batches = tails(workload, device), _batches(workload, device, tail=True)
    if results := _measure(
        benchmark, workload, contender, makers[contender](), makers[PLAIN_TAIL](), batches
    ):
        record("Tails", workload, contender, **results)

"""Forward plus backward of each contender. Run as `python -m pytest bench --csv results.csv`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .contenders import FLOOR, Layer, Workload, contenders
from .memory import peak_bytes, saved_bytes


def _step(layer: Layer, x: Tensor, dy: Tensor, calls: int) -> None:
    for _ in range(calls):
        torch.autograd.grad(layer(x), x, dy)
    if x.is_cuda:
        torch.cuda.synchronize()


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _kernel_ms(call: Callable[[], None]) -> float:
    """What the GPU itself spends, which on small maps can be less than Python takes to launch it."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
    return sum(event.device_time for event in profiler.events() if event.device_type == DeviceType.CUDA) / 1e3


def test_forward_and_backward(
    benchmark: Any, record: Any, pytestconfig: pytest.Config, workload: Workload, contender: str
) -> None:
    device = pytestconfig.getoption("device")
    layer, floor = contenders(device)[contender](), contenders(device)[FLOOR]()
    x = workload.activations(device)
    dy = torch.randn_like(x)
    # On a GPU, calls queue behind each other as they do in training, so a round is several.
    calls = 10 if device == "cuda" else 1
    _step(layer, x, dy, 1)
    if benchmark.disabled:  # a run that only fills the compilers' caches
        return
    rounds = min(max(int(0.25 / _seconds(lambda: _step(layer, x, dy, calls))), 5), 25)

    # The floor is timed before every round, so that both meet the same state of the machine.
    floors: list[float] = []
    benchmark.group = str(workload)
    benchmark.pedantic(
        lambda: _step(layer, x, dy, calls),
        setup=lambda: floors.append(_seconds(lambda: _step(floor, x, dy, calls))),
        rounds=rounds,
    )

    times = benchmark.stats.stats
    ratios = [each / beside for each, beside in zip(times.data, floors, strict=True)]
    benchmark.extra_info |= {
        "times_floor": round(statistics.median(ratios), 2),
        "peak_bytes": peak_bytes(lambda: _step(layer, x, dy, 1), device),
        "saved_bits_an_element": round(8 * saved_bytes(layer, x) / x.numel(), 2),
    }
    if device == "cuda":
        benchmark.extra_info["kernel_ms"] = round(_kernel_ms(lambda: _step(layer, x, dy, calls)) / calls, 4)
    quantiles = {
        f"{name}_ms": round(1e3 * getattr(times, name) / calls, 4) for name in ("q1", "median", "q3")
    }
    record({"workload": str(workload), "contender": contender, **quantiles, **benchmark.extra_info})

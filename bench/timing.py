"""Times a step beside its floor."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .memory import peak_bytes

Step = Callable[[], object]


def forward_and_backward(layer: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> Step:
    learned = layer.parameters() if isinstance(layer, torch.nn.Module) else ()
    inputs = [x, *(weight for weight in learned if weight.requires_grad)]
    return lambda: torch.autograd.grad(layer(x), inputs, dy)


def measure(benchmark: Any, step: Step, floor: Step, device: str) -> dict[str, float]:
    """Empty in a run that only fills the compilers' caches."""
    _seconds(step, 1, device)
    if benchmark.disabled:
        return {}
    once = _seconds(step, 1, device)
    # Calls queue behind each other on a GPU, as they do in training, so a round is several short ones.
    calls = max(min(int(2e-3 / once), 20), 1)
    budget = 0.03 if device == "cuda" else 0.3
    _seconds(floor, 1, device)

    # The floor is timed before every round, so that both meet the same state of the machine.
    floors: list[float] = []
    benchmark.pedantic(
        partial(_seconds, step, calls, device),
        setup=lambda: floors.append(_seconds(floor, calls, device)),
        rounds=min(max(int(budget / (once * calls)), 3), 41),
    )
    times = benchmark.stats.stats
    results = {f"{name}_ms": round(1e3 * getattr(times, name) / calls, 4) for name in ("q1", "median", "q3")}
    ratios = [each / beside for each, beside in zip(times.data, floors, strict=True)]
    results |= {"times_floor": round(statistics.median(ratios), 3), "peak_bytes": peak_bytes(step, device)}
    if device == "cuda":
        results["kernel_ms"] = round(_kernel_ms(step), 4)
    return results


def _seconds(step: Step, calls: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _kernel_ms(step: Step) -> float:
    """What the GPU itself spends, which on small maps can be less than Python takes to launch it."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _seconds(step, 3, "cuda")
    return sum(event.device_time for event in profiler.events() if event.device_type == DeviceType.CUDA) / 3e3

"""Times a step beside its floor: as the wall clock sees it, and on a GPU as the device does."""

import resource
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .memory import peak_bytes

Step = Callable[[], object]

_REPLAYS = 7
_FEW_PAGE_FAULTS = 64
_MOST_WARM_UPS = 20


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]
    gradient: Tensor


def forward_and_backward(layer: Callable[..., Tensor], batch: Batch) -> Step:
    learned = layer.parameters() if isinstance(layer, torch.nn.Module) else ()
    wanted = [*batch.inputs, *(weight for weight in learned if weight.requires_grad)]

    def step() -> object:
        y = layer(*batch.inputs)
        return y.detach(), torch.autograd.grad(y, wanted, batch.gradient)

    return step


def batches_past_the_cache(new_batch: Callable[[], Batch]) -> list[Batch]:
    """On a GPU, so many that their inputs are twice its L2 cache. On a CPU, one."""
    first = new_batch()
    if not first.gradient.is_cuda:
        return [first]
    cache_bytes = torch.cuda.get_device_properties(first.gradient.device).L2_cache_size
    # Tensors of a few kilobytes would take thousands. They are there to show the host's time.
    count = min(2 * cache_bytes // first.gradient.nbytes + 1, 64)
    return [first, *(new_batch() for _ in range(count - 1))]


def measure(benchmark: Any, step: Step, floor: Step, device: str, least_rounds: int = 3) -> dict[str, float]:
    """Eager calls, by the wall clock. It is empty in a run that only fills the compilers' caches."""
    _seconds(step, 1, device)
    if benchmark.disabled:
        return {}
    once = _seconds(step, 1, device)
    # Calls queue behind each other on a GPU, as they do in training, so a round is several short ones.
    calls = max(min(int(2e-3 / once), 20), 1)
    budget = 0.03 if device == "cuda" else 0.2
    _settle_the_heap(step, floor, device)

    # The floor is timed before every round, so that both meet the same state of the machine.
    floors: list[float] = []
    benchmark.pedantic(
        partial(_seconds, step, calls, device),
        setup=lambda: floors.append(_seconds(floor, calls, device)),
        rounds=min(max(int(budget / (once * calls)), least_rounds), 41),
    )
    times = benchmark.stats.stats
    results = {f"{name}_ms": round(1e3 * getattr(times, name) / calls, 4) for name in ("q1", "median", "q3")}
    ratios = [each / beside for each, beside in zip(times.data, floors, strict=True)]
    return results | {
        "times_floor": round(statistics.median(ratios), 3),
        "peak_bytes": peak_bytes(step, device),
    }


def measure_layer(
    benchmark: Any, layer: Callable[..., Tensor], floor: Callable[..., Tensor], batches: Sequence[Batch]
) -> dict[str, float]:
    """`measure`, and on a GPU the device's own time too, which leaves out the host's."""
    steps, floors = ([forward_and_backward(each, batch) for batch in batches] for each in (layer, floor))
    device = batches[0].gradient.device.type
    results = measure(benchmark, steps[0], floors[0], device)
    if not results or device != "cuda":
        return results
    graphs = _captured(steps), _captured(floors)
    rounds = [[_replay_seconds(graph) / len(batches) for graph in graphs] for _ in range(_REPLAYS)]
    seconds = statistics.median(own for own, _ in rounds)
    # The least that anyone moves: each input and the gradient read, the output and one gradient written.
    least_bytes = (len(batches[0].inputs) + 3) * batches[0].gradient.nbytes
    return results | {
        "device_ms": round(1e3 * seconds, 4),
        "device_times_floor": round(statistics.median(own / beside for own, beside in rounds), 3),
        "share_of_bandwidth": round(least_bytes / seconds / _copy_bandwidth(), 3),
    }


def _settle_the_heap(step: Step, floor: Step, device: str) -> None:
    """Run both until they touch no new memory. glibc takes some rounds to reuse what was freed."""
    for _ in range(_MOST_WARM_UPS):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        _seconds(floor, 1, device)
        _seconds(step, 1, device)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < _FEW_PAGE_FAULTS:
            return


def _seconds(step: Step, calls: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _captured(steps: Sequence[Step]) -> torch.cuda.CUDAGraph:
    """All the steps as one graph. Their outputs live until its end, so each step writes memory of its own."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        steps[0]()
    torch.cuda.synchronize()
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph, stream=stream):
        outputs.extend(step() for step in steps)
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    """The first replay keeps the GPU busy while the host queues the one that is timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


@cache
def _copy_bandwidth() -> float:
    """Bytes read and written a second, by a copy of 512 MiB."""
    source = torch.randn(2**27, device="cuda")
    graph = _captured([partial(torch.empty_like(source).copy_, source)] * 2)
    return 2 * 2 * source.nbytes / statistics.median(_replay_seconds(graph) for _ in range(_REPLAYS))

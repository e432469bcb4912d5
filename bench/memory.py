"""Bytes that torch allocates during a call, and that a process holds."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile


def peak_bytes(call: Callable[[], object], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def saved_bytes(call: Callable[[], object], counts: Callable[[Tensor], bool] = lambda tensor: True) -> int:
    """What a call keeps for backward, in the tensors for which `counts` is true."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if counts(tensor):
            storages[_address(tensor)] = tensor.untyped_storage().nbytes()
        # A saved output refers to the node that saves it. Returned as it is, it would keep the graph alive.
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(storages.values())


def is_not_among(tensors: Iterable[Tensor]) -> Callable[[Tensor], bool]:
    """A test for `saved_bytes`: whether a tensor shares no memory with these."""
    addresses = set(map(_address, tensors))
    return lambda tensor: _address(tensor) not in addresses


def resident_bytes(field: str) -> int:
    """On Linux, what this process holds now ("VmRSS") or has held at most ("VmHWM")."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

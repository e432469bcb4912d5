"""`fused.attention` beside torch's attention with dropout: time, and what it keeps for backward.

A CPU runs float32, and a GPU bfloat16. There are 12 heads of 64, interleaved as a projection leaves them.
"""

import ctypes
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import structdrop as sd

from .memory import peak_bytes

HEADS, HEAD, P = 12, 64, 0.1
TORCH, PLAIN_STEPS = "torch, dropout_p=0.1", "ProbDropBlock, plain steps"

_LENGTHS = (128, 512, 2048)
_TOKENS = {"cpu": 2048, "cuda": 16384}  # in a batch
_ROUNDS = 9
_LONG = 8192

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def _plain_steps(layer: Callable[[Tensor], Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return layer(((query * HEAD**-0.5) @ key.mT).softmax(3)) @ value


def _contenders() -> dict[str, Attention]:
    blocks = {kind.__name__: kind(P, layout=sd.AttentionMap()) for kind in (sd.ProbDropBlock, sd.DropBlock)}
    blocks["BatchDropBlock"] = sd.BatchDropBlock(P, layout=sd.AttentionMap())
    return {
        TORCH: partial(scaled_dot_product_attention, dropout_p=P),
        "torch, no dropout": scaled_dot_product_attention,
        PLAIN_STEPS: partial(_plain_steps, blocks["ProbDropBlock"]),
        **{name: partial(sd.fused.attention, layer) for name, layer in blocks.items()},
        "Dropout": partial(sd.fused.attention, sd.Dropout(P)),
    }


def _tensors(samples: int, length: int, device: str) -> list[Tensor]:
    """The query, the key, the value, and the output's gradient."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tensors = [torch.randn(samples, length, HEADS, HEAD, dtype=dtype, device=device) for _ in range(4)]
    return [each.transpose(1, 2).requires_grad_(i < 3) for i, each in enumerate(tensors)]


def _forward_and_backward(attention: Attention, tensors: list[Tensor]) -> None:
    *inputs, d_out = tensors
    torch.autograd.grad(attention(*inputs), inputs, d_out)


@pytest.fixture
def no_page_faults() -> Iterator[None]:
    """glibc keeps all that is freed, so that no one pays to map the probabilities afresh."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    yield
    mallopt(_M_MMAP_MAX, 65536)  # glibc's default
    mallopt(_M_TRIM_THRESHOLD, 2**30)  # as conftest.py sets it


def _seconds_and_faults(step: Callable[[], None], device: str) -> tuple[float, int]:
    """Calls queue behind each other on a GPU, as they do in training."""
    calls = 10 if device == "cuda" else 1
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    start = time.perf_counter()
    for _ in range(calls):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults


@pytest.mark.usefixtures("no_page_faults")
@pytest.mark.parametrize("length", _LENGTHS)
def test_speed(pytestconfig: pytest.Config, record: Any, device: str, length: int) -> None:
    """Each round times every contender, and a ratio is the median of those within a round."""
    samples, contenders = _TOKENS[device] // length, _contenders()
    tensors = _tensors(samples, length, device)
    steps = {name: partial(_forward_and_backward, each, tensors) for name, each in contenders.items()}
    for step in steps.values():
        _seconds_and_faults(step, device)
    if pytestconfig.getoption("benchmark_disable"):
        return
    rounds = [
        {name: _seconds_and_faults(step, device) for name, step in steps.items()} for _ in range(_ROUNDS)
    ]

    def times_over(name: str, other: str) -> float:
        return round(statistics.median(each[name][0] / each[other][0] for each in rounds), 3)

    for name, attention in contenders.items():
        seconds, faults = zip(*(each[name] for each in rounds), strict=True)
        record(
            "attention",
            f"{samples} x {length}",
            name,
            median_ms=round(1e3 * statistics.median(seconds), 3),
            times_torch=times_over(name, TORCH),
            times_plain_steps=times_over(name, PLAIN_STEPS),
            page_faults=statistics.median(faults),
            saved_bits=round(_saved_bits(attention, tensors), 2),
            peak_bytes="",  # a column of the other tests
        )


def _saved_bits(attention: Attention, tensors: list[Tensor]) -> float:
    """For each probability, in tensors other than the inputs, the output, and copies of those."""
    query, key, value, _ = tensors
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.numel() != query.numel() or not tensor.is_floating_point():
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        attention(query, key, value)
    return 8 * sum(storages.values()) / (query.shape[:3].numel() * key.shape[2])


@pytest.mark.parametrize("contender", ["torch, no dropout", "ProbDropBlock", "DropBlock"])
def test_peak_memory_of_a_long_sequence(record: Any, device: str, contender: str) -> None:
    """With the inputs and the gradients. On a CPU it is a new process's growth, so C++ buffers count."""
    if device == "cuda":
        peak = peak_bytes(
            lambda: _forward_and_backward(_contenders()[contender], _tensors(1, _LONG, device)), device
        )
    elif platform.system() == "Linux":
        command = [sys.executable, "-m", __name__, contender]
        peak = int(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    else:
        pytest.skip("a process's peak is read from Linux's /proc")
    record("attention peak", f"1 x {_LONG}", contender, peak_bytes=peak)


def _resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


if __name__ == "__main__":
    measured = _contenders()[sys.argv[1]]
    _forward_and_backward(measured, _tensors(1, 32, "cpu"))
    before = _resident_bytes("VmRSS")
    _forward_and_backward(measured, _tensors(1, _LONG, "cpu"))
    print(_resident_bytes("VmHWM") - before)

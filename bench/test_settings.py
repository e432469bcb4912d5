"""ProbDropBlock under other launch settings, so that one run on a GPU is enough to choose the defaults.

With no GPU it is rehearsed on small inputs: Triton's kernels are only compiled, and CUDA's only built.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pytest
import torch

import structdrop as sd
from structdrop._backends.native import build, recipes
from structdrop._backends.native.binding import Native
from structdrop._backends.triton.backend import Triton
from structdrop._backends.triton.strips import plan
from tools.offline.triton_kernels import compile_launches, standing_in

from .agreement import assert_agrees_with_the_reference
from .timing import Batch, batches_past_the_cache, forward_and_backward, measure_layer
from .workloads import Workload, workloads

# Triton's are fields of the strips' `Tuning`, and CUDA's are macros in tiling.h.
SETTINGS = [
    ("triton", {}),
    ("triton", {"strip_bytes": 16 * 1024, "least_width": 32}),
    ("triton", {"thread_bytes": 128}),
    ("triton", {"prefetch": 132}),
    ("triton", {"apply_threads": 256, "apply_turns": 2}),
    ("cuda", {}),
    ("cuda", {"SD_THREADS": 64}),
    ("cuda", {"SD_THREADS": 256}),
    ("cuda", {"SD_GROUPS_A_THREAD": 4}),
]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    cases = [
        pytest.param(each, *setting, id=f"{each}-{_label(*setting)}")
        for each in workloads(metafunc.config.getoption("batch"))
        for setting in SETTINGS
        if each.is_headline
    ]
    metafunc.parametrize(("workload", "backend", "setting"), cases)


def _label(backend: str, setting: dict[str, int]) -> str:
    return " ".join([backend, *(f"{name}={value}" for name, value in setting.items())])


@contextmanager
def _triton(setting: dict[str, int], device: str) -> Iterator[None]:
    """A new backend, since each keeps its launches."""
    with mock.patch.object(plan, "TUNING", plan.Tuning(**setting)), standing_in("triton", Triton(0)):
        yield


@contextmanager
def _cuda(setting: dict[str, int], device: str) -> Iterator[None]:
    recipe = recipes.cuda(recipes.architecture_of(0) if device == "cuda" else 90)
    (source, step), bindings = recipe.sources
    step = step._replace(flags=(*step.flags, *(f"-D{name}={value}" for name, value in setting.items())))
    with standing_in("cuda", Native(build.load(recipe._replace(sources=((source, step), bindings))), 0)):
        yield


def test_setting(
    benchmark: Any, record: Any, device: str, workload: Workload, backend: str, setting: dict[str, int]
) -> None:
    def new_batch() -> Batch:
        x = workload.activations(device)
        return Batch((x,), torch.randn_like(x))

    layer, batches = sd.ProbDropBlock(workload.p, workload.block), batches_past_the_cache(new_batch)
    benchmark.group = str(workload)
    with {"triton": _triton, "cuda": _cuda}[backend](setting, device):
        if device != "cuda":
            assert backend == "cuda" or compile_launches(forward_and_backward(layer, batches[0]), 90)
            pytest.skip("it compiles, and needs a GPU to run")
        with sd.use_backend(backend):
            assert_agrees_with_the_reference(layer, batches[0])
            if results := measure_layer(benchmark, layer, lambda x: x * 2, batches):
                record("Launch settings", workload, _label(backend, setting), **results)
